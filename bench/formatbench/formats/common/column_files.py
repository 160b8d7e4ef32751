"""Columns as headerless little-endian files: all of `raw`, and the sidecars of other formats.

`FIELD.bin` holds the values back to back. A ragged field adds `FIELD.offsets`: int64 offsets into the
values, one more than there are rows. A nested field adds `FIELD.clips`: offsets into those rows.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import BinaryIO

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, build_column, get_column_arrays
from formatbench.core.schema import Field, Schema
from formatbench.formats.common.columnar import (
    BulkColumn,
    ColumnarReader,
    OffsetCounter,
    StoredColumn,
    check_offsets,
    get_offset_extents,
    get_offset_names,
)
from formatbench.formats.common.prefetch import Prefetcher
from formatbench.formats.common.streamed_columns import (
    StreamedBulk,
    StreamedColumn,
    StreamedReader,
    UnencodedValues,
    make_contiguous_locator,
)
from formatbench.formats.size_breakdown import (
    Inventory,
    Ledger,
    check_file_size,
    get_part_name,
    sum_breakdowns,
)
from formatbench.storage.local.shared import SharedRanges
from formatbench.storage.location import Location, RangeReader, RowAccess

type ArraySpec = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""

_OFFSET_BYTES = 8


class ColumnWriter(ExitStack):
    """Appends columns to their files, which it opens on first use and closes on exit."""

    def __init__(self, location: Location, fields: Iterable[Field] = ()) -> None:
        super().__init__()
        self._location = location
        self._files: dict[str, BinaryIO] = {}
        self._counters: dict[str, OffsetCounter] = {}
        self.append({field.name: field.empty() for field in fields})

    def append(self, columns: Mapping[str, Column]) -> None:
        for name, column in columns.items():
            values, *levels = get_column_arrays(column)
            self._write_array(f"{name}.bin", values)
            for suffix, offsets in zip(("offsets", "clips"), levels, strict=False):
                self.append_offsets(f"{name}.{suffix}", offsets)

    def append_offsets(self, name: str, offsets: Indices) -> None:
        if name not in self._counters:
            self._counters[name] = OffsetCounter()
            self._write_array(name, np.zeros(1, np.int64))
        self._write_array(name, self._counters[name].accumulate_offsets(offsets))

    def _write_array(self, name: str, array: Array) -> None:
        if name not in self._files:
            self._files[name] = self.enter_context(self._location.open(name, "wb"))
        self._files[name].write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)


class FileValues:
    """The values of a column, stored from byte offset `start` of an open file."""

    def __init__(self, file: RangeReader, field: Field, access: RowAccess = "auto", start: int = 0) -> None:
        self._file = file
        self._access = access
        self._start = start
        self._value_bytes = field.value_bytes
        self._dtype = field.stored_dtype
        self._shape = field.shape

    def read(self, start: int, stop: int) -> Array:
        data = self._file.read(self._start + start * self._value_bytes, (stop - start) * self._value_bytes)
        return np.ndarray((stop - start, *self._shape), self._dtype, data)

    def take(self, indices: Indices) -> Array:
        data = self._file.rows(indices, self._value_bytes, self._start, self._access)
        return np.ndarray((len(indices), *self._shape), self._dtype, data)

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        width = self._value_bytes
        data = self._file.gather(self._start + starts * width, lengths * width, self._access)
        return np.ndarray((int(lengths.sum()), *self._shape), self._dtype, data)


def open_with_size(location: Location, name: str, size_bytes: int) -> RangeReader:
    """Open the file `name`. Raise `DamagedError` unless it has exactly `size_bytes`."""
    with ExitStack() as stack:
        file = stack.enter_context(closing(location.ranges(name)))
        check_file_size(f"{location}/{name}", file.size_bytes, size_bytes)
        stack.pop_all()
    return file


def load_arrays(
    location: Location, files: Mapping[str, ArraySpec], shared: SharedRanges | None = None
) -> dict[str, Array]:
    """Load each of `files` as an array. Remote files load concurrently; `shared` maps large local ones."""
    types = {name: np.dtype(dtype).newbyteorder("<") for name, (dtype, _) in files.items()}
    sizes = {name: types[name].itemsize * math.prod(shape) for name, (_, shape) in files.items()}
    data = {}
    if location.path is None:
        lengths = np.array(list(sizes.values()), np.int64)
        pieces = np.split(location.read_files(list(sizes), lengths), lengths.cumsum())
        # Copying aligns each array for any dtype.
        data = {name: piece.copy() for name, piece in zip(sizes, pieces, strict=False)}
    else:
        for name, size_bytes in sizes.items():
            with closing(open_with_size(location, name, size_bytes)) as file:
                mapped = None if shared is None else shared.load(f"{location.path}/{name}", 0, size_bytes)
                data[name] = file.read(0, size_bytes) if mapped is None else mapped
    return {name: np.ndarray(shape, types[name], data[name]) for name, (_, shape) in files.items()}


class ColumnFiles:
    """Opens the files of `fields`. Small fields, all offsets and `extra_files` are loaded concurrently."""

    def __init__(
        self,
        location: Location,
        schema: Schema,
        fields: Sequence[Field],
        extra_files: Mapping[str, ArraySpec] | None = None,
    ) -> None:
        self._location, self._schema, self._fields = location, schema, fields
        extents = dict(item for field in fields for item in get_offset_extents(field, schema.samples).items())
        small = [field for field in fields if not field.bulk]
        files: dict[str, ArraySpec] = {f"{f.name}.bin": (f.dtype, (f.total, *f.shape)) for f in small}
        files |= {name: ("int64", (row_count + 1,)) for name, (row_count, _) in extents.items()}
        self._shared = SharedRanges()
        self.arrays = load_arrays(location, {**files, **(extra_files or {})}, self._shared)
        for name, extent in extents.items():
            check_offsets(self.arrays[name], *extent, f"{location}/{name}")
        columns = {f.name: build_column(self.arrays[f"{f.name}.bin"], *self.get_offsets(f)) for f in small}
        self._small = Batch(columns)

    def get_offsets(self, field: Field) -> list[Indices]:
        return [self.arrays[name] for name in get_offset_names(field)]

    def open_reader(
        self,
        access: RowAccess = "auto",
        external_columns: Mapping[str, StreamedBulk] | None = None,
        prefetcher: Prefetcher | None = None,
    ) -> ColumnarReader:
        """Return a reader. `external_columns` are bulk fields with no `.bin`; they may share `prefetcher`."""
        location, columns = self._location, dict(external_columns or {})
        files = {f"{f.name}.bin": f for f in self._fields if f.bulk and f.name not in columns}
        if location.path is None:
            prefetcher = prefetcher or Prefetcher(location)
            for name, field in files.items():
                locate = make_contiguous_locator(name, 0, field.value_bytes)
                values = UnencodedValues(prefetcher, field, locate)
                columns[field.name] = StreamedColumn(values, self.get_offsets(field))
            return StreamedReader(self._schema, self._small, columns, prefetcher.close)
        bulk: dict[str, BulkColumn] = {**columns}
        with ExitStack() as stack:
            for name, field in files.items():
                file = open_with_size(location, name, field.total * field.value_bytes)
                stack.callback(file.close)
                bulk[field.name] = StoredColumn(FileValues(file, field, access), self.get_offsets(field))
            return ColumnarReader(self._schema, self._small, bulk, stack.pop_all().close, self._shared)


def compute_columns_breakdown(store: Inventory, fields: Iterable[Field]) -> Ledger:
    return sum_breakdowns(
        Ledger({get_part_name(field): store.size_of(f"{field.name}.bin", field.total * field.value_bytes)})
        + compute_offsets_breakdown(store, field)
        for field in fields
    )


def compute_offsets_breakdown(store: Inventory, field: Field) -> Ledger:
    extents = get_offset_extents(field, store.schema.samples)
    sizes = [store.size_of(name, (rows + 1) * _OFFSET_BYTES) for name, (rows, _) in extents.items()]
    return Ledger({"index": sum(sizes)})
