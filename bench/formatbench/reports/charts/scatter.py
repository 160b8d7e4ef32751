"""The layout of the size-throughput scatter plot: the coordinates of each point and its label."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from formatbench.analysis.ranking import Ranking, find_pareto_front
from formatbench.analysis.statistics.estimates import Estimate
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.analysis.verdict.selection import MAX_EQUAL_SIZE_RATIO
from formatbench.reports.charts.model import Chart, Segment, assign_colors
from formatbench.reports.charts.reads import NO_READS
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import format_label, format_panel_title
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results.schema import Result, Workload

# Each label has its own text line, so labels cannot overlap at any plot width.
_MIN_LINES = 16
_PADDING_LINES = 4
# A longer name would not fit next to its point on a phone, so it becomes a footnote.
_MAX_NAME_LENGTH = 20
_LABEL_FLIP_X = 0.5
_LABEL_GAP = 0.08
# As a fraction of a medium plot's width.
_CHARACTER_WIDTH = 0.017

FRONT_CAPTION = (
    "Both axes are logarithmic. The pale line and the bold names are the Pareto front: nothing of that size "
    f"(within {MAX_EQUAL_SIZE_RATIO - 1:.0%}) or less measured faster, though some may tie. "
    "Whiskers show the 95% "
    "interval, or the range below six rounds. Circles hold encoded images, squares pixels and triangles "
    "tensors."
)


@dataclass(frozen=True, eq=False)
class Mark:
    """A store or the baseline, before layout."""

    name: str
    full_name: str
    value_text: str
    """Shown after `name` if there is space."""
    color: str
    shape: str
    """A form, or `baseline`."""
    size_bytes: int
    rate: Estimate
    sort_throughput: float
    """The throughput that orders labels and fronts."""
    front_index: int = 0
    """Only marks with the same index are comparable."""

    @property
    def description(self) -> str:
        size, rate = text.format_size(self.size_bytes), text.format_count(self.rate.value)
        return f"{self.full_name}: {size}, {rate} samples/s"


@dataclass(frozen=True)
class Point:
    """A mark and its label. Coordinates are fractions of the plot, from its top left corner."""

    mark: Mark
    on_front: bool
    x: float
    y: float
    y_low: float
    y_high: float
    name_x: float
    name_y: float

    @property
    def name_on_left(self) -> bool:
        return self.name_x < self.x


@dataclass(frozen=True)
class ScatterPlot:
    dataset: str
    title: str
    workloads: tuple[Workload, ...]
    x_label: str
    line_count: int
    """The plot height, in lines of text."""
    points: list[Point]
    fronts: list[list[tuple[float, float]]]
    """The vertices of each Pareto front's step line."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    footnotes: list[str]
    """The names that were too long for the plot."""
    legend: list[Segment] = field(default_factory=list)


@dataclass(frozen=True)
class _LogScale:
    low: float
    high: float

    def to_fraction(self, value: float) -> float:
        return math.log(value / self.low) / math.log(self.high / self.low)

    def compute_ticks(self, max_count: int) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            ticks = [t for p in powers for step in steps if self.low < (t := step * 10**p) < self.high]
            if len(ticks) <= max_count:
                break
        return ticks[:: math.ceil(len(ticks) / max_count) or 1]


def build_scatter_chart(result: Result) -> Chart[ScatterPlot]:
    """Build a plot for each workload. The verdict's workload comes first for each dataset."""
    verdict_workloads = {v.dataset: v.ranked_workload or v.workload for v in get_verdicts(result)}
    plots = []
    for dataset in result.datasets:
        rankings = compute_findings(result, dataset).rankings
        verdict_workload = verdict_workloads.get(dataset.name)
        for workload in sorted(rankings, key=lambda w: (w != verdict_workload, w.deliver != "tensor")):
            if any(entry.case.has_store for ranking in rankings[workload] for entry in ranking.ranked_cases):
                plots.append(_build_plot(result, dataset.name, workload, rankings[workload]))
    caption = f"{FRONT_CAPTION} Names are in the order of the tables: by ratios paired by round."
    if any(plot.workloads[0].deliver == "stored" for plot in plots):
        caption += " As stored, only like shapes have done the same work, so each form has its own front."
    return Chart("Size against throughput (up and left is better)", caption, plots, NO_READS)


def _build_plot(result: Result, dataset: str, workload: Workload, rankings: list[Ranking]) -> ScatterPlot:
    colors, sizes = assign_colors(result), {store.id: store.allocated_bytes for store in result.stores}
    formats = dict.fromkeys(store.format for store in result.stores)
    long_names = (name for name in formats if len(text.to_printable(name)) > _MAX_NAME_LENGTH)
    numbers = {name: number for number, name in enumerate(long_names, 1)}
    marks, name_by_footnote = [], {}
    for front_index, ranking in enumerate(rankings):
        leader = next((entry for entry in ranking.ranked_cases if entry.is_leader), None)
        for entry in (entry for entry in ranking.ranked_cases if entry.case.has_store):
            case, name = entry.case, format_label(result, entry.case)
            if case.format in numbers:
                name_by_footnote[numbers[case.format]] = name
            rate = entry.rate
            value_text = text.add_qualifiers(text.format_count(rate.value), {"chosen": entry.is_selected})
            sort_throughput = leader.rate.value * entry.sort_ratio if leader else entry.rate.value
            style = colors[case.format], case.spec.form
            short_name = _shorten_name(case.format, name, numbers)
            size = sizes[case.store]
            marks.append(Mark(short_name, name, value_text, *style, size, rate, sort_throughput, front_index))
    footnotes = [f"[{number}] {name}" for number, name in sorted(name_by_footnote.items())]
    x_label = "size" if result.machine.remote else "size on disk"
    title = format_panel_title(result, dataset, workload)
    return lay_out_plot(marks, dataset, title, (workload,), x_label, footnotes)


def lay_out_plot(
    marks: list[Mark],
    dataset: str,
    title: str,
    workloads: tuple[Workload, ...],
    x_label: str,
    footnotes: list[str],
) -> ScatterPlot:
    """Lay out `marks` on logarithmic axes, with their labels and Pareto fronts."""
    marks = sorted(marks, key=lambda mark: -mark.sort_throughput)
    sizes = [max(mark.size_bytes, 1) for mark in marks]
    x_scale = _LogScale(min(sizes) / 1.5, max(sizes) * 1.7)
    y_scale = _LogScale(min(m.rate.low for m in marks) / 1.3, max(m.rate.high for m in marks) * 1.3)
    xy = {
        m: (x_scale.to_fraction(size), 1 - y_scale.to_fraction(m.rate.value))
        for m, size in zip(marks, sizes, strict=True)
    }
    front_indices = sorted({mark.front_index for mark in marks})
    fronts = [_find_pareto_front([m for m in marks if m.front_index == index]) for index in front_indices]
    line_count = max(_MIN_LINES, len(marks) + _PADDING_LINES)
    points, edges = [], _find_cluster_edges([x for x, _ in xy.values()])
    label_ys = _space_labels([y for _, y in xy.values()], 1 / line_count)
    for mark, name_y in zip(marks, label_ys, strict=True):
        x, y = xy[mark]
        obstacle_xs = [
            other_x for other_x, other_y in xy.values() if abs(other_y - name_y) < 0.8 / line_count
        ]
        label_width = (len(mark.name) + len(mark.value_text) + 1) * _CHARACTER_WIDTH
        name_x = _compute_label_x(edges[x], label_width, obstacle_xs)
        whisker_ys = 1 - y_scale.to_fraction(mark.rate.low), 1 - y_scale.to_fraction(mark.rate.high)
        points.append(Point(mark, any(mark in front for front in fronts), x, y, *whisker_ys, name_x, name_y))
    lines = [_compute_step_line(sorted(xy[mark] for mark in front)) for front in fronts if len(front) > 1]
    x_ticks = [(x_scale.to_fraction(tick), text.format_size_tick(tick)) for tick in x_scale.compute_ticks(4)]
    y_ticks = [(1 - y_scale.to_fraction(tick), text.format_tick(tick)) for tick in y_scale.compute_ticks(7)]
    return ScatterPlot(
        dataset, title, workloads, x_label, line_count, points, lines, x_ticks, y_ticks, footnotes
    )


def _find_pareto_front(marks: list[Mark]) -> list[Mark]:
    """Return the Pareto front of `marks`, or an empty list for a single mark."""
    # As in the verdict, sizes within `MAX_EQUAL_SIZE_RATIO` are equal; otherwise a few bytes would put a
    # slow store on the front.
    rounded, group_size = {}, 0
    for size in sorted(mark.size_bytes for mark in marks):
        rounded[size] = group_size = group_size if size <= group_size * MAX_EQUAL_SIZE_RATIO else size
    front = find_pareto_front(marks, lambda mark: rounded[mark.size_bytes], lambda mark: mark.sort_throughput)
    return front if len(marks) > 1 else []


def _shorten_name(format: str, full_label: str, numbers: dict[str, int]) -> str:
    """Return a label that fits next to its point. Qualifiers such as `lossy` are always kept."""
    if format not in numbers:
        return text.to_printable(full_label)
    name = text.to_printable(format.partition(":")[0])
    name = name if len(name) <= 12 else f"{name[:11]}…"
    return f"{name} [{numbers[format]}]{full_label.removeprefix(format)}"


def _space_labels(preferred_ys: list[float], gap: float) -> list[float]:
    """Return the ascending values in [0, 1], at least `gap` apart, that are nearest to `preferred_ys`."""
    blocks: list[list[float]] = []
    for index, y in enumerate(preferred_ys):
        blocks.append([y - index * gap])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [min(max(fmean(b), gap / 2), 1 - (len(preferred_ys) - 0.5) * gap) for b in blocks for _ in b]
    return [start + index * gap for index, start in enumerate(starts)]


def _find_cluster_edges(xs: list[float]) -> dict[float, float]:
    """Map each of `xs` to the inner edge of its cluster, so that a cluster's labels align in one column."""
    edges: dict[float, float] = {}
    for is_left in (True, False):
        edge = math.inf
        for x in sorted((x for x in xs if (x < _LABEL_FLIP_X) == is_left), reverse=is_left):
            edges[x] = edge = edge if abs(x - edge) < _LABEL_GAP else x
    return edges


def _compute_label_x(x: float, width: float, obstacle_xs: list[float]) -> float:
    """Return a label's x: toward the center, and past each of `obstacle_xs` while the label still fits."""
    direction = 1 if x < _LABEL_FLIP_X else -1
    distance, max_distance = _LABEL_GAP, (1 - x if direction > 0 else x) - 1.5 * width
    for offset in sorted((offset - x) * direction for offset in obstacle_xs):
        if distance - _LABEL_GAP / 2 < offset < distance + width and offset + _LABEL_GAP / 2 < max_distance:
            distance = offset + _LABEL_GAP / 2
    return x + direction * distance


def _compute_step_line(coordinates: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the vertices of the line that gives the best throughput at or below each size."""
    corners = coordinates[:1]
    for x, y in coordinates[1:]:
        corners += [(x, corners[-1][1]), (x, min(y, corners[-1][1]))]
    return corners
