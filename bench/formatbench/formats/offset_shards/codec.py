"""Conversion between batches and the samples of an MDS or LitData shard.

Each field is one column. Neither library has a type for a list of arrays, so a nested field, such as a clip's
frames, is two columns: `FIELD` concatenates its items, and `FIELD.lengths` counts the values in each.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Indices,
    Nested,
    Ragged,
    get_column_arrays,
    lengths_to_offsets,
    split_byte_rows,
)
from formatbench.core.schema import Field, Schema
from formatbench.errors import UnsupportedError
from formatbench.formats.offset_shards.layout import WORD
from formatbench.formats.size_breakdown import Ledger, compute_values_breakdown
from formatbench.storage.spans import ContiguousByteStrings, join_runs

_LENGTHS_SUFFIX = ".lengths"


@dataclass(frozen=True)
class Encoding:
    """How one column is written: a prefix, then the values in their in-memory layout."""

    name: str
    """The library's name for the encoding."""
    prefix: bytes = b""
    count_offset: int | None = None
    """The offset in `prefix` of a uint32 that holds the number of values."""
    has_length: bool = True
    """Whether each sample stores this column's length. If not, the index stores it once."""


class SampleCodec:
    """Packs and unpacks samples. `get_encoding` is called for fixed and ragged fields only."""

    def __init__(
        self, schema: Schema, get_encoding: Callable[[Field], Encoding], *, sort_by_name: bool
    ) -> None:
        self._schema = schema
        fields = [flat for field in schema.fields for flat in _flatten_field(field)]
        self.fields = sorted(fields, key=lambda field: field.name) if sort_by_name else fields
        if len({field.name for field in fields}) < len(fields):
            raise UnsupportedError(
                f"a field whose name ends in '{_LENGTHS_SUFFIX}' clashes with another; rename it"
            )
        self.encodings = list(map(get_encoding, self.fields))
        self._length_columns = np.flatnonzero([encoding.has_length for encoding in self.encodings])
        self._prefix_bytes = np.array([[len(encoding.prefix)] for encoding in self.encodings], np.int64)
        self._widths = np.array([[field.value_bytes] for field in self.fields], np.int64)
        self._fixed_columns = np.flatnonzero([field.kind == "fixed" for field in self.fields])
        self._header_bytes = WORD.itemsize * len(self._length_columns)

    def compute_size_breakdown(self) -> Ledger:
        schema = self._schema
        values = compute_values_breakdown(schema.fields)
        lengths = WORD.itemsize * sum(field.items for field in schema.fields)
        headers = schema.samples * (self._header_bytes + int(self._prefix_bytes.sum()))
        return values + Ledger({"encoding": headers + lengths})

    def pack(self, batch: Batch) -> Iterator[bytes]:
        columns, rows = _flatten_columns(batch), np.arange(len(batch) + 1)
        pieces, sizes = [], []
        for field, encoding in zip(self.fields, self.encodings, strict=True):
            values, bounds, *_ = *get_column_arrays(columns[field.name]), rows
            counts = np.diff(bounds)
            sizes.append(counts * field.value_bytes + len(encoding.prefix))
            if encoding.prefix:
                prefixes = np.tile(np.frombuffer(encoding.prefix, np.uint8), (len(batch), 1))
                if (offset := encoding.count_offset) is not None:
                    prefixes[:, offset : offset + WORD.itemsize] = counts.astype(WORD)[:, None].view(np.uint8)
                pieces.append(split_byte_rows(prefixes, rows))
            pieces.append(split_byte_rows(values.astype(field.stored_dtype, copy=False), bounds))
        headers = np.array(sizes)[self._length_columns].T.astype(WORD)
        return map(b"".join, zip(split_byte_rows(headers, rows), *pieces, strict=True))

    def unpack(self, data: Array, sizes: Indices) -> Batch:
        """Copy the samples of `sizes` bytes out of `data`. Raise `ValueError` if they are corrupt."""
        starts, sample_count = lengths_to_offsets(sizes)[:-1], len(sizes)
        if sizes.min() < self._header_bytes:
            raise ValueError("a sample is too short for its own header")
        # Vectorized over all columns, because NumPy's per-call overhead dominates for small batches.
        lengths = (self._prefix_bytes + self._widths).repeat(sample_count, 1)
        headers = ContiguousByteStrings(data, starts, sizes).gather_prefixes(self._header_bytes)
        lengths[self._length_columns] = headers.view(WORD).reshape(sample_count, -1).T
        ends = lengths.cumsum(0) + self._header_bytes
        counts, remainders = np.divmod(lengths - self._prefix_bytes, self._widths)
        has_invalid_counts = remainders.any() or counts.min() < 0 or (counts[self._fixed_columns] != 1).any()
        if has_invalid_counts or (ends[-1] != sizes).any():
            raise ValueError("a sample's size contradicts its header")
        value_starts = ends - lengths + self._prefix_bytes + starts
        columns: dict[str, Column] = {}
        for field, column_starts, count in zip(self.fields, value_starts, counts, strict=True):
            offsets = lengths_to_offsets(count)
            joined = join_runs(data, column_starts, count, field.value_bytes)
            values = np.ndarray((offsets.item(-1), *field.shape), field.stored_dtype, joined)
            columns[field.name] = Ragged(values, offsets) if field.depth else values
        return self._to_batch(columns)

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """Return a batch of `samples`, which are dicts from the library's reader."""
        columns = {f.name: _join_values(f, [sample[f.name] for sample in samples]) for f in self.fields}
        return self._to_batch(columns)

    def _to_batch(self, columns: dict[str, Column]) -> Batch:
        return Batch({field.name: _restore_nesting(field, columns) for field in self._schema.fields})


def is_bytes(field: Field, schema: Schema) -> bool:
    """Return whether the rows of `field` are byte strings, such as text or encoded images, not arrays."""
    is_decoded_image = field.name == "image" and schema.form != "encoded"
    return (field.kind, field.dtype, field.shape) == ("ragged", "uint8", ()) and not is_decoded_image


def _flatten_field(field: Field) -> list[Field]:
    if field.kind != "nested":
        return [field]
    return [replace(field, kind="ragged"), Field(field.name + _LENGTHS_SUFFIX, "ragged", WORD.name, (), 0, 0)]


def _flatten_columns(batch: Batch) -> dict[str, Column]:
    columns = dict(batch.columns)
    for name, column in batch.columns.items():
        if isinstance(column, Nested):
            columns[name] = Ragged(column.items.values, column.items.offsets[column.offsets])
            columns[name + _LENGTHS_SUFFIX] = Ragged(column.items.lengths, column.offsets)
    return columns


def _join_values(field: Field, values: list[Any]) -> Column:
    if not field.depth:
        return np.array(values, field.dtype)
    if isinstance(values[0], np.ndarray):
        return Ragged.from_rows(values, field.dtype, field.shape)
    return Ragged.from_text(values) if field.is_text else Ragged.from_bytes(values)


def _restore_nesting(field: Field, columns: dict[str, Column]) -> Column:
    if field.kind != "nested":
        return columns[field.name]
    values, bounds = get_column_arrays(columns[field.name])
    lengths, rows = get_column_arrays(columns[field.name + _LENGTHS_SUFFIX])
    items = lengths_to_offsets(lengths)
    if not np.array_equal(items[rows], bounds):
        raise ValueError(f"the lengths of '{field.name}' do not add up to its size")
    return Nested(Ragged(values, items), rows)
