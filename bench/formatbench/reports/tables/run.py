"""The tables of a run."""

from dataclasses import replace
from statistics import median

from formatbench.analysis.verdict.findings import compute_findings
from formatbench.reports.metrics import STORE_METRICS, build_metric_cells
from formatbench.reports.tables.layout import Row, Section, Table, make_number_cell
from formatbench.reports.tables.plans import build_plan_tables
from formatbench.reports.tables.reads import build_detail_tables, build_read_table
from formatbench.reports.tables.scaling import build_scaling_tables
from formatbench.reports.tables.size_breakdown import build_breakdown_table
from formatbench.reports.wording.notes import (
    describe_dataset,
    describe_missing_in_dataset,
    format_label,
    list_verified_stores,
)
from formatbench.reports.wording.text import format_duration, format_size, format_size_ratio, group_notes
from formatbench.results.schema import DatasetRecord, Result, StoreRecord

_MAX_HEADER_LENGTH = 12


def build_run_sections(result: Result) -> list[Section]:
    return [_build_dataset_section(result, dataset) for dataset in result.datasets]


def _build_dataset_section(result: Result, dataset: DatasetRecord) -> Section:
    tables = build_plan_tables(result, result.search) if result.search else _build_run_tables(result, dataset)
    notes = [*dataset.notes, *dataset.warnings, *describe_missing_in_dataset(result, dataset.name)]
    return Section(f"{dataset.name}: {describe_dataset(dataset)}", notes, tables)


def _build_run_tables(result: Result, dataset: DatasetRecord) -> list[Table]:
    verified_stores = list_verified_stores(result, dataset.name)
    tables = [_build_size_table(result, verified_stores)] if verified_stores else []
    if breakdown := build_breakdown_table(result, dataset.name):
        tables.append(replace(breakdown, report_only=True))
    if verified_stores and dataset.population and dataset.population > dataset.samples:
        tables.append(_build_projection_table(result, verified_stores, dataset.samples, dataset.population))
    tables += _build_read_tables(result, dataset)
    if corrupted := [store for store in verified_stores if store.flipped_byte]:
        tables.append(_build_corruption_table(corrupted))
    return tables


def _build_read_tables(result: Result, dataset: DatasetRecord) -> list[Table]:
    """Return the read tables. The terminal shows only the verdict's worker count and its scaling table."""
    findings = compute_findings(result, dataset)
    deciding_workloads = {entry.case.workload for entry in findings.pool}
    reader_counts = {(workload.workers, workload.hosts) for workload in deciding_workloads}
    tables = []
    for workload, rankings in findings.rankings.items():
        rate_table = build_read_table(result, workload, rankings)
        report_only = (workload.workers, workload.hosts) not in reader_counts
        tables.append(replace(rate_table, report_only=report_only))
        ranked = [entry for ranking in rankings for entry in ranking.ranked_cases if not entry.case.is_limit]
        for name, table in build_detail_tables(result, dataset, ranked).items():
            # With a step time, accelerator utilization is relevant enough for the terminal.
            is_relevant = name == "traffic" or (name == "workers" and result.request.step_seconds)
            tables.append(replace(table, report_only=not (is_relevant and workload in deciding_workloads)))
    return tables + build_scaling_tables(findings, deciding_workloads)


def _build_size_table(result: Result, stores: list[StoreRecord]) -> Table:
    # The reference is `raw`, which has almost no overhead, or else the smallest lossless store.
    base = min(stores, key=lambda store: (store.format != "raw", bool(store.lossy), store.bytes))
    name, rows = base.format if len(base.format) <= _MAX_HEADER_LENGTH else "smallest", []
    for store in stores:
        cells = {"format": format_label(result, store), "form": store.form or "", "size": ""}
        ratio = {f"vs {name}": make_number_cell(store.bytes / base.bytes, format_size_ratio)}
        rows.append(Row.from_mapping({**cells, **ratio, **build_metric_cells(STORE_METRICS, "size", store)}))
    loss_notes = group_notes((store.format, f"Lossy, {step}.") for store in stores for step in store.lossy)
    end_event = "the end of the upload" if result.machine.remote else "the sync"
    title = f"Size, and write time up to {end_event} (encoding and resizing are not timed)"
    table = Table.from_rows(title, [rows], loss_notes)
    return table.drop_columns(["on disk"]) if result.machine.remote else table


def _build_corruption_table(stores: list[StoreRecord]) -> Table:
    headers = ["format", "one image byte flipped", "its file cut in half"]
    rows = [Row([store.format, store.flipped_byte or "", store.cut_file or ""]) for store in stores]
    note = (
        "One try of each, read as stored. Noticed means that the reader raised an error, and wrong data that "
        "it did not; an image decoder may still object later. This tests the format alone: "
        "formatbench.open and Loader also verify checksums."
    )
    return Table("Reading after corruption", headers, "lll", [rows], [note], report_only=True)


def _build_projection_table(
    result: Result, stores: list[StoreRecord], sample_count: int, population: int
) -> Table:
    scale, rows = population / sample_count, []
    for store in stores:
        allocated_bytes = None if result.machine.remote else store.allocated_bytes * scale
        cells = {
            "format": format_label(result, store),
            "projected size": make_number_cell(store.bytes * scale, format_size),
            "projected on disk": make_number_cell(allocated_bytes, format_size),
            "projected write": make_number_cell(median(store.write_seconds) * scale, format_duration),
        }
        rows.append(Row.from_mapping(cells))
    note = (
        f"Projected in proportion from {sample_count:,} samples, not measured. Fixed costs are scaled up "
        "too, padding may grow, and a disk may not hold its speed through a long write."
    )
    return Table.from_rows(f"Projection to all {population:,} samples", [rows], [note])
