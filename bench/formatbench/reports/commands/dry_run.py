"""The output of `run --dry-run`: the planned stores and cases."""

from formatbench.benchmark.plan import Plan
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import describe_missing_cases, format_workload


def build_dry_run_section(plan: Plan) -> Section:
    store_rows = [
        Row([store.record.format, store.record.form or "", text.format_size(store.estimated_bytes)])
        for store in plan.stores
        if store.format
    ]
    store_rows += [
        Row(["prepared source", str(spec).removeprefix("form="), text.format_size(size)], is_auxiliary=True)
        for spec, size in plan.prepared_bytes.items()
    ]
    cases: dict[str, list[str]] = {}
    for read in plan.reads:
        if read.status == "ok":
            cases.setdefault(format_workload(read.workload), []).append(read.format)
    rows = [Row([workload, ", ".join(formats)]) for workload, formats in cases.items()]
    title = f"Stores: about {text.format_size(plan.disk_bytes)} of disk"
    tables = [
        Table(title, ["format", "form", "about"], "llr", [store_rows]),
        Table(f"Cases, in batches of {plan.reads[0].batch_size:,}", ["workload", "formats"], "ll", [rows]),
    ]
    notes = describe_missing_cases((store.record for store in plan.stores), plan.reads)
    return Section(f"{plan.dataset}: {text.pluralize(plan.sample_count, 'sample')}", notes, tables)
