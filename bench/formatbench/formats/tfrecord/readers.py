"""formatbench's own TFRecord readers: indexed, or streaming for stores without an index."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import tee
from typing import BinaryIO

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices
from formatbench.errors import DamagedError, InputError
from formatbench.formats.base import Reader
from formatbench.formats.common.column_files import load_arrays
from formatbench.formats.common.prefetch import Prefetcher
from formatbench.formats.tfrecord.layout import Layout
from formatbench.formats.tfrecord.shards import Shards
from formatbench.storage.buffer_pool import BufferPool
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.local.ranges import MAX_MAPPED_FILES, LocalFiles, LocalRangeReader, prefetch_ranges
from formatbench.storage.location import Range, RangeReader
from formatbench.tfrecord import compiled
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.framing import FRAMING_BYTES, find_records
from formatbench.tfrecord.lists import ColumnExtractor, FeatureColumn, WrongTypeError
from formatbench.tfrecord.records import Records, rebatch_records
from formatbench.tfrecord.stream import RecordStream

# The maximum size of one read, so that the bytes are still in the CPU cache when they are checksummed.
_PIECE_BYTES = 1 << 20
# Smaller batches are read and parsed together, up to this size, since Python's cost per batch dominates them.
_GROUP_BYTES = 4 << 20
# New memory costs a page fault for each page. The pool outlives a reader, which lasts only one epoch.
_IMAGE_POOL = BufferPool(max_free_buffers=2)
_MAX_POOLED_BYTES = 32 << 20

type _Runs = list[tuple[int, range]]
"""Shards, each with the indices of consecutive records within it."""


class StreamReader(Reader):
    reuses_buffers = False

    def __init__(self, shards: Shards, layout: Layout, *, check_crc: bool = True, fast: bool = True) -> None:
        self._shards = shards
        self._layout = layout
        self._check_crc = check_crc
        self._fast = fast
        self.allocates_batches = fast and compiled.native is not None
        self._extractor = ColumnExtractor({name: key.dtype for name, key in layout.keys.items()}, fast=fast)
        self._prefetcher = Prefetcher(shards.location)

    @property
    def parts(self) -> Sequence[range]:
        return self._shards.ranges

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        shards = self._shards.find_whole_shards(parts)
        names = list(map(self._shards.get_name, shards))
        files = zip(shards, self._prefetcher.open_files(names), strict=True)
        pieces = (piece for shard, file in files for piece in self._stream_shard(shard, file))
        for records in rebatch_records(pieces, batch_size):
            yield self._parse_records(records)

    def close(self) -> None:
        self._prefetcher.close()

    def _stream_shard(self, shard: int, file: BinaryIO) -> Iterator[Records]:
        shards, path, count = self._shards, self._shards.get_path(shard), 0
        expected_count = len(shards.ranges[shard])
        with file:
            for piece in RecordStream(file, path, check_crc=self._check_crc, fast=self._fast):
                count += len(piece)
                if count > expected_count:
                    raise shards.make_count_error(shard, f"over {expected_count:,}")
                yield piece
        if count != expected_count:
            raise shards.make_count_error(shard, f"{count:,}")

    def _parse_records(self, records: Records) -> Batch:
        try:
            features = self._extractor(records)
        except WrongTypeError as error:
            raise DamagedError(f"{error} Write the store again.") from None
        try:
            return self._layout.decode(features)
        except DamagedError as error:
            if len(records) > 1:
                # Parse the records one by one, so that the error names the first invalid one.
                for row in range(len(records)):
                    self._parse_records(records.slice(row, row + 1))
            raise DamagedError(f"{records.describe_row(0)}: {error}. Write the store again.") from None


class IndexedReader(StreamReader):
    """Reads only the requested records. Every index is loaded on opening, which is once an epoch."""

    def __init__(self, shards: Shards, layout: Layout, *, check_crc: bool = True, fast: bool = True) -> None:
        super().__init__(shards, layout, check_crc=check_crc, fast=fast)
        self._files = LocalFiles(shards.location.path) if shards.location.path else None
        self._names = list(map(shards.get_name, range(shards.count)))
        dtypes = {name: key.dtype for name, key in layout.keys.items() if name != layout.image_key}
        self._annotation_extractor = ColumnExtractor(dtypes)
        self._buffer: Array = np.empty(0, np.uint8)
        try:
            self._indexes = self._load_indexes()
        except BaseException:
            self.close()
            raise

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        total_bytes = max(sum(index.item(-1) for index in self._indexes), 1)
        max_group_batches = _GROUP_BYTES * self._shards.bounds[-1] // total_bytes // batch_size
        for runs in self._plan_batches(parts, batch_size, max_group_batches):
            if group := self._read_natively(runs):
                sample_count = len(group)
                for start in range(0, sample_count, batch_size):
                    yield group if sample_count <= batch_size else group.slice(start, start + batch_size)
            else:
                ranges = [self._shards.ranges[shard][run.start : run.stop] for shard, run in runs]
                yield from map(self._read_runs, self._plan_batches(ranges, batch_size))

    def take(self, indices: Indices) -> Batch:
        if self._shards.count == 1:
            return self._parse_records(self._gather_records(0, indices))
        bounds = self._shards.bounds
        shard_indices = np.searchsorted(bounds, indices, "right") - 1
        order = np.argsort(shard_indices, kind="stable")
        prefetch_ranges(lambda: self._iter_prefetch_ranges(shard_indices[order], indices[order]))
        shards, group_starts = np.unique(shard_indices[order], return_index=True)
        groups = zip(shards.tolist(), np.split(indices[order], group_starts[1:]), strict=True)
        pieces = [self._gather_records(shard, positions - bounds[shard]) for shard, positions in groups]
        return self._parse_records(Records.join(pieces).take(np.argsort(order)))

    def close(self) -> None:
        super().close()
        if self._files:
            self._files.close()

    def _plan_batches(
        self, parts: Sequence[range], batch_size: int, max_group_batches: int = 1
    ) -> Iterator[_Runs]:
        """Yield the runs of each group of up to `max_group_batches` batches.

        A group is at most half of what came before it, which bounds the unused reads of a short scan.
        """
        runs: _Runs = []
        remaining, batch_count, group_batches = batch_size, 0, 1
        for shard, record_indices in (piece for part in parts for piece in self._shards.split_range(part)):
            while record_indices:
                run, record_indices = record_indices[:remaining], record_indices[remaining:]
                runs.append((shard, run))
                remaining -= len(run)
                if not remaining:
                    yield runs
                    batch_count += group_batches
                    group_batches = max(1, min(max_group_batches, batch_count // 2))
                    runs, remaining = [], group_batches * batch_size
        if runs:
            yield runs

    def _reserve_buffer(self, size_bytes: int) -> Array:
        """Return the read buffer, grown to `size_bytes`. Parsing copies all data, so every batch reuses it.

        With a new buffer per batch, the allocator keeps returning memory to the OS, and the page faults cost
        more than the read.
        """
        if size_bytes > len(self._buffer):
            self._buffer = allocate_aligned(size_bytes + size_bytes // 4)
        return self._buffer

    def _read_natively(self, runs: _Runs) -> Batch | None:
        """Read `runs` with `core/native/scan.c`. Return None if `_read_runs` must read or diagnose them."""
        if not (self._fast and compiled.native and (key := self._layout.image_key)):
            return None
        offsets = [self._indexes[shard][run.start : run.stop + 1] for shard, run in runs]
        sizes = [run_offsets.item(-1) - run_offsets.item(0) + mmap.PAGESIZE for run_offsets in offsets]
        sample_count, buffer = sum(len(run) for _, run in runs), self._reserve_buffer(sum(sizes))
        is_pooled = sum(sizes) <= _MAX_POOLED_BYTES
        images = (_IMAGE_POOL.allocate_array if is_pooled else np.empty)((sum(sizes),), np.uint8)
        ends = np.zeros(sample_count + 1, np.int64)
        records, row = [], 0
        for (shard, run), run_offsets, size in zip(runs, offsets, sizes, strict=True):
            descriptor, spans = (
                self._get_file(shard).get_sequential_descriptor(),
                np.empty((len(run), 3), np.int64),
            )
            outputs = images, ends[row : row + len(run) + 1], buffer[:size], spans
            if not compiled.native.scan(descriptor, run_offsets, key.encode(), self._check_crc, *outputs):
                return None
            records.append(Records([buffer[:size]], spans, str))
            row, buffer = row + len(run), buffer[size:]
        with suppress(InputError):
            features = self._annotation_extractor(Records.join(records))
            features[key] = FeatureColumn(
                images[: ends[-1]], ends, get_uniform_offsets(sample_count), None, 1
            )
            return self._layout.decode(features)
        return None

    def _read_runs(self, runs: _Runs) -> Batch:
        pieces = [piece for run in runs for piece in self._split_run(*run)]
        buffer = self._reserve_buffer(sum(size + mmap.PAGESIZE for _, _, _, size in pieces))
        records, offset = [], 0
        for shard, record_indices, start, size in pieces:
            # Match the file's page alignment; `allocate_aligned` explains why.
            offset += (start - offset) % mmap.PAGESIZE
            data = buffer[offset : (offset := offset + size)]
            self._get_file(shard).read_into(data.data, start, scattered=False)
            records.append(self._validate_records(shard, data, record_indices))
        return self._parse_records(Records.join(records))

    def _split_run(self, shard: int, record_indices: range) -> list[tuple[int, range, int, int]]:
        """Split a run of records into pieces of (shard, record indices, byte offset, size)."""
        start = self._indexes[shard].item(record_indices.start)
        size, half = self._indexes[shard].item(record_indices.stop) - start, len(record_indices) // 2
        if size <= _PIECE_BYTES or not half:
            return [(shard, record_indices, start, size)]
        return self._split_run(shard, record_indices[:half]) + self._split_run(shard, record_indices[half:])

    def _gather_records(self, shard: int, record_indices: Indices) -> Records:
        file, index = self._get_file(shard), self._indexes[shard]
        starts = index[record_indices]
        sizes, can_map = index[record_indices + 1] - starts, len(self._indexes) <= MAX_MAPPED_FILES
        data = file.gather(starts, sizes, "auto" if can_map else "pread")
        return self._validate_records(shard, data, record_indices)

    def _iter_prefetch_ranges(
        self, shards: Indices, indices: Indices
    ) -> Iterator[tuple[RangeReader, int, int]]:
        for shard, index in zip(shards.tolist(), indices.tolist(), strict=True):
            record_index = index - self._shards.bounds[shard]
            start, stop = self._indexes[shard][record_index : record_index + 2].tolist()
            yield self._get_file(shard), start, stop - start

    def _validate_records(self, shard: int, data: Array, record_indices: range | Indices) -> Records:
        count, get_path = len(record_indices), self._shards.get_path
        spans = np.empty((count, 3), np.int64)
        if find_records(data, 0, spans, self._check_crc, self._fast)[:2] != (count, len(data)):
            raise self._diagnose_corruption(shard)
        return Records([data], spans, lambda row: f"{get_path(shard)}, record {record_indices[row]}")

    def _get_file(self, shard: int) -> LocalRangeReader:
        assert self._files
        return self._files.get_reader(self._names[shard])

    def _load_indexes(self) -> list[Indices]:
        shards = self._shards
        files = {shards.get_index_name(i): ("int64", (len(r) + 1,)) for i, r in enumerate(shards.ranges)}
        indexes = list(load_arrays(shards.location, files).values())
        for shard, index in enumerate(indexes):
            # A remote shard's size would cost a request. A truncated one fails when it is read.
            size_bytes = self._get_file(shard).size_bytes if shards.location.path else index[-1]
            if (index[0], index[-1]) != (0, size_bytes) or (np.diff(index) < FRAMING_BYTES).any():
                raise self._diagnose_corruption(shard)
        return indexes

    def _diagnose_corruption(self, shard: int) -> DamagedError:
        """Scan `shard`, which raises if its records are corrupt. Otherwise return an error for its index."""
        for _ in self._stream_shard(shard, self._shards.location.open(self._shards.get_name(shard))):
            pass
        return DamagedError(
            f"{self._shards.location}/{self._shards.get_index_name(shard)} does not match the records of "
            f"{self._shards.get_name(shard)}, which are valid. Write the store again."
        )


class RemoteReader(IndexedReader):
    """Reads remote shards: sequentially by prefetching large ranges, or each batch's records concurrently."""

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        planned, consumed = tee(self._plan_batches(parts, batch_size))
        ranges = ([self._locate_records(*run) for run in runs] for runs in planned)
        for runs, data in zip(consumed, self._prefetcher.fetch_groups(ranges), strict=True):
            yield self._parse_records(self._split_records(runs, data))

    def take(self, indices: Indices) -> Batch:
        runs = [run for i in indices.tolist() for run in self._shards.split_range(range(i, i + 1))]
        data = self._shards.location.fetch([self._locate_records(*run) for run in runs])
        return self._parse_records(self._split_records(runs, data))

    def _locate_records(self, shard: int, record_indices: range) -> Range:
        index = self._indexes[shard]
        start, stop = index.item(record_indices.start), index.item(record_indices.stop)
        return self._shards.get_name(shard), start, stop - start

    def _split_records(self, runs: _Runs, data: Array) -> Records:
        pieces, offset = [], 0
        for run in runs:
            piece = data[offset : (offset := offset + self._locate_records(*run)[2])]
            pieces.append(self._validate_records(run[0], piece, run[1]))
        return Records.join(pieces)
