"""Add the shapes that annotation tools draw to an entry, each as a box."""

import cmath
import math
from typing import Any

from formatbench.sources.annotations.entries import Entry, compute_bounding_box
from formatbench.sources.import_log import ImportLog


def add_rectangle(
    entry: Entry,
    name: str,
    box: list[float],
    degrees: float,
    pivot: tuple[float, float],
    fields: dict[str, Any],
) -> None:
    """Add `box`, as a polygon if it is rotated by `degrees` clockwise about `pivot`."""
    if not degrees % 360:
        entry.add_box(name, box, fields)
        return
    rotation, center = cmath.rect(1, math.radians(degrees)), complex(*pivot)
    corners = (complex(box[x], box[y]) for x, y in ((0, 1), (2, 1), (2, 3), (0, 3)))
    points = [(corner - center) * rotation + center for corner in corners]
    entry.add_polygon(name, [number for point in points for number in (point.real, point.imag)], fields)


def add_points(entry: Entry, name: str, shape: str, points: list[float], fields: dict[str, Any]) -> None:
    """Add a polygon, or the bounding box of points or a line with `shape` as an extra field."""
    if shape == "polygon":
        entry.add_polygon(name, points, fields)
    else:
        entry.add_box(name, compute_bounding_box(points), fields | {"shape": shape, "polygons": [points]})


def skip_shape(shape: str, file: str, log: ImportLog) -> None:
    log.count_skip(f"Annotations of the type {shape}", file, remedy="Export as COCO to keep them.")
