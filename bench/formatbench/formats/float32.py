"""Fixed-length records of nothing but 32-bit floats, back to back in `records.f32`.

A record is `image` (height × width × channels), `id`, `size` (3), `label`, `boxes.count`, `boxes` (4 a box)
and `classes`. Boxes and classes are padded with zeros to the dataset's largest count. `layout.json` gives
each piece's offset. Extra fields that fit a float32 follow, padded in the same way. The other fields,
such as text, masks and 64-bit ids, are in sidecars, laid out as `column_files` describes.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Ragged, lengths_to_offsets
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.formats.base import Abilities, Format, Reader, SliceReader
from formatbench.formats.common.column_files import (
    ColumnFiles,
    ColumnWriter,
    compute_columns_breakdown,
    open_with_size,
)
from formatbench.formats.common.prefetch import Prefetcher, split_into_spans
from formatbench.formats.size_breakdown import Inventory, Ledger, get_part_name, sum_breakdowns
from formatbench.storage.location import Location, RowAccess

_RECORDS_FILE = "records.f32"
_FLOAT_BYTES = 4
_COUNTS_PER_READ = 4096


@dataclass(frozen=True, kw_only=True)
class Float32(Format):
    """Fixed-length records of nothing but 32-bit floats."""

    byte_order: Literal["little", "big"] = "little"
    reader: RowAccess = "auto"
    """How scattered records are fetched. `auto` maps small ones if they are cached."""

    @property
    def abilities(self) -> Abilities:
        return Abilities(forms=("tensor",), remote=self.reader != "mmap")

    def resolve(self, schema: Schema) -> Self:
        if any(field.kind == "nested" for field in schema.fields):
            raise UnsupportedError(
                "clips vary in length, so they do not fit fixed-length records; use raw:form=tensor"
            )
        return self

    def code_path(self) -> str:
        return self.reader

    def estimate_bytes(self, schema: Schema) -> int:
        layout = _Layout(schema)
        extra_fields = [field for field in layout.sidecar_fields if field.declared]
        sidecar_bytes = sum(field.total * field.value_bytes + 8 * schema.samples for field in extra_fields)
        return (layout.record_bytes + 256) * schema.samples + sidecar_bytes

    def itemise(self, store: Inventory) -> Ledger:
        layout = _Layout(store.schema)
        records = layout.compute_size_breakdown(store, self._dtype)
        return records + compute_columns_breakdown(store, layout.sidecar_fields)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        layout = _Layout(schema)
        location.write_file("layout.json", json.dumps(layout.to_json(self._dtype)).encode())
        fields = layout.sidecar_fields
        with location.open(_RECORDS_FILE, "wb") as file, ColumnWriter(location, fields) as sidecars:
            for batch in batches:
                file.write(layout.pack(batch, self._dtype).data)
                sidecars.append({field.name: batch[field.name] for field in fields})

    def open(self, location: Location, schema: Schema) -> Reader:
        return (_Reader if location.path else _RemoteReader)(location, schema, self._dtype, self.reader)

    @property
    def _dtype(self) -> str:
        return "<f4" if self.byte_order == "little" else ">f4"


class _Layout:
    def __init__(self, schema: Schema) -> None:
        self.sidecar_fields = [field for field in schema.annotations if not _fits_record(field)]
        self._fields = [schema["image"], *filter(_fits_record, schema.annotations)]
        self._slices: dict[str, slice] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.float_count = 0
        for field in self._fields:
            if field.kind == "ragged" and _get_count_name(field) not in self._slices:
                self._add_piece(_get_count_name(field), ())
            shape = (field.longest, *field.shape) if field.kind == "ragged" else field.shape
            self._add_piece(field.name, shape)
        self.record_bytes = self.float_count * _FLOAT_BYTES

    def to_json(self, dtype: str) -> dict[str, object]:
        pieces = {name: {"start": s.start, "shape": self._shapes[name]} for name, s in self._slices.items()}
        return {"dtype": dtype, "record_floats": self.float_count, "pieces": pieces}

    def pack(self, batch: Batch, dtype: str) -> Array:
        records = np.empty((len(batch), self.float_count), dtype)
        for field in self._fields:
            column, piece = batch[field.name], self._get_piece(records, field.name)
            if field.kind == "fixed":
                piece[...] = _to_exact_float32(column, field.name)
                continue
            count_name, is_used = _get_count_name(field), np.arange(field.longest) < column.lengths[:, None]
            self._get_piece(records, count_name)[...] = _to_exact_float32(column.lengths, count_name)
            piece[...] = 0
            piece[is_used] = _to_exact_float32(column.values, field.name)
        return records

    def unpack(self, records: Array) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        masks_and_offsets: dict[str, tuple[Array, Indices]] = {}
        for field in self._fields:
            piece = self._get_piece(records, field.name)
            if field.kind == "fixed":
                columns[field.name] = piece.astype(field.dtype, copy=False)
                continue
            if (name := _get_count_name(field)) not in masks_and_offsets:
                counts = self._get_piece(records, name).astype(np.int64)
                is_used = np.arange(field.longest) < counts[:, np.newaxis]
                masks_and_offsets[name] = is_used, lengths_to_offsets(counts)
            is_used, offsets = masks_and_offsets[name]
            values = piece[is_used].astype(field.dtype, copy=False)
            if len(values) != offsets[-1]:
                raise DamagedError(f"{_RECORDS_FILE} holds an impossible {name}. Write the store again.")
            columns[field.name] = Ragged(values, offsets)
        return columns

    def compute_size_breakdown(self, store: Inventory, dtype: str) -> Ledger:
        sample_count = store.schema.samples
        counts = {_get_count_name(field) for field in self._fields if field.kind == "ragged"}
        used = {name: self._sum_counts(store, name, dtype) for name in counts}
        breakdowns = [Ledger({"index": len(counts) * sample_count * _FLOAT_BYTES})]
        for field in self._fields:
            capacity = values = sample_count
            if field.kind == "ragged":
                capacity, values = sample_count * field.longest, used[_get_count_name(field)]
            value_bytes = math.prod(field.shape) * _FLOAT_BYTES
            padding = (capacity - values) * value_bytes
            breakdowns.append(Ledger({get_part_name(field): values * value_bytes, "padding": padding}))
        store.size_of(_RECORDS_FILE, sample_count * self.record_bytes)
        return sum_breakdowns(breakdowns)

    def _sum_counts(self, store: Inventory, name: str, dtype: str) -> int:
        """Return the sum of the count `name` over all records."""
        sample_count, count_sum = store.schema.samples, 0.0
        with closing(open_with_size(store.location, _RECORDS_FILE, sample_count * self.record_bytes)) as file:
            for first in range(0, sample_count, _COUNTS_PER_READ):
                rows = np.arange(first, min(first + _COUNTS_PER_READ, sample_count))
                starts = rows * self.record_bytes + self._slices[name].start * _FLOAT_BYTES
                counts = file.gather(starts, np.full(len(rows), _FLOAT_BYTES)).view(dtype)
                count_sum += counts.sum(dtype=float)
                store.progress()
        if any(count_sum != field.total for field in self._fields if _get_count_name(field) == name):
            raise DamagedError(
                f"{store.location}/{_RECORDS_FILE} holds a wrong {name}. Write the store again."
            )
        return int(count_sum)

    def _add_piece(self, name: str, shape: tuple[int, ...]) -> None:
        self._slices[name] = slice(self.float_count, self.float_count + math.prod(shape))
        self._shapes[name] = shape
        self.float_count += math.prod(shape)

    def _get_piece(self, records: Array, name: str) -> Array:
        return records[:, self._slices[name]].reshape(len(records), *self._shapes[name])


class _Reader(SliceReader):
    reuses_buffers = False

    def __init__(self, location: Location, schema: Schema, dtype: str, access: RowAccess) -> None:
        super().__init__(schema.samples)
        self._layout = _Layout(schema)
        self._dtype = dtype
        self._access = access
        with ExitStack() as stack:
            files = ColumnFiles(location, schema, self._layout.sidecar_fields)
            self._sidecars = stack.enter_context(files.open_reader(access))
            self._file = open_with_size(location, _RECORDS_FILE, schema.samples * self._layout.record_bytes)
            stack.pop_all()

    def read(self, start: int, stop: int) -> Batch:
        size = self._layout.record_bytes
        data = self._file.read(start * size, (stop - start) * size)
        return self._to_batch(data, self._sidecars.read(start, stop))

    def take(self, indices: Indices) -> Batch:
        sidecars = self._sidecars.take(indices)
        data = self._file.rows(indices, self._layout.record_bytes, access=self._access)
        return self._to_batch(data, sidecars)

    def close(self) -> None:
        self._file.close()
        self._sidecars.close()

    def _to_batch(self, data: Array, sidecars: Batch) -> Batch:
        records = data.view(self._dtype).reshape(-1, self._layout.float_count).astype(np.float32, copy=False)
        return Batch(self._layout.unpack(records) | sidecars.columns)


class _RemoteReader(_Reader):
    def __init__(self, location: Location, schema: Schema, dtype: str, access: RowAccess) -> None:
        super().__init__(location, schema, dtype, access)
        self._prefetcher = Prefetcher(location)

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        spans, size = split_into_spans(parts, batch_size), self._layout.record_bytes
        ranges = ([(_RECORDS_FILE, start * size, (stop - start) * size)] for start, stop in spans)
        fetched = self._prefetcher.fetch_groups(ranges)
        for data, sidecars in zip(fetched, self._sidecars.scan(parts, batch_size), strict=True):
            yield self._to_batch(data, sidecars)

    def close(self) -> None:
        self._prefetcher.close()
        self._sidecars.close()


def _fits_record(field: Field) -> bool:
    if not field.declared:
        return not field.is_text
    return field.meaning.content_type == "numbers" and not field.bulk and np.can_cast(field.dtype, np.float32)


def _get_count_name(field: Field) -> str:
    return "boxes.count" if field.meaning.per == "box" else f"{field.name}.count"


def _to_exact_float32(values: Array, name: str) -> Array:
    if values.dtype == np.float32:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        floats = values.astype(np.float32)
        # Each comparison catches a change that the other's cast hides. `values == values` excludes NaN.
        changed = ((floats.astype(values.dtype) != values) | (floats != values)) & (values == values)
    if changed.any():
        raise UnsupportedError(
            f"float32 cannot hold the {name} {values[changed][0]} exactly "
            "(integers are safe up to 16,777,216); use raw:form=tensor"
        )
    return floats
