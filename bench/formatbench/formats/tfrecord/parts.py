"""Conversions between a sample's fields and the features of an `Example`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Indices,
    Nested,
    Ragged,
    get_column_arrays,
    lengths_to_offsets,
)
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.features import DType
from formatbench.tfrecord.inspection.wire import MAX_VARINT_BYTES
from formatbench.tfrecord.lists import FeatureColumn

# The maximum size of the tag and length that precede a bytes value.
ITEM_HEADER_BYTES = 6


class Key(NamedTuple):
    """The type and shape that a reader may expect of a feature."""

    dtype: DType
    length: int | None = 1
    """The number of values in each record, or None if it varies."""
    item_bytes: int | None = None
    """The length of each bytes value, if it is fixed."""


class Part(ABC):
    keys: Mapping[str, Key]
    """The keys that reading needs."""
    write_only_keys: tuple[str, ...] = ()
    """Keys that are written only for other readers."""

    @abstractmethod
    def encode(self, batch: Batch) -> dict[str, FeatureColumn]: ...

    @abstractmethod
    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        """Add to `columns`, which holds the output of earlier parts.

        `features` is validated against `keys`.
        """

    def compute_max_bytes(self, schema: Schema) -> int:
        """Return an upper bound on the dataset's value bytes, beyond one number per key and record."""
        return 0


class BytesPart(Part):
    """A little-endian bytes value for each row, or for each item of a nested field."""

    def __init__(self, field: Field, key: str) -> None:
        self._field = field
        self._key = key
        self._value_bytes = field.value_bytes
        self._dtype = np.dtype(field.dtype).newbyteorder("<")
        count = None if field.kind == "nested" else 1
        self.keys = {key: Key("bytes", count, self._value_bytes if field.kind == "fixed" else None)}

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        values, *levels = get_column_arrays(batch[self._field.name])
        data = np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8)
        width = self._value_bytes
        items = levels[0] * width if levels else get_uniform_offsets(len(batch), width)
        offsets = np.ascontiguousarray(levels[1]) if len(levels) == 2 else get_uniform_offsets(len(batch))
        return {self._key: FeatureColumn(data, items, offsets)}

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        lists, field = features[self._key], self._field
        if field.kind == "fixed":
            shape = (len(lists.offsets) - 1, *field.shape)
            columns[field.name] = np.ndarray(shape, self._dtype, lists.values)
            return
        byte_offsets = lists.offsets if lists.items is None else lists.items
        items = to_value_offsets(byte_offsets, self._value_bytes, self._key)
        rows = Ragged(np.ndarray((items.item(-1), *field.shape), self._dtype, lists.values), items)
        columns[field.name] = rows if field.kind == "ragged" else Nested(rows, lists.offsets)

    def compute_max_bytes(self, schema: Schema) -> int:
        return self._field.total * self._value_bytes + self._field.items * ITEM_HEADER_BYTES


class ListPart(Part):
    """A row's numbers as one flat int64 or float list."""

    def __init__(self, field: Field, key: str, dtype: DType) -> None:
        self._field = field
        self._key = key
        self._dtype = dtype
        self._width = math.prod(field.shape)
        self._shape = (-1, *field.shape)
        self._field_dtype = np.dtype(field.dtype)
        self.keys = {key: Key(dtype, self._width if field.kind == "fixed" else None)}

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        return self._encode_column(batch[self._field.name])

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        lists, field = features[self._key], self._field
        values = lists.values if lists.values.dtype is self._field_dtype else lists.values.astype(field.dtype)
        if field.kind == "fixed":
            columns[field.name] = values.reshape(self._shape) if field.shape else values
        else:
            offsets = to_value_offsets(lists.offsets, self._width, self._key)
            columns[field.name] = Ragged(values.reshape(self._shape) if field.shape else values, offsets)

    def compute_max_bytes(self, schema: Schema) -> int:
        varint_bytes = 2 if self._field.dtype == "uint8" else MAX_VARINT_BYTES
        value_bytes = 4 if self._dtype == "float32" else varint_bytes
        return self._field.total * self._width * value_bytes

    def _encode_column(self, column: Column) -> dict[str, FeatureColumn]:
        values, *levels = get_column_arrays(column)
        offsets = levels[0] * self._width if levels else get_uniform_offsets(len(values), self._width)
        flat = np.ascontiguousarray(values, self._dtype).reshape(-1)
        return {self._key: FeatureColumn(flat, None, offsets)}


class FrameListPart(ListPart):
    """A clip's frames concatenated in one list. They have equal sizes, so their count splits them again."""

    def __init__(self, field: Field, key: str, dtype: DType, count_key: str) -> None:
        super().__init__(field, key, dtype)
        self._count_key = count_key
        self.keys = {**self.keys, count_key: Key("int64")}

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        clips: Nested = batch[self._field.name]
        joined = Ragged(clips.items.values, clips.items.offsets[clips.offsets])
        if not np.array_equal(_compute_frame_offsets(joined, clips.lengths), clips.items.offsets):
            raise UnsupportedError("a list of numbers cannot hold a clip whose frames differ in size")
        return self._encode_column(joined) | {self._count_key: to_scalar_lists(clips.lengths)}

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        super().decode(features, columns)
        values, offsets = get_column_arrays(columns[self._field.name])
        joined, counts = Ragged(values, offsets), features[self._count_key].values
        lengths = joined.lengths
        is_out_of_range = (counts < 0) | (counts > self._field.items)
        if (is_out_of_range | (lengths // counts.clip(1) * counts != lengths)).any():
            raise DamagedError(f"'{self._key}' does not divide into '{self._count_key}' frames")
        frames = Ragged(values, _compute_frame_offsets(joined, counts))
        columns[self._field.name] = Nested(frames, lengths_to_offsets(counts))


class PaddedPart(Part):
    """Ragged fields with equal row lengths, as lists zero-padded to the dataset's longest row."""

    def __init__(self, fields: Mapping[str, tuple[Field, DType]], count_key: str) -> None:
        self._fields = fields
        self._count_key = count_key
        self._max_length = max(field.longest for field, _ in fields.values())
        keys = {key: Key(dtype, self._max_length * math.prod(f.shape)) for key, (f, dtype) in fields.items()}
        self.keys = {count_key: Key("int64")} | keys

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        counts = get_shared_counts(batch, [field.name for field, _ in self._fields.values()])
        used, lists = self._find_unpadded_indices(counts), {self._count_key: to_scalar_lists(counts)}
        for key, (field, dtype) in self._fields.items():
            padded = np.zeros((len(batch) * self._max_length, *field.shape), dtype)
            padded[used] = batch[field.name].values
            offsets = get_uniform_offsets(len(batch), self.keys[key].length or 0)
            lists[key] = FeatureColumn(padded.reshape(-1), None, offsets)
        return lists

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        counts = features[self._count_key].values
        if counts.min() < 0 or counts.max() > self._max_length:
            raise DamagedError(f"'{self._count_key}' is not from 0 to {self._max_length}")
        used, offsets = self._find_unpadded_indices(counts), lengths_to_offsets(counts)
        for key, (field, _) in self._fields.items():
            padded = features[key].values.reshape(len(counts) * self._max_length, *field.shape)
            columns[field.name] = Ragged(padded.take(used, axis=0).astype(field.dtype, copy=False), offsets)

    def compute_max_bytes(self, schema: Schema) -> int:
        return schema.samples * MAX_VARINT_BYTES * sum(key.length or 0 for key in self.keys.values())

    def _find_unpadded_indices(self, counts: Indices) -> Indices:
        return np.flatnonzero(np.arange(self._max_length) < counts[:, np.newaxis])


class WriteOnlyPart(Part):
    """Keys that are written only for other readers."""

    keys: Mapping[str, Key] = MappingProxyType({})

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        return None


class CountPart(WriteOnlyPart):
    """The length of each row, which other readers expect. formatbench derives it from the row."""

    def __init__(self, name: str, key: str) -> None:
        self._name = name
        self.write_only_keys = (key,)

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        return {self.write_only_keys[0]: to_scalar_lists(batch[self._name].lengths)}


class SizePart(Part):
    """Height, width and channels, under a key each."""

    def __init__(self, field: Field, *keys: str) -> None:
        self._dtype = np.dtype(field.dtype)
        self.keys = dict.fromkeys(keys, Key("int64"))

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        return {key: to_scalar_lists(batch["size"][:, axis]) for axis, key in enumerate(self.keys)}

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        dimensions = [features[key].values for key in self.keys]
        columns["size"] = size = np.empty((len(dimensions[0]), 3), self._dtype)
        size[:, 0], size[:, 1], size[:, 2] = dimensions


def to_scalar_lists(values: Array) -> FeatureColumn:
    return FeatureColumn(np.ascontiguousarray(values, np.int64), None, get_uniform_offsets(len(values)))


def get_shared_counts(batch: Batch, names: list[str]) -> Indices:
    first: Ragged = batch[names[0]]
    if not all(np.array_equal(batch[name].offsets, first.offsets) for name in names[1:]):
        raise UnsupportedError(f"these options need as many {' as '.join(names)} in every sample")
    return first.lengths


def to_value_offsets(offsets: Indices, width: int, key: str) -> Indices:
    """Return `offsets` divided by `width`. Raise `DamagedError` if any leaves a remainder."""
    if width == 1:
        return offsets
    value_offsets = offsets // width
    if (value_offsets * width).tobytes() != offsets.tobytes():
        raise DamagedError(f"'{key}' does not divide into values of {width}")
    return value_offsets


def _compute_frame_offsets(clips: Ragged, counts: Indices) -> Indices:
    return lengths_to_offsets((clips.lengths // counts.clip(1)).repeat(counts))
