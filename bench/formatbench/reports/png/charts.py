"""Draw a `Chart` as a Matplotlib figure."""

from itertools import groupby, pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from formatbench.reports.charts.model import (
    BAR_OPACITY,
    FRONT_COLOR,
    LINE_COLOR,
    TARGET_COLOR,
    BarGroup,
    Chart,
    Panel,
)
from formatbench.reports.charts.reads import RATE_UNIT
from formatbench.reports.charts.scatter import ScatterPlot
from formatbench.reports.png.style import create_captioned_figure, create_panel_grid, wrap_label

_LINE_INCHES = 0.21
# The height of the title and ticks of one axes, in bar rows.
_FRAME_LINES = 3.5
_BAR_LINES = 0.7
_MARKERS = {"encoded": "o", "pixels": "s", "tensor": "^", "baseline": "D"}
# Keeps a name legible where a line passes behind it.
_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5}


def draw_chart(chart: Chart[Any]) -> Figure:
    """Draw `chart`, which must have at least one panel."""
    is_scatter = isinstance(chart.panels[0], ScatterPlot)
    figure = _draw_scatter_chart(chart) if is_scatter else _draw_bar_chart(chart)
    if segments := {segment.name: segment for panel in chart.panels for segment in panel.legend}:
        handles = [Patch(fill=not s.hollow, color=s.color, label=name) for name, s in segments.items()]
        figure.legend(handles=handles, loc="outside right center")
    return figure


def _draw_bar_chart(chart: Chart[Panel]) -> Figure:
    column_count = min(len(chart.panels), 2)
    rows = [chart.panels[start : start + column_count] for start in range(0, len(chart.panels), column_count)]
    heights = [
        max(sum(_compute_row_edges(g)[-1] + _FRAME_LINES for g in p.groups) for p in row) for row in rows
    ]
    figure = create_captioned_figure(chart.title, chart.caption, column_count, sum(heights) * _LINE_INCHES)
    grid = figure.add_gridspec(len(rows), column_count, height_ratios=heights)
    for index, panel in enumerate(chart.panels):
        group_heights = [_compute_row_edges(group)[-1] for group in panel.groups]
        padding = heights[index // column_count] - sum(group_heights) - _FRAME_LINES * len(group_heights)
        ratios = [*group_heights, max(padding, 0.01)]
        cells = grid[index].subgridspec(len(ratios), 1, height_ratios=ratios)
        for group_index, group in enumerate(panel.groups):
            axes = figure.add_subplot(cells[group_index])
            _draw_bars(axes, group)
            title = "" if group_index else _format_title(panel)
            axes.set_title("\n".join(filter(None, [title, group.heading])))
        axes.set_xlabel(panel.unit)
    return figure


def _compute_row_edges(group: BarGroup) -> list[float]:
    """Return the top edge of each bar's row and the bottom edge of the last, in lines of text."""
    edges = [0.0]
    for name in _format_row_labels(group):
        edges.append(edges[-1] + 1 + 0.75 * name.count("\n"))
    return edges


def _format_row_labels(group: BarGroup) -> list[str]:
    return [
        ": ".join(filter(None, [wrap_label(bar.label) if is_first else "", wrap_label(bar.series)]))
        for bar, is_first in group.list_rows()
    ]


def _draw_bars(axes: Axes, group: BarGroup) -> None:
    edges = _compute_row_edges(group)
    centers = [(top + bottom) / 2 for top, bottom in pairwise(edges)]
    points = []
    for bar, y in zip(group.bars, centers, strict=True):
        if group.is_clipped(bar):
            color = bar.segments[0].color
            axes.plot([0, group.axis_max], [y, y], ">-", color=color, markevery=[1], clip_on=False)
        else:
            for start, segment in bar.stack_segments():
                face, edge = ("none", segment.color) if segment.hollow else (segment.color, "none")
                opacity = BAR_OPACITY if bar.points else None
                axes.barh(y, segment.size, _BAR_LINES, start, facecolor=face, edgecolor=edge, alpha=opacity)
            if bar.interval:
                axes.plot([bar.interval.low, bar.interval.high], [y, y], color=LINE_COLOR, linewidth=0.9)
            points += [(value, y + (fraction - 0.5) * _BAR_LINES) for value, fraction in bar.jitter_points()]
        # Start past the target line, which would otherwise cross the captions of shorter bars.
        end = max(min(bar.extent, group.axis_max), group.target or 0)
        _draw_label(axes, bar.caption, (end, y), 6, weight="bold" if bar.emphasis else "normal")
    if points:
        axes.plot(*zip(*points, strict=True), "o", color=LINE_COLOR, markersize=1.5)
    if group.target:
        axes.axvline(group.target, color=TARGET_COLOR, linestyle="--", linewidth=1.3)
        alignment, offset = ("right", -3) if group.target > group.axis_max / 2 else ("left", 3)
        _draw_label(axes, group.target_text, (group.target, -0.3), offset, color=TARGET_COLOR, ha=alignment)
    axes.set_yticks(centers, _format_row_labels(group))
    axes.set_xticks(*zip(*group.ticks, strict=True))
    axes.set(xlim=(0, group.axis_max), ylim=(edges[-1], -0.8 if group.target else 0))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_scatter_chart(chart: Chart[ScatterPlot]) -> Figure:
    """Draw the first plot of each dataset. Only the HTML page shows every plot."""
    plots = [next(group) for _, group in groupby(chart.panels, lambda plot: plot.dataset)]
    height_inches = max(plot.line_count + len(plot.footnotes) + _FRAME_LINES for plot in plots) * _LINE_INCHES
    figure, all_axes = create_panel_grid(chart.title, chart.caption, len(plots), height_inches)
    for axes, plot in zip(all_axes, plots, strict=True):
        for front in plot.fronts:
            axes.plot(*zip(*front, strict=True), color=FRONT_COLOR, linewidth=5, zorder=1)
        for point in sorted(plot.points, key=lambda point: point.on_front):
            axes.plot([point.x, point.name_x], [point.y, point.name_y], color=point.mark.color, linewidth=0.5)
            axes.plot([point.x, point.x], [point.y_low, point.y_high], color=point.mark.color, linewidth=1.2)
            marker = _MARKERS[point.mark.shape]
            axes.plot(point.x, point.y, marker, color=point.mark.color, mec="white", ms=8.5, zorder=3)
            alignment, offset = ("right", -3) if point.name_on_left else ("left", 3)
            label, xy = f"{point.mark.name}  {point.mark.value_text}", (point.name_x, point.name_y)
            weight = "bold" if point.on_front else "normal"
            _draw_label(axes, label, xy, offset, ha=alignment, weight=weight, bbox=_LABEL_BACKGROUND)
        axes.set_xticks([fraction for fraction, _ in plot.x_ticks], [content for _, content in plot.x_ticks])
        axes.set_yticks([fraction for fraction, _ in plot.y_ticks], [content for _, content in plot.y_ticks])
        axes.set(xlim=(0, 1), ylim=(1, 0), title=_format_title(plot), ylabel=RATE_UNIT)
        axes.set_xlabel(plot.x_label)
        if footnotes := "\n".join(wrap_label(entry, 80) for entry in plot.footnotes):
            axes.annotate(
                footnotes, (0, 0), (0, -38), xycoords="axes fraction", textcoords="offset points", va="top"
            )
        axes.grid()
    return figure


def _draw_label(axes: Axes, content: str, xy: tuple[float, float], offset: float, **style: Any) -> None:
    style = {"fontsize": 8.5, "va": "center_baseline", "annotation_clip": False, **style}
    axes.annotate(content, xy, (offset, 0), textcoords="offset points", **style)


def _format_title(panel: Panel | ScatterPlot) -> str:
    return wrap_label(f"{panel.dataset}: {panel.title}", 46)
