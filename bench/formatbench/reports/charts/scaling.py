"""Charts of throughput by worker and host count, and of time by stage."""

from collections.abc import Iterator

from msgspec.structs import replace

from formatbench.analysis import stages
from formatbench.analysis.scaling import ScalingCurve
from formatbench.analysis.verdict.candidates import estimate_workers
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.images.spec import ImageSpec
from formatbench.reports.charts.model import Bar, BarGroup, Chart, Panel, Segment, assign_colors
from formatbench.reports.charts.reads import RATE_UNIT, build_throughput_bar
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import (
    NOT_PROJECTED,
    format_label,
    format_panel_title,
    format_reader_count,
    format_spec_heading,
    format_workload,
)
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results.schema import DatasetRecord, ReadRecord, Result, Workload

_STAGE_COLORS = dict(zip(stages.STAGES, ("#0072B2", "#56B4E9", "#E69F00", "#882255"), strict=True))


def build_scaling_chart(result: Result) -> Chart[Panel]:
    targets = {verdict.dataset: verdict.need for verdict in get_verdicts(result)}
    panels = [p for d in result.datasets for p in _iter_scaling_panels(result, d, targets.get(d.name))]
    caption = "A dot is a trial. Efficiency is a worker's rate over that in the first bar, paired by round. "
    if any(group.target for panel in panels for group in panel.groups):
        caption += "The dashed line is the target throughput. An outline is projected, and was not measured."
    else:
        caption += "For a target line, give `formatbench run` a --need."
    empty_message = (
        "Only one number of workers was measured. Measure several with `--workers 1,2,4`, or hosts with "
        "`--scheduler ADDRESS --hosts 1,2`, and draw a target line with `--need RATE`."
    )
    return Chart("Scaling with workers and hosts", caption, panels, empty_message)


def build_stage_chart(result: Result) -> Chart[Panel]:
    panels = []
    for dataset in result.datasets:
        for workload, rankings in compute_findings(result, dataset).rankings.items():
            groups = []
            for ranking in rankings:
                cases = [entry.case for entry in ranking.ranked_cases if _has_stage_times(entry.case)]
                if bars := [_build_stage_bar(result, case) for case in cases]:
                    heading = format_spec_heading(ranking.spec)
                    groups.append(BarGroup(bars, heading, tick_formatter="{:.0%}".format))
            if groups:
                title = format_panel_title(result, dataset.name, workload)
                panels.append(Panel(dataset.name, title, "share of the time", groups, (workload,)))
    caption = (
        "Storage is waiting for the device or the server, and time in the kernel. Parsing is the rest of the "
        "reader. Decoding and resizing are the same code for every format."
    )
    empty_message = "No trial has its stages timed. Measure them with `--deliver tensor`."
    return Chart("Time by stage", caption, panels, empty_message)


def _has_stage_times(case: ReadRecord) -> bool:
    return not case.is_limit and bool(stages.compute_stage_fractions(case))


def _build_stage_bar(result: Result, case: ReadRecord) -> Bar:
    fractions = stages.compute_stage_fractions(case)
    largest = max(fractions, key=fractions.__getitem__)
    segments = [Segment(size, _STAGE_COLORS[name], name) for name, size in fractions.items() if size]
    return Bar(format_label(result, case), f"{fractions[largest]:.0%} {largest}", segments)


def _iter_scaling_panels(
    result: Result, dataset: DatasetRecord, target_throughput: float | None
) -> Iterator[Panel]:
    curve_groups: dict[Workload, dict[ImageSpec | None, list[ScalingCurve]]] = {}
    for curve in compute_findings(result, dataset).list_scaling_curves():
        if not (case := curve.case).is_limit:
            spec_curves = curve_groups.setdefault(replace(case.workload, workers=1, hosts=1), {})
            spec_curves.setdefault(case.spec if case.deliver == "stored" else None, []).append(curve)
    for base_workload in sorted(
        curve_groups, key=lambda w: (w.through == "reader", w.deliver != "tensor", format_workload(w))
    ):
        # A reader's throughput is not end-to-end, so it is not compared with the target.
        target = target_throughput if base_workload.through != "reader" else None
        spec_curves = curve_groups[base_workload]
        workloads = dict.fromkeys(
            p.case.workload for group in spec_curves.values() for c in group for p in c.points
        )
        if target or len(workloads) > 1:
            groups = []
            for spec, curves in sorted(spec_curves.items(), key=lambda item: -len(item[1])):
                bars = [bar for curve in curves for bar in _iter_curve_bars(result, dataset, curve, target)]
                groups.append(BarGroup(bars, format_spec_heading(spec), target))
            title = format_panel_title(result, dataset.name, base_workload)
            yield Panel(dataset.name, title, RATE_UNIT, groups, tuple(workloads))


def _iter_curve_bars(
    result: Result, dataset: DatasetRecord, curve: ScalingCurve, target: float | None
) -> Iterator[Bar]:
    color, host_count = (assign_colors(result)[curve.case.format], max(p.case.hosts for p in curve.points))
    name = max((format_label(result, point.case) for point in curve.points), key=len)
    for point in curve.points:
        remarks = [f"{point.efficiency.value:.0%} efficient"] if point.efficiency else []
        remarks += ["cores shared"] if point.is_oversubscribed else []
        series = format_reader_count(point.case.workload)
        yield build_throughput_bar(point.case, point.rate, name, color, series, ", ".join(remarks))
    if not (target and curve.case.has_store):
        return
    if (estimate := estimate_workers(result, dataset, curve, target, host_count)).basis == "measured":
        return
    if estimate.worker_range:
        series = f"{text.format_range(estimate.worker_range)} workers"
        yield Bar(name, "projected", [Segment(target, color, hollow=True)], series)
    else:
        yield Bar(name, NOT_PROJECTED[estimate.basis], [], "more")
