"""Sections and tables for a terminal of 100 columns."""

import io
import shlex
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.tables.run import build_run_sections
from formatbench.reports.tables.summary import Summary, build_summaries
from formatbench.reports.wording.notes import list_caveats, list_run_notes
from formatbench.reports.wording.text import Failure, pluralize, to_printable
from formatbench.reports.wording.verdict import format_loader_call, get_verdicts
from formatbench.results.schema import Result
from formatbench.results.verdict import Verdict

WIDTH = 100
SCREEN_LINES = 40
VERBOSE_HINT = "--verbose prints every table and note. The report has them too."
# The --verbose hint and the paths of the result and the report, with their blank lines.
_FOOTER_LINES = 5
# The five classic formats and the baseline.
_MIN_ROW_COUNT = 6
_PRIORITY_NOTE_COUNT = 3

_RULE_UNDER_HEADER = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def render_plain_text(renderables: Iterable[RenderableType]) -> str:
    """Render `renderables` as text without color, the same in a terminal, a pipe or a notebook."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=WIDTH, highlight=False, color_system=None, force_jupyter=False)
    for renderable in renderables:
        console.print(renderable)
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def render_result(
    result: Result, verbose: bool = False, footer: str = VERBOSE_HINT
) -> Iterator[RenderableType]:
    if verbose:
        yield from _render_verbose(result)
        return
    notes = list(_render_notes(list_caveats(result)))
    for summary in build_summaries(result):
        max_lines = SCREEN_LINES - _FOOTER_LINES - render_plain_text(notes).count("\n")
        yield from _fit_to_screen(summary, max_lines)
    yield Text()
    yield from notes
    yield Text(to_printable(footer), style="dim")


def _fit_to_screen(summary: Summary, max_lines: int) -> list[RenderableType]:
    """Drop the slowest rows, then the last notes, until `summary` fits `max_lines`. Omissions are counted."""
    headline, *details = summary.verdict.sentences
    # Failures and source warnings rank high, so that they are dropped last.
    problems = [*summary.failures, *summary.warnings]
    cutoff = _PRIORITY_NOTE_COUNT
    ranked_notes = [*details[:cutoff], *problems[:cutoff], *details[cutoff:], *problems[cutoff:]]
    row_count, note_count = len(summary.table.groups[0]) if summary.table else 0, len(ranked_notes)
    while True:
        visible_notes = [note for note in (*details, *problems) if note in ranked_notes[:note_count]]
        if omitted_count := len(ranked_notes) - note_count:
            visible_notes.append(f"{pluralize(omitted_count, 'more note')} did not fit.")
        screen = [*_render_heading(summary.title, headline), *_render_notes(visible_notes)]
        if summary.table:
            screen += [Text(f"\n{to_printable(summary.table.title)}", style="bold")]
            screen.append(_render_table(_truncate_table(summary.table, row_count)))
            screen += _render_notes(summary.table.notes)
        screen += _render_commands(summary.verdict)
        if render_plain_text(screen).count("\n") <= max_lines or not note_count:
            return screen
        row_count, note_count = (
            (row_count - 1, note_count) if row_count > _MIN_ROW_COUNT else (row_count, note_count - 1)
        )


def _truncate_table(table: Table, row_count: int) -> Table:
    """Return `table` with `row_count` rows: the selection and the baseline, and then the first others."""
    (rows,) = table.groups
    order = sorted(range(len(rows)), key=lambda index: not (rows[index].emphasis or rows[index].is_auxiliary))
    visible_rows = [rows[index] for index in sorted(order[:row_count])]
    if omitted_count := len(rows) - len(visible_rows):
        cells = [f"and {omitted_count} more", *[""] * (len(table.headers) - 1)]
        visible_rows.append(Row(cells, is_auxiliary=True))
    return replace(table, groups=[visible_rows])


def _render_heading(title: str, headline: str) -> Iterator[RenderableType]:
    yield Text(f"\n{to_printable(title)}", style="bold underline")
    yield Text(to_printable(headline), style="bold")


def _render_commands(verdict: Verdict) -> Iterator[RenderableType]:
    if verdict.command:
        yield Text("\n" + "\\\n".join(_wrap_command(verdict.command)))
    if call := format_loader_call(verdict, WIDTH - 2):
        yield Text(textwrap.indent(call, "  "))


def _render_verbose(result: Result) -> Iterator[RenderableType]:
    for verdict in get_verdicts(result):
        headline, *details = verdict.sentences
        yield from _render_heading(f"Verdict for {verdict.dataset}", headline)
        yield from _render_notes(details)
        yield from _render_commands(verdict)
    all_sections = build_run_sections(result)
    yield from render_sections(
        replace(s, tables=[t for t in s.tables if not t.report_only]) for s in all_sections
    )
    notes = list_run_notes(result)
    if any(table.report_only for section in all_sections for table in section.tables):
        notes.append("A report adds finer tables, and says what this run cannot tell you.")
    if notes:
        yield from render_sections([Section("Notes", notes, [])])


def render_sections(parts: Iterable[Section]) -> Iterator[RenderableType]:
    for section in parts:
        yield Text(f"\n{to_printable(section.title)}", style="bold underline")
        yield from _render_notes(section.notes)
        for table in section.tables:
            yield Text(f"\n{to_printable(table.title)}", style="bold")
            yield _render_table(table)
            yield from _render_notes(table.notes)


def _wrap_command(command: str) -> list[str]:
    """Split `command` into lines to be joined with backslash continuations, so that it can be pasted."""
    lines = ["  "]
    for word in map(to_printable, shlex.split(command)):
        if cell_len(lines[-1] + shlex.quote(word)) > WIDTH - 2:
            lines.append("    ")
        while cell_len(lines[-1] + shlex.quote(word)) > WIDTH - 2:
            # Quoting makes a character at most five wide.
            chunk, word = shlex.quote(word[:16]), word[16:]
            if cell_len(lines[-1] + chunk) > WIDTH - 2:
                lines.append("")
            lines[-1] += chunk
            if cell_len(shlex.quote(word)) <= WIDTH - 2:
                lines.append("")
        lines[-1] += shlex.quote(word) + " "
    return lines


def _render_table(table: Table) -> RichTable:
    for header in table.droppable_columns:
        if _measure_width(table, gap=1) > WIDTH:
            table = table.drop_columns([header])
    # Columns are two spaces apart if the table fits, and otherwise one, before any cell wraps.
    padding = (0, int(_measure_width(table, gap=2) <= WIDTH), 0, 0)
    rich_table = RichTable(
        box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=padding, header_style=""
    )
    for index, (header, alignment) in enumerate(zip(table.headers, table.alignment, strict=True)):
        # Only text columns may wrap, so that a number is never split.
        can_wrap = alignment == "l" and index in (0, len(table.headers) - 1)
        justify: JustifyMethod = "left" if alignment == "l" else "right"
        rich_table.add_column(header, justify=justify, overflow="fold", no_wrap=not can_wrap)
    for rows in table.groups:
        for row in rows:
            style = "bold green" if row.emphasis else "dim" if row.is_auxiliary else ""
            rich_table.add_row(*(Text(to_printable(cell)) for cell in row.cells), style=style)
    return rich_table


def _measure_width(table: Table, gap: int) -> int:
    lines = [table.headers, *(row.cells for rows in table.groups for row in rows)]
    return sum(max(map(len, column)) + gap for column in zip(*lines, strict=True)) - gap


def _render_notes(notes: list[str]) -> Iterator[RenderableType]:
    if notes:
        grid = RichTable.grid(padding=(0, 1))
        grid.add_column()
        grid.add_column(overflow="fold")
        for note in notes:
            grid.add_row("-", Text(to_printable(note)), style="red" if isinstance(note, Failure) else "")
        yield grid
