"""The objects in a generated image: the appearance of each class, their count, and their placement."""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from formatbench.core.sample import NO_LABEL
from formatbench.sources.synthetic.recipe import Boxes
from formatbench.sources.synthetic.stable_random import StableRandom

type Outline = tuple[tuple[float, float], ...]
type Color = tuple[int, int, int]


def _make_radial_outline(corner_count: int, inner: float = 1) -> Outline:
    """Return a regular polygon, or a star, stretched to touch all four sides of the unit square."""
    polar_points = [(2 * math.pi * n / corner_count, inner if n % 2 else 1) for n in range(corner_count)]
    xs = [math.sin(angle) * r for angle, r in polar_points]
    ys = [-math.cos(angle) * r for angle, r in polar_points]
    return tuple(
        (round((x - min(xs)) / (max(xs) - min(xs)), 4), round((y - min(ys)) / (max(ys) - min(ys)), 4))
        for x, y in zip(xs, ys, strict=True)
    )


def _parse_grid_outline(corners: str) -> Outline:
    """Return the polygon of `corners`, pairs of x and y on a grid of 0 to 6."""
    return tuple((int(corner[0]) / 6, int(corner[1]) / 6) for corner in corners.split())


SHAPES: dict[str, Outline] = {
    "oval": _make_radial_outline(20),
    "block": _parse_grid_outline("00 60 66 06"),
    "triangle": _make_radial_outline(3),
    "diamond": _make_radial_outline(4),
    "star": _make_radial_outline(10, 0.5),
    "cross": _parse_grid_outline("20 40 42 62 64 44 46 26 24 04 02 22"),
    "arrow": _parse_grid_outline("02 32 30 63 36 34 04"),
    "house": _parse_grid_outline("30 62 66 06 02"),
    "hourglass": _parse_grid_outline("00 60 43 66 06 23"),
    "heart": _parse_grid_outline("32 40 50 61 63 36 03 01 10 20"),
}
COLORS: dict[str, Color] = {
    "red": (190, 50, 45),
    "green": (55, 150, 65),
    "blue": (50, 85, 185),
    "yellow": (220, 200, 65),
    "purple": (125, 60, 160),
    "orange": (225, 130, 45),
    "cyan": (70, 190, 200),
    "pink": (230, 145, 180),
    "white": (228, 228, 222),
    "black": (30, 30, 34),
}
_OUTLINES, _COLOR_VALUES = tuple(SHAPES.values()), tuple(COLORS.values())
# Every shape in every color: solid, or with a center in another color.
APPEARANCE_COUNT = len(SHAPES) * len(COLORS) ** 2
_MIN_SIDE_PIXELS = 4
# The sigma of the log-normal box count. It makes the standard deviation about equal to the mean.
_COUNT_SIGMA = 0.9


class SceneObject(NamedTuple):
    """Covers the pixels from `left` and `top` up to, but not including, `right` and `bottom`."""

    left: int
    top: int
    right: int
    bottom: int
    class_index: int


def _get_appearance_indices(class_index: int) -> tuple[int, int, int]:
    """Return the shape, color and center color of a class. Adjacent classes differ as much as possible."""
    shape = class_index % len(SHAPES)
    center_offset, color = divmod(class_index // len(SHAPES), len(COLORS))
    color = (color + shape) % len(COLORS)
    return shape, color, (color + center_offset) % len(COLORS)


def get_appearance(class_index: int) -> tuple[Outline, Color, Color]:
    shape, color, center = _get_appearance_indices(class_index)
    return _OUTLINES[shape], _COLOR_VALUES[color], _COLOR_VALUES[center]


def make_class_names(count: int) -> tuple[str, ...]:
    shapes, color_names, names = list(SHAPES), list(COLORS), []
    for class_index in range(count):
        shape, color, center = _get_appearance_indices(class_index)
        marking = f" with {color_names[center]} centre" if center != color else ""
        repeat = f" {class_index // APPEARANCE_COUNT + 1}" if class_index >= APPEARANCE_COUNT else ""
        names.append(f"{color_names[color]} {shapes[shape]}{marking}{repeat}")
    return tuple(names)


def get_label(objects: Sequence[SceneObject]) -> int:
    """Return the class of the largest of `objects`."""
    return objects[0].class_index if objects else NO_LABEL


class ObjectSampler:
    """Samples the objects of an image: a long-tailed count, and mostly small sizes."""

    def __init__(self, boxes: Boxes, class_count: int, skew: float = 0) -> None:
        self._min_count, max_count = boxes.count
        self._empty_fraction, self._size = boxes.empty, boxes.size
        mean = self._min_count + (max_count - self._min_count) / 10 if boxes.mean is None else boxes.mean
        self._count_cdf = _compute_cdf(_compute_count_weights(*boxes.count, mean))
        self._class_cdf = _compute_cdf([rank**-skew for rank in range(1, class_count + 1)])

    def sample_objects(self, rng: StableRandom, width: int, height: int) -> list[SceneObject]:
        """Return objects inside the area, largest first, so that drawing in order minimizes occlusion."""
        if rng.draw_unit() < self._empty_fraction:
            return []
        objects = []
        count = self._min_count + bisect(self._count_cdf, rng.draw_unit())
        min_size, max_size = self._size
        # Shrink the objects of crowded images, to limit occlusion.
        max_size = max(min_size, max_size / math.sqrt(max(1, count / 3)))
        for _ in range(count):
            side = rng.draw_log_uniform(min_size, max_size) * math.sqrt(width * height)
            aspect = rng.draw_log_uniform(0.75, 1.33)
            box_width = min(width, max(_MIN_SIDE_PIXELS, round(side * aspect)))
            box_height = min(height, max(_MIN_SIDE_PIXELS, round(side / aspect)))
            left, top = rng.draw_integer(0, width - box_width), rng.draw_integer(0, height - box_height)
            class_index = bisect(self._class_cdf, rng.draw_unit())
            objects.append(SceneObject(left, top, left + box_width, top + box_height, class_index))
        return sorted(objects, key=lambda box: (box.left - box.right) * (box.bottom - box.top))


def _compute_cdf(weights: Sequence[float]) -> list[float]:
    sums = list(accumulate(weights))
    return [value / sums[-1] for value in sums]


def _compute_count_weights(min_count: int, max_count: int, mean: float) -> list[float]:
    """Return log-normal weights for the counts from `min_count` to `max_count`, shifted to match `mean`."""
    counts = np.arange(min_count, max_count + 1)
    logs = np.log(counts - min_count + 1)
    low, high = -50.0, 1e6
    for _ in range(64):
        center = (low + high) / 2
        exponents = (2 * center - logs) * logs / (2 * _COUNT_SIGMA**2) - logs
        weights = np.exp(exponents - exponents.max())
        low, high = (center, high) if np.average(counts, weights=weights) < mean else (low, center)
    return [float(weight) for weight in weights]
