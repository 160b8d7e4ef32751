"""A `NAME.npy` file for each of the arrays that `named_arrays` describes."""

import io
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib import format as npy

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices
from formatbench.core.schema import Schema
from formatbench.formats.base import USE_STOCK_READER, Abilities, Format, Reader, StockReader
from formatbench.formats.common.column_files import FileValues
from formatbench.formats.common.columnar import ColumnarReader, StoredColumn, Values
from formatbench.formats.common.named_arrays import (
    NamedArray,
    build_npy_header,
    gather_by_slices,
    get_bulk_arrays,
    iter_array_rows,
    list_arrays,
    load_metadata_arrays,
)
from formatbench.formats.common.streamed_columns import make_contiguous_locator, open_unencoded_reader
from formatbench.formats.library import get_local_path, translate_read_errors
from formatbench.formats.size_breakdown import Inventory, Ledger, check_file_size, sum_breakdowns
from formatbench.storage.faults import create_missing_file_error
from formatbench.storage.local.shared import SharedRanges
from formatbench.storage.location import Location, RangeReader

_MAX_HEADER_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class Npy(Format):
    """NumPy's own files, one for each field."""

    stock_reader = StockReader("NumPy", USE_STOCK_READER)

    @property
    def abilities(self) -> Abilities:
        return Abilities(remote=not self.use_stock_reader)

    def code_path(self) -> str:
        return "numpy" if self.use_stock_reader else "direct"

    def get_truncation_sensitive_patterns(self) -> tuple[str, ...]:
        return ("*.npy",) if self.use_stock_reader else ()

    def notes(self) -> tuple[str, ...]:
        if self.use_stock_reader:
            return ()
        return ("Its images are read straight from the file. Add --through stock to time NumPy's own map.",)

    def itemise(self, store: Inventory) -> Ledger:
        for array in (arrays := list_arrays(store.schema)):
            store.size_of(f"{array.name}.npy", len(_build_header(array)) + array.size_bytes)
        return sum_breakdowns(Ledger({array.part: array.size_bytes}) for array in arrays)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        with ExitStack() as stack:
            files = {}
            for array in list_arrays(schema):
                files[array.name] = stack.enter_context(location.open(f"{array.name}.npy", "wb"))
                files[array.name].write(_build_header(array))
            for name, rows in iter_array_rows(schema, batches):
                files[name].write(np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1).data)

    def open(self, location: Location, schema: Schema) -> Reader:
        if location.path is None and not self.use_stock_reader:
            return _open_remote(location, schema)
        shared = SharedRanges()
        load = _load_with_numpy if self.use_stock_reader else partial(_load_array, shared=shared)
        annotations, offsets = load_metadata_arrays(schema, lambda array: load(location, array), location)
        with ExitStack() as stack:
            bulk = {}
            for name, array in get_bulk_arrays(schema).items():
                values: Values
                if self.use_stock_reader:
                    mapped = _load_with_numpy(location, array, "r" if array.size_bytes else None)
                    values = stack.enter_context(closing(_MappedValues(mapped)))
                else:
                    file = stack.enter_context(closing(_open_array_file(location, array)))
                    values = FileValues(file, schema[name], start=file.size_bytes - array.size_bytes)
                bulk[name] = StoredColumn(values, offsets[name])
            return ColumnarReader(schema, annotations, bulk, stack.pop_all().close, shared)


def _open_remote(location: Location, schema: Schema) -> Reader:
    """List the file sizes, then fetch the small arrays and the bulk arrays' headers concurrently."""
    sizes, arrays = location.sizes(), {f"{array.name}.npy": array for array in list_arrays(schema)}
    if absent := arrays.keys() - sizes.keys():
        raise create_missing_file_error(f"{location}/{min(absent)}")
    fetch_sizes = {
        name: min(sizes[name], _MAX_HEADER_BYTES) if array.bulk else sizes[name]
        for name, array in arrays.items()
    }
    data = location.fetch([(name, 0, size) for name, size in fetch_sizes.items()])
    files = dict(zip(fetch_sizes, np.split(data, np.cumsum(list(fetch_sizes.values()))), strict=False))
    for name, array in arrays.items():
        _check_file(files[name][:_MAX_HEADER_BYTES], sizes[name], array, f"{location}/{name}")

    def load_array(array: NamedArray) -> Array:
        file = files[f"{array.name}.npy"]
        return np.ndarray(array.shape, array.dtype, file[len(file) - array.size_bytes :].copy())

    locators = {}
    for name, array in get_bulk_arrays(schema).items():
        header_bytes = sizes[f"{name}.npy"] - array.size_bytes
        locators[name] = make_contiguous_locator(f"{name}.npy", header_bytes, schema[name].value_bytes)
    annotations, offsets = load_metadata_arrays(schema, load_array, location)
    return open_unencoded_reader(location, schema, annotations, offsets, locators)


def _build_header(array: NamedArray) -> bytes:
    return build_npy_header(np.dtype(array.dtype).newbyteorder("<").str, array.shape)


def _check_file(prefix: Array, size_bytes: int, array: NamedArray, path: str) -> None:
    """Check the header in `prefix`, and the file's `size_bytes`, against the manifest's `array`."""
    header = io.BytesIO(prefix.tobytes())
    # Parsing a header costs more than loading a small array, and is needed only if another NumPy wrote it.
    if header.read(len(expected := _build_header(array))) != expected:
        header.seek(0)
        with translate_read_errors(path):
            npy.read_magic(header)
            shape, is_fortran_order, dtype = npy.read_array_header_1_0(header)
            if is_fortran_order:
                raise ValueError("it is in Fortran order")
        array.check_matches(shape, dtype, path)
    check_file_size(path, size_bytes, header.tell() + array.size_bytes)


def _open_array_file(location: Location, array: NamedArray) -> RangeReader:
    """Open the file of `array`, and check its header and size against the manifest."""
    error_context = f"{location}/{array.name}.npy"
    with ExitStack() as stack, translate_read_errors(error_context):
        file = stack.enter_context(closing(location.ranges(f"{array.name}.npy")))
        # A scattered read, so that it triggers no kernel read-ahead.
        prefix = file.gather(np.zeros(1, np.int64), np.array([min(file.size_bytes, _MAX_HEADER_BYTES)]))
        _check_file(prefix, file.size_bytes, array, error_context)
        stack.pop_all()
    return file


def _load_array(location: Location, array: NamedArray, shared: SharedRanges) -> Array:
    with closing(_open_array_file(location, array)) as file:
        byte_range = (file.size_bytes - array.size_bytes, array.size_bytes)
        if (data := shared.load(f"{location.path}/{array.name}.npy", *byte_range)) is None:
            data = file.read(*byte_range)
    return np.ndarray(array.shape, array.dtype, data)


def _load_with_numpy(location: Location, array: NamedArray, mode: Literal["r"] | None = None) -> Array:
    path = get_local_path(location, f"{array.name}.npy")
    with translate_read_errors(path):
        values = np.asarray(np.load(path, mmap_mode=mode))
    array.check_matches(values.shape, values.dtype, path)
    return values


class _MappedValues:
    def __init__(self, values: Array) -> None:
        self._values = values

    def read(self, start: int, stop: int) -> Array:
        return self._values[start:stop]

    def take(self, indices: Indices) -> Array:
        return self._values[indices]

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        return gather_by_slices(self.read, starts, lengths)

    def close(self) -> None:
        """Drop the view, so that NumPy can unmap the file."""
        self._values = self._values[:0].copy()
