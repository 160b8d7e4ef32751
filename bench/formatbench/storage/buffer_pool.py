"""A pool of image buffers. A buffer is reused once nothing refers to its last batch."""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from formatbench.core.columns import Array

# `malloc` is efficient for smaller batches, but retains several larger ones per thread.
_MIN_POOLED_BYTES = 1 << 20


class BufferPool:
    """Retains at most `max_free_buffers` unused buffers. It is thread-safe."""

    def __init__(self, max_free_buffers: int = 0) -> None:
        self._free_buffers: deque[mmap.mmap] = deque(maxlen=max_free_buffers)

    def __reduce__(self) -> tuple[type[BufferPool], tuple[int | None]]:
        return BufferPool, (self._free_buffers.maxlen,)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Like `numpy.empty`. The buffer is not reused while a view or tensor of the array exists."""
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if size_bytes < _MIN_POOLED_BYTES or not self._free_buffers.maxlen:
            return np.empty(shape, dtype)
        buffer = self._acquire_buffer(size_bytes)
        array: Array = np.ndarray(shape, dtype, buffer)
        weakref.finalize(array, self._free_buffers.append, buffer)
        return array

    def _acquire_buffer(self, size_bytes: int) -> mmap.mmap:
        with suppress(IndexError):
            if len(buffer := self._free_buffers.pop()) >= size_bytes:
                return buffer
        buffer = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer
