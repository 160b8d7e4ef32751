"""Sequences of byte strings, and vectorized concatenation of a part of each into a column."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from formatbench.core.columns import Array, Indices, lengths_to_offsets

# With fewer strings than this, NumPy's cost for each call is more than Python's for each string.
_MIN_VECTORIZED_STRINGS = 64
# Up to this size, copying a string once more costs less than slicing it several times.
_MAX_COPIED_BYTES = 8 << 10
# Up to this many values a string, an index of every value costs less than a slice of every string.
_MAX_INDEXED_VALUES = 16


class ContiguousByteStrings:
    """Byte strings in one uint8 buffer."""

    def __init__(self, data: Array, starts: Indices, sizes: Indices) -> None:
        self._data, self._starts, self.sizes = data, starts, sizes
        if not are_in_bounds(starts, sizes, len(data)):
            raise ValueError("its index points outside its data")

    def gather_prefixes(self, size: int) -> Array:
        """Concatenate the first `size` bytes of each string. No string may be shorter."""
        return _gather_windows(self._data, self._starts, size)

    def concatenate_all(self) -> Array:
        return join_runs(self._data, self._starts, self.sizes)

    def split_columns(self, bounds: Indices, widths: Sequence[int]) -> Sequence[Array | bytearray]:
        """Column i joins bytes `bounds[i]` to `bounds[i + 1]` of each string: values of `widths[i]` bytes."""
        bounds = bounds + self._starts
        if len(self._starts) < _MIN_VECTORIZED_STRINGS:
            return _slice_columns([self._data.data] * len(self._starts), bounds)
        runs = zip(bounds[:-1], bounds[1:] - bounds[:-1], widths, strict=True)
        return [join_runs(self._data, starts, sizes // (width or 1), width) for starts, sizes, width in runs]


class ScatteredByteStrings:
    """Byte strings that each have their own buffer."""

    def __init__(self, views: Sequence[memoryview], sizes: Indices) -> None:
        self._views, self.sizes = views, sizes

    def gather_prefixes(self, size: int) -> Array:
        return np.frombuffer(bytearray().join([view[:size] for view in self._views]), np.uint8)

    def concatenate_all(self) -> Array:
        return np.frombuffer(bytearray().join(self._views), np.uint8)

    def split_columns(self, bounds: Indices, widths: Sequence[int]) -> Sequence[Array | bytearray]:
        return _slice_columns(self._views, bounds)


type ByteStrings = ContiguousByteStrings | ScatteredByteStrings


def to_byte_strings(strings: Sequence[bytes | memoryview]) -> ByteStrings:
    lengths = list(map(len, strings))
    sizes = np.array(lengths, np.int64)
    if len(strings) < _MIN_VECTORIZED_STRINGS or sum(lengths) > _MAX_COPIED_BYTES * len(strings):
        views = [string if type(string) is memoryview else memoryview(string) for string in strings]
        return ScatteredByteStrings(views, sizes)
    data = np.frombuffer(b"".join(strings), np.uint8)
    return ContiguousByteStrings(data, lengths_to_offsets(sizes)[:-1], sizes)


def are_in_bounds(starts: Indices, sizes: Indices, size_bytes: int) -> bool:
    """Return whether the ranges lie within `size_bytes`. They may be corrupt, so any sum can overflow."""
    if not len(starts):
        return True
    # A difference can only overflow where one of the first two is negative.
    margins = starts | sizes | (size_bytes - starts) | (size_bytes - starts - sizes)
    return bool(margins.item(margins.argmin()) >= 0)


def join_runs(data: Array, starts: Indices, counts: Indices, width: int = 1) -> Array:
    """Concatenate runs of `counts` values of `width` bytes, which must lie within `data`."""
    if len(starts) >= _MIN_VECTORIZED_STRINGS:
        offsets = lengths_to_offsets(counts)
        value_count, first_count = offsets.item(-1), counts.item(0)
        has_small_first_run = 0 < first_count * width <= _MAX_COPIED_BYTES
        if value_count == first_count * len(counts) and has_small_first_run and (counts == first_count).all():
            return _gather_windows(data, starts, first_count * width)
        if 0 < value_count <= _MAX_INDEXED_VALUES * len(counts) and width <= _MAX_COPIED_BYTES:
            shifts = (starts - offsets[:-1] * width).repeat(counts)
            return _gather_windows(data, shifts + np.arange(0, value_count * width, width), width)
    view, runs = data.data, zip(starts.tolist(), counts.tolist(), strict=True)
    chunks = [view[start : start + count * width] for start, count in runs]
    return np.frombuffer(bytearray().join(chunks), np.uint8)


def _slice_columns(views: Sequence[memoryview], bounds: Indices) -> list[bytearray]:
    return [
        bytearray().join([view[start:end] for view, start, end in zip(views, *pair, strict=True)])
        for pair in pairwise(bounds.tolist())
    ]


def _gather_windows(data: Array, starts: Indices, size: int) -> Array:
    """Gather `size` bytes at each of `starts`. `np.take` would first copy all the overlapping windows."""
    windows = np.ndarray((len(data) - size + 1,), f"V{size}", data, strides=(1,))
    rows: Array = windows[starts]
    return rows.view(np.uint8)
