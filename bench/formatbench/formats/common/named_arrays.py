"""Columns as named arrays: `FIELD` holds the values, and `FIELD.offsets` and `FIELD.clips` index them."""

import io
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib import format as npy

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, build_column, get_column_arrays
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.formats.common.columnar import (
    OffsetCounter,
    check_offsets,
    get_offset_extents,
    get_offset_names,
)
from formatbench.formats.size_breakdown import get_part_name


@dataclass(frozen=True)
class NamedArray:
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: str
    """Its part of the size breakdown."""
    bulk: bool = False

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def check_matches(self, shape: tuple[int, ...], dtype: object, path: str) -> None:
        if shape != self.shape or dtype != np.dtype(self.dtype):
            actual, expected = f"{dtype}{list(shape)}", f"{self.dtype}{list(self.shape)}"
            raise DamagedError(f"{path} holds {actual}, but {expected} was written. Write the store again.")


def get_field_arrays(field: Field, sample_count: int) -> list[NamedArray]:
    """Return the arrays of `field`: its values, then its offsets, innermost first."""
    indexes = get_offset_extents(field, sample_count).items()
    return [
        NamedArray(field.name, (field.total, *field.shape), field.dtype, get_part_name(field), field.bulk),
        *(NamedArray(name, (rows + 1,), "int64", "index") for name, (rows, _) in indexes),
    ]


def list_arrays(schema: Schema) -> list[NamedArray]:
    return [array for field in schema.fields for array in get_field_arrays(field, schema.samples)]


def get_bulk_arrays(schema: Schema) -> dict[str, NamedArray]:
    """Return the values array of each bulk field, by name."""
    return {field.name: get_field_arrays(field, schema.samples)[0] for field in schema.bulk}


def iter_array_rows(schema: Schema, batches: Iterable[Batch]) -> Iterator[tuple[str, Array]]:
    """Yield an array's name and the rows to append to it. Offsets count from the start of the dataset."""
    counters = {name: OffsetCounter() for field in schema.fields for name in get_offset_names(field)}
    yield from ((name, np.zeros(1, np.int64)) for name in counters)
    for batch in batches:
        for field in schema.fields:
            values, *levels = get_column_arrays(batch[field.name])
            yield field.name, values
            for name, offsets in zip(get_offset_names(field), levels, strict=True):
                yield name, counters[name].accumulate_offsets(offsets)


def load_metadata_arrays(
    schema: Schema, load: Callable[[NamedArray], Array], error_context: object, omitted: Collection[str] = ()
) -> tuple[Batch, dict[str, list[Indices]]]:
    """Return the small fields and the bulk fields' offsets. Offset arrays named in `omitted` are skipped."""

    def load_offsets(field: Field) -> list[Indices]:
        extents = get_offset_extents(field, schema.samples)
        return [
            check_offsets(load(array), *extents[array.name], f"'{array.name}' in {error_context}")
            for array in get_field_arrays(field, schema.samples)[1:]
            if array.name not in omitted
        ]

    columns = {
        field.name: build_column(load(get_field_arrays(field, schema.samples)[0]), *load_offsets(field))
        for field in schema.fields
        if not field.bulk
    }
    return Batch(columns), {field.name: load_offsets(field) for field in schema.bulk}


def build_npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def gather_by_slices(read: Callable[[int, int], Array], starts: Indices, lengths: Indices) -> Array:
    """Implement `Values.gather` with `read`, for a library that reads one slice at a time."""
    runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.concatenate([read(start, stop) for start, stop in runs] or [read(0, 0)])
