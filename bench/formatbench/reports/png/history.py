"""A panel for each case over its runs, with its steps marked."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from matplotlib.axes import Axes

from formatbench.regression.history import History, Series
from formatbench.reports.charts.model import LIMIT_COLOR, LINE_COLOR
from formatbench.reports.png.style import create_panel_grid, encode_png, use_figure_style, wrap_label
from formatbench.reports.wording.text import format_tick, to_printable

_PANELS_PER_PAGE = 12
_MAX_TICK_COUNT = 8
_POINT_COLOR = "#0072B2"
_REGRESSION_COLOR = "#D55E00"
_IMPROVEMENT_COLOR = "#009E73"
_CAPTION = (
    "A point is a run, named by its commit and day. The line is the median between steps. "
    "Grey cases are controls, which show the machine."
)


def render_history_pages(history: History) -> Iterator[bytes]:
    """Yield PNG pages, with the cases that have steps first. A constant size has no panel."""
    plotted_series = [s for s in history.series if s.unit != "bytes" or len({p.value for p in s.points}) > 1]
    plotted_series.sort(key=lambda series: (not series.steps, series.control))
    for start in range(0, len(plotted_series), _PANELS_PER_PAGE):
        page = plotted_series[start : start + _PANELS_PER_PAGE]
        with use_figure_style():
            figure, grid = create_panel_grid("Cases over runs", _CAPTION, len(page), 2.5)
            for axes, series in zip(grid, page, strict=True):
                _draw_series(axes, series)
            png = encode_png(figure)
        yield png


def _draw_series(axes: Axes, series: Series) -> None:
    values = [point.value for point in series.points]
    if series.unit == "sample":
        values, label = [1 / value for value in values], "samples/s"
    elif series.unit == "bytes":
        label = "bytes"
    else:
        values, label = [1000 * value for value in values], f"ms a {to_printable(series.unit)}"
    axes.plot(values, "o", markersize=4, color=LIMIT_COLOR if series.control else _POINT_COLOR)
    for start, stop in pairwise([0, *(step.position for step in series.steps), len(values)]):
        axes.hlines(median(values[start:stop]), start - 0.5, stop - 0.5, color=LINE_COLOR, linewidth=0.8)
    for step_index, step in enumerate(series.steps):
        color = _REGRESSION_COLOR if step.change > 0 else _IMPROVEMENT_COLOR
        on_right = step.position < len(values) * 0.6
        change_text = f"{step.change:+.1%} {'size' if series.unit == 'bytes' else 'time'}"
        lines = [f"{change_text} at {to_printable(step.commit[:7])}" if step.commit else change_text]
        lines += [wrap_label(", ".join(step.versions_changed))] if step.versions_changed else []
        axes.axvline(step.position - 0.5, color=color, linewidth=1)
        axes.annotate(
            "\n".join(lines),
            (step.position - 0.5, 0.03 if step_index % 2 else 0.98),
            xycoords=("data", "axes fraction"),
            xytext=(4 if on_right else -4, 0),
            textcoords="offset points",
            ha="left" if on_right else "right",
            va="bottom" if step_index % 2 else "top",
            fontsize=8,
            color=color,
        )
    ticks = range(0, len(values), -(-len(values) // _MAX_TICK_COUNT))
    points = (series.points[index] for index in ticks)
    names = (f"{to_printable((p.commit or '')[:7])}\n{p.started[5:10]}" for p in points)
    axes.set_xticks(list(ticks), list(names), fontsize=8)
    axes.set(xlim=(-0.5, len(values) - 0.5), ylim=(0, max(values) * 1.35), ylabel=label)
    axes.yaxis.set_major_formatter(lambda value, _: format_tick(value))
    axes.grid(axis="y")
    axes.set_title(wrap_label(series.case + (f" ({series.variant})" if series.variant else ""), 62))
