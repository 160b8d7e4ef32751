"""A shuffle buffer over batches. Each sample is copied in once and out once, with no per-sample objects."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Indices,
    Nested,
    Ragged,
    gather_rows,
    join_columns,
    lengths_to_offsets,
)
from formatbench.core.schema import Schema

DEFAULT_BUFFER_SAMPLES = 1000
# `Loader` streams this many shards at once by default, since one shard of sorted data holds few classes.
# Each remote scan may prefetch 64 MiB, which limits the count.
DEFAULT_INTERLEAVED_SCANS = 32
_DEFAULT_BUFFER_BYTES = 256 << 20
# A buffer that held most of a small measured subset would shuffle better than it does in training.
_MAX_MEASURED_BUFFER_FRACTION = 0.1
# Ragged rows above this size are stored individually, so that the allocator can reuse their memory.
_LONG_ROW_BYTES = 2048
# Short rows are stored contiguously, in an array of this multiple of their total size.
_GROWTH_FACTOR = 4


def compute_default_buffer_samples(schema: Schema) -> int:
    """Return the size of `Loader`'s buffer for a store without random access."""
    return max(DEFAULT_BUFFER_SAMPLES, _DEFAULT_BUFFER_BYTES * schema.samples // max(schema.payload_bytes, 1))


def compute_measured_buffer_samples(sample_count: int) -> int:
    """Return the default buffer size for measuring a dataset of `sample_count` samples."""
    return min(DEFAULT_BUFFER_SAMPLES, math.ceil(_MAX_MEASURED_BUFFER_FRACTION * sample_count))


def round_up_to_batch_size(sample_count: int, batch_size: int) -> int:
    return -(-sample_count // batch_size) * batch_size


def shuffle_batches(
    batches: Iterable[Batch], buffer_samples: int, batch_size: int, generator: np.random.Generator
) -> Iterator[Batch]:
    """Fill a buffer of `buffer_samples`, yield one random batch per input batch, and then drain it.

    Every batch but the last must have `batch_size` samples. The order depends only on the sample count and on
    `generator`, never on the content.
    """
    slot_count = round_up_to_batch_size(buffer_samples, batch_size) + batch_size
    buffers: dict[str, _Slots] = {}
    free_slots = np.arange(slot_count)

    def take_batch(slots: Indices) -> Batch:
        return Batch({name: column.take(slots) for name, column in buffers.items()})

    for batch in batches:
        buffers = buffers or {name: _create_slots(batch[name], slot_count) for name in batch.columns}
        slots, free_slots = free_slots[: len(batch)], free_slots[len(batch) :]
        for name, column in batch.columns.items():
            buffers[name].put(slots, column)
        if not len(free_slots):
            free_slots = generator.choice(slot_count, batch_size, replace=False)
            yield take_batch(free_slots)
    remaining_slots = generator.permutation(np.setdiff1d(np.arange(slot_count), free_slots))
    for start in range(0, len(remaining_slots), batch_size):
        yield take_batch(remaining_slots[start : start + batch_size])


class _FixedSlots:
    def __init__(self, column: Array, slot_count: int) -> None:
        self._rows = np.empty((slot_count, *column.shape[1:]), column.dtype)

    def put(self, slots: Indices, column: Column) -> None:
        self._rows[slots] = column

    def take(self, slots: Indices) -> Column:
        return self._rows.take(slots, axis=0)


class _ShortRowSlots:
    def __init__(self, column: Ragged, slot_count: int) -> None:
        self._values, self._used_count = column.values[:0].copy(), 0
        self._starts, self._lengths = np.zeros((2, slot_count), np.int64)

    def put(self, slots: Indices, column: Column) -> None:
        assert isinstance(column, Ragged)
        if self._used_count + len(column.values) > len(self._values):
            live_rows = gather_rows(self._values, self._starts, self._lengths)
            self._starts, self._used_count = live_rows.offsets[:-1], len(live_rows.values)
            capacity = _GROWTH_FACTOR * (self._used_count + len(column.values))
            self._values = np.empty((capacity, *live_rows.values.shape[1:]), live_rows.values.dtype)
            self._values[: self._used_count] = live_rows.values
        self._values[self._used_count : self._used_count + len(column.values)] = column.values
        self._starts[slots], self._lengths[slots] = column.offsets[:-1] + self._used_count, column.lengths
        self._used_count += len(column.values)

    def take(self, slots: Indices) -> Column:
        return gather_rows(self._values, self._starts[slots], self._lengths[slots])


class _LongRowSlots:
    def __init__(self) -> None:
        self._rows: dict[int, Column] = {}

    def put(self, slots: Indices, column: Column) -> None:
        self._rows.update(zip(slots.tolist(), (row.copy() for row in column), strict=True))

    def take(self, slots: Indices) -> Column:
        rows = [self._rows.pop(slot) for slot in slots.tolist()]
        offsets, joined = lengths_to_offsets([len(row) for row in rows]), join_columns(rows)
        return Nested(joined, offsets) if isinstance(joined, Ragged) else Ragged(joined, offsets)  # type: ignore[arg-type]


_Slots = _FixedSlots | _ShortRowSlots | _LongRowSlots


def _create_slots(column: Column, slot_count: int) -> _Slots:
    if isinstance(column, np.ndarray):
        return _FixedSlots(column, slot_count)
    if isinstance(column, Ragged) and column.values.nbytes <= _LONG_ROW_BYTES * len(column):
        return _ShortRowSlots(column, slot_count)
    return _LongRowSlots()
