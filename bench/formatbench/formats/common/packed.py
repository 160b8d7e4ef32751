"""A sample packed into one string of bytes, for formats that store opaque values. All is little-endian.

| Part   | Holds                                                                                          |
|--------|------------------------------------------------------------------------------------------------|
| header | each fixed annotation; then a uint32 count of the values in each ragged piece of the body       |
| body   | each ragged annotation's values; a clip's frame lengths, as uint32; then the image             |
"""

from collections.abc import Iterator, Sequence

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Column,
    Nested,
    Ragged,
    get_column_arrays,
    lengths_to_offsets,
    split_byte_rows,
)
from formatbench.core.schema import Field
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.formats.size_breakdown import Ledger, compute_values_breakdown
from formatbench.storage.spans import ByteStrings

_COUNT_DTYPE = np.dtype("<u4")
_COUNTS_FIELD = "counts of values"


class PackedCodec:
    def __init__(self, fields: Sequence[Field]) -> None:
        fields = sorted(fields, key=lambda field: field.name == "image")
        self._fixed = [field for field in fields if field.kind == "fixed" and field.name != "image"]
        self._body = [field for field in fields if field not in self._fixed]
        header = [(field.name, field.stored_dtype, field.shape) for field in self._fixed]
        # Bytes per value of each counted piece of the body. Only a fixed-size image has no count.
        widths = [size for f in self._body for size in (_COUNT_DTYPE.itemsize, f.value_bytes)[2 - f.depth :]]
        self._widths = np.array(widths, np.int64)[:, None]
        uncounted = [field.value_bytes for field in self._body if not field.depth]
        self._uncounted_bytes, self._piece_widths = sum(uncounted), widths + uncounted
        self._header = np.dtype([*header, (_COUNTS_FIELD, _COUNT_DTYPE, (len(widths),))])
        self._types = [field.stored_dtype for field in self._body]

    def compute_size_breakdown(self, sample_count: int) -> Ledger:
        fields = self._fixed + self._body
        length_count = sum(sample_count * field.depth + field.items for field in fields)
        return compute_values_breakdown(fields) + Ledger({"encoding": _COUNT_DTYPE.itemsize * length_count})

    def pack(self, batch: Batch) -> Iterator[bytes]:
        header = np.empty(len(batch), self._header)
        rows = np.arange(len(batch) + 1)
        pieces, counts = [], []
        for field in self._fixed:
            header[field.name] = batch[field.name]
        for field, dtype in zip(self._body, self._types, strict=True):
            column = batch[field.name]
            values, *levels = get_column_arrays(column)
            bounds = levels[0] if levels else rows
            if isinstance(column, Nested):
                bounds = bounds[column.offsets]
                counts.append(column.lengths)
                pieces.append(split_byte_rows(column.items.lengths.astype(_COUNT_DTYPE), column.offsets))
            if levels:
                counts.append(np.diff(bounds))
            pieces.append(split_byte_rows(values.astype(dtype, copy=False), bounds))
        if np.max(counts, initial=0) > np.iinfo(_COUNT_DTYPE).max:
            raise UnsupportedError("a record holds under 2^32 values of a field; use raw")
        header[_COUNTS_FIELD] = np.transpose(counts)
        return map(b"".join, zip(split_byte_rows(header, rows), *pieces, strict=True))

    def unpack(self, records: ByteStrings, path: object) -> dict[str, Column]:
        """Return the columns of one or more `records`, in newly allocated memory."""
        header_bytes, sizes, sample_count = self._header.itemsize, records.sizes, len(records.sizes)
        if sizes.item(sizes.argmin()) < header_bytes:
            raise _make_size_error(path)
        header = records.gather_prefixes(header_bytes).view(self._header)
        columns: dict[str, Column] = {field.name: header[field.name].copy() for field in self._fixed}
        # Vectorized over all pieces, because NumPy's per-call overhead dominates for small batches.
        counts = header[_COUNTS_FIELD].T.astype(np.int64)
        offsets = np.zeros((len(counts), sample_count + 1), np.int64)
        np.add.accumulate(counts, 1, out=offsets[:, 1:])
        # The sizes of the header and of each piece, summed into bounds. A counted image overwrites the last.
        bounds = np.empty((len(self._piece_widths) + 1, sample_count), np.int64)
        bounds[0], bounds[-1] = header_bytes, self._uncounted_bytes
        np.multiply(counts, self._widths, out=bounds[1 : len(counts) + 1])
        if np.add.accumulate(bounds, out=bounds)[-1].tobytes() != sizes.tobytes():
            raise _make_size_error(path)
        pieces = iter(records.split_columns(bounds, self._piece_widths))
        levels = iter(offsets)
        for field, dtype in zip(self._body, self._types, strict=True):
            if field.kind == "nested":
                clips, items = next(levels), lengths_to_offsets(np.frombuffer(next(pieces), _COUNT_DTYPE))
            level = next(levels) if field.depth else None
            value_count = sample_count if level is None else level[-1]
            values = np.ndarray((value_count, *field.shape), dtype, next(pieces))
            if level is None:
                columns[field.name] = values
            elif field.kind == "ragged":
                columns[field.name] = Ragged(values, level)
            elif np.array_equal(items[clips], level):
                columns[field.name] = Nested(Ragged(values, items), clips)
            else:
                raise _make_size_error(path)
        return columns


def _make_size_error(path: object) -> DamagedError:
    return DamagedError(f"{path} has a record whose size contradicts its header. Write the store again.")
