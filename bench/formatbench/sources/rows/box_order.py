"""Infer the box format from the coordinates, where only one format fits."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.images import codec
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import to_xyxy
from formatbench.sources.options import CHOICES
from formatbench.sources.rows.columns import Annotations

type ImageSize = tuple[int, int]

MAX_PROBE_IMAGES = 256
# Boxes often extend slightly beyond the image, and a few extend far beyond it.
_EDGE_TOLERANCE = 0.02
_MAX_OUTLIER_FRACTION = 0.02
_AREA_TOLERANCE = 0.02


def infer_box_format(
    samples: Iterable[tuple[Annotations, ImageSize | None]], source: str, log: ImportLog, default: str = ""
) -> str:
    """Return the format of the boxes of `samples`: `default` unless only others fit, or else the only fit."""
    key, boxes, image_sizes, areas = "", [], [], list[Any]()
    for annotations, size in samples:
        key, count = annotations.box_key, len(annotations.boxes)
        if size:
            boxes.append(annotations.boxes)
            image_sizes.append(np.tile(size, (count, 1)))
            areas += annotations.box_fields.get("area", [None] * count)
    formats = find_box_formats(np.vstack(boxes), np.vstack(image_sizes), areas) if boxes else []
    if default and (default in formats or not formats):
        log.add_note(f"'{key}' is read as {default}, the layout's usual order; --box-format overrides that.")
        return default
    if len(formats) != 1:
        fits = f"They could be {' or '.join(formats)}. " if formats else ""
        raise InputError(
            f"{source}: '{key}' does not say what a box's four numbers mean. {fits}"
            "Pass --box-format xyxy, xywh (as in COCO), cxcywh or yxyx."
        )
    log.add_note(f"'{key}' is read as {formats[0]}, the only order that fits; --box-format overrides that.")
    return formats[0]


def find_box_formats(boxes: Array, image_sizes: Array, declared_areas: Iterable[Any]) -> list[str]:
    """Return the values of `--box-format` under which `boxes` lie inside their images.

    For each box, `image_sizes` has its image's width and height, and `declared_areas` its area or None.
    """
    areas = np.array([area if isinstance(area, int | float) else np.nan for area in declared_areas])
    limits = np.hstack([image_sizes, image_sizes])
    box_formats = []
    with np.errstate(all="ignore"):
        for box_format in CHOICES["box_format"]:
            xyxy = to_xyxy(boxes, box_format)
            is_inside = (xyxy >= -_EDGE_TOLERANCE * limits) & (xyxy <= (1 + _EDGE_TOLERANCE) * limits)
            if _is_nearly_all_true(is_inside.all(axis=1) & (xyxy[:, 2:] >= xyxy[:, :2]).all(axis=1)):
                box_formats.append(box_format)
        matches_area = np.isclose(boxes[:, 2] * boxes[:, 3], areas, rtol=_AREA_TOLERANCE, atol=1)
    # An `area` equal to the product of the last two coordinates implies COCO's xywh.
    is_coco = "xywh" in box_formats and _is_nearly_all_true(matches_area & (areas > 1))
    return ["xywh"] if is_coco else box_formats


def _is_nearly_all_true(mask: Array) -> bool:
    return bool(mask.mean() >= 1 - _MAX_OUTLIER_FRACTION)


def read_image_size(image: Any, assumes_exif: bool) -> ImageSize | None:
    """Return the width and height of `image`, or None if it is unreadable."""
    if isinstance(image, np.ndarray):
        return image.shape[1], image.shape[0]
    with suppress(InputError):
        if not isinstance(image, OSError):
            header = codec.read_header(image[0] if isinstance(image, list) else image)
            size = header.width, header.height
            return size[::-1] if assumes_exif and header.is_transposed else size
    return None
