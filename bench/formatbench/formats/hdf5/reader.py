"""The three ways to read the bulk fields of an HDF5 store."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import chain, repeat

import h5py
import numpy as np
from h5py import h5d, h5f, h5fd, h5p, h5s, h5t

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Nested, Ragged, get_column_arrays
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Reader
from formatbench.formats.common.column_files import FileValues
from formatbench.formats.common.columnar import BulkColumn, ColumnarReader, StoredColumn, Values
from formatbench.formats.common.named_arrays import NamedArray, list_arrays, load_metadata_arrays
from formatbench.formats.common.prefetch_cache import CachedValues, PrefetchCache
from formatbench.formats.common.streamed_columns import StreamedColumn, StreamedReader, open_unencoded_reader
from formatbench.formats.hdf5.remote import Hdf5File, make_locator
from formatbench.formats.library import translate_read_errors
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.local.ranges import prefetch_ranges, set_access_pattern
from formatbench.storage.local.shared import SharedRanges
from formatbench.storage.location import Location, RangeReader

FILE_NAME = "data.h5"


def open_file(location: Location) -> h5py.File:
    """Open the file with h5py's default settings, to read its metadata."""
    if location.path:
        return h5py.File(location.path / FILE_NAME, "r", locking=False)
    return h5py.File(Hdf5File(PrefetchCache(location), FILE_NAME, is_opening=True), "r")


def open_reader(location: Location, schema: Schema, reader: str, vlen: bool, compressed: bool) -> Reader:
    path = f"{location}/{FILE_NAME}"
    with ExitStack() as stack, translate_read_errors(path):
        is_stock = reader == "h5py"
        remote = None if location.path else Hdf5File(PrefetchCache(location), FILE_NAME, not is_stock)
        if is_stock:
            file = h5py.File(remote, "r") if remote else open_file(location)
        else:
            file = _open_tuned(path, vlen, remote)
        stack.callback(file.close)
        if remote and remote.is_opening:
            return _open_prefetching_reader(file, remote, schema, reader, compressed, stack)
        shared = None if remote or is_stock else SharedRanges()
        annotations, offsets = _load_small_fields(file, schema, vlen, path, shared)
        ranges = None if is_stock else stack.enter_context(closing(location.ranges(FILE_NAME)))

        bulk = dict[str, BulkColumn]()
        for field in schema.bulk:
            values: Values
            if ranges is None:
                values = _IndexedValues(file[field.name], path)
            elif reader == "bypass":
                start = h5d.open(file.id, field.name.encode()).get_offset() or 0
                values = FileValues(ranges, field, start=start)
            else:
                # `posix_fadvise` applies to the whole file, so only one field issues it.
                file_descriptor = file.id.get_vfd_handle() if field.role == "image" else None
                values = _DirectValues(file, field.name, path, compressed, file_descriptor, ranges)
            bulk[field.name] = StoredColumn(values, offsets[field.name])
        if vlen:
            bulk["image"] = _VlenColumn(bulk["image"], schema["image"])
        return ColumnarReader(schema, annotations, bulk, stack.pop_all().close, shared)


def _open_prefetching_reader(
    file: h5py.File, remote: Hdf5File, schema: Schema, reader: str, compressed: bool, stack: ExitStack
) -> Reader:
    """Locate every dataset, fetch the small fields concurrently, and prefetch bulk ones for each read."""
    cache, path = stack.enter_context(closing(remote.cache)), f"{remote.cache.location}/{FILE_NAME}"
    arrays = list_arrays(schema)
    locators = {a.name: make_locator(h5d.open(file.id, a.name.encode()), FILE_NAME) for a in arrays}
    remote.is_opening = False
    small_ranges = (locators[array.name](0, array.shape[0]) for array in arrays if not array.bulk)
    for _ in cache.cache_each_group([sorted(chain.from_iterable(small_ranges))]):
        annotations, offsets = _load_small_fields(file, schema, False, path)
    if reader == "bypass":
        return open_unencoded_reader(cache.location, schema, annotations, offsets, locators)
    bulk = {}
    for name, field_offsets in offsets.items():
        values = CachedValues(_DirectValues(file, name, path, compressed, None), cache, locators[name])
        bulk[name] = StreamedColumn(values, field_offsets)
    return StreamedReader(schema, annotations, bulk, stack.pop_all().close)


def _open_tuned(path: str, vlen: bool, remote: Hdf5File | None) -> h5py.File:
    access = h5p.create(h5p.FILE_ACCESS)
    if remote:
        access.set_fileobj_driver(h5fd.fileobj_driver, remote)
    else:
        access.set_file_locking(False, True)
    if not vlen:
        # The sieve buffer would fetch 64 KiB around every small scattered read.
        access.set_sieve_buf_size(0)
    return h5py.File(h5f.open(os.fsencode(path), h5f.ACC_RDONLY, access))


def _load_small_fields(
    file: h5py.File, schema: Schema, vlen: bool, path: str, shared: SharedRanges | None = None
) -> tuple[Batch, dict[str, list[Indices]]]:
    def load_array(array: NamedArray) -> Array:
        dataset = h5d.open(file.id, array.name.encode())
        if dataset.shape != array.shape:
            raise DamagedError(f"{path}: '{array.name}' has shape {dataset.shape}, not {array.shape}.")
        # Only a contiguous dataset has an offset, and it is never compressed.
        if shared is not None and (start := dataset.get_offset()) and dataset.dtype == array.dtype:
            mapped = shared.load(file.filename, start, math.prod(array.shape) * dataset.dtype.itemsize)
            if mapped is not None:
                return np.ndarray(array.shape, array.dtype, mapped)
        out = np.empty(array.shape, array.dtype)
        dataset.read(h5s.ALL, h5s.ALL, out)
        return out

    # Variable-length data has its own lengths.
    return load_metadata_arrays(schema, load_array, path, omitted=["image.offsets"] if vlen else [])


class _DirectValues:
    """Low-level reads directly into the batch, which avoid the overhead of h5py's indexing."""

    def __init__(
        self,
        file: h5py.File,
        name: str,
        path: str,
        compressed: bool,
        file_descriptor: int | None,
        ranges: RangeReader | None = None,
    ) -> None:
        dataset = h5d.open(file.id, name.encode())
        creation = dataset.get_create_plist()
        if creation.get_layout() == h5d.CHUNKED:
            # Cache a compressed chunk until its adjacent samples are read. Others are read in place.
            access = h5p.create(h5p.DATASET_ACCESS)
            chunk_bytes = dataset.dtype.itemsize * math.prod(creation.get_chunk())
            access.set_chunk_cache(101, 2 * chunk_bytes if compressed else 0, 1)
            dataset.close()
            dataset = h5d.open(file.id, name.encode(), access)
        self._path, self._dataset, self._space = path, dataset, dataset.get_space()
        self._dtype, self._shape = dataset.dtype, dataset.shape[1:]
        self._type = h5t.py_create(self._dtype)
        self._trailing_origin = (0,) * len(self._shape)
        self._value_bytes = self._dtype.itemsize * math.prod(self._shape)
        self._start = dataset.get_offset() or 0
        self._file_descriptor = file_descriptor
        # Only contiguous values have file offsets that are known before libhdf5 reads them.
        self._ranges = ranges if self._start and not self._dtype.hasobject else None
        self._scattered = False

    def read(self, start: int, stop: int) -> Array:
        self._set_access_pattern(scattered=False)
        out = self._allocate_values(stop - start, self._start + start * self._value_bytes)
        with translate_read_errors(self._path):
            self._read_into(start, out, h5s.create_simple(out.shape))
        return out

    def take(self, indices: Indices) -> Array:
        self._set_access_pattern(scattered=True)
        self._prefetch_runs(indices, repeat(1))
        out, memory = self._allocate_values(len(indices)), h5s.create_simple((1, *self._shape))
        with translate_read_errors(self._path):
            for position, index in enumerate(indices.tolist()):
                self._read_into(index, out[position : position + 1], memory)
        return out

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        self._set_access_pattern(scattered=True)
        self._prefetch_runs(starts, lengths.tolist())
        out, position = self._allocate_values(int(lengths.sum())), 0
        with translate_read_errors(self._path):
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
                piece = out[position : position + length]
                self._read_into(start, piece, h5s.create_simple(piece.shape))
                position += length
        return out

    def _prefetch_runs(self, starts: Indices, lengths: Iterable[int]) -> None:
        if ranges := self._ranges:
            offsets, width = (self._start + starts * self._value_bytes).tolist(), self._value_bytes
            prefetch_ranges(lambda: ((ranges, i, n * width) for i, n in zip(offsets, lengths, strict=False)))

    def _read_into(self, start: int, out: Array, memory: h5s.SpaceID) -> None:
        if len(out):
            self._space.select_hyperslab((start, *self._trailing_origin), out.shape)
            self._dataset.read(memory, self._space, out, self._type)

    def _allocate_values(self, count: int, file_offset: int = 0) -> Array:
        if self._dtype.hasobject:
            return np.empty(count, self._dtype)
        buffer = allocate_aligned(count * self._value_bytes, file_offset)
        return np.ndarray((count, *self._shape), self._dtype, buffer)

    def _set_access_pattern(self, scattered: bool) -> None:
        if scattered != self._scattered and self._file_descriptor is not None:
            self._scattered = scattered
            set_access_pattern(self._file_descriptor, scattered)


class _IndexedValues(Values):
    """Reads with `dataset[...]` and h5py's default settings, as typical user code does."""

    def __init__(self, dataset: h5py.Dataset, path: str) -> None:
        self._dataset, self._path = dataset, path

    def read(self, start: int, stop: int) -> Array:
        with translate_read_errors(self._path):
            values: Array = self._dataset[start:stop]
        return values

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        runs = zip(starts.tolist(), lengths.tolist(), strict=True)
        with translate_read_errors(self._path):
            pieces = [self._dataset[start : start + n] for start, n in runs]
            return np.concatenate(pieces or [self._dataset[:0]])


class _VlenColumn:
    """Concatenates the separate arrays that h5py returns for variable-length data."""

    def __init__(self, rows: BulkColumn, field: Field) -> None:
        self._rows, self._field = rows, field

    def slice(self, start: int, stop: int) -> Column:
        return self._join_rows(*get_column_arrays(self._rows.slice(start, stop)))

    def take(self, indices: Indices) -> Column:
        return self._join_rows(*get_column_arrays(self._rows.take(indices)))

    def _join_rows(self, rows: Array, *clips: Indices) -> Column:
        items = Ragged.from_rows(list(rows), self._field.dtype)
        if self._field.kind == "fixed":
            return items.values.reshape(len(rows), *self._field.shape)
        return Nested(items, clips[0]) if clips else items
