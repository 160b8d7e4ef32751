"""Memory-map large arrays that a reader loads whole, so that a machine's workers share one copy."""

import mmap
import os

import numpy as np

from formatbench.core.columns import Array
from formatbench.storage.faults import create_truncated_file_error

# A smaller array is cheap to copy. A mapping needs a check before each batch, which slowed sequential reads
# of small images by 10%.
MIN_SHARED_BYTES = 4 << 20


class SharedRanges:
    def __init__(self) -> None:
        self._maps: list[tuple[mmap.mmap, str, int]] = []

    def __bool__(self) -> bool:
        return bool(self._maps)

    def load(self, path: str, start: int, size: int) -> Array | None:
        """Map and populate a read-only range. Return None if it is small or cannot be mapped."""
        if size < MIN_SHARED_BYTES:
            return None
        padding = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with open(path, "rb", buffering=0) as file:
            if (file_bytes := os.fstat(file.fileno()).st_size) < start + size:
                raise create_truncated_file_error(path, file_bytes, start + size)
            try:
                mapping = mmap.mmap(
                    file.fileno(), padding + size, flags, mmap.PROT_READ, offset=start - padding
                )
            except OSError:
                # As on FUSE with direct I/O.
                return None
        self._maps.append((mapping, path, start + size))
        return np.frombuffer(mapping, np.uint8, size, padding)

    def check_file_sizes(self) -> None:
        """Raise if a file was truncated. Call before accessing the arrays, which would otherwise SIGBUS."""
        for mapping, path, end in self._maps:
            if mapping.size() < end:
                raise create_truncated_file_error(path, mapping.size(), end)
