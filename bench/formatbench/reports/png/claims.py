"""A figure for each claim that has a sweep or an interval to show."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from formatbench.claims.finding import (
    COMPETITIVE_RATIO,
    MUCH_LARGER_RATIO,
    PARITY_RATIO,
    Finding,
    Measurement,
)
from formatbench.reports.charts.model import LINE_COLOR
from formatbench.reports.png.style import create_panel_grid, set_log_ticks
from formatbench.reports.wording import text

_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
_MARKERS = "osD^vP"
# Above this multiple of the threshold, a linear axis would hide the cases near the threshold.
_MAX_LINEAR_RATIO = 8
_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "pad": 1}
_INTERVAL_CAPTION = (
    "Whiskers are 95% intervals of ratios paired by round, or the range of fewer than six rounds."
)


def draw_claim(finding: Finding) -> Figure | None:
    is_timed = any("low" in case for cases in finding.measured.values() for case in cases)
    draw = (_TIMED_FIGURES if is_timed else _SIZE_FIGURES).get(finding.id)
    return draw(finding) if draw else None


def _draw_csv_ratios(finding: Finding) -> Figure:
    caption = "Above the dashed line, TFRecord is much larger. Below 1, it is smaller than the CSV."
    figure, all_axes = create_panel_grid("TFRecord against the same table in CSV", caption, 2, 3.4)
    ratios = [case["times_csv"] for cases in finding.measured.values() for case in cases]
    for axes, (title, cases) in zip(all_axes, finding.measured.items(), strict=True):
        _draw_series(axes, _group_series(cases, "cells", "columns", "times_csv"), MUCH_LARGER_RATIO)
        axes.set(title=title, xlabel="columns", ylabel="times the CSV")
        axes.set_ylim(min(ratios) / 1.3, max(ratios) * 1.3)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _draw_padding_overhead(finding: Finding) -> Figure:
    (cases,) = finding.measured.values()
    caption = "The average record stays at about 6 boxes. Above the dashed line, the file is much larger."
    figure, (axes,) = create_panel_grid("Padding against a variable-length list", caption, 1, 3.0)
    names = {"padded": "padded", "packed": "one bytes value"}
    series = {name: [(c["most_boxes"], c[key] / c["list"]) for c in cases] for key, name in names.items()}
    _draw_series(axes, series, MUCH_LARGER_RATIO)
    axes.set(xlabel="boxes in the fullest record", ylabel="times the list")
    axes.legend()
    return figure


def _draw_shape_overhead(finding: Finding) -> Figure:
    (cases,) = finding.measured.values()
    caption = "Below the dashed line, it costs little."
    figure, (axes,) = create_panel_grid("What storing an image's shape adds", caption, 1, 3.0)
    points = [(case["side"], case["percent_more"]) for case in cases]
    _draw_series(axes, {"": points}, 100 * (PARITY_RATIO - 1))
    axes.set(xlabel="side of a colour image, in pixels", ylabel="percent more")
    return figure


def _draw_decoded_sizes(finding: Finding) -> Figure:
    cases = list(finding.measured.values())[1]
    caption = "Right of the dashed line, the dataset is much larger than its JPEGs."
    figure, (axes,) = create_panel_grid("Decoded images against JPEG", caption, 1, 0.6 + 0.55 * len(cases))
    for index, form in enumerate(("pixels", "float32")):
        rows = [row + 0.38 * index - 0.19 for row in range(len(cases))]
        bars = axes.barh(rows, [case[form] for case in cases], 0.36, color=_COLORS[index], label=form)
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8.5, bbox=_LABEL_BACKGROUND)
    axes.axvline(MUCH_LARGER_RATIO, color=LINE_COLOR, linestyle="--", linewidth=1, zorder=0)
    axes.set_yticks(range(len(cases)), [case["dataset"] for case in cases])
    axes.set(xlabel="times the JPEG dataset", ylim=(len(cases) - 0.4, -0.6), xmargin=0.1)
    axes.legend(loc="lower right")
    return figure


def _draw_file_grouping(finding: Finding) -> Figure:
    cases = [case for cases in finding.measured.values() for case in cases if "low" in case]
    caption = f"Above the dashed line, grouping wins. {_INTERVAL_CAPTION}"
    figure, (axes,) = create_panel_grid("One file against a file for each sample", caption, 1, 3.2)
    _draw_series(axes, _group_series(cases, "cache", "sample_bytes", "ratio"), PARITY_RATIO)
    caches = list(dict.fromkeys(case["cache"] for case in cases))
    for case in cases:
        axes.vlines(case["sample_bytes"], case["low"], case["high"], _COLORS[caches.index(case["cache"])])
    axes.set(xlabel="bytes a sample", ylabel="times as fast")
    axes.legend()
    return figure


def _make_interval_plotter(title: str, unit: str, threshold: float, side: str) -> Callable[[Finding], Figure]:
    def draw_intervals(finding: Finding) -> Figure:
        rows = [
            (name.partition(" against")[0], case)
            for name, cases in finding.measured.items()
            for case in cases
            if "low" in case
        ]
        caption = f"The claim holds {side} of the dashed line. {_INTERVAL_CAPTION}"
        figure, (axes,) = create_panel_grid(title, caption, 1, 0.6 + 0.34 * len(rows))
        groups = list(dict.fromkeys(case.get("reader", name) for name, case in rows))
        for row, (name, case) in enumerate(rows):
            color = _COLORS[groups.index(case.get("reader", name))]
            axes.plot([case["low"], case["high"]], [row, row], color=color, marker="|")
            axes.plot(case["ratio"], row, "o", color=color)
            label, xy = f"{text.format_number(case['ratio'])}×", (case["high"], row)
            axes.annotate(label, xy, (6, 0), textcoords="offset points", va="center", bbox=_LABEL_BACKGROUND)
        axes.axvline(threshold, color=LINE_COLOR, linestyle="--", linewidth=1)
        axes.set_yticks(range(len(rows)), [_format_label(name, case) for name, case in rows])
        axis_max = max(threshold, *(case["high"] for _, case in rows))
        axes.set(xlabel=unit, xlim=(0, axis_max * 1.18), ylim=(len(rows) - 0.4, -0.6))
        if axis_max > _MAX_LINEAR_RATIO * threshold:
            axis_min = min(threshold, *(case["low"] for _, case in rows))
            axes.set(xlim=(axis_min / 1.5, axis_max * 1.8), xscale="log")
            set_log_ticks(axes.xaxis)
        axes.grid(axis="x")
        return figure

    return draw_intervals


def _format_label(name: str, case: Measurement) -> str:
    if "reader" in case:
        return f"{case['reader']}: {case['dataset']}, {case['workload']}"
    return f"{name.lower()} ({case['times_bytes']:.1f}× the bytes), {case['cache']}"


def _group_series(
    cases: Sequence[Measurement], group_key: str, x_key: str, y_key: str
) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for case in cases:
        series.setdefault(case[group_key], []).append((case[x_key], case[y_key]))
    return series


def _draw_series(axes: Axes, series: dict[str, list[tuple[float, float]]], threshold: float) -> None:
    for index, (name, points) in enumerate(series.items()):
        style = index % len(_COLORS)
        axes.plot(*zip(*points, strict=True), color=_COLORS[style], marker=_MARKERS[style], label=name)
    axes.axhline(threshold, color=LINE_COLOR, linestyle="--", linewidth=1)
    axes.set(xscale="log", yscale="log")
    set_log_ticks(axes.xaxis)
    set_log_ticks(axes.yaxis)
    axes.grid()


_TIMED_FIGURES = {
    11: _make_interval_plotter("TFRecord against raw binary", "times the rate of raw", PARITY_RATIO, "left"),
    12: _draw_file_grouping,
    13: _make_interval_plotter(
        "HDF5 against raw binary", "times the rate of raw", COMPETITIVE_RATIO, "right"
    ),
    14: _make_interval_plotter(
        "Storing against computing on the fly", "times as fast", PARITY_RATIO, "right"
    ),
}
_SIZE_FIGURES = {
    3: _draw_csv_ratios,
    7: _draw_padding_overhead,
    8: _draw_shape_overhead,
    9: _draw_decoded_sizes,
}
