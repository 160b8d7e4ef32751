"""The template context of the single-run page and of the side-by-side page."""

from collections.abc import Sequence
from dataclasses import replace

from formatbench.analysis.scaling import is_single_machine
from formatbench.reports.charts.catalog import get_chart_entries
from formatbench.reports.charts.crops import collect_crop_sets
from formatbench.reports.charts.reads import NO_READS
from formatbench.reports.html.page import Filters, render_page
from formatbench.reports.metrics import GLOSSARY
from formatbench.reports.side_by_side import matching
from formatbench.reports.side_by_side import report as side_by_side_report
from formatbench.reports.tables.run import build_run_sections
from formatbench.reports.wording import notes as wording
from formatbench.reports.wording.limitations import describe_limitations
from formatbench.reports.wording.text import format_size, pluralize
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results.schema import Goal, Result


def render_run_page(result: Result) -> str:
    verdicts = get_verdicts(result)
    skipped = {d.name: wording.describe_missing_in_dataset(result, d.name) for d in result.datasets}
    return render_page(
        "run.html",
        # A search's plans are shown together, whatever their workloads.
        Filters(
            skipped, (read.workload for read in result.reads if read.trials and not result.search), verdicts
        ),
        result=result,
        summary=_format_subtitle(result),
        verdicts=verdicts,
        descriptions={dataset.name: wording.describe_dataset(dataset) for dataset in result.datasets},
        goal=_describe_goal(result.request.goal),
        no_reads=NO_READS,
        charts=[(entry, entry.build(result)) for entry in get_chart_entries(result)],
        crop_sets=collect_crop_sets(result),
        sections=[
            (name, replace(section, notes=[note for note in section.notes if note not in skipped[name]]))
            for name, section in zip(skipped, build_run_sections(result), strict=True)
        ],
        glossary=[f"`{term}` {meaning}" for term, meaning in GLOSSARY.items()],
        skipped=skipped,
        limits=list(describe_limitations(result)),
        notes=wording.list_run_notes(result),
        facts=wording.describe_environment(result),
    )


def render_side_by_side_page(sides: Sequence[matching.LabeledRun]) -> str:
    chart = side_by_side_report.build_comparison_chart(sides)
    filters = Filters(matching.list_dataset_names(sides), (w for p in chart.panels for w in p.workloads))
    verdicts = [(side, verdict) for side in sides for verdict in get_verdicts(side.result)]
    return render_page(
        "side_by_side.html",
        filters,
        sides=sides,
        warnings=matching.list_comparison_warnings(sides),
        verdicts=sorted(verdicts, key=lambda pair: filters.datasets.index(pair[1].dataset)),
        differences=side_by_side_report.build_differences_table(sides),
        rates=chart,
        sections=[(section.title, section) for section in side_by_side_report.build_dataset_sections(sides)],
        unpaired=side_by_side_report.UNPAIRED_NOTES,
        runs=[
            (side, [*wording.describe_environment(side.result), *wording.list_run_notes(side.result)])
            for side in sides
        ],
    )


def _format_subtitle(result: Result) -> str:
    machine = result.machine
    formats = pluralize(len({store.format for store in result.stores}), "plan" if result.search else "format")
    storage = machine.remote or machine.filesystem
    cores = pluralize(machine.cores, "core")
    hosts = f", {pluralize(len(result.hosts), 'host')}" if result.hosts else ""
    hosts += " on one machine" if is_single_machine(result) else ""
    return f"{formats} on {storage}, {machine.processor}, {cores}{hosts}, {result.started[:10]}"


def _describe_goal(goal: Goal) -> str:
    """Return the flags of `goal`, which `formatbench report` may have changed from the run's command."""
    flags = [
        f"--need {goal.need:.10g}" if goal.need else "",
        f"--prefer {goal.prefer}" if goal.prefer else "",
        f"--max-size {format_size(goal.max_size_bytes).replace(' ', '')}" if goal.max_size_bytes else "",
    ]
    return f"Selected with {' '.join(filter(None, flags))}." if any(flags) else ""
