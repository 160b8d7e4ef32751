"""The report as CSV: a row for each store, case and trial, and for each worker where there were several."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from formatbench.analysis.ranking import list_ranked_cases
from formatbench.analysis.scaling import build_scaling_curves
from formatbench.analysis.stages import STAGES
from formatbench.errors import InputError
from formatbench.reports.metrics import CASE_METRICS, STORE_METRICS
from formatbench.reports.wording.text import escape_csv_cell
from formatbench.results.schema import ReadRecord, Result, StoreRecord, Traffic, Trial, Worker

_CASE_COLUMNS = ("dataset", "format", "form", "access", "cache", "deliver", "workers", "hosts", "batch_size")
_STORE_COLUMNS = (
    "dataset",
    "format",
    "form",
    "status",
    "reason",
    "verified",
    "flipped_byte",
    "cut_file",
    "lossy",
)
# These columns come last, so that the indices of the others are stable across releases.
_DRIVER_COLUMNS = ("through", "driver")
_TEXT_COLUMNS = ("reason", "outcome", "flipped_byte", "cut_file")
_TRIAL_COLUMNS = [name for name in Trial.__struct_fields__ if name not in ("stages", "traffic", "workers")]


def render_csv_files(result: Result) -> dict[str, str]:
    """Return the text of each CSV file, by file name."""
    return {f"{name}.csv": _format_csv(*table) for name, table in _build_tables(result).items()}


def build_data_frame(result: Result, name: str) -> pd.DataFrame:
    """Return the table `name` with numeric dtypes. `reads` also has the store metrics and the plan name."""
    tables = _build_tables(result)
    if name not in tables:
        raise InputError(f"There is no table '{name}'. Choose from: {', '.join(tables)}.")
    header, rows = tables[name]
    if name == "reads":
        store_columns = [metric.key for metric in STORE_METRICS if metric.key]
        stores = {store.id: row for store, row in zip(result.stores, tables["stores"][1], strict=True)}
        rows = [stores.get(read.store, {}) | row for read, row in zip(result.reads, rows, strict=True)]
        header = [*header, *store_columns]
    records = [dict(zip(row, _flatten_cells(row), strict=True)) for row in rows]
    frame = pd.DataFrame(records, columns=list(header))
    if name == "reads" and result.search:
        plans = {finalist.store: finalist.name for finalist in result.search.finalists}
        frame.insert(0, "plan", [plans.get(read.store, read.format) for read in result.reads])
    # An unmeasured metric would otherwise be an object column of None, on which arithmetic fails.
    empty_columns = [name for name in frame if frame[name].isna().all() and name not in _TEXT_COLUMNS]
    return frame.astype(dict.fromkeys(empty_columns, float))


def _build_tables(result: Result) -> dict[str, tuple[Iterable[str], Iterable[dict[str, Any]]]]:
    """Return each table's header and rows. A row builder called without arguments gives the header."""
    ranked = {id(entry.case): entry for d in result.datasets for entry in list_ranked_cases(result, d.name)}
    curves = (curve for dataset in result.datasets for curve in build_scaling_curves(result, dataset.name))
    points = {id(point.case): point for curve in curves for point in curve.points}

    def build_store_row(store: StoreRecord | None = None) -> dict[str, Any]:
        verified = store if store and store.verified else None
        metrics = {m.key: verified and m.getter(verified) for m in STORE_METRICS if m.key}
        return _get_fields(store, _STORE_COLUMNS) | metrics

    def build_read_row(read: ReadRecord | None = None) -> dict[str, Any]:
        entry, point = ranked.get(id(read)), points.get(id(read))
        return {
            **_get_fields(read, (*_CASE_COLUMNS, "status", "reason", "lossy")),
            "rounds": read and len(read.trials),
            **{metric.key: entry and metric.getter(entry) for metric in CASE_METRICS if metric.key},
            **_get_fields(read, ("buffer_samples", "copy_first")),
            "void_trials": read and len(read.void_trials),
            "scaling_efficiency": point and point.efficiency and point.efficiency.value,
            "more_workers_than_cores": point and point.is_oversubscribed,
            **_get_fields(read, _DRIVER_COLUMNS),
        }

    def build_trial_row(read: ReadRecord | None = None, trial: Trial | None = None) -> dict[str, Any]:
        return {
            **_get_fields(read, (*_CASE_COLUMNS, "status", "lossy")),
            **_get_fields(trial, _TRIAL_COLUMNS),
            **_get_fields(trial and trial.stages, STAGES, "{}_seconds"),
            **_get_fields(trial and trial.traffic, Traffic.__struct_fields__, "remote_{}"),
            **_get_fields(read, _DRIVER_COLUMNS),
        }

    def build_worker_row(
        read: ReadRecord | None = None, trial: Trial | None = None, worker: Worker | None = None
    ) -> dict[str, Any]:
        case_fields = _get_fields(read, _CASE_COLUMNS)
        return case_fields | _get_fields(trial, ["round"]) | _get_fields(worker, Worker.__struct_fields__)

    trials = [(read, trial) for read in result.reads for trial in read.trials]
    worker_rows = (build_worker_row(*pair, worker) for pair in trials for worker in pair[1].workers)
    return {
        "stores": (build_store_row(), map(build_store_row, result.stores)),
        "reads": (build_read_row(), map(build_read_row, result.reads)),
        "trials": (build_trial_row(), (build_trial_row(*pair) for pair in trials)),
        "workers": (build_worker_row(), worker_rows),
    }


def _get_fields(record: object, names: Iterable[str], column_template: str = "{}") -> dict[str, Any]:
    return {column_template.format(name): None if record is None else getattr(record, name) for name in names}


def _flatten_cells(row: dict[str, Any]) -> list[Any]:
    return ["; ".join(cell) if isinstance(cell, tuple) else cell for cell in row.values()]


def _format_csv(header: Iterable[str], rows: Iterable[dict[str, Any]]) -> str:
    escaped_rows = [
        [escape_csv_cell(c) if isinstance(c, str) else c for c in _flatten_cells(r)] for r in rows
    ]
    # With dtype=object, an integer column with missing values is not converted to floats.
    frame = pd.DataFrame(escaped_rows, columns=list(header), dtype=object)
    return str(frame.to_csv(index=False, lineterminator="\n"))
