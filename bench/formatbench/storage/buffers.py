"""Allocate page-aligned read buffers."""

import ctypes
import mmap

import numpy as np

from formatbench.core.columns import Array

_get_address = ctypes.addressof
_get_first_byte = ctypes.c_char.from_buffer


def allocate_aligned(size: int, file_offset: int = 0) -> Array:
    """Allocate `size` uninitialized bytes at the same page offset as `file_offset`.

    Some processors copy several times more slowly when the destination's page offset is a few bytes past the
    source's, which is where `malloc` puts a large block.
    """
    block = np.empty(size + mmap.PAGESIZE, np.uint8)
    # Rounded down to 16 bytes, so that the result can be viewed as any type.
    padding_bytes = ((file_offset & ~15) - _get_address(_get_first_byte(block.data))) % mmap.PAGESIZE
    return block[padding_bytes : padding_bytes + size]
