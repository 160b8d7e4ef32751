"""The tables of a search: the throughput, size and fidelity of each confirmed plan."""

from formatbench.analysis.plans import is_chosen, list_plans
from formatbench.analysis.verdict.candidates import Candidate
from formatbench.reports.metrics import STORE_METRICS, build_metric_cells
from formatbench.reports.tables.layout import Cell, Row, Table, make_number_cell
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import list_record_notes
from formatbench.results.schema import Result
from formatbench.results.search import Search

_TITLE = "Confirmed plans, fastest first"


def build_plan_tables(result: Result, search: Search) -> list[Table]:
    plans = list_plans(result)
    speed_rows = [_build_row(result, plan, _build_speed_cells(plan, search.source_bytes)) for plan in plans]
    notes = text.group_notes((plan.name, note) for plan in plans for note in list_record_notes(plan.case))
    finalists = [plan for plan in plans if plan.finalist]
    fidelity_rows = [
        _build_row(result, p, build_metric_cells(STORE_METRICS, "fidelity", p.store)) for p in finalists
    ]
    minimum_note = f"The minimum median PSNR is {search.min_psnr_decibels:g} dB."
    tables = [
        Table.from_rows(
            _TITLE, [speed_rows], notes, droppable_columns=("cache", "interval"), largest_first=True
        ),
        Table.from_rows("Fidelity at the model's input", [fidelity_rows], [minimum_note]),
    ]
    return [table for table in tables if table.headers]


def build_plan_summary(result: Result, search: Search) -> Table | None:
    """Return one table with throughput, size and fidelity, or None if there is no plan."""
    if not (plans := list_plans(result)):
        return None
    rows = [
        _build_row(result, p, _build_speed_cells(p, search.source_bytes) | _build_psnr_cells(p))
        for p in plans
    ]
    table = Table.from_rows(_TITLE, [rows], droppable_columns=("cache", "workers", "size"))
    constant_columns = [k for k in ("workers", "cache") if len({getattr(p.case, k) for p in plans}) == 1]
    return table.drop_columns(["interval", *constant_columns])


def _build_psnr_cells(plan: Candidate) -> dict[str, Cell]:
    fidelity = plan.fidelity if plan.finalist else None
    if fidelity and fidelity.identical:
        return {"PSNR": "same"}
    return {
        "PSNR": make_number_cell(fidelity.psnr_median_decibels if fidelity else None, text.format_decibels)
    }


def _build_row(result: Result, plan: Candidate, metric_cells: dict[str, Cell]) -> Row:
    is_selected = is_chosen(result, plan)
    name = text.add_qualifiers(plan.name, {"chosen": is_selected})
    return Row.from_mapping({"plan": name, **metric_cells}, emphasis=is_selected)


def _build_speed_cells(plan: Candidate, source_bytes: int) -> dict[str, Cell]:
    rate = plan.rate
    interval = f"{text.format_count(rate.low)}–{text.format_count(rate.high)}"
    size_ratio = plan.size_bytes / source_bytes if plan.finalist and source_bytes else None
    return {
        "samples/s": make_number_cell(rate.value, text.format_count),
        "interval": (interval, rate.low) if rate.is_interval else "",
        "gain": make_number_cell(plan.gain.value if plan.gain else None, text.format_factor),
        "size": make_number_cell(plan.size_bytes, text.format_size),
        "vs source": make_number_cell(size_ratio, text.format_size_ratio),
        "workers": make_number_cell(plan.case.workers, str),
        "cache": plan.case.cache,
    }
