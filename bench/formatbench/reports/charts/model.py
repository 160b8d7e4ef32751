"""The data model of bar charts, shared by the HTML and PNG renderers."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from formatbench.analysis.statistics.estimates import Estimate
from formatbench.formats.registry import CLASSIC_FORMATS
from formatbench.reports.wording import text
from formatbench.results.schema import Result, Workload

LIMIT_COLOR = "#bbbbbb"
BASELINE_COLOR = "#666666"
LINE_COLOR = "#222222"
TARGET_COLOR = "#b34700"
FRONT_COLOR = "#cfe3f2"
# Low enough that trial points are visible on a bar of any color.
BAR_OPACITY = 0.6

# The Okabe-Ito palette, then Paul Tol's; both are color-blind safe. Twenty colors cannot all be
# distinguished, so every mark is also labeled.
PALETTE = (
    *("#E69F00", "#0072B2", "#CC79A7", "#009E73", "#D55E00", "#56B4E9", "#332288", "#999933"),
    *("#882255", "#44AA99", "#AA4499", "#117733", "#DDCC77", "#661100", "#6699CC", "#CC6677"),
    *("#004488", "#997700", "#994455", "#EE8866"),
)
# A raw I/O limit above this multiple of the longest store bar is clipped, to keep the others readable.
_MAX_LIMIT_RATIO = 2.0
# So is a store above this multiple of the next longest, if the group has enough stores.
_OUTLIER_RATIO = 4.0
_MIN_STORES_FOR_OUTLIER = 4
_MAX_TICK_STEPS = 4


@dataclass(frozen=True)
class Segment:
    """One colored part of a stacked bar."""

    size: float
    color: str
    name: str = ""
    """The legend entry. Empty if the bar's label already describes the segment."""
    hollow: bool = False


@dataclass(frozen=True)
class Bar:
    label: str
    caption: str
    segments: list[Segment]
    """Stacked from zero."""
    series: str = ""
    """Distinguishes the bars that have the same `label`."""
    interval: Estimate | None = None
    points: list[float] = field(default_factory=list)
    """The value of each trial, in run order."""
    is_limit: bool = False
    emphasis: bool = False

    @property
    def length(self) -> float:
        return sum(segment.size for segment in self.segments)

    @property
    def extent(self) -> float:
        return max([self.length, *self.points])

    def stack_segments(self) -> list[tuple[float, Segment]]:
        """Return each segment with its start offset."""
        starts = itertools.accumulate((segment.size for segment in self.segments), initial=0)
        return list(zip(starts, self.segments, strict=False))

    def jitter_points(self) -> list[tuple[float, float]]:
        """Return each point with a vertical offset in (0, 1), so that equal trials do not overlap."""
        return [(value, (index + 1) / (len(self.points) + 1)) for index, value in enumerate(self.points)]


@dataclass(frozen=True)
class BarGroup:
    """Comparable bars, which use one axis."""

    bars: list[Bar]
    heading: str = ""
    target: float | None = None
    tick_formatter: Callable[[float], str] = text.format_tick

    @cached_property
    def axis_max(self) -> float:
        """The upper bound of the axis, which excludes outliers."""
        bars = sorted(self.bars, key=lambda bar: bar.extent)
        extent_by_label = {bar.label: bar.extent for bar in bars if not bar.is_limit}
        extents = sorted(filter(None, extent_by_label.values()))
        if len(extents) >= _MIN_STORES_FOR_OUTLIER and extents[-1] > _OUTLIER_RATIO * extents[-2]:
            extents.pop()
        longest = max([*(extents or [bar.extent for bar in self.bars]), self.target or 0])
        unclipped = [bar.extent for bar in self.bars if bar.extent <= longest * _MAX_LIMIT_RATIO]
        return 1.02 * max([longest, *unclipped]) or 1.0

    @property
    def ticks(self) -> list[tuple[float, str]]:
        power = 10 ** math.floor(math.log10(self.axis_max / _MAX_TICK_STEPS))
        steps = (power * n for n in (1, 2, 2.5, 5, 10))
        step = next(step for step in steps if self.axis_max / step < _MAX_TICK_STEPS + 1)
        return [(step * n, self.tick_formatter(step * n)) for n in range(int(self.axis_max / step) + 1)]

    @property
    def target_text(self) -> str:
        return f"target {self.target:,.10g}"

    def is_clipped(self, bar: Bar) -> bool:
        """Return whether `bar` exceeds the axis. It is then drawn as an arrow, which implies no value."""
        return bar.extent > self.axis_max

    def list_rows(self) -> list[tuple[Bar, bool]]:
        """Return each bar, and whether it is the first with its label."""
        return [
            (bar, not (index and bar.series and bar.label == self.bars[index - 1].label))
            for index, bar in enumerate(self.bars)
        ]


@dataclass(frozen=True)
class Panel:
    dataset: str
    title: str
    unit: str
    groups: list[BarGroup]
    workloads: tuple[Workload, ...] = ()

    @property
    def legend(self) -> list[Segment]:
        segments = (segment for group in self.groups for bar in group.bars for segment in bar.segments)
        return list({segment.name: segment for segment in segments if segment.name}.values())


@dataclass(frozen=True)
class Chart[PanelType]:
    title: str
    caption: str
    panels: list[PanelType]
    empty_message: str = ""
    """Shown if `panels` is empty. It says how to measure the data."""


def assign_colors(result: Result) -> dict[str, str]:
    """Return a color for each format label. The classic formats have the same color in every report."""
    labels = dict.fromkeys(store.format for store in result.stores)
    classic_colors = zip(CLASSIC_FORMATS, PALETTE, strict=False)
    fixed_colors = {label: color for label, color in classic_colors if label in labels}
    rotated_palette = PALETTE[len(CLASSIC_FORMATS) :] + PALETTE[: len(CLASSIC_FORMATS)]
    unused_colors = itertools.cycle(color for color in rotated_palette if color not in fixed_colors.values())
    reference_colors = {r.format: LIMIT_COLOR if r.is_limit else BASELINE_COLOR for r in result.reads}
    return reference_colors | {label: fixed_colors.get(label) or next(unused_colors) for label in labels}


def split_at_line_breaks(label: str) -> list[str]:
    """Split `label` where a line may break: after a space, or between a format's options."""
    return re.split(r"(?<=[ :/])|(?<=,)(?! |\d)", text.to_printable(label))
