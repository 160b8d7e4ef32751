"""The HTML representation of a result in a notebook: each verdict with its table, then the main figure."""

import base64
from collections.abc import Iterator

from markupsafe import Markup

from formatbench.reports.charts.catalog import get_chart_entries
from formatbench.reports.png.charts import draw_chart
from formatbench.reports.png.style import encode_png, use_figure_style
from formatbench.reports.tables.layout import Table
from formatbench.reports.tables.summary import build_summaries
from formatbench.reports.wording.notes import list_caveats
from formatbench.reports.wording.text import to_printable
from formatbench.reports.wording.verdict import format_loader_call
from formatbench.results.schema import Result


def render_notebook_html(result: Result, footer: str) -> str:
    """Render `result`, then `footer`, without scripts or style sheets, which notebooks strip."""
    # Without these classes, a name with two dollar signs would be set as mathematics.
    body = Markup().join([*_iter_blocks(result), _render_tag("p", footer)])
    return Markup('<div class="tex2jax_ignore mathjax_ignore">{}</div>').format(body)


def _iter_blocks(result: Result) -> Iterator[Markup]:
    for summary in build_summaries(result):
        verdict = summary.verdict
        yield _render_tag("h4", summary.title)
        yield Markup("<p>{}</p>").format(_render_tag("strong", verdict.sentences[0]))
        yield _render_list([*verdict.sentences[1:], *summary.failures, *summary.warnings])
        if summary.table:
            yield from (_render_table(summary.table), _render_list(summary.table.notes))
        yield from (
            _render_tag("pre", line) for line in (verdict.command, format_loader_call(verdict)) if line
        )
    yield _render_list(list_caveats(result))
    if (chart := get_chart_entries(result)[0].build(result)).panels:
        with use_figure_style():
            png = base64.b64encode(encode_png(draw_chart(chart))).decode()
        yield Markup('<img alt="{}" style="max-width: 100%" src="data:image/png;base64,{}">').format(
            chart.title, png
        )


def _render_tag(name: str, content: str) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(name, to_printable(content))


def _render_list(lines: list[str]) -> Markup:
    return Markup("<ul>{}</ul>").format(Markup().join(_render_tag("li", line) for line in lines))


def _render_table(table: Table) -> Markup:
    rows = [("th", table.headers), *(("td", row.cells) for group in table.groups for row in group)]
    lines = (Markup().join(_render_tag(tag, cell) for cell in cells) for tag, cells in rows)
    body = Markup().join(Markup("<tr>{}</tr>").format(line) for line in lines)
    return Markup("<table>{}{}</table>").format(_render_tag("caption", table.title), body)
