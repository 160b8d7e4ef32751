"""The one-screen summary of each dataset: its verdict, one table, and its failures and warnings."""

from dataclasses import dataclass, replace

from formatbench.analysis.ranking import RankedCase
from formatbench.analysis.verdict.candidates import get_effective_bytes
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.reports.metrics import CASE_METRICS, STORE_METRICS, build_metric_cells
from formatbench.reports.tables.layout import Cell, Row, Table
from formatbench.reports.tables.plans import build_plan_summary
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import (
    describe_dataset,
    describe_missing_cases,
    format_label,
    format_panel_title,
    list_verified_stores,
)
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results.schema import DatasetRecord, ReadRecord, Result, StoreRecord
from formatbench.results.verdict import Verdict

_ORDER_NOTE = "Rows go by how they compared within each round, so a rate may stand above a higher one."


@dataclass(frozen=True)
class Summary:
    title: str
    verdict: Verdict
    table: Table | None
    failures: list[str]
    warnings: list[str]
    """The source's warnings, then the formats that were skipped entirely."""


def build_summaries(result: Result) -> list[Summary]:
    verdicts = {verdict.dataset: verdict for verdict in get_verdicts(result)}
    return [_build_summary(result, d, verdicts[d.name]) for d in result.datasets if d.name in verdicts]


def _build_summary(result: Result, dataset: DatasetRecord, verdict: Verdict) -> Summary:
    stores = [store for store in result.stores if store.dataset == dataset.name]
    reads = [read for read in result.reads if read.dataset == dataset.name]
    timed_stores = {read.store for read in reads if read.trials}

    def describe_status(status: str, cases: list[ReadRecord]) -> list[str]:
        return describe_missing_cases(
            [store for store in stores if store.status == status],
            [case for case in cases if case.status in ("ok", status)],
        )

    return Summary(
        f"Verdict for {dataset.name}: {describe_dataset(dataset)}",
        verdict,
        build_plan_summary(result, result.search)
        if result.search
        else _build_verdict_table(result, dataset, stores),
        describe_status("failed", reads),
        [
            *(f"Warning: {warning}" for warning in dataset.warnings),
            *describe_status("skipped", [r for r in reads if r.has_store and r.store not in timed_stores]),
        ],
    )


def _build_verdict_table(result: Result, dataset: DatasetRecord, stores: list[StoreRecord]) -> Table | None:
    """Return the ranking that the verdict is based on, with each store's size and write time."""
    findings = compute_findings(result, dataset)
    if not findings.pool:
        return None
    deciding_case = (findings.selection.choice if findings.selection else findings.pool[0]).case
    rankings = (ranking.ranked_cases for ranking in findings.rankings[deciding_case.workload])
    ranked = next((cases for cases in rankings if any(entry.case is deciding_case for entry in cases)), [])
    store_by_id = {store.id: store for store in stores}
    displayed = [entry for entry in ranked if not entry.case.is_limit]
    rows = [_build_row(result, dataset, entry, store_by_id.get(entry.case.store)) for entry in displayed]
    ranked_stores = {entry.case.store for entry in ranked}
    for store in list_verified_stores(result, dataset.name):
        if store.id not in ranked_stores:
            outcome = "not read this way" if store.spec == deciding_case.spec else "unranked: other bytes"
            sizes = _build_store_cells(dataset, store)
            cells = {"format": format_label(result, store), **sizes, "outcome": outcome}
            rows.append(Row.from_mapping(cells))
    medians = [entry.rate.value for entry in displayed if entry.case.store in store_by_id]
    notes = [] if medians == sorted(medians, reverse=True) else [_ORDER_NOTE]
    title = f"Read {format_panel_title(result, dataset.name, deciding_case.workload)}"
    table = Table.from_rows(title, [rows], notes)
    if all(entry.rate.is_interval for entry in ranked):
        return table
    return replace(table, headers=["range" if name == "95% interval" else name for name in table.headers])


def _build_row(result: Result, dataset: DatasetRecord, entry: RankedCase, store: StoreRecord | None) -> Row:
    rates = build_metric_cells(CASE_METRICS, "rates", entry)
    cells = {
        "format": format_label(result, entry.case),
        **_build_store_cells(dataset, store),
        **{header: rates[header] for header in ("samples/s", "95% interval", "outcome")},
    }
    return Row.from_mapping(cells, emphasis=entry.is_selected, is_auxiliary=store is None)


def _build_store_cells(dataset: DatasetRecord, store: StoreRecord | None) -> dict[str, Cell]:
    """Return the size and write time of `store`. The size is the one that the verdict compares."""
    if not (store and store.verified):
        return {"size": "", "write": ""}
    size_bytes = get_effective_bytes(dataset, store)
    prefix = "" if size_bytes == store.bytes else "on disk "
    return {
        "size": (prefix + text.format_size(size_bytes), size_bytes),
        "write": build_metric_cells(STORE_METRICS, "size", store)["write"],
    }
