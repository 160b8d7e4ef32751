"""Read throughput charts: every trial of every case, and cold against warm."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from formatbench.analysis.ranking import RankedCase, Ranking
from formatbench.analysis.statistics.estimates import MIN_ROUNDS, Estimate
from formatbench.analysis.verdict.findings import Findings, compute_findings
from formatbench.reports.charts.model import Bar, BarGroup, Chart, Panel, Segment, assign_colors
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import format_label, format_panel_title, format_spec_heading
from formatbench.results.schema import ReadRecord, Result

NO_READS = "No case has a finished trial."
RATE_UNIT = "samples a second"
_REMARKS = {"fastest": "fastest", "tie": "tie", "too close to call": "too close", "set aside": "excluded"}
_COLD_COLOR = "#0072B2"
_WARM_COLOR = "#E69F00"


def build_throughput_chart(result: Result) -> Chart[Panel]:
    colors, panels = assign_colors(result), []
    for dataset in result.datasets:
        for workload, rankings in compute_findings(result, dataset).rankings.items():
            groups = []
            for ranking in rankings:
                bars = [_build_ranked_bar(result, entry, colors) for entry in ranking.ranked_cases]
                groups.append(BarGroup(bars, format_spec_heading(ranking.spec)))
            title = format_panel_title(result, dataset.name, workload)
            panels.append(Panel(dataset.name, title, RATE_UNIT, groups, (workload,)))
    caption = (
        f"{_format_trials_caption(result)} Grey is the raw I/O limit. An arrow is a bar that would run "
        "far off the scale. Bars are in the order of their ratios, paired "
        "by round. As stored, each form is different work, and has a scale of its own."
    )
    return Chart("Read throughput (longer is better)", caption, panels, NO_READS)


def build_cache_chart(result: Result) -> Chart[Panel]:
    panels = [panel for d in result.datasets for panel in _iter_cache_panels(compute_findings(result, d))]
    if result.machine.remote:
        empty_message = "The cache of a remote store is unknown, so it is neither cold nor warm."
    elif result.machine.cache_eviction_error:
        empty_message = (
            f"A cold cache could not be measured, because {result.machine.cache_eviction_error}. "
            "Give `--dir` a directory on a disk."
        )
    else:
        empty_message = "No workload was read both ways. Measure it with `--cache cold,warm`."
    caption = "Cold stands for data larger than memory, and warm for data that fits. A dot is a trial."
    if any(len({workload.access for workload in panel.workloads}) > 1 for panel in panels):
        caption += " Here the order differs as well. To see the cache alone, measure with --cache cold,warm."
    return Chart("Cold beside warm", caption, panels, empty_message)


def build_throughput_bar(
    case: ReadRecord, rate: Estimate, name: str, color: str, series: str = "", remark: str = ""
) -> Bar:
    remarks = [remark] if remark else []
    if case.access == "buffered" and case.shuffle:
        remarks.append(f"shuffle {case.shuffle.quality:.2f}")
    return Bar(
        name,
        text.format_count(rate.value) + (f" ({', '.join(remarks)})" if remarks else ""),
        [Segment(rate.value, color)],
        series,
        interval=rate if rate.is_interval else None,
        points=[trial.rate for trial in case.trials],
        is_limit=case.is_limit,
    )


def _format_trials_caption(result: Result) -> str:
    round_count = min((len(read.trials) for read in result.reads if read.status == "ok"), default=0)
    if result.settings.quick or round_count < MIN_ROUNDS:
        return "A dot is a trial, and a bar their median. Nothing is ranked in a quick or short run."
    return "A dot is a trial, a bar their median, and a line its 95% interval."


def _build_ranked_bar(result: Result, entry: RankedCase, colors: dict[str, str]) -> Bar:
    case, outcome = entry.case, entry.outcome
    remarks = [_REMARKS[outcome]] if outcome in _REMARKS else []
    remarks += ["chosen"] if entry.is_selected else []
    label = format_label(result, case)
    bar = build_throughput_bar(case, entry.rate, label, colors[case.format], remark=", ".join(remarks))
    return dataclasses.replace(bar, emphasis=entry.is_selected or outcome in ("fastest", "tie"))


def _iter_cache_panels(findings: Findings) -> Iterator[Panel]:
    result, dataset, rankings = findings.result, findings.dataset.name, findings.rankings
    pairs = [(cold, replace(cold, cache="warm")) for cold in rankings if cold.cache == "cold"]
    # No two default workloads differ only in cache state, so fall back to the two extremes.
    extremes = [(cold, replace(warm, access="sequential")) for cold, warm in pairs]
    for cold, warm in [p for p in pairs if p[1] in rankings] or [p for p in extremes if p[1] in rankings]:
        warm_by_store = {e.case.store: e for ranking in rankings[warm] for e in ranking.ranked_cases}
        groups = [
            BarGroup(bars, format_spec_heading(ranking.spec))
            for ranking in rankings[cold]
            if (bars := list(_iter_cache_bars(result, ranking, warm_by_store)))
        ]
        if groups:
            title = format_panel_title(result, dataset, cold)
            if cold.access == warm.access:
                title = title.replace("cold", "cold and warm", 1)
            else:
                title += ", against sequential and warm"
            yield Panel(dataset, title, RATE_UNIT, groups, (cold, warm))


def _iter_cache_bars(result: Result, ranking: Ranking, warm_by_store: dict[str, RankedCase]) -> Iterator[Bar]:
    for cold in ranking.ranked_cases:
        if not cold.case.is_limit and (warm := warm_by_store.get(cold.case.store)):
            name = format_label(result, cold.case)
            yield build_throughput_bar(cold.case, cold.rate, name, _COLD_COLOR, "cold")
            ratio = f"{text.format_ratio(warm.rate.value / cold.rate.value)}× cold"
            yield build_throughput_bar(warm.case, warm.rate, name, _WARM_COLOR, "warm", ratio)
