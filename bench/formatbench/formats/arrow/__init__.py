"""One uncompressed Arrow IPC file, `data.arrow`, with the columns that `arrow_columns` describes."""

import mmap
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Self

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, get_column_arrays, lengths_to_offsets
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.formats.arrow.remote import RemoteIpcFile
from formatbench.formats.base import USE_STOCK_READER, Abilities, Reader, StockReader
from formatbench.formats.common import huggingface
from formatbench.formats.common.arrow_columns import PYARROW, ArrowCodec
from formatbench.formats.common.columnar import ColumnarReader, StoredColumn, Values
from formatbench.formats.common.streamed_columns import open_unencoded_reader
from formatbench.formats.common.table_files import TableFile, open_tables, write_tables
from formatbench.formats.library import (
    LibraryFormat,
    check_group_size,
    count_samples_in,
    get_local_path,
    translate_read_errors,
)
from formatbench.formats.size_breakdown import Inventory, Ledger, compute_values_breakdown
from formatbench.storage.location import Location, Range, RangeReader

_FILE_NAME = "data.arrow"
_RECORD_BATCH_BYTES = 16 << 20
_OFFSET_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Arrow(LibraryFormat):
    """Arrow's in-memory column layout, in a memory-mapped IPC file."""

    library = PYARROW
    libraries = ("pyarrow",)
    stock_reader = StockReader("pyarrow", USE_STOCK_READER)

    preset: Literal["tuned", "huggingface"] = "tuned"  # type: ignore[assignment]
    """`huggingface` writes what `datasets` loads as its own."""
    batch: int | None = None
    """Samples in a record batch. By default as many as fill 16 MiB."""

    def __post_init__(self) -> None:
        self._check_counts("batch")
        if self.preset == "huggingface":
            # Only pyarrow reads this layout.
            object.__setattr__(self, "use_stock_reader", True)
        super().__post_init__()

    @property
    def abilities(self) -> Abilities:
        if self.preset == "huggingface":
            return Abilities(huggingface.FORMS)
        return Abilities(remote=not self.use_stock_reader)

    def resolve(self, schema: Schema) -> Self:
        group_size = self.batch or count_samples_in(_RECORD_BATCH_BYTES, schema)
        format = replace(super().resolve(schema), batch=group_size)
        if self.preset == "huggingface":
            huggingface.check_supported(schema)
        check_group_size("batch", group_size, schema)
        return format

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"batch": count_samples_in(1 << 20, schema)}]

    def code_path(self) -> str:
        return "pyarrow" if self.use_stock_reader else "direct"

    def get_truncation_sensitive_patterns(self) -> tuple[str, ...]:
        return ("**/*.arrow",)

    def notes(self) -> tuple[str, ...]:
        if self.use_stock_reader:
            return ()
        return (
            "Its shuffled images are read straight from the file. "
            "Add --through stock to time slices of the map.",
        )

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        return ("Its annotations are loaded on opening, and its images fetched straight from the file.",)

    def estimate_bytes(self, schema: Schema) -> int:
        return super().estimate_bytes(schema) + 1024 * (2 + schema.samples // (self.batch or 1))

    def itemise(self, store: Inventory) -> Ledger:
        schema = store.schema
        self.open(store.location, store.schema).close()
        # Each record batch has its own leading zero offset.
        group_count = sum(-(-len(file.indices) // (self.batch or 1)) for file in self._list_files(schema))
        row_count = sum(field.items + bool(field.depth) * schema.samples for field in schema.fields)
        offset_count = row_count + group_count * sum(field.depth for field in schema.fields)
        return compute_values_breakdown(schema.fields) + Ledger({"index": _OFFSET_BYTES * offset_count})

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        pa, codec = PYARROW.get_module(), huggingface.create_codec(schema, self.preset)

        @contextmanager
        def open_writer(name: str) -> Iterator[Callable[[Any], None]]:
            with location.open(name, "wb") as file, pa.ipc.new_file(file, codec.schema) as writer:
                yield lambda table: writer.write_table(table.combine_chunks())

        write_tables(files := self._list_files(schema), codec, batches, self.batch or 1, open_writer)
        if self.preset == "huggingface":
            huggingface.write_dataset_card(location, files)

    def open(self, location: Location, schema: Schema) -> Reader:
        if location.path is None and not self.use_stock_reader:
            return _open_remote(location, schema, self.batch or 1)
        return open_tables(self._list_files(schema), partial(_Reader, location, schema, self))

    def _list_files(self, schema: Schema) -> list[TableFile]:
        if self.preset == "huggingface":
            return huggingface.plan_split_files(schema, "arrow", self.batch or 1, schema.samples + 1)
        return [TableFile(_FILE_NAME, range(schema.samples))]


def _open_remote(location: Location, schema: Schema, group_size: int) -> Reader:
    url, codec = f"{location}/{_FILE_NAME}", ArrowCodec(schema.fields)
    groups, layouts = [], {field.name: _ValueLayout(field) for field in schema.bulk}
    with translate_read_errors(url):
        metadata = RemoteIpcFile(location, _FILE_NAME)
        codec.check_file(metadata.schema, len(metadata.blocks), -(-schema.samples // group_size), url)
        for group_index, (group, origin) in enumerate(metadata.iter_groups(codec, list(layouts))):
            _check_row_count(len(group), group_index, group_size, schema.samples, url)
            for name, layout in layouts.items():
                layout.add_column(group.columns.pop(name), origin)
            groups.append(Batch({name: column.copy() for name, column in group.columns.items()}))
    empty = Batch({field.name: field.empty() for field in schema.fields if not field.bulk})
    offsets = {name: layout.compute_offsets() for name, layout in layouts.items()}
    locate = {name: layout.locate_values for name, layout in layouts.items()}
    return open_unencoded_reader(location, schema, Batch.join(groups) if groups else empty, offsets, locate)


class _ValueLayout:
    """The file offsets of a bulk field's values, which are contiguous within each record batch."""

    def __init__(self, field: Field) -> None:
        self.field, self.first_value_indices = field, [0]
        self.file_offsets: list[int] = []
        self._lengths: list[list[Indices]] = []

    def add_column(self, column: Column, origin: int) -> None:
        """Record the next record batch's `column`, whose file offset is its address minus `origin`."""
        values, *levels = get_column_arrays(column)
        self.first_value_indices.append(self.first_value_indices[-1] + len(values))
        self.file_offsets.append(values.ctypes.data - origin if values.size else 0)
        self._lengths.append([np.diff(offsets) for offsets in levels])

    def compute_offsets(self) -> list[Indices]:
        """Return the offsets of each nesting level, accumulated over the whole file."""
        return [lengths_to_offsets(np.concatenate(level)) for level in zip(*self._lengths, strict=True)]

    def locate_values(self, start: int, stop: int) -> list[Range]:
        ranges, width = [], self.field.value_bytes
        while start < stop:
            group_index = bisect_right(self.first_value_indices, start) - 1
            first, end = self.first_value_indices[group_index : group_index + 2]
            offset, end = self.file_offsets[group_index] + (start - first) * width, min(stop, end)
            ranges.append((_FILE_NAME, offset, (end - start) * width))
            start = end
        return ranges


def _check_row_count(row_count: int, group_index: int, group_size: int, sample_count: int, path: str) -> None:
    if row_count != (expected := min(group_size, sample_count - group_index * group_size)):
        raise DamagedError(f"{path} has a batch of {row_count:,} rows, not {expected:,}. Write it again.")


class _Reader(Reader):
    """Reads one local file."""

    reuses_buffers = False

    def __init__(self, location: Location, schema: Schema, format: Arrow, table: TableFile) -> None:
        self._location, self._schema, self._sample_count = location, schema, len(table.indices)
        self._group_size, self._is_direct = format.batch or 1, not format.use_stock_reader
        self._pa, self._codec = PYARROW.get_module(), huggingface.create_codec(schema, format.preset)
        self._path = get_local_path(location, table.name)
        self._groups: dict[int, Any] = {}
        self._random_reader: Reader | None = None
        with translate_read_errors(self._path):
            # pyarrow's own memory map does not support `madvise`.
            with location.open(table.name) as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._advise_kernel(mmap.MADV_RANDOM)
            buffer = self._pa.py_buffer(self._map)
            self._address, self._file = buffer.address, self._pa.ipc.open_file(buffer)
        group_count = -(-self._sample_count // self._group_size)
        self._codec.check_file(self._file.schema, self._file.num_record_batches, group_count, self._path)

    @property
    def parts(self) -> Sequence[range]:
        return [range(self._sample_count)]

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        self._advise_kernel(mmap.MADV_NORMAL)
        for part in parts:
            position, loaded_group = part.start, -1
            while position < part.stop:
                group, row = divmod(position, self._group_size)
                if group != loaded_group:
                    loaded_group, views = group, self._get_views(group)
                # Split at the caller's batch boundaries, so that only a batch spanning two groups is joined.
                remaining = batch_size - (position - part.start) % batch_size
                count = min(remaining, part.stop - position, len(views) - row)
                position += count
                yield views.slice(row, row + count)

    def take(self, indices: Indices) -> Batch:
        if self._is_direct:
            self._random_reader = self._random_reader or self._open_random_reader()
            return self._random_reader.take(indices)
        coordinates = (divmod(index, self._group_size) for index in indices.tolist())
        with translate_read_errors(self._path):
            rows = [self._get_group(group).slice(row, 1) for group, row in coordinates]
            return self._codec.from_arrow(self._pa.concat_batches(rows))

    def close(self) -> None:
        """Release the file. It is unmapped when its last view is freed, so returned batches stay valid."""
        if self._random_reader:
            self._random_reader.close()
        self._groups, self._random_reader = {}, None
        for name in ("_file", "_map"):
            vars(self).pop(name, None)

    def _get_group(self, group_index: int) -> Any:
        if group_index not in self._groups:
            group = self._file.get_batch(group_index)
            _check_row_count(len(group), group_index, self._group_size, self._sample_count, self._path)
            # pyarrow follows corrupt offsets out of the map. `_get_views` validates offsets itself.
            group.validate(full=not self._is_direct)
            self._groups[group_index] = group
        return self._groups[group_index]

    def _get_views(self, group_index: int) -> Batch:
        with translate_read_errors(self._path):
            return self._codec.from_arrow(self._get_group(group_index))

    def _open_random_reader(self) -> Reader:
        """Load the annotations, as other columnar formats do, and locate each bulk value in the file."""
        self._advise_kernel(mmap.MADV_RANDOM)
        groups = [self._get_views(group_index) for group_index in range(self._file.num_record_batches)]
        layouts = {field.name: _ValueLayout(field) for field in self._schema.bulk}
        for group in groups:
            for name, layout in layouts.items():
                layout.add_column(group.columns.pop(name), self._address)
        columns = (column for group in groups for column in group.columns.values())
        for array in chain.from_iterable(map(get_column_arrays, columns)):
            start = array.ctypes.data - self._address
            if array.nbytes > mmap.PAGESIZE and 0 <= start < len(self._map):
                page_start = start - start % mmap.PAGESIZE
                self._advise_kernel(mmap.MADV_WILLNEED, page_start, array.nbytes + mmap.PAGESIZE)
        annotations, file = Batch.join(groups), self._location.ranges(_FILE_NAME)
        bulk = {
            name: StoredColumn(_RecordBatchValues(file, layout), layout.compute_offsets())
            for name, layout in layouts.items()
        }
        return ColumnarReader(self._schema, annotations, bulk, file.close)

    def _advise_kernel(self, *advice: int) -> None:
        if self._is_direct:
            self._map.madvise(*advice)


class _RecordBatchValues(Values):
    """Reads a bulk field's values from a local file. No sample spans two record batches."""

    def __init__(self, file: RangeReader, layout: _ValueLayout) -> None:
        self._file, self._field, self._width = file, layout.field, layout.field.value_bytes
        self._first_value_indices = np.array(layout.first_value_indices[:-1], np.int64)
        self._origins = np.array(layout.file_offsets, np.int64) - self._first_value_indices * self._width

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        origins = self._origins[np.searchsorted(self._first_value_indices, starts, "right") - 1]
        data = self._file.gather(origins + starts * self._width, lengths * self._width)
        return np.ndarray((int(lengths.sum()), *self._field.shape), self._field.dtype, data)
