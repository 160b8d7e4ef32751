"""Detect and copy borrowed columns. A batch counts as delivered once the process owns its memory."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, get_column_arrays

_PROC_MAPS_PATH = Path("/proc/self/maps")


def is_file_mapped(column: Column) -> bool:
    """Return whether `column` is a view of a memory-mapped file, whose pages are read on first access."""
    arrays = get_column_arrays(column)
    return any(array.size and not _is_on_heap(array) and _is_in_file_mapping(array) for array in arrays)


def copy_borrowed_fields(batches: Iterable[Batch], borrowed_fields: Sequence[str]) -> Iterator[Batch]:
    if not borrowed_fields:
        return iter(batches)
    return (batch.replace(**{name: batch[name].copy() for name in borrowed_fields}) for batch in batches)


def get_buffer_owner(buffer: object) -> object:
    """Return the base object of `buffer`. A memory map or a library's buffer is its own owner."""
    if isinstance(buffer, np.ndarray) and buffer.base is not None:
        return get_buffer_owner(buffer.base)
    return get_buffer_owner(buffer.obj) if isinstance(buffer, memoryview) else buffer


def _is_on_heap(array: Array) -> bool:
    owner = get_buffer_owner(array)
    return owner.flags.owndata if isinstance(owner, np.ndarray) else type(owner) in (bytes, bytearray)


def _is_in_file_mapping(array: Array) -> bool:
    """Return whether the kernel lists the memory of `array` as a file mapping. True if that is unknown."""
    if not _PROC_MAPS_PATH.exists():
        return True
    address = array.ctypes.data
    lines = _PROC_MAPS_PATH.read_bytes().splitlines()
    next_index = bisect_right(lines, address, key=lambda line: int(line.partition(b"-")[0], 16))
    address_range, _, _, _, inode, *path = lines[next_index - 1].split()
    is_listed = next_index and address < int(address_range.partition(b"-")[2], 16)
    # Shared anonymous memory is listed as a map of /dev/zero.
    return not is_listed or (inode != b"0" and path[:1] != [b"/dev/zero"])
