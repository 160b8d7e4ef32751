"""The tables and the chart of the side-by-side report."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from formatbench.analysis.ranking import list_measured_cases
from formatbench.images.spec import ImageSpec
from formatbench.reports.charts.model import LIMIT_COLOR, PALETTE, Bar, BarGroup, Chart, Panel
from formatbench.reports.charts.reads import NO_READS, RATE_UNIT, build_throughput_bar
from formatbench.reports.render.terminal import WIDTH
from formatbench.reports.side_by_side.matching import (
    LETTERS,
    LabeledRun,
    MatchedCase,
    list_comparison_warnings,
    list_dataset_names,
    match_reads,
    match_stores,
)
from formatbench.reports.tables.layout import Cell, Row, Section, Table, make_number_cell
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import (
    count_completed_rounds,
    describe_missing_in_dataset,
    format_panel_title,
    format_spec_heading,
)
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results.schema import ReadRecord, Result, StoreRecord, Workload

UNPAIRED_NOTES = [
    "The runs were not interleaved, so a ratio is one median over another, and is not paired by round. Its "
    "range spans the two 95% intervals, and is left out below six rounds or writes.",
    "That range holds the noise within each run, but not the drift between runs. A ratio can show a large "
    "difference, or a change of order. It cannot show a small one, nor which of the things that differ "
    "caused it. To see the drift, set two runs of one machine side by side.",
]


def iter_side_by_side_sections(sides: Sequence[LabeledRun]) -> Iterator[Section]:
    """Yield every section of the comparison, for the terminal and Markdown."""
    for side in sides:
        for verdict in get_verdicts(side.result):
            notes = [*verdict.sentences, *filter(None, [verdict.command])]
            yield Section(f"Verdict of {side.name} on {verdict.dataset}", notes, [])
    if messages := list_comparison_warnings(sides):
        yield Section("Warnings", messages, [])
    commands = [f"{side.name}: {side.result.command}" for side in sides]
    yield Section("The runs", commands, [build_differences_table(sides)])
    yield from build_dataset_sections(sides)
    yield Section("What the ratios can and cannot show", UNPAIRED_NOTES, [])


def build_differences_table(sides: Sequence[LabeledRun]) -> Table:
    all_properties = [_collect_run_properties(side.result) for side in sides]
    names = dict.fromkeys(name for properties in all_properties for name in properties)
    values = {name: [properties.get(name, "none") for properties in all_properties] for name in names}
    rows = [Row([name, *run_values]) for name, run_values in values.items() if len(set(run_values)) > 1]
    common = [f"{name} {run_values[0]}" for name, run_values in values.items() if len(set(run_values)) == 1]
    headers = ["what differs", *(side.letter for side in sides)]
    rows.insert(0, Row(["file", *(side.file for side in sides)]))
    notes = [f"The same in all: {'; '.join(common)}."] if common else []
    if sum(max(map(len, c)) + 2 for c in zip(headers, *(row.cells for row in rows), strict=True)) > WIDTH:
        headers = ["what differs", "run", "value"]
        rows = [
            Row([row.cells[0], side.letter, value])
            for row in rows
            for side, value in zip(sides, row.cells[1:], strict=True)
        ]
    return Table("What differs between the runs", headers, "l" * len(headers), [rows], notes)


def build_dataset_sections(sides: Sequence[LabeledRun]) -> list[Section]:
    return [_build_dataset_section(sides, name) for name in list_dataset_names(sides)]


def build_comparison_chart(sides: Sequence[LabeledRun]) -> Chart[Panel]:
    panels = []
    for name in list_dataset_names(sides):
        for workload, specs in match_reads(sides, name).items():
            groups = []
            for spec, matches in specs.items():
                bars = [bar for match in matches for bar in _iter_bars(sides, match)]
                groups.append(BarGroup(bars, format_spec_heading(spec)))
            panels.append(Panel(name, _format_title(sides, name, workload), RATE_UNIT, groups, (workload,)))
    caption = (
        "A dot is a trial, a bar their median, and a line its 95% interval. Ratios are to A. Grey is the raw "
        "I/O limit, drawn as an arrow where it runs off the scale."
    )
    return Chart("Read throughput (longer is better)", caption, panels, NO_READS)


def _iter_bars(sides: Sequence[LabeledRun], match: MatchedCase) -> Iterator[Bar]:
    for index, (side, entry) in enumerate(zip(sides, match.entries, strict=True)):
        if entry and isinstance(entry.record, ReadRecord):
            ratio = match.compute_ratio(index) if index else None
            remark = f"{text.format_ratio(ratio.value)}×" if ratio else _get_mismatch_kind(match, index)
            color = LIMIT_COLOR if match.is_limit else PALETTE[index]
            yield build_throughput_bar(entry.record, entry.estimate, match.label, color, side.letter, remark)
        else:
            yield Bar(match.label, "not measured", [], side.letter)


def _build_dataset_section(sides: Sequence[LabeledRun], name: str) -> Section:
    other_indices = range(1, len(sides))
    # More runs than this in one table would not fit a terminal.
    index_groups = [[0, *other_indices[start : start + 2]] for start in range(0, len(other_indices), 2)]
    tables = []
    for workload, specs in match_reads(sides, name).items():
        title = f"Read {_format_title(sides, name, workload)}. Above 1 is faster than A"
        tables += [_build_table(title, indices, specs, workload) for indices in index_groups]
    if stores := match_stores(sides, name):
        title = "Write time. Above 1 is slower than A"
        tables += [_build_table(title, indices, {None: stores}) for indices in index_groups]
        has_remote = any(side.result.machine.remote for side in sides)
        title = "Size, on disk or as objects" if has_remote else "Size on disk"
        headers = ["format", *(side.letter for side in sides)]
        rows = [Row.from_cells([match.label, *_iter_size_cells(match)]) for match in stores]
        tables.append(Table(title, headers, "l" + "r" * len(sides), [rows]))
    notes = [
        text.add_prefix(f"In {side.letter}, ", n)
        for side in sides
        for n in describe_missing_in_dataset(side.result, name)
    ]
    return Section(name, notes, [table.drop_empty_columns() for table in tables])


def _format_title(sides: Sequence[LabeledRun], dataset: str, workload: Workload) -> str:
    title = max((format_panel_title(side.result, dataset, workload) for side in sides), key=len)
    unknown = replace(workload, cache="unknown")
    remote = [
        side.letter
        for side in sides
        if workload != unknown
        and any(case.workload == unknown for case in list_measured_cases(side.result, dataset))
    ]
    return text.add_qualifiers(title, {f"in {', '.join(remote)} remote, with the cache unknown": remote})


def _build_table(
    title: str,
    run_indices: list[int],
    specs: dict[ImageSpec | None, list[MatchedCase]],
    workload: Workload | None = None,
) -> Table:
    """Tabulate the runs at `run_indices`: their throughputs or, if `workload` is None, their write times."""
    unit, formatter = (" samples/s", text.format_count) if workload else ("", text.format_duration)
    ratios = (header for index in run_indices[1:] for header in (f"{LETTERS[index]} / A", "range"))
    headers = ["format", *(LETTERS[index] + unit for index in run_indices), *ratios]
    groups = []
    for spec, matches in specs.items():
        heading = Row([f"{format_spec_heading(spec)}:", *[""] * (len(headers) - 1)], is_auxiliary=True)
        rows = [
            Row.from_cells(_iter_cells(m, run_indices, formatter), is_auxiliary=m.is_limit) for m in matches
        ]
        groups.append([heading, *rows] if len(specs) > 1 else rows)
    alignment = "l" + "r" * (len(headers) - 1)
    return Table(title, headers, alignment, groups, workload=workload, largest_first=bool(workload))


def _iter_cells(match: MatchedCase, indices: list[int], formatter: Callable[[float], str]) -> Iterator[Cell]:
    yield match.label
    for entry in (match.entries[index] for index in indices):
        yield (formatter(entry.estimate.value), entry.estimate.value) if entry else ""
    for index in indices[1:]:
        ratio = match.compute_ratio(index)
        yield (
            (f"{text.format_ratio(ratio.value)}×", ratio.value) if ratio else _get_mismatch_kind(match, index)
        )
        if ratio and ratio.is_interval:
            yield f"{text.format_ratio(ratio.low)}–{text.format_ratio(ratio.high)}", ratio.low
        else:
            yield ""


def _iter_size_cells(match: MatchedCase) -> Iterator[Cell]:
    for entry in match.entries:
        store = entry.record if entry else None
        size_bytes = store.allocated_bytes if isinstance(store, StoreRecord) else None
        yield make_number_cell(size_bytes, text.format_size)


def _get_mismatch_kind(match: MatchedCase, index: int) -> str:
    return (match.describe_mismatch(index) or "").partition(":")[0]


def _collect_run_properties(result: Result) -> dict[str, str]:
    machine, step_seconds = result.machine, result.request.step_seconds
    return {
        "processor": machine.processor,
        "cores": str(machine.cores),
        "memory": text.format_size(machine.memory_bytes),
        "system": machine.system,
        "storage": f"remote ({machine.remote})" if machine.remote else machine.filesystem,
        **({} if machine.remote else {"device": machine.device}),
        **({"hosts": str(len(result.hosts))} if result.hosts else {}),
        **({"step time": text.format_duration(step_seconds)} if step_seconds else {}),
        "rounds": str(max((count_completed_rounds(result, d.name) for d in result.datasets), default=0)),
        "started": result.started,
        **({"commit": result.commit[:12]} if result.commit else {}),
        **result.versions,
    }
