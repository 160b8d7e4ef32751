"""Parse `Example`s by a spec, with TensorFlow's rules."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError
from formatbench.tfrecord.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    SparseArray,
    Spec,
    VarLenFeature,
    get_default_values,
    get_padding_value,
    normalize_spec,
)
from formatbench.tfrecord.files import PathLike, read_record_chunks
from formatbench.tfrecord.lists import ColumnExtractor, FeatureColumn, WrongTypeError
from formatbench.tfrecord.raw import decode_raw, to_numeric_dtype
from formatbench.tfrecord.records import Records, rebatch_records


def parse_example(records: Iterable[bytes], spec: Spec) -> dict[str, Any]:
    """Parse `records` into an array per key, or a `SparseArray` for a `VarLenFeature`, one row per record."""
    return _build_parser(spec, {})(Records.from_payloads(records))


def parse_single_example(record: bytes, spec: Spec) -> dict[str, Any]:
    """Parse one record as `parse_example` does, without the batch axis."""
    return remove_batch_axis(parse_example([record], spec))


def read_batches(
    paths: PathLike | Iterable[PathLike],
    spec: Spec,
    batch_size: int = 256,
    *,
    check_crc: bool = True,
    decode: Mapping[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield parsed batches from `paths`, in order. All but the last have `batch_size` records.

    `decode` maps bytes keys to dtypes. The result equals that of `decode_raw`, without its two copies.
    """
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise InputError(f"batch_size must be an integer of at least 1, not {batch_size!r}.")
    files = [paths] if isinstance(paths, str | bytes) or not isinstance(paths, Iterable) else paths
    chunks = (chunk for path in files for chunk in read_record_chunks(path, check_crc=check_crc))
    return map(_build_parser(spec, decode or {}), rebatch_records(chunks, batch_size))


def remove_batch_axis(parsed: dict[str, Any]) -> dict[str, Any]:
    return {
        key: SparseArray(value.indices[:, 1:], value.values, value.dense_shape[1:])
        if isinstance(value, SparseArray)
        else value[0, ...]
        for key, value in parsed.items()
    }


def get_fill_value(key: str, feature: Feature) -> Array | None:
    """Return the feature's default or padding. An invalid one raises even if no record would use it."""
    if isinstance(feature, FixedLenFeature):
        return get_default_values(feature, key)
    if isinstance(feature, VarLenFeature):
        return None
    if not feature.allow_missing:
        raise InputError(f"Key {key!r}: in an Example, a FixedLenSequenceFeature needs allow_missing=True.")
    if not math.prod(feature.shape):
        raise InputError(f"Key {key!r}: steps of shape {feature.shape} are empty. Use sizes of at least 1.")
    return get_padding_value(feature.default_value, feature.dtype, f"Key {key!r}")


def convert_column(
    column: FeatureColumn, feature: Feature, fill_value: Array | None
) -> Array | SparseArray | int:
    """Return `column` as the array that `feature` specifies, or the index of the first mismatched row."""
    row_count = len(column.offsets) - 1
    if isinstance(feature, VarLenFeature):
        indices = np.empty((column.offsets.item(-1), 2), np.int64)
        indices[:, 0], indices[:, 1] = compute_value_indices(column.offsets)
        dense_shape = np.array([row_count, column.counts.max(initial=0)], np.int64)
        return SparseArray(indices, column.to_flat_array(), dense_shape)
    size = math.prod(feature.shape)
    if isinstance(feature, FixedLenSequenceFeature):
        if len(invalid_indices := np.flatnonzero(column.counts % size)):
            return int(invalid_indices[0])
        padded = pad_rows(column.to_flat_array(), column.counts, fill_value)
        return padded.reshape(row_count, padded.shape[1] // size, *feature.shape)
    if column.uniform_count == size or not row_count:
        return column.to_flat_array().reshape(row_count, *feature.shape)
    absent = np.zeros(row_count, bool) if column.absent is None else column.absent
    if len(invalid_indices := np.flatnonzero(np.where(absent, fill_value is None, column.counts != size))):
        return int(invalid_indices[0])
    values = column.to_flat_array()
    dense = np.empty((row_count, size), values.dtype)
    dense[absent] = fill_value
    dense[~absent] = values.reshape(row_count - int(absent.sum()), size)
    return dense.reshape(row_count, *feature.shape)


def compute_value_indices(offsets: Indices) -> tuple[Indices, Indices]:
    """Return the row index of each value, and its index within that row."""
    rows = np.arange(len(offsets) - 1, dtype=np.int64).repeat(offsets[1:] - offsets[:-1])
    return rows, np.arange(len(rows), dtype=np.int64) - offsets[rows]


def pad_rows(values: Array, counts: Indices, fill_value: Any, width: int | None = None) -> Array:
    """Split `values` into rows of `counts` values, padded to `width` or to the longest row."""
    width = int(counts.max(initial=0)) if width is None else width
    padded = np.full((len(counts), width, *values.shape[1:]), fill_value, values.dtype)
    padded[np.arange(width) < counts[:, np.newaxis]] = values
    return padded


def _build_parser(spec: Spec, decode: Mapping[str, Any]) -> Callable[[Records], dict[str, Any]]:
    spec = normalize_spec(spec)
    raw_keys = _resolve_raw_keys(spec, decode)
    fill_values = {key: get_fill_value(key, feature) for key, feature in spec.items()}
    extract = ColumnExtractor({key: feature.dtype for key, feature in spec.items()})

    def parse_records(records: Records) -> dict[str, Any]:
        try:
            columns = extract(records)
        except WrongTypeError as error:
            raise _build_mismatch_error(records, error.row, error.key, spec[error.key]) from None
        parsed: dict[str, Any] = {}
        for key, feature in spec.items():
            if key in raw_keys and (numbers := _view_as_numbers(columns[key], *raw_keys[key])) is not None:
                parsed[key] = numbers
                continue
            result = convert_column(columns[key], feature, fill_values[key])
            if isinstance(result, int):
                raise _build_mismatch_error(records, result, key, feature)
            parsed[key] = (
                _decode_raw_values(records, key, result, raw_keys[key][1]) if key in raw_keys else result
            )
        return parsed

    return parse_records


def _resolve_raw_keys(spec: Spec, decode: Mapping[str, Any]) -> dict[str, tuple[list[int], np.dtype[Any]]]:
    if not isinstance(decode, Mapping):
        raise InputError(f'decode is a dict such as {{"image_raw": "uint8"}}, not {type(decode).__name__}.')
    raw_keys = {}
    for key, dtype in decode.items():
        feature = spec.get(key)
        if not isinstance(feature, FixedLenFeature) or feature.dtype != "bytes":
            raise InputError(f'To decode {key!r}, the spec must have it as a FixedLenFeature of "bytes".')
        raw_keys[key] = list(feature.shape), to_numeric_dtype(dtype)
    return raw_keys


def _view_as_numbers(column: FeatureColumn, shape: list[int], dtype: np.dtype[Any]) -> Array | None:
    """View the bytes values as numbers, or return None if any is absent or their lengths differ."""
    size = column.get_uniform_item_bytes()
    if column.uniform_count != math.prod(shape) or not size or size % dtype.itemsize:
        return None
    numbers = column.values.view(dtype.newbyteorder("<"))
    numbers = numbers.astype(dtype, copy=not column.values.flags.writeable)
    return numbers.reshape(-1, *shape, size // dtype.itemsize)


def _decode_raw_values(records: Records, key: str, values: Any, dtype: np.dtype[Any]) -> Array:
    sizes = np.fromiter(map(len, values.flat), np.int64, values.size)
    if len(invalid_indices := np.flatnonzero((sizes != sizes[:1]) | (sizes % dtype.itemsize != 0))):
        index = int(invalid_indices[0])
        cause = f"the batch's first has {sizes[0]:,}" if index else f"a {dtype} takes {dtype.itemsize}"
        raise InputError(
            f"{records.describe_row(index // values[:1].size)}, key {key!r}: found a value of "
            f"{sizes[index]:,} bytes, but {cause}. Leave the key out of decode to get its bytes."
        )
    return decode_raw(values, dtype)


def _build_mismatch_error(records: Records, row: int, key: str, feature: Feature) -> InputError:
    from formatbench.tfrecord.messages import DECODE_ERRORS, Example, SequenceExample, decode_messages
    from formatbench.tfrecord.mismatch_errors import build_feature_error

    feature_maps = [example.features.feature for example in decode_messages(records, Example)]
    with suppress(*DECODE_ERRORS):
        [payload] = records.slice(row, row + 1)
        feature_lists = SequenceExample.FromString(payload).feature_lists.feature_list
        if key not in feature_maps[row] and key in feature_lists:
            return InputError(
                f"{records.describe_row(row)} is a SequenceExample, and {key!r} is one of its feature lists. "
                "Use parse_sequence_example, with the key in its sequence spec."
            )
    return build_feature_error(records, feature_maps, row, key, feature)
