"""Tables of throughput by worker and host count, with the workers that the target throughput requires."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from msgspec import structs

from formatbench.analysis.ranking import RankedCase
from formatbench.analysis.scaling import ScalingCurve, ScalingPoint, find_slowest_host, is_single_machine
from formatbench.analysis.verdict.candidates import estimate_workers, get_target_throughput, is_end_to_end
from formatbench.analysis.verdict.findings import Findings
from formatbench.reports.metrics import CASE_METRICS, build_metric_cells
from formatbench.reports.tables.layout import Cell, Row, Table, make_number_cell
from formatbench.reports.tables.reads import describe_oversubscription
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import NOT_PROJECTED, format_label, format_workload
from formatbench.results.schema import DatasetRecord, Result, Workload

_EFFICIENCY = "each worker's rate over that when the fewest workers ran, paired by round"


def build_scaling_tables(findings: Findings, deciding_workloads: Collection[Workload]) -> list[Table]:
    """Return the worker and host tables. The terminal shows only those of `deciding_workloads`."""
    result, dataset = findings.result, findings.dataset
    curve_groups: dict[Workload, list[ScalingCurve]] = {}
    for curve in findings.list_scaling_curves():
        curve_groups.setdefault(_to_single_worker(curve.case.workload), []).append(curve)
    tables = []
    for base_workload, group in curve_groups.items():
        new_tables = list(_iter_worker_tables(result, dataset, base_workload, group))
        new_tables += _iter_host_tables(result, base_workload, group)
        report_only = base_workload not in map(_to_single_worker, deciding_workloads)
        tables += [replace(t, workload=group[0].case.workload, report_only=report_only) for t in new_tables]
    return tables


def _to_single_worker(workload: Workload) -> Workload:
    return structs.replace(workload, workers=1, hosts=1)


def _iter_worker_tables(
    result: Result, dataset: DatasetRecord, base_workload: Workload, group: list[ScalingCurve]
) -> Iterator[Table]:
    for host_count in sorted({point.case.hosts for curve in group for point in curve.points}):
        series = [(c, {p.case.workers: p for p in c.points if p.case.hosts == host_count}) for c in group]
        points = [point for _, point_by_workers in series for point in point_by_workers.values()]
        worker_counts = sorted({point.case.workers for point in points})
        case = points[0].case
        target = get_target_throughput(result, result.request.goal, case) if is_end_to_end(case) else None
        if len(worker_counts) == 1 and not target:
            continue
        oversubscribed = {point.case.workers for point in points if point.is_oversubscribed}
        headers = {
            c: text.pluralize(c, "worker") + ("*" if c in oversubscribed else "") for c in worker_counts
        }
        rows = []
        for curve, point_by_workers in (entry for entry in series if entry[1]):
            cells: dict[str, Cell] = {"format": format_label(result, curve.case)}
            cells |= {headers[n]: _build_throughput_cell(point_by_workers.get(n)) for n in worker_counts}
            if target and curve.case.has_store:
                header = f"workers for {text.format_target_throughput(target)}"
                cells[header] = _build_required_workers_cell(result, dataset, curve, target, host_count)
            rows.append(Row.from_mapping(cells, is_auxiliary=not curve.case.has_store))
        has_efficiency = any(point.efficiency for point in points)
        notes = [f"In brackets is the efficiency: {_EFFICIENCY}."] if has_efficiency else []
        notes += [f"* {describe_oversubscription(result, host_count)}"] if oversubscribed else []
        hosts = f" on {'each of ' if host_count > 1 else ''}{text.pluralize(host_count, 'host')}"
        title = f"Samples/s by workers{hosts if result.hosts else ''}, {format_workload(base_workload)}"
        yield Table.from_rows(title, [rows], notes, largest_first=True)


def _build_throughput_cell(point: ScalingPoint | None) -> Cell:
    if point is None:
        return ""
    efficiency = f" ({point.efficiency.value:.0%})" if point.efficiency else ""
    return text.format_count(point.rate.value) + efficiency, point.rate.value


def _build_required_workers_cell(
    result: Result, dataset: DatasetRecord, curve: ScalingCurve, target: float, host_count: int
) -> Cell:
    estimate = estimate_workers(result, dataset, curve, target, host_count)
    if estimate.workers:
        count = text.format_range(estimate.worker_range) if estimate.worker_range else f"{estimate.workers:,}"
        return f"{count} ({estimate.basis})", estimate.workers
    return NOT_PROJECTED[estimate.basis]


def _iter_host_tables(result: Result, base_workload: Workload, group: list[ScalingCurve]) -> Iterator[Table]:
    if not result.hosts:
        return
    groups = [[_build_host_row(result, point) for point in curve.points] for curve in group]
    title = text.add_qualifiers("Hosts", {"one machine": is_single_machine(result)})
    title += f", {format_workload(base_workload)}"
    notes = [f"Efficiency is {_EFFICIENCY}. Void trials are left out of every figure."]
    yield Table.from_rows(title, groups, notes, droppable_columns=("its rate",), largest_first=True)


def _build_host_row(result: Result, point: ScalingPoint) -> Row:
    case = point.case
    slowest = find_slowest_host(case) if case.hosts > 1 else None
    name = result.hosts[slowest[0]].name if slowest and slowest[0] < len(result.hosts) else ""
    readers = f"{text.pluralize(case.hosts, 'host')} × {text.pluralize(case.workers, 'worker')}"
    efficiency = point.efficiency.value if point.efficiency else None
    cells = {
        "format": format_label(result, case),
        "readers": (readers, point.reader_count),
        "samples/s": make_number_cell(point.rate.value, text.format_count),
        "efficiency": make_number_cell(efficiency, text.format_percent),
        "slowest host": f"host {name}" if name.isdigit() else name,
        "its rate": make_number_cell(slowest[1] if slowest else None, text.format_count),
        **build_metric_cells(CASE_METRICS, "hosts", RankedCase(case, point.rate, "unranked")),
        "void": make_number_cell(len(case.void_trials), str),
    }
    return Row.from_mapping(cells, is_auxiliary=case.is_limit)
