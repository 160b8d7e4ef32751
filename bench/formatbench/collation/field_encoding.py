"""Validate one sample's value of an extra field, and encode it as `core/extra_fields.py` specifies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.core.extra_fields import pack_polygons
from formatbench.core.field_roles import FieldSpec, to_json_text
from formatbench.errors import InputError
from formatbench.images import codec, masks


def encode_value(value: Any, spec: FieldSpec, box_count: int, size: tuple[int, int], encoded: bool) -> Array:
    """Encode one sample's `value` as a column's row. An `InputError` holds a clause that gives the cause."""
    try:
        if spec.role == "mask":
            return _encode_mask(value, spec, size, encoded)
        if spec.role == "polygons":
            return _encode_polygons(value, spec, box_count)
        if spec.per == "box" and value is not None and len(value) != box_count:
            raise InputError(f"it has {len(value)} values for {box_count} boxes")
        if spec.content_type == "numbers":
            return _encode_numbers(value, spec, box_count)
        if value is None or (spec.per == "box" and all(item is None for item in value)):
            return np.empty(0, np.uint8)
        for rle in filter(None, value) if spec.role == "rle" else ():
            _check_size(rle["size"], size)
            masks.validate_rle_counts(rle)
        if spec.content_type == "bytes":
            return np.frombuffer(value, np.uint8)
        text = to_json_text(value) if spec.content_type == "json" else str.__str__(value)
        return np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError, KeyError) as error:
        raise InputError(f"{value!r:.60} is not the {spec.role} that is expected") from error


def _check_size(actual_size: Sequence[int], size: tuple[int, int]) -> None:
    if tuple(actual_size) != size:
        raise InputError(
            f"the mask is {actual_size[1]}×{actual_size[0]}, but the image is {size[1]}×{size[0]}"
        )


def _encode_mask(value: Any, spec: FieldSpec, size: tuple[int, int], encoded: bool) -> Array:
    if value is None:
        return np.empty(0, np.uint8 if encoded else spec.dtype)
    if isinstance(value, bytes):
        _check_size(codec.read_header(value)[:2], size)
        mask = masks.decode_mask(value, spec.dtype)
        if encoded and value.startswith(b"\x89PNG"):
            return np.frombuffer(value, np.uint8)
    else:
        mask = masks.cast_mask(np.asarray(value), spec.dtype)
        _check_size(mask.shape, size)
    return np.frombuffer(masks.encode_mask(mask), np.uint8) if encoded else mask.reshape(-1)


def _encode_polygons(value: Any, spec: FieldSpec, box_count: int) -> Array:
    is_packed = isinstance(value, np.ndarray) and value.ndim == 2
    points = value if is_packed else pack_polygons(() if value is None else value)
    if len(points) and not 0 <= points[0, 2] <= points[:, 2].max() < box_count:
        raise InputError(f"it has outlines for more than the {box_count} boxes")
    return np.asarray(points, spec.dtype).reshape(-1, 3)


def _encode_numbers(value: Any, spec: FieldSpec, box_count: int) -> Array:
    shape = spec.shape
    if value is None and spec.per == "sample":
        raise InputError("it is missing, though the samples before it have one")
    if value is None:
        return np.full((box_count if spec.per == "box" else 0, *shape), _get_fill_value(spec), spec.dtype)
    rows = value if spec.per in ("box", "list") else [value]
    # Most values are plain numbers of the declared type, which need none of the checks below.
    if not shape and (array := np.array(rows)).ndim == 1 and array.dtype == spec.dtype:
        return array
    if not isinstance(rows, np.ndarray):
        rows = [np.full(shape, _get_fill_value(spec)) if row is None else row for row in rows]
    # Keypoints may come flat, as COCO has them.
    for row in rows if shape else ():
        if np.size(row) != np.prod(shape):
            expected = " × ".join(map(str, shape))
            raise InputError(f"one value has {np.size(row)} numbers, where {expected} are expected")
    array = np.asarray(rows).reshape(len(rows), *shape)
    with np.errstate(invalid="ignore"):
        numbers = array.astype(spec.dtype, copy=False)
    if array.dtype.kind not in "biuf" or (numbers.dtype.kind != "f" and (numbers != array).any()):
        raise InputError(f"{value!r:.60} does not fit its type, {spec.dtype}")
    return numbers


def _get_fill_value(spec: FieldSpec) -> float:
    """Return a box's fill value: -1 for a category, NaN for a float, and otherwise 0."""
    if spec.role == "category":
        return -1
    return np.nan if spec.dtype.startswith("float") and spec.role != "points" else 0
