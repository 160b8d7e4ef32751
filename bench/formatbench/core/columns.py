"""The three kinds of column: fixed (one array), ragged, and nested (a clip's frames)."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

type Array = NDArray[Any]
type Indices = NDArray[np.int64]

# Above this many values per row, copying row by row is faster than indexing every value.
_LONG_ROW_VALUES = 128


def lengths_to_offsets(lengths: ArrayLike) -> Indices:
    """Return the `len(lengths) + 1` offsets, starting at 0, of rows with `lengths`."""
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def expand_runs(starts: Indices, lengths: Indices, offsets: Indices) -> Indices:
    """Return all indices in `starts[i] : starts[i] + lengths[i]`. `offsets` are those of `lengths`."""
    indices = (starts - offsets[:-1]).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


class Ragged:
    """Rows of varying length. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Offsets are int64, start at 0 and end at `len(values)`. Text and encoded images are rows of uint8.
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Array, offsets: Indices) -> None:
        self.values = values
        self.offsets = offsets

    @classmethod
    def from_rows(cls, rows: Sequence[ArrayLike], dtype: DTypeLike, shape: tuple[int, ...] = ()) -> Ragged:
        """Concatenate `rows`, whose values each have `shape`, such as (4,) for boxes."""
        arrays = [np.asarray(row, dtype).reshape(-1, *shape) for row in rows]
        values = np.concatenate(arrays) if arrays else np.empty((0, *shape), dtype)
        return cls(values, lengths_to_offsets([len(array) for array in arrays]))

    @classmethod
    def from_bytes(cls, rows: Sequence[bytes]) -> Ragged:
        return cls(np.frombuffer(b"".join(rows), np.uint8), lengths_to_offsets([len(row) for row in rows]))

    @classmethod
    def from_text(cls, rows: Sequence[str]) -> Ragged:
        """Encode `rows` as UTF-8. A file name that is not valid UTF-8 keeps its bytes."""
        return cls.from_bytes([row.encode("utf-8", "surrogateescape") for row in rows])

    def to_text(self) -> list[str]:
        data, bounds = self.values.tobytes(), self.offsets.tolist()
        return [data[start:stop].decode("utf-8", "surrogateescape") for start, stop in pairwise(bounds)]

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        row = range(len(self))[row]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        bounds = self.offsets.tolist()
        return (self.values[start:stop] for start, stop in pairwise(bounds))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values {self.values.dtype}{list(self.values.shape)})"

    def slice(self, start: int, stop: int) -> Ragged:
        if not 0 <= start < stop < len(self.offsets):
            start, stop = _clamp_slice(len(self), start, stop)
        bounds = self.offsets[start : stop + 1]
        first = bounds[0]
        return Ragged(self.values[first : bounds[-1]], bounds - first)

    def take(self, indices: Indices) -> Ragged:
        starts = self.offsets[:-1].take(indices)
        return gather_rows(self.values, starts, self.offsets[1:].take(indices) - starts)

    def copy(self) -> Ragged:
        return Ragged(self.values.copy(), self.offsets.copy())


def _clamp_slice(row_count: int, start: int, stop: int) -> tuple[int, int]:
    """Clamp `start` and `stop` as list slicing does, so that all columns of a batch stay aligned."""
    selected = range(row_count)[start:stop]
    return selected.start, selected.start + len(selected)


def gather_rows(values: Array, starts: Indices, lengths: Indices) -> Ragged:
    """Return a copy of `values[starts[i] : starts[i] + lengths[i]]` as row `i`."""
    offsets = lengths_to_offsets(lengths)
    if offsets[-1] > _LONG_ROW_VALUES * len(starts):
        runs = zip(starts.tolist(), lengths.tolist(), strict=True)
        return Ragged(np.concatenate([values[start : start + length] for start, length in runs]), offsets)
    return Ragged(values.take(expand_runs(starts, lengths, offsets), axis=0), offsets)


class Nested:
    """Rows that are lists of ragged items. Row `i` is items `offsets[i]` to `offsets[i + 1]`."""

    __slots__ = ("items", "offsets")

    def __init__(self, items: Ragged, offsets: Indices) -> None:
        self.items = items
        self.offsets = offsets

    @classmethod
    def from_bytes(cls, rows: Sequence[Sequence[bytes]]) -> Nested:
        items = Ragged.from_bytes([item for row in rows for item in row])
        return cls(items, lengths_to_offsets([len(row) for row in rows]))

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Ragged:
        row = range(len(self))[row]
        return self.items.slice(self.offsets[row], self.offsets[row + 1])

    def __iter__(self) -> Iterator[Ragged]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Nested({len(self)} rows, items {self.items!r})"

    def slice(self, start: int, stop: int) -> Nested:
        if not 0 <= start < stop < len(self.offsets):
            start, stop = _clamp_slice(len(self), start, stop)
        bounds = self.offsets[start : stop + 1]
        return Nested(self.items.slice(bounds[0], bounds[-1]), bounds - bounds[0])

    def take(self, indices: Indices) -> Nested:
        items = Ragged(np.arange(len(self.items)), self.offsets).take(indices)
        return Nested(self.items.take(items.values), items.offsets)

    def copy(self) -> Nested:
        return Nested(self.items.copy(), self.offsets.copy())


type Column = Array | Ragged | Nested


def get_column_arrays(column: Column) -> tuple[Array, ...]:
    """Return the values of `column`, followed by its offset arrays from innermost to outermost."""
    if isinstance(column, Nested):
        return column.items.values, column.items.offsets, column.offsets
    if isinstance(column, Ragged):
        return column.values, column.offsets
    return (column,)


def build_column(values: Array, *offsets: Indices) -> Column:
    """Build a column from `values` and `offsets`: the inverse of `get_column_arrays`."""
    if len(offsets) == 2:
        return Nested(Ragged(values, offsets[0]), offsets[1])
    return Ragged(values, offsets[0]) if offsets else values


def slice_column(column: Column, start: int, stop: int) -> Column:
    return column[start:stop] if isinstance(column, np.ndarray) else column.slice(start, stop)


def take_column(column: Column, indices: Indices) -> Column:
    return column.take(indices, axis=0) if isinstance(column, np.ndarray) else column.take(indices)


def join_columns(columns: Sequence[Column]) -> Column:
    values, *offset_arrays = zip(*map(get_column_arrays, columns), strict=True)
    offsets = [lengths_to_offsets(np.concatenate(list(map(np.diff, level)))) for level in offset_arrays]
    return build_column(np.concatenate(values), *offsets)


def compute_value_offsets(column: Column) -> Indices:
    """Return the offset of each row in the values of `column`, followed by the end of the last row."""
    bounds = np.arange(len(column) + 1)
    for offsets in reversed(get_column_arrays(column)[1:]):
        bounds = offsets[bounds]
    return bounds


def compute_row_bytes(column: Column) -> Indices:
    """Return the size in bytes of each row's values, excluding offsets."""
    values = get_column_arrays(column)[0]
    value_bytes = values.itemsize * int(np.prod(values.shape[1:], dtype=np.int64))
    return np.diff(compute_value_offsets(column)) * value_bytes


def to_byte_view(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def split_byte_rows(values: Array, bounds: Indices) -> list[memoryview]:
    """Return a view of the bytes of `values[bounds[i] : bounds[i + 1]]` for each `i`."""
    data = to_byte_view(values)
    value_bytes = len(data) // max(len(values), 1)
    return [data[start:stop] for start, stop in pairwise((bounds * value_bytes).tolist())]
