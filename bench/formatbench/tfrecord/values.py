"""Convert Python and NumPy values to bytes, float32 or int64 columns, rejecting those out of range."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Nested, Ragged, lengths_to_offsets
from formatbench.errors import InputError
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.features import SparseArray
from formatbench.tfrecord.lists import FeatureColumn

_STRING_TYPES = bytes | str | bytearray | memoryview


def to_feature_column(key: str, column: Any) -> FeatureColumn:
    """Convert an array or a list with a row per record, or a `Ragged`, `Nested` or `SparseArray` column."""
    if isinstance(column, Nested):
        data = _validate_bytes(column.items.values)
        return FeatureColumn(data, _validate_offsets(column.items), _validate_offsets(column))
    if isinstance(column, Ragged):
        offsets = _validate_offsets(column)
        if column.values.dtype == np.uint8 and column.values.ndim == 1:
            return FeatureColumn(_validate_bytes(column.values), offsets, get_uniform_offsets(len(column)))
        return _build_column(_flatten_value(key, column.values), offsets * math.prod(column.values.shape[1:]))
    if isinstance(column, SparseArray) and len(column.dense_shape) == 2:
        order = np.lexsort(column.indices.T[::-1])
        counts = np.bincount(column.indices[:, 0], minlength=column.dense_shape[0])
        return _build_column(_flatten_value(key, column.values[order]), lengths_to_offsets(counts))
    if isinstance(column, np.ndarray) and column.ndim and (column.dtype != object or not column.size):
        offsets = get_uniform_offsets(len(column), math.prod(column.shape[1:]))
        return _build_column(_flatten_value(key, column), offsets)
    if isinstance(column, _STRING_TYPES) or not (isinstance(column, Sequence) or np.ndim(column)):
        raise InputError(
            f"Key {key!r}: a batch needs a row for each record, not one {type(column).__name__}."
        )
    rows = [_flatten_value(key, row) for row in column]
    typed_rows = [row for row in rows if row is not None]
    if len({row.dtype for row in typed_rows}) > 1:
        raise InputError(f"Key {key!r}: its rows are of different types. Give them all the same one.")
    offsets = lengths_to_offsets([0 if row is None else len(row) for row in rows])
    if rows and not typed_rows:
        raise InputError(
            f"Key {key!r}: an empty list has no type. Give an array of int64, float32 or object (bytes)."
        )
    return _build_column(np.concatenate(typed_rows) if typed_rows else None, offsets)


def _build_column(values: Array | None, offsets: Array) -> FeatureColumn:
    if values is not None and values.dtype == object:
        joined = Ragged.from_bytes(values.tolist())
        return FeatureColumn(joined.values, joined.offsets, offsets)
    return FeatureColumn(np.empty(0, np.int64) if values is None else values, None, offsets)


def _validate_offsets(column: Ragged | Nested) -> Array:
    offsets = np.ascontiguousarray(column.offsets, np.int64)
    end = len(column.items if isinstance(column, Nested) else column.values)
    if offsets[:1].tolist() != [0] or offsets[-1] != end or (offsets[1:] < offsets[:-1]).any():
        raise InputError(f"The offsets of a ragged column must increase from 0 to its {end:,} values.")
    return offsets


def _validate_bytes(values: Array) -> Array:
    if values.dtype != np.uint8 or values.ndim != 1:
        raise InputError(f"The items of a nested column must be bytes, not {values.dtype}.")
    return np.ascontiguousarray(values)


def _flatten_value(key: str, value: Any) -> Array | None:
    """Return a flat array of int64, float32 or bytes objects, or None for an empty list without a dtype."""
    if isinstance(value, SparseArray):
        value = value.values
    has_dtype = isinstance(value, np.ndarray | np.generic)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return _cast_numbers(key, np.asarray(value).reshape(-1))
    try:
        items = np.array(_convert_buffers(value), object).reshape(-1).tolist()
    except ValueError:
        items = [value]
    if not items and not has_dtype:
        return None
    if all(isinstance(item, _STRING_TYPES) for item in items):
        return np.array([_encode_string(key, item) for item in items], object)
    if all(isinstance(item, int | np.integer | np.bool_) for item in items):
        try:
            return np.array([int(item) for item in items], np.int64)
        except OverflowError:
            raise InputError(f"Key {key!r}: {max(items, key=abs)} does not fit an int64.") from None
    if all(isinstance(item, int | float | np.integer | np.floating) for item in items):
        try:
            return _cast_numbers(key, np.array(items, np.float64))
        except OverflowError:
            raise InputError(f"Key {key!r}: an integer among its floats does not fit a float32.") from None
    type_names = " and ".join(sorted({type(item).__name__ for item in items}))
    raise InputError(
        f"Key {key!r}: a feature holds integers, floats or bytes in a rectangular shape, not {type_names}."
    )


def _convert_buffers(value: Any) -> Any:
    """Convert each bytearray and memoryview to bytes, since NumPy would treat it as a list of integers."""
    if isinstance(value, list | tuple):
        return [_convert_buffers(item) for item in value]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _encode_string(key: str, item: Any) -> bytes:
    try:
        return item.encode() if isinstance(item, str) else bytes(item)
    except UnicodeEncodeError:
        raise InputError(f"Key {key!r}: UTF-8 cannot encode {item!r}. Give it as bytes.") from None


def _cast_numbers(key: str, values: Array) -> Array:
    if values.dtype.kind != "f":
        if values.dtype.kind == "u" and int(values.max(initial=0)) >= 2**63:
            raise InputError(f"Key {key!r}: {values.max()} does not fit an int64.")
        return np.ascontiguousarray(values, np.int64)
    with np.errstate(over="ignore"):
        float32_values = np.ascontiguousarray(values, np.float32)
    if values.itemsize > 4 and len(overflowed := values[np.isinf(float32_values) & np.isfinite(values)]):
        raise InputError(
            f"Key {key!r}: {overflowed[0]} would become infinity as a float32. Store it as bytes."
        )
    return float32_values
