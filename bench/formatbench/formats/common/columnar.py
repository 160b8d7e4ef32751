"""Reading for formats that keep each column as a flat array of values plus offsets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Indices,
    Nested,
    Ragged,
    build_column,
    expand_runs,
    lengths_to_offsets,
)
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import SliceReader
from formatbench.storage.local.shared import SharedRanges


class Values(Protocol):
    """The values of one column, read from storage on demand."""

    def read(self, start: int, stop: int) -> Array: ...

    def take(self, indices: Indices) -> Array:
        return self.gather(indices, np.ones(len(indices), np.int64))

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        """Return the runs of values at `starts` with `lengths`, concatenated in the order given."""


class StoredColumn:
    """A column whose offsets are in memory and whose values are read on demand."""

    def __init__(self, values: Values, offsets: Sequence[Indices]) -> None:
        self._values = values
        self._outer_to_inner = offsets[::-1]

    def slice(self, start: int, stop: int) -> Column:
        span, levels = self._locate_rows(start, stop)
        return build_column(self._values.read(*span), *levels)

    def take(self, indices: Indices) -> Column:
        if not self._outer_to_inner:
            return self._values.take(indices)
        levels: list[Indices] = []
        for offsets in self._outer_to_inner:
            starts = offsets[indices]
            lengths = offsets[indices + 1] - starts
            levels.insert(0, lengths_to_offsets(lengths))
            if len(levels) < len(self._outer_to_inner):
                indices = expand_runs(starts, lengths, levels[0])
        return build_column(self._values.gather(starts, lengths), *levels)

    def _locate_rows(self, start: int, stop: int) -> tuple[tuple[int, int], list[Indices]]:
        """Return the span of values of rows `start:stop`, and the offsets relative to that span."""
        levels: list[Indices] = []
        for offsets in self._outer_to_inner:
            bounds = offsets[start : stop + 1]
            start, stop = int(bounds[0]), int(bounds[-1])
            levels.insert(0, bounds - start)
        return (start, stop), levels


class BulkColumn(Protocol):
    """A column that is read from storage on demand."""

    def slice(self, start: int, stop: int) -> Column: ...

    def take(self, indices: Indices) -> Column: ...


class _Annotations:
    """In-memory columns. Ragged ones with equal offsets, such as boxes and classes, share index lookups."""

    def __init__(self, batch: Batch) -> None:
        self._fixed: dict[str, Array] = {}
        self._uniform: dict[str, Array] = {}
        self._nested: dict[str, Nested] = {}
        self._ragged: list[tuple[Indices, Indices, dict[str, Array]]] = []
        for name, column in batch.columns.items():
            if isinstance(column, Ragged) and (width := _get_uniform_length(column)):
                self._uniform[name] = column.values.reshape(len(column), width, *column.values.shape[1:])
            elif isinstance(column, Ragged):
                self._get_group(column)[name] = column.values
            elif isinstance(column, Nested):
                self._nested[name] = column
            else:
                self._fixed[name] = column

    def slice(self, start: int, stop: int) -> dict[str, Column]:
        columns: dict[str, Column] = {name: column[start:stop] for name, column in self._fixed.items()}
        for name, rows in self._uniform.items():
            columns[name] = _to_ragged(rows[start:stop])
        for offsets, _, group in self._ragged:
            first, last = offsets.item(start), offsets.item(stop)
            bounds = offsets[start : stop + 1] - first
            for name, values in group.items():
                columns[name] = Ragged(values[first:last], bounds)
        for name, nested in self._nested.items():
            columns[name] = nested.slice(start, stop)
        return columns

    def take(self, indices: Indices) -> dict[str, Column]:
        columns: dict[str, Column] = {name: column.take(indices, 0) for name, column in self._fixed.items()}
        for name, rows in self._uniform.items():
            columns[name] = _to_ragged(rows.take(indices, 0))
        for offsets, ends, group in self._ragged:
            starts = offsets.take(indices)
            lengths = ends.take(indices) - starts
            bounds = lengths_to_offsets(lengths)
            positions = expand_runs(starts, lengths, bounds)
            for name, values in group.items():
                columns[name] = Ragged(values.take(positions, 0), bounds)
        for name, nested in self._nested.items():
            columns[name] = nested.take(indices)
        return columns

    def _get_group(self, column: Ragged) -> dict[str, Array]:
        for offsets, _, group in self._ragged:
            if offsets[-1] == column.offsets[-1] and np.array_equal(offsets, column.offsets):
                return group
        self._ragged.append((column.offsets, column.offsets[1:], {}))
        return self._ragged[-1][2]


def _get_uniform_length(column: Ragged) -> int:
    """Return the length shared by all rows of `column`, as with numbered file names, or 0."""
    width = len(column.values) // max(len(column), 1)
    return width if width * len(column) == len(column.values) and (column.lengths == width).all() else 0


def _to_ragged(rows: Array) -> Ragged:
    count, width, *shape = rows.shape
    return Ragged(rows.reshape(count * width, *shape), np.arange(0, (count + 1) * width, width))


class ColumnarReader(SliceReader):
    """Reads small fields from memory, and fetches bulk ones, such as images, one batch at a time.

    `shared` owns any memory maps behind `annotations` and the offsets. No batch is a view of those.
    """

    reuses_buffers = False

    def __init__(
        self,
        schema: Schema,
        annotations: Batch,
        bulk: Mapping[str, BulkColumn],
        close: Callable[[], None] = lambda: None,
        shared: SharedRanges | None = None,
    ) -> None:
        super().__init__(schema.samples)
        self._annotations = _Annotations(annotations)
        self._bulk = bulk
        self._close = close
        self._shared = shared or None

    def read(self, start: int, stop: int) -> Batch:
        if self._shared is None:
            columns = self._annotations.slice(start, stop)
        else:
            self._shared.check_file_sizes()
            columns = {name: column.copy() for name, column in self._annotations.slice(start, stop).items()}
        for name, column in self._bulk.items():
            columns[name] = column.slice(start, stop)
        return Batch(columns)

    def take(self, indices: Indices) -> Batch:
        if self._shared is not None:
            self._shared.check_file_sizes()
        columns = self._annotations.take(indices)
        for name, column in self._bulk.items():
            columns[name] = column.take(indices)
        return Batch(columns)

    def close(self) -> None:
        self._close()
        if self._shared is not None:
            # Pages that stay mapped could not be evicted before a cold read.
            self._annotations, self._bulk, self._shared = _Annotations(Batch({})), {}, None


class OffsetCounter:
    """Converts the per-batch offsets of a column into offsets from the start of the dataset."""

    def __init__(self) -> None:
        self._end = 0

    def accumulate_offsets(self, offsets: Indices) -> Indices:
        """Return the end offset of each row of the batch. A stored index is a 0 followed by these."""
        ends = offsets[1:] + self._end
        self._end += int(offsets[-1])
        return ends


def get_offset_names(field: Field) -> list[str]:
    """Return the stored names of the offset arrays of `field`, innermost first."""
    return [f"{field.name}.offsets", f"{field.name}.clips"][: field.depth]


def get_offset_extents(field: Field, sample_count: int) -> dict[str, tuple[int, int]]:
    """Return the row count and the last entry of each offset array of `field`, by name, innermost first."""
    nested = [(field.items, field.total), (sample_count, field.items)]
    extents = nested if field.kind == "nested" else [(sample_count, field.total)]
    return dict(zip(get_offset_names(field), extents, strict=False))


def check_offsets(offsets: Indices, row_count: int, end: int, error_context: str) -> Indices:
    has_bounds = len(offsets) == row_count + 1 and offsets[0] == 0 and offsets[-1] == end
    if not has_bounds or (offsets[1:] < offsets[:-1]).any():
        raise DamagedError(
            f"{error_context} is not an index of {row_count:,} rows and {end:,} values. "
            "Write the store again."
        )
    return offsets
