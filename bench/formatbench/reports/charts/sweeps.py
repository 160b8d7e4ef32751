"""Charts of size, throughput and read amplification against a swept option."""

import itertools

from formatbench.analysis.ranking import RankedCase, list_ranked_cases
from formatbench.formats.spec import FormatSpec
from formatbench.reports.charts.model import Bar, BarGroup, Chart, Panel, assign_colors
from formatbench.reports.charts.reads import RATE_UNIT, build_throughput_bar
from formatbench.reports.charts.stores import build_size_bar
from formatbench.reports.wording.notes import format_workload, list_verified_stores
from formatbench.reports.wording.text import add_qualifiers, format_number
from formatbench.results.schema import Result, Workload


def build_sweep_chart(result: Result) -> Chart[Panel]:
    panels: list[Panel] = []
    for dataset, sweep in itertools.product(result.datasets, map(FormatSpec.parse, result.request.formats)):
        # The swept option with the most values gives the bars; the other swept options give panels.
        if key := max(sweep.swept_options, key=lambda key: len(sweep.options[key]), default=None):
            for spec in sweep.list_variants(unexpanded_option=key):
                panels += _build_panels(result, dataset.name, spec, key)
    caption = (
        "The values are in the order given. A dot is a trial, a bar their median, and a line its 95% "
        "interval. A cold case also has the bytes fetched from the device for each byte of its samples."
    )
    empty_message = "No option was swept. Give one several values, as in `-f parquet:row_group=16,256`."
    return Chart("Option sweeps", caption, panels, empty_message)


def _build_panels(result: Result, dataset: str, spec: FormatSpec, key: str) -> list[Panel]:
    stores, colors = ({s.format: s for s in list_verified_stores(result, dataset)}, assign_colors(result))
    names = {
        label: add_qualifiers(f"{key}={value}", {"lossy": label in stores and stores[label].lossy})
        for label, value in zip(map(str, spec.list_variants()), spec.options[key], strict=True)
    }
    if not names.keys() & stores.keys():
        return []

    def build_group(bars: dict[str, Bar], heading: str = "") -> BarGroup:
        ordered_bars = [bars.get(label) or Bar(name, "not run", []) for label, name in names.items()]
        return BarGroup(ordered_bars, heading)

    def build_bar(entry: RankedCase) -> Bar:
        amplification_text = f"{format_number(entry.amplification)}× fetched" if entry.amplification else ""
        name, color = names[entry.case.format], colors[entry.case.format]
        return build_throughput_bar(entry.case, entry.rate, name, color, remark=amplification_text)

    bars_by_workload: dict[Workload, dict[str, Bar]] = {}
    for entry in list_ranked_cases(result, dataset):
        if entry.case.format in names:
            bars_by_workload.setdefault(entry.case.workload, {})[entry.case.format] = build_bar(entry)
    size_bars = {k: build_size_bar(stores[k], names[k], colors[k]) for k in names.keys() & stores}
    groups = [build_group(bars, format_workload(workload)) for workload, bars in bars_by_workload.items()]
    panels = [Panel(dataset, str(spec), RATE_UNIT, groups, tuple(bars_by_workload))] if groups else []
    return [*panels, Panel(dataset, f"size of {spec}", "megabytes", [build_group(size_bars)])]
