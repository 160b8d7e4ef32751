"""The tables of one workload: its ranking and its detailed metrics."""

from statistics import median

from formatbench.analysis.cautions import find_cases_above_io_limit
from formatbench.analysis.ranking import MIN_SPEEDUP, RankedCase, Ranking
from formatbench.analysis.scaling import count_cores_per_host, is_oversubscribed
from formatbench.reports.metrics import CASE_METRICS, build_metric_cells
from formatbench.reports.tables.layout import Row, Table
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import (
    format_label,
    format_spec_heading,
    format_workload,
    list_delivery_losses,
    list_record_notes,
)
from formatbench.results.schema import DatasetRecord, ReadRecord, Result, Workload

# With fewer batches than this in a trial, its 99th percentile is only its slowest batch.
_MIN_BATCHES_FOR_P99 = 100
_FEW_BATCHES_NOTE = (
    f"Under {_MIN_BATCHES_FOR_P99} batches a trial are too few for a p99, so that is the slowest batch."
)
_ABOVE_LIMIT_NOTE = "Faster than a plain read in every round, so its reader may have an internal cache."
_EXCLUDED_NOTE = "The verdict could not choose it, so the others are ranked without it."
_NOT_SIGNIFICANT_NOTE = (
    "Slower by its own interval, but not by enough to rule out chance among all the pairs that this run "
    "compares."
)


def build_read_table(result: Result, workload: Workload, rankings: list[Ranking]) -> Table:
    ranked = [entry for ranking in rankings for entry in ranking.ranked_cases]
    groups = [[_build_row(result, "rates", entry) for entry in ranking.ranked_cases] for ranking in rankings]
    if len(rankings) > 1:
        for rows, ranking in zip(groups, rankings, strict=True):
            rows.insert(
                0, Row.from_mapping({"format": f"{format_spec_heading(ranking.spec)}:"}, is_auxiliary=True)
            )
    cases = [entry.case for entry in ranked if not entry.case.is_limit]
    notes = _describe_inconclusive(ranked) + _list_notes(result, workload, cases)
    above_limit = (case for ranking in rankings for case in find_cases_above_io_limit(ranking))
    notes += text.group_notes((case.format, _ABOVE_LIMIT_NOTE) for case in above_limit)
    notes += text.group_notes((e.case.format, _EXCLUDED_NOTE) for e in ranked if e.outcome == "set aside")
    case = ranked[0].case
    passes = f"passes of {text.pluralize(case.pass_samples, 'sample')}, batches of {case.batch_size:,}"
    title = f"Read {format_workload(workload)}: {passes}"
    # A buffered throughput depends on shuffle quality, so that column is never dropped.
    droppable = ("open", "MB/s", "CPU", "start-up", *(["shuffle"] if workload.access == "shuffled" else []))
    table = Table.from_rows(
        title, groups, notes, workload=workload, droppable_columns=droppable, largest_first=True
    )
    if not all(entry.rate.is_interval for entry in ranked):
        table.headers[:] = ["range" if header == "95% interval" else header for header in table.headers]
    return table


def build_detail_tables(result: Result, dataset: DatasetRecord, ranked: list[RankedCase]) -> dict[str, Table]:
    """Return the non-empty detail tables of `ranked`, the cases of one workload, by `Metric.table`."""
    titles = {
        "traffic": f"Remote traffic for an epoch of {text.pluralize(dataset.samples, 'sample')}",
        "workers": "Each worker",
        "stages": "Time by stage",
    }
    p99_notes = text.group_notes(
        (entry.case.format, _FEW_BATCHES_NOTE)
        for entry in ranked
        if any(trial.batch_p99_seconds is not None for trial in entry.case.trials)
        and median(trial.batches for trial in entry.case.trials) < _MIN_BATCHES_FOR_P99
    )
    tables = {}
    for name, title in titles.items():
        if rows := [row for entry in ranked if any((row := _build_row(result, name, entry)).cells[1:])]:
            workload, notes = ranked[0].case.workload, p99_notes if name == "workers" else []
            full_title = f"{title}, {format_workload(workload)}"
            tables[name] = Table.from_rows(full_title, [rows], notes, workload=workload)
    return tables


def describe_oversubscription(result: Result, host_count: int) -> str:
    cores = f"{count_cores_per_host(result, host_count):g}{' a host' if result.hosts else ''}"
    return f"More workers than cores ({cores}), so they were time-sliced."


def _build_row(result: Result, table: str, entry: RankedCase) -> Row:
    cells = {"format": format_label(result, entry.case), **build_metric_cells(CASE_METRICS, table, entry)}
    emphasis = table == "rates" and (entry.is_selected or entry.outcome in ("fastest", "tie"))
    return Row.from_mapping(cells, emphasis=emphasis, is_auxiliary=not entry.case.has_store)


def _describe_inconclusive(ranked: list[RankedCase]) -> list[str]:
    if not (inconclusive := [e for e in ranked if e.outcome == "too close to call" and not e.is_leader]):
        return []
    gaps = ", ".join(
        f"{text.format_factor(1 + e.max_possible_gap)} for {e.case.format}" for e in inconclusive
    )
    slower = [entry for entry in inconclusive if entry.ratio and entry.ratio.high < 1 / MIN_SPEEDUP]
    return [
        f"Too close to call: noise could hide a gap to the best of {gaps}.",
        *text.group_notes((entry.case.format, _NOT_SIGNIFICANT_NOTE) for entry in slower),
    ]


def _list_notes(result: Result, workload: Workload, cases: list[ReadRecord]) -> list[str]:
    oversubscribed = is_oversubscribed(result, workload)
    notes = [describe_oversubscription(result, workload.hosts)] if oversubscribed else []
    if buffer_sizes := sorted({case.buffer_samples for case in cases if case.buffer_samples}):
        sizes = text.join_names(f"{samples:,}" for samples in buffer_sizes)
        notes.append(f"Each worker had a shuffle buffer of {sizes} samples.")
    notes += text.group_notes(
        (c.format, note) for c in cases for note in list_record_notes(c, oversubscribed)
    )
    if workload.deliver == "tensor":
        notes += text.group_notes(
            (case.format, _describe_loss(step, on_delivery=step in list_delivery_losses(result, case)))
            for case in cases
            for step in case.lossy
        )
    return notes


def _describe_loss(step: str, on_delivery: bool) -> str:
    capitalized = step[:1].upper() + step[1:]
    return f"{capitalized} on delivery, not in the store." if on_delivery else f"Lossy, {step}."
