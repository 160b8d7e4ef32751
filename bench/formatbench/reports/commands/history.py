"""The steps of a history, as sections and as a directory of plots."""

from pathlib import Path

from formatbench.regression.history import History, Series, Step
from formatbench.reports.png.history import render_history_pages
from formatbench.reports.render.markdown import render_markdown_sections
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.wording.text import format_signed_percent, group_notes, pluralize
from formatbench.storage.sync import write_atomically


def build_history_sections(history: History) -> list[Section]:
    steps = [(series, step) for series in history.series for step in series.steps]
    steps.sort(key=lambda pair: pair[0].points[pair[1].position].started)
    cases = pluralize(len({series.case for series in history.series}), "case")
    notes = [
        f"{cases} over {pluralize(history.runs, 'run')}. A step is a change of time by at least "
        f"{history.threshold * 100:g}%, or of size, that stands out from the noise and lasts beyond one run.",
        *group_notes((s.case, f"a separate series, with {s.variant}.") for s in history.series if s.variant),
        *history.notes,
    ]
    headers = ["case", "change", "first seen", "commit", "versions that changed"]
    tables = [Table("Steps", headers, "lrlll", [[_build_step_row(*pair) for pair in steps]])] if steps else []
    return [Section(f"History: {pluralize(len(steps), 'step')}", notes, tables)]


def write_history(history: History, directory: Path) -> Path:
    """Write the plots to `directory`, and return the path of the Markdown page that shows them."""
    directory.mkdir(parents=True, exist_ok=True)
    blocks = list(render_markdown_sections(build_history_sections(history)))
    for number, png in enumerate(render_history_pages(history), 1):
        write_atomically(directory / f"history-{number}.png", png)
        blocks.append(f"![Cases over runs, page {number}](history-{number}.png)")
    write_atomically(directory / "history.md", ("\n\n".join(blocks) + "\n").encode())
    return directory / "history.md"


def _build_step_row(series: Series, step: Step) -> Row:
    change = f"{format_signed_percent(step.change)} {'size' if series.unit == 'bytes' else 'time'}"
    commit = (step.commit or "unknown")[:7]
    if step.commit:
        is_same_commit = step.commit == step.commit_before
        commit = f"{commit} (same)" if is_same_commit else f"{(step.commit_before or '')[:7]}..{commit}"
    date = series.points[step.position].started[:10]
    return Row([series.case, change, date, commit, ", ".join(step.versions_changed) or "none"])
