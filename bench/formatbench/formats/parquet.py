"""Parquet with the columns that `arrow_columns` describes: `data.parquet`, or several numbered files."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, pairwise
from typing import Any, Literal, Self

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import FORMS, Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Abilities, Reader, StockReader
from formatbench.formats.common import huggingface
from formatbench.formats.common.arrow_columns import PYARROW, compute_encoded_breakdown
from formatbench.formats.common.prefetch_cache import CachedFile, PrefetchCache
from formatbench.formats.common.table_files import TableFile, open_tables, plan_numbered_files, write_tables
from formatbench.formats.library import (
    Library,
    LibraryFormat,
    check_group_size,
    count_samples_in,
    translate_read_errors,
)
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.storage.local.ranges import prefetch_ranges, set_access_pattern
from formatbench.storage.location import Location, Range, RangeReader

_LIBRARY = Library("pyarrow", "pyarrow.parquet", "pyarrow.compute")
_FILE_NAME = "data.parquet"
_ROW_GROUP_BYTES = 1 << 20
_STOCK_GROUP_SIZE = 1 << 20
_READ_BYTES = 8 << 20
# A row group's ordinal is an int16, and readers that are built on arrow-rs fail past it.
_MAX_ROW_GROUPS = (1 << 15) - 1


@dataclass(frozen=True, kw_only=True)
class Parquet(LibraryFormat):
    """A columnar table in row groups, each of which is read whole."""

    library = _LIBRARY
    libraries = ("pyarrow",)
    stock_reader = StockReader("pyarrow")

    preset: Literal["tuned", "stock", "huggingface"] = "tuned"  # type: ignore[assignment]
    """`stock` takes pyarrow's defaults. `huggingface` writes what `datasets` loads as its own."""
    row_group: int | None = None
    """Samples in a row group. By default as many as fill 1 MiB."""
    compression: Literal["none", "snappy", "zstd"] | None = None
    checksum: bool = False
    """Write a CRC-32 for each page, and check it."""

    def __post_init__(self) -> None:
        self._check_counts("row_group")
        super().__post_init__()

    @property
    def abilities(self) -> Abilities:
        forms = huggingface.FORMS if self.preset == "huggingface" else FORMS
        return Abilities(forms, checksums=self.checksum, remote=True)

    def resolve(self, schema: Schema) -> Self:
        if self.preset == "huggingface":
            huggingface.check_supported(schema)
        rows = count_samples_in(_ROW_GROUP_BYTES, schema), _STOCK_GROUP_SIZE
        format = super().resolve(schema)._apply_defaults(row_group=rows, compression=("none", "snappy"))
        check_group_size("row_group", format.row_group or 1, schema)
        return format

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        small, large = count_samples_in(64 << 10, schema), count_samples_in(8 << 20, schema)
        return [{"row_group": small}, {"row_group": large}, {"compression": "zstd"}]

    def notes(self) -> tuple[str, ...]:
        if self.preset == "stock":
            return ("pyarrow reads it with its own threads, and with the kernel's read-ahead on.",)
        return ()

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        return ("Whole row groups are fetched concurrently by formatbench's client, and decoded by pyarrow.",)

    def estimate_bytes(self, schema: Schema) -> int:
        return super().estimate_bytes(schema) + 2048 * (1 + schema.samples // (self.row_group or 1))

    def itemise(self, store: Inventory) -> Ledger:
        stored_bytes, index_bytes = Counter[str](), 0
        for file in self._list_stored_files(store.location, store.schema):
            with _Reader(store.location, store.schema, self, file) as reader:
                footer = reader.file.metadata
            index_bytes += footer.serialized_size
            for group in map(footer.row_group, range(footer.num_row_groups)):
                for column in map(group.column, range(group.num_columns)):
                    stored_bytes[column.path_in_schema.partition(".")[0]] += column.total_compressed_size
                store.progress()
        columns = compute_encoded_breakdown(store.schema.fields, stored_bytes, self.compression != "none")
        return columns + Ledger({"index": index_bytes})

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        codec = huggingface.create_codec(schema, self.preset)
        group_size, is_stock = self.row_group or 1, self.preset == "stock"
        create_writer = partial(
            _LIBRARY.get_module().ParquetWriter,
            compression=self.compression,
            use_dictionary=is_stock,
            write_statistics=is_stock,
            write_page_checksum=self.checksum,
        )

        @contextmanager
        def open_writer(name: str) -> Iterator[Callable[[Any], None]]:
            with location.open(name, "wb") as file, create_writer(file, codec.schema) as writer:
                yield lambda table: writer.write_table(table, group_size)

        write_tables(files := self._list_files(schema), codec, batches, group_size, open_writer)
        if self.preset == "huggingface":
            huggingface.write_dataset_card(location, files)

    def open(self, location: Location, schema: Schema) -> Reader:
        open_reader = partial(_Reader if location.path else _RemoteReader, location, schema, self)
        return open_tables(self._list_stored_files(location, schema), open_reader)

    def _list_files(self, schema: Schema) -> list[TableFile]:
        if self.preset == "huggingface":
            return huggingface.plan_split_files(schema, "parquet", self.row_group or 1, _MAX_ROW_GROUPS)
        max_rows = (self.row_group or 1) * _MAX_ROW_GROUPS
        files = plan_numbered_files("data", "parquet", range(schema.samples), max_rows)
        return files if len(files) > 1 else [TableFile(_FILE_NAME, range(schema.samples))]

    def _list_stored_files(self, location: Location, schema: Schema) -> list[TableFile]:
        """Return the files to read. Earlier releases wrote one file regardless of the row group count."""
        files = self._list_files(schema)
        is_single_file = len(files) > 1 and self.preset != "huggingface" and _FILE_NAME in location.list()
        return [TableFile(_FILE_NAME, range(schema.samples))] if is_single_file else files


class _Reader(Reader):
    """Reads one file."""

    reuses_buffers = False

    def __init__(self, location: Location, schema: Schema, format: Parquet, file: TableFile) -> None:
        self._name, self._path = file.name, f"{location}/{file.name}"
        self._codec = huggingface.create_codec(schema, format.preset)
        self._sample_count, self._group_size = len(file.indices), format.row_group or 1
        self._is_stock = format.preset == "stock"
        self._groups_per_read = max(1, count_samples_in(_READ_BYTES, schema) // self._group_size)
        self._pa, self._cache = PYARROW.get_module(), PrefetchCache(location)
        is_local = location.path is not None
        with ExitStack() as stack, translate_read_errors(self._path):
            if is_local:
                self._source, self._descriptor = _open_local(self._pa, self._path)
            else:
                self._source, self._descriptor = CachedFile(self._cache, self._name), None
            stack.callback(self._source.close)
            settings = {} if self._is_stock and is_local else {"pre_buffer": False}
            self.file = _LIBRARY.get_module().ParquetFile(
                self._source, page_checksum_verification=format.checksum, **settings
            )
            row_count = self.file.metadata.num_rows
            self._codec.check_file(self.file.schema_arrow, row_count, self._sample_count, self._path)
            if self.file.num_row_groups != -(-self._sample_count // self._group_size):
                raise DamagedError(f"{self._path} has other row groups than were written. Write it again.")
            self._ranges = location.ranges(self._name) if is_local and not self._is_stock else None
            stack.pop_all()

    @property
    def parts(self) -> Sequence[range]:
        return [range(self._sample_count)]

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        self._set_access_pattern(scattered=False)
        for part in filter(None, parts):
            groups = self._find_groups(part)
            position = groups.start * self._group_size
            with translate_read_errors(self._path):
                for data in self.file.iter_batches(batch_size, groups, use_threads=self._is_stock):
                    start, stop = max(part.start - position, 0), min(part.stop - position, len(data))
                    position += len(data)
                    if start < stop:
                        yield self._codec.from_arrow(data.slice(start, stop - start))
                    if position >= part.stop:
                        break

    def take(self, indices: Indices) -> Batch:
        self._set_access_pattern(scattered=True)
        order = np.argsort(indices, kind="stable")
        groups, rows = np.divmod(indices[order], self._group_size)
        unique_groups, starts, group_ranks = np.unique(groups, return_index=True, return_inverse=True)
        # A few groups at a time, so that only the requested rows accumulate in memory.
        step, tables = self._groups_per_read, []
        bounds = [*starts[::step].tolist(), len(rows)]
        rows += group_ranks % step * self._group_size
        with translate_read_errors(self._path):
            runs = list(map(list, batched(unique_groups.tolist(), step, strict=False)))
            for table, (start, stop) in zip(self._read_tables(runs), pairwise(bounds), strict=True):
                tables.append(table.take(self._codec.to_index_array(rows[start:stop])))
            table = self._pa.concat_tables(tables)
            return self._codec.from_arrow(table.take(self._codec.to_index_array(np.argsort(order))))

    def close(self) -> None:
        self._cache.close()
        self._source.close()
        if self._ranges:
            self._ranges.close()

    def _read_tables(self, runs: list[list[int]]) -> Iterator[Any]:
        """Yield a table for each list of row groups in `runs`."""
        for run in runs:
            if self._ranges:
                prefetch_ranges(partial(self._iter_ranges, self._ranges, run))
            yield self.file.read_row_groups(run, use_threads=self._is_stock)

    def _iter_ranges(self, file: RangeReader, groups: list[int]) -> Iterator[tuple[RangeReader, int, int]]:
        return ((file, start, size) for _, start, size in map(self._locate_group, groups))

    def _find_groups(self, indices: range) -> range:
        return range(indices.start // self._group_size, (indices.stop - 1) // self._group_size + 1)

    def _locate_group(self, group_index: int) -> Range:
        group = self.file.metadata.row_group(group_index)
        first, last = group.column(0), group.column(group.num_columns - 1)
        start, last_start = (c.dictionary_page_offset or c.data_page_offset for c in (first, last))
        return self._name, start, last_start + last.total_compressed_size - start

    def _set_access_pattern(self, scattered: bool) -> None:
        if self._descriptor is not None and not self._is_stock:
            set_access_pattern(self._descriptor, scattered)


def _open_local(pa: Any, path: str) -> tuple[Any, int | None]:
    """Return pyarrow's native file, which reads directly into its buffers, and its file descriptor."""
    # Up to pyarrow 24 at least, `fileno` is broken. But a file gets the lowest descriptor that is free.
    os.close(lowest := os.open(path, os.O_RDONLY))
    file = pa.OSFile(path)
    with suppress(AttributeError):
        return file, file.fileno()
    with suppress(OSError):
        if os.path.samestat(os.fstat(lowest), os.stat(path)):
            return file, lowest
    return file, None


class _RemoteReader(_Reader):
    """Fetches each row group as one range, and prefetches the next while it is decoded."""

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        step = max(1, self._groups_per_read * _ROW_GROUP_BYTES // _READ_BYTES) * self._group_size
        pieces = [
            range(max(first, part.start), min(first + step, part.stop))
            for part in filter(None, parts)
            for first in range(part.start - part.start % self._group_size, part.stop, step)
        ]
        runs = [list(self._find_groups(piece)) for piece in pieces]
        with translate_read_errors(self._path):
            for piece, table in zip(pieces, self._read_tables(runs), strict=True):
                rows = table.slice(piece.start % self._group_size, len(piece)).to_batches()
                yield from map(self._codec.from_arrow, filter(len, rows))

    def _read_tables(self, runs: list[list[int]]) -> Iterator[Any]:
        fetched = self._cache.cache_each_group([self._locate_group(group) for group in run] for run in runs)
        return (table for _, table in zip(fetched, super()._read_tables(runs), strict=True))
