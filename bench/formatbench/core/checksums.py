"""CRC-32C checksums of samples in memory, for comparing samples without retaining them."""

from collections.abc import Iterable, Sequence

import numpy as np
from crc32c import crc32c

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Nested,
    Ragged,
    build_column,
    compute_value_offsets,
    get_column_arrays,
    split_byte_rows,
    to_byte_view,
)
from formatbench.core.compiled import native

# An odd multiplier preserves any change to one column's checksum, and makes the column order significant.
_MIX_MULTIPLIER = np.uint32(0x9E3779B1)


def compute_batch_checksum(batch: Batch, checksum: int = 0) -> int:
    """Return the CRC-32C of `batch`, continuing from the `checksum` of the preceding batches."""
    for column in batch.columns.values():
        for array in get_column_arrays(column):
            checksum = crc32c(to_byte_view(array), checksum)
    return checksum


def compute_row_checksums(column: Column) -> Array:
    """Return the CRC-32C of each row of `column`. A clip's checksum also covers its frame lengths."""
    values, *offset_arrays = get_column_arrays(column)
    rows = Ragged(np.ascontiguousarray(values), compute_value_offsets(column).astype(np.int64, copy=False))
    checksums = np.empty(len(column), np.uint32)
    # The C module rejects the out-of-range offsets of a corrupt store. The fallback yields a mismatch.
    if not (native and native.mix_checksums(((rows.values, rows.offsets),), checksums)):
        checksums = np.array(list(map(crc32c, split_byte_rows(rows.values, rows.offsets))), np.uint32)
    if len(offset_arrays) == 2:
        frame_lengths = np.diff(offset_arrays[0]).astype(np.int64)
        checksums ^= compute_row_checksums(build_column(frame_lengths, offset_arrays[1]))
    return checksums


def compute_mixed_checksums(columns: Sequence[Column], row_count: int) -> Array:
    """Return one checksum for each row, over all `columns`. Where possible it takes a single C call."""
    if native and Nested not in map(type, columns):
        arrays = [(column.values, column.offsets) if type(column) is Ragged else column for column in columns]
        if native.mix_checksums(tuple(arrays), checksums := np.empty(row_count, np.uint32)):
            return checksums
    return mix_checksums(map(compute_row_checksums, columns), row_count)


def mix_checksums(column_checksums: Iterable[Array], row_count: int) -> Array:
    """Combine the row checksums of several columns into one for each row."""
    checksums = np.zeros(row_count, np.uint32)
    for row_checksums in column_checksums:
        checksums = checksums * _MIX_MULTIPLIER ^ row_checksums
    return checksums
