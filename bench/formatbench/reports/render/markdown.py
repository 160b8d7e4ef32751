"""The report as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping

from formatbench.reports.metrics import GLOSSARY
from formatbench.reports.tables.layout import Section, Table
from formatbench.reports.tables.run import build_run_sections
from formatbench.reports.wording.limitations import describe_limitations
from formatbench.reports.wording.notes import describe_environment, list_run_notes
from formatbench.reports.wording.text import escape_markdown, to_printable
from formatbench.reports.wording.verdict import format_loader_call, get_verdicts
from formatbench.results.schema import Result
from formatbench.results.verdict import Verdict


def render_markdown_report(result: Result, figures: Mapping[str, str]) -> str:
    """Render the full report of `result`. `figures` maps each image's file name to its description."""
    blocks = ["# formatbench report", *(block for v in get_verdicts(result) for block in _render_verdict(v))]
    notes = [Section("Notes", note_lines, [])] if (note_lines := list_run_notes(result)) else []
    limitations = Section("What this run cannot tell you", list(describe_limitations(result)), [])
    blocks += render_markdown_sections([*build_run_sections(result), *notes, limitations])
    if figures:
        blocks += ["## Figures", *(f"![{description}]({name})" for name, description in figures.items())]
    terms = "\n".join(f"- **{term}** {definition}" for term, definition in GLOSSARY.items())
    blocks += ["## Reading the tables", terms, "## The run", _render_code_block(result.command)]
    return "\n\n".join([*blocks, *_render_bullets(describe_environment(result))]) + "\n"


def render_markdown_sections(parts: Iterable[Section]) -> Iterator[str]:
    """Yield Markdown blocks, to be joined with blank lines."""
    for section in parts:
        yield from (f"## {escape_markdown(section.title)}", *_render_bullets(section.notes))
        for table in section.tables:
            yield f"### {escape_markdown(table.title)}"
            yield "\n".join(_render_table(table))
            yield from _render_bullets(table.notes)


def _render_verdict(verdict: Verdict) -> Iterator[str]:
    headline, *details = verdict.sentences
    yield f"## Verdict for {escape_markdown(verdict.dataset)}"
    yield f"**{escape_markdown(headline)}**"
    yield from _render_bullets(details)
    yield from map(_render_code_block, filter(None, [verdict.command, format_loader_call(verdict)]))


def _render_code_block(command: str) -> str:
    """Return `command` as a fenced block. An indented block after a list would join the last item."""
    line = to_printable(command)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", line))])
    return f"{fence}\n{line}\n{fence}"


def _render_bullets(notes: list[str]) -> list[str]:
    return ["\n".join(f"- {escape_markdown(note)}" for note in notes)] if notes else []


def _render_table(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(map(escape_markdown, table.headers))} |"
    yield "|" + "".join("---|" if alignment == "l" else "--:|" for alignment in table.alignment)
    for rows in table.groups:
        for row in rows:
            delimiter = "**" if row.emphasis else "*" if row.is_auxiliary else ""
            cells = [f"{delimiter}{escape_markdown(cell)}{delimiter}" if cell else "" for cell in row.cells]
            yield f"| {' | '.join(cells)} |"
