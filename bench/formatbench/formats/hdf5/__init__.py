"""One HDF5 file, `data.h5`, with a dataset for each field.

A ragged field is flat values plus `FIELD.offsets`, and a clip's frames add `image.clips`. With `layout=vlen`,
`image` instead holds one variable-length row for each image or frame, and needs no `image.offsets`.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import h5py
import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Ragged, get_column_arrays
from formatbench.core.schema import Field, Schema
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import USE_STOCK_READER, Abilities, Format, Reader, StockReader
from formatbench.formats.common.columnar import OffsetCounter, get_offset_extents, get_offset_names
from formatbench.formats.hdf5.reader import FILE_NAME, open_file, open_reader
from formatbench.formats.library import count_samples_in, translate_read_errors
from formatbench.formats.size_breakdown import Inventory, Ledger, get_part_name, sum_breakdowns
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import stage_upload

_GZIP_LEVEL = 4
_MAX_CHUNK_BYTES = (4 << 30) - 1
_CHUNKS_PER_SAMPLE = 8
_MIN_CHUNK_BYTES = 16 << 10
_ANNOTATION_CHUNK_BYTES = 1 << 20
# Large datasets are page-aligned, so that reading them copies whole pages.
_ALIGNMENT = {"alignment_threshold": 1 << 20, "alignment_interval": 4096}


@dataclass(frozen=True, kw_only=True)
class Hdf5(Format):
    """One HDF5 file, with a dataset for each field."""

    libraries = ("h5py",)
    stock_reader = StockReader("h5py", USE_STOCK_READER)

    compression: Literal["none", "gzip", "lzf"] = "none"
    level: int | None = None
    """The gzip level, from 0 to 9."""
    chunk: int | None = None
    """Samples in a chunk, or 0 for contiguous. By default 0, or 1 with compression."""
    layout: Literal["flat", "vlen"] = "flat"
    reader: Literal["direct", "bypass"] = "direct"
    """`direct` uses h5py's low-level calls, and `bypass` reads images past libhdf5."""

    def __post_init__(self) -> None:
        compressed = self.compression != "none"
        if self.level is not None and (self.compression != "gzip" or not 0 <= self.level <= 9):
            raise InputError(f"level={self.level} must be from 0 to 9, and goes with compression=gzip.")
        if self.chunk is not None and self.chunk < compressed:
            raise InputError(f"chunk={self.chunk} must be a number of samples, and at least 1 to compress.")
        if compressed and self.layout == "vlen":
            raise InputError("HDF5's filters do not reach variable-length data. Use layout=flat to compress.")
        if self.reader == "bypass" and (compressed or self.chunk or self.layout == "vlen"):
            raise InputError("reader=bypass needs a contiguous, flat, uncompressed file.")

    @property
    def abilities(self) -> Abilities:
        # Only libhdf5 can locate variable-length rows, and it would request them one at a time.
        return Abilities(remote=self.layout == "flat")

    def resolve(self, schema: Schema) -> Self:
        chunk = int(self.compression != "none") if self.chunk is None else self.chunk
        level = _GZIP_LEVEL if self.compression == "gzip" and self.level is None else self.level
        image = schema["image"]
        if min(chunk, schema.samples) * image.total * image.value_bytes > _MAX_CHUNK_BYTES * schema.samples:
            raise UnsupportedError(f"chunk={chunk} is over HDF5's limit of 4 GiB; lower chunk=")
        return replace(self, chunk=chunk, level=level)

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"reader": "bypass"}, {"chunk": count_samples_in(256 << 10, schema)}, {"compression": "lzf"}]

    def code_path(self) -> str:
        return "h5py" if self.use_stock_reader else self.reader

    def get_truncation_sensitive_patterns(self) -> tuple[str, ...]:
        return (FILE_NAME,)

    def notes(self) -> tuple[str, ...]:
        if self.use_stock_reader:
            return ()
        if self.reader == "bypass":
            return (
                "Its images are read straight from the file, past libhdf5. h5py's own speed will differ.",
            )
        return ("It is read with h5py's low-level calls. Add --through stock to time ordinary indexing.",)

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        if self.code_path() != "direct":
            return self.notes()
        return (
            "Its bytes are fetched concurrently, ahead of libhdf5. "
            "Add --through stock to time h5py alone, which makes one request at a time.",
        )

    def itemise(self, store: Inventory) -> Ledger:
        fields = store.schema.fields
        parts = {name: "index" for field in fields for name in get_offset_names(field)}
        parts |= {field.name: get_part_name(field) for field in fields}
        if self.layout == "vlen":
            parts.pop("image.offsets", None)
        with translate_read_errors(f"{store.location}/{FILE_NAME}"), open_file(store.location) as file:
            return sum_breakdowns(_compute_dataset_breakdown(file[n], parts[n], store.schema) for n in parts)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        # libhdf5 seeks back to overwrite earlier bytes, which object storage does not allow.
        with stage_upload(location) as directory, _create_file(directory.path / FILE_NAME) as file:
            writers = {field.name: _FieldWriter(file, field, schema.samples, self) for field in schema.fields}
            for batch in batches:
                for name, writer in writers.items():
                    writer.append(*get_column_arrays(batch[name]))

    def open(self, location: Location, schema: Schema) -> Reader:
        is_vlen, is_compressed = self.layout == "vlen", self.compression != "none"
        return open_reader(location, schema, self.code_path(), is_vlen, is_compressed)


@contextmanager
def _create_file(path: Path) -> Iterator[h5py.File]:
    """Create the file `path`, and close it safely: libhdf5 crashes if the disk is full on closing."""
    file = h5py.File(path, "w", locking=False, **_ALIGNMENT)
    try:
        yield file
        file.flush()
    except BaseException:
        # The file is already unusable, so pending writes are redirected to the null device.
        with open(os.devnull, "r+b") as null_file, suppress(OSError, RuntimeError):
            os.dup2(null_file.fileno(), file.id.get_vfd_handle())
            file.close()
        raise
    file.close()


def _compute_dataset_breakdown(dataset: h5py.Dataset, part: str, schema: Schema) -> Ledger:
    stored_bytes = int(dataset.id.get_storage_size())
    if h5py.check_vlen_dtype(dataset.dtype):
        # The dataset holds only references into the file's heap, to which filters do not apply.
        return Ledger({"index": stored_bytes, "image": schema["image"].total * schema["image"].value_bytes})
    if dataset.compression:
        return Ledger({part: stored_bytes}, {part: int(dataset.nbytes)})
    return Ledger({part: int(dataset.nbytes), "padding": stored_bytes - int(dataset.nbytes)})


class _Appender:
    """Appends rows to a preallocated dataset."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset.id
        self._space = dataset.id.get_space()
        self._end = 0

    def append(self, values: Array) -> None:
        if len(values):
            self._space.select_hyperslab((self._end,) + (0,) * (values.ndim - 1), values.shape)
            memory = h5py.h5s.create_simple(values.shape)
            self._dataset.write(memory, self._space, np.ascontiguousarray(values))
            self._end += len(values)


class _FieldWriter:
    def __init__(self, file: h5py.File, field: Field, sample_count: int, format: Hdf5) -> None:
        self._file, self._format, self._sample_count = file, format, sample_count
        self._bulk_name = field.name if field.bulk else None
        is_vlen = format.layout == "vlen" and field.name == "image"
        self._vlen_dtype = h5py.vlen_dtype(field.dtype) if is_vlen else None
        shapes = {name: (rows + 1,) for name, (rows, _) in get_offset_extents(field, sample_count).items()}
        shape, dtype = (field.total, *field.shape), np.dtype(field.dtype)
        if self._vlen_dtype:
            shape, dtype = (field.items if field.kind == "nested" else sample_count,), self._vlen_dtype
            shapes.pop("image.offsets", None)
        self._values = self._create_dataset(field.name, shape, dtype)
        self._indexes = [self._create_dataset(name, shapes[name], np.dtype(np.int64)) for name in shapes]
        self._counters = [OffsetCounter() for _ in shapes]
        for index in self._indexes:
            index.append(np.zeros(1, np.int64))

    def append(self, values: Array, *levels: Array) -> None:
        if self._vlen_dtype:
            rows = Ragged(values, levels[0]) if levels else values.reshape(len(values), -1)
            values, levels = np.empty(len(rows), self._vlen_dtype), levels[1:]
            for position, row in enumerate(rows):
                values[position] = row
        self._values.append(values)
        for index, counter, offsets in zip(self._indexes, self._counters, levels, strict=True):
            index.append(counter.accumulate_offsets(offsets))

    def _create_dataset(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Appender:
        format, settings = self._format, dict[str, Any]()
        compression = None if format.compression == "none" else format.compression
        if math.prod(shape) and (compression or (format.chunk and name == self._bulk_name)):
            if name == self._bulk_name:
                # Whole samples if they have a fixed size, and otherwise their mean number of values.
                rows = -(-shape[0] * (format.chunk or 1) // self._sample_count)
                if format.chunk == 1 and len(shape) == 1 and not self._vlen_dtype:
                    # A sample would span two such chunks and require both. Smaller chunks waste less.
                    rows = max(rows // _CHUNKS_PER_SAMPLE, min(rows, _MIN_CHUNK_BYTES // dtype.itemsize))
            else:
                rows = _ANNOTATION_CHUNK_BYTES // (dtype.itemsize * math.prod(shape[1:]))
            chunks = (max(1, min(rows, shape[0])), *shape[1:])
            settings = {"chunks": chunks, "compression": compression, "compression_opts": format.level}
            # Cache the chunk being filled, which would otherwise be recompressed with every batch.
            settings["rdcc_nbytes"] = 2 * dtype.itemsize * math.prod(chunks) if compression else 0
        return _Appender(self._file.create_dataset(name, shape, dtype, track_times=False, **settings))
