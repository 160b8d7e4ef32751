"""Parse the rows of YOLO label files: boxes, polygons and poses, with or without a confidence."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.extra_fields import create_keypoint_spec
from formatbench.errors import InputError
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.yolo.config import YoloConfig
from formatbench.sources.class_numbering import MAX_CLASSES
from formatbench.sources.files.text import FLOAT32_MAX, parse_coordinate, read_lines
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions

_SEPARATOR = re.compile(r",?\s+|;\s*")
# A normalized box may extend beyond its image, but a larger value must be in pixels.
_MAX_NORMALIZED_VALUE = 2.0
# Fewer rows than this can all fit the pattern of a pose by chance.
_MIN_POSE_ROW_COUNT = 3


class Row(NamedTuple):
    category: int | str
    """A class number, or a name in the rows of DOTA, whose corners are in pixels."""
    values: list[float]
    difficult: int | None = None


def read_rows(path: Path, options: SourceOptions) -> list[Row]:
    rows = []
    for line_number, line in read_lines(path):
        if not line.startswith(("imagesource:", "gsd:")) and line.strip(",; \t"):
            try:
                rows.append(_parse_checked_row(line, options))
            except InputError as error:
                raise InputError(f"{path}, line {line_number}: {line[:60]!r} {error}") from None
    return rows


def _parse_checked_row(line: str, options: SourceOptions) -> Row:
    remedy = "--layout folder to read the images alone."
    try:
        row = _parse_row(line)
    except ValueError:
        raise InputError(f"is not a class number and a box or a polygon. Fix it, or pass {remedy}") from None
    is_in_pixels = max(map(abs, row.values[:4])) > _MAX_NORMALIZED_VALUE
    if is_in_pixels and isinstance(row.category, int) and options.box_units is None:
        raise InputError(
            "is not on YOLO's scale of 0 to 1. If it is in pixels, pass --box-units pixels, "
            "and --box-format unless it is center, width and height."
        )
    if len(row.values) > 5 and options.box_format == "xywh":
        raise InputError(f"has too many numbers for a class and a box in xywh. Pass {remedy}")
    return row


def starts_with_row(path: Path) -> bool | None:
    """Return whether any of the first lines of `path` is a row of numbers, or None if the file is empty."""
    lines = [line for _, line in read_lines(path, None)[:5]]
    return any(re.match(r"(-?[\d.]+(e-?\d+)?[\s,;]+){3}", line) for line in lines) if lines else None


class RowReader:
    """Converts rows to boxes. The sample `rows` determines whether long rows are polygons or poses."""

    def __init__(
        self, rows: Sequence[Row], configs: Sequence[YoloConfig], error_context: str, options: SourceOptions
    ) -> None:
        self._options = options
        self._error_context = error_context
        self.has_named_classes = any(isinstance(row.category, str) for row in rows)
        self.has_scores = any(len(row.values) % 2 for row in rows)
        """Whether any row may end in a score."""
        pose_config = next((config for config in configs if config.keypoint_spec), None)
        self.keypoint_spec = pose_config.keypoint_spec if pose_config else None
        self._values_per_keypoint = pose_config.values_per_keypoint if pose_config else 0
        long_rows = [row.values for row in rows if len(row.values) > 5]
        if long_rows and not self.keypoint_spec and not self.has_named_classes:
            self._values_per_keypoint = _infer_values_per_keypoint(long_rows, error_context, options)
            if self._values_per_keypoint:
                value_count = statistics.mode(map(len, long_rows)) - 4
                self.keypoint_spec = create_keypoint_spec(value_count // self._values_per_keypoint)
        if self.keypoint_spec:
            self.has_scores = any((len(values) - 4) % self._values_per_keypoint for values in long_rows)

    def fill_entry(self, entry: Entry, rows: Sequence[Row], log: ImportLog) -> None:
        units = self._options.box_units
        entry.is_normalized = units == "fractions" if units else not self.has_named_classes
        for category, values, difficult in rows:
            if isinstance(category, str) != self.has_named_classes:
                raise InputError(f"{self._error_context} mixes YOLO and DOTA rows. Import them separately.")
            fields: dict[str, Any] = {} if difficult is None else {"difficult": difficult}
            if len(values) > 5 and not self.keypoint_spec:
                if len(values) % 2:
                    fields["score"] = values.pop()
                entry.add_polygon(category, values, fields)
                continue
            if len(values) > 4:
                fields = self._parse_trailing_values(values[4:], entry.annotation_file, log)
            entry.add_box(category, _to_corners(values, self._options.box_format or "cxcywh"), fields)
        entry.is_prediction = None not in entry.box_fields.get("score", [None])

    def _parse_trailing_values(self, values: list[float], file: str, log: ImportLog) -> dict[str, Any]:
        point_count = self.keypoint_spec.shape[0] if self.keypoint_spec else 0
        width = self._values_per_keypoint
        fields: dict[str, Any] = {}
        if len(values) in (1, point_count * width + 1):
            fields["score"] = values.pop()
        if values and len(values) != point_count * width:
            kind = f"Keypoint lists that are not {width} numbers for each of {point_count} points"
            example = f"{file} has {len(values)} numbers"
            log.count_field_skip(("keypoints",), kind, example, "Their boxes are kept.")
        elif values:
            points = np.reshape(values, (point_count, width))
            # A point without a visibility is labelled and visible, unless it is all zeros.
            fields["keypoints"] = np.column_stack([points, 2 * points.any(axis=1)])[:, :3]
        return fields


def _infer_values_per_keypoint(
    long_rows: list[list[float]], error_context: str, options: SourceOptions
) -> int:
    """Return 3 or 2 if `long_rows` are boxes with keypoints, or 0 if they are polygons."""
    has_triples = all(len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2} for values in long_rows)
    if options.box_format:
        return 0 if options.box_format != "cxcywh" else 3 if has_triples or len(long_rows[0]) % 2 else 2
    if len(set(map(len, long_rows))) != 1:
        return 0
    is_ambiguous = not has_triples and len(long_rows) >= _MIN_POSE_ROW_COUNT and len(long_rows[0]) % 2 == 0
    if is_ambiguous and all(map(_is_box_with_keypoints, long_rows)):
        raise InputError(
            f"{error_context}: rows of {len(long_rows[0])} numbers could be polygons or poses. Pass "
            "--box-format xyxy for polygons or --box-format cxcywh for poses, or give data.yaml a kpt_shape."
        )
    return 3 if has_triples else 0


def _to_corners(values: list[float], box_format: str) -> list[float]:
    a, b, c, d = values[:4]
    if box_format == "cxcywh":
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return {"xywh": [a, b, a + c, b + d], "xyxy": [a, b, c, d], "yxyx": [b, a, d, c]}[box_format]


def _parse_row(line: str) -> Row:
    cells = _SEPARATOR.split(line.rstrip(",; \t")) if "," in line or ";" in line else line.split()
    if len(cells) == 1:
        cells = cells[0].split(",")
    if len(cells) in (9, 10) and cells[8][:1].isalpha() and cells[8].lower() not in ("nan", "inf"):
        difficult = int(cells[9] != "0") if len(cells) == 10 else None
        return Row(cells[8], [parse_coordinate(cell) for cell in cells[:8]], difficult)
    category, *values = map(parse_coordinate if "," in line else float, cells)
    is_finite = sum(map(abs, values)) < FLOAT32_MAX
    if len(values) < 4 or not is_finite or not category.is_integer() or not 0 <= category < MAX_CLASSES:
        raise ValueError(line)
    return Row(int(category), values)


def _is_box_with_keypoints(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    points = [point for point in zip(values[4::2], values[5::2], strict=True) if any(point)]
    is_in_frame = width / 2 <= min(x, 1 - x) + 0.01 and height / 2 <= min(y, 1 - y) + 0.01
    # A polygon's second vertex is near its first, whereas a box's size is independent of its center.
    is_far = max(abs(width - x), abs(height - y)) > max((abs(a - x) for a, _ in points), default=0) / 2
    are_points_inside = all(abs(a - x) <= width * 0.55 and abs(b - y) <= height * 0.55 for a, b in points)
    return is_in_frame and is_far and are_points_inside and not _is_parallelogram(values)


def _is_parallelogram(values: list[float]) -> bool:
    """Return whether `values` are the four vertices of a parallelogram, as those of a rotated box are."""
    gaps = (values[i] + values[i + 4] - values[i + 2] - values[i + 6] for i in (0, 1))
    return len(values) == 8 and all(abs(gap) < 0.01 for gap in gaps)
