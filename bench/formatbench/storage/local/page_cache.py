"""Inspect, evict and warm a store's pages in the page cache. None of this needs root."""

import ctypes
import gc
import mmap
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from formatbench.errors import UnsupportedError
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.local import mincore
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.sync import sync_tree

# Some kernels drop pages even with free memory, so a warm store may lack this fraction of its pages.
_MAX_UNCACHED_FRACTION = 0.01
_MAX_WARM_ATTEMPTS = 4
# Pages under readahead cannot be dropped, so eviction is retried.
_EVICTION_DELAYS_SECONDS = (0, 0.001, 0.005, 0.02, 0.1, 0.4)
# Small files are fetched this many at a time while warming, to keep the device busy.
_WARM_BATCH_SIZE = 64
_BUFFER_BYTES = 1 << 20
_CACHESTAT_SYSCALL = 451
HIDDEN_CACHE_REASON = (
    "this filesystem keeps a cache of its own, which cannot be seen; pass --dir on another disk"
)

_libc = ctypes.CDLL(None, use_errno=True)


class PageCache:
    """The cached pages of the synced files under `directory`, or of only those in `names`."""

    def __init__(self, directory: Path, names: Sequence[str] | None = None) -> None:
        self._directory = directory
        self._names = LocalLocation(directory).list() if names is None else names
        self._page_count = 0
        has_cachestat = _has_cachestat(directory, self._names)
        self._count_cached_pages = _count_with_cachestat if has_cachestat else mincore.count_cached_pages

    @property
    def size_bytes(self) -> int:
        """The store's size in whole pages, as of the last scan."""
        return self._page_count * mmap.PAGESIZE

    def measure_cached_fraction(self) -> float:
        """Return the fraction of the store's pages that are in memory."""
        return self._scan_pages(evict=False)[0]

    def evict(self) -> float:
        """Drop every page, verify that none remains, and return the fraction that was cached before."""
        if not hasattr(os, "posix_fadvise"):
            raise UnsupportedError(f"{sys.platform} cannot drop a file from the page cache; use Linux")
        cached_fraction, remaining_pages = self._scan_pages(evict=True)
        for delay_seconds in _EVICTION_DELAYS_SECONDS:
            if not remaining_pages:
                break
            # A closed reader that awaits garbage collection may still have the file mapped.
            gc.collect()
            time.sleep(delay_seconds)
            remaining_pages = self._scan_pages(evict=True)[1]
        if remaining_pages:
            raise UnsupportedError(
                f"{remaining_pages:,} pages of the store stayed in memory after eviction; "
                "something still has them mapped"
            )
        return cached_fraction

    def warm(self, progress: Callable[[], None] = lambda: None, *, may_be_hidden: bool = False) -> None:
        """Read the store sequentially and verify that it is cached.

        ZFS, and FUSE with direct I/O, report no cached pages. `may_be_hidden` accepts that as success.
        """
        buffer = allocate_aligned(_BUFFER_BYTES).data
        for _ in range(_MAX_WARM_ATTEMPTS):
            for start in range(0, len(self._names), _WARM_BATCH_SIZE):
                self._read_files(self._names[start : start + _WARM_BATCH_SIZE], buffer, progress)
            cached_fraction = self.measure_cached_fraction()
            if cached_fraction >= 1 - _MAX_UNCACHED_FRACTION or (may_be_hidden and not cached_fraction):
                return
        raise UnsupportedError(
            f"only {int(cached_fraction * 100)}% of the store stays in memory, so it cannot be read warm; "
            "lower --samples"
        )

    def _read_files(self, names: Sequence[str], buffer: memoryview, progress: Callable[[], None]) -> None:
        descriptors: list[int] = []
        try:
            for name in names:
                descriptors.append(os.open(f"{self._directory}/{name}", os.O_RDONLY))
                if len(self._names) > _WARM_BATCH_SIZE and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptors[-1], 0, _BUFFER_BYTES, os.POSIX_FADV_WILLNEED)
            for descriptor in descriptors:
                while os.readv(descriptor, [buffer]) == _BUFFER_BYTES:
                    progress()
            progress()
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _scan_pages(self, evict: bool) -> tuple[float, int]:
        """Return the fraction of pages that were cached, and the number that still are."""
        total_pages = cached_pages = remaining_pages = 0
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            for name in self._names:
                descriptor = os.open(name, os.O_RDONLY, dir_fd=directory)
                try:
                    page_count = -(-os.lseek(descriptor, 0, os.SEEK_END) // mmap.PAGESIZE)
                    cached_count = self._count_cached_pages(descriptor, page_count) if page_count else 0
                    total_pages += page_count
                    cached_pages += min(cached_count, page_count)
                    if cached_count and evict:
                        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                        cached_count = self._count_cached_pages(descriptor, page_count)
                    remaining_pages += cached_count
                finally:
                    os.close(descriptor)
        finally:
            os.close(directory)
        self._page_count = total_pages
        return cached_pages / total_pages if total_pages else 0.0, remaining_pages


def check_cache_eviction(directory: Path) -> str | None:
    """Return why files in the empty `directory` cannot be read cold, or None if a probe shows they can."""
    probe_path = directory / "probe"
    probe_path.write_bytes(os.urandom(_BUFFER_BYTES))
    try:
        sync_tree(directory)
        cache = PageCache(directory)
        cache.evict()
        probe_path.read_bytes()
        if not cache.measure_cached_fraction():
            return HIDDEN_CACHE_REASON
    except UnsupportedError as error:
        if sys.platform != "linux":
            return str(error)
        return "the scratch directory stays in memory, as on tmpfs; pass --dir on a disk"
    finally:
        probe_path.unlink()
    return None


_cachestat_range = (ctypes.c_uint64 * 2)()
_cachestat_result = (ctypes.c_uint64 * 5)()


def _count_with_cachestat(descriptor: int, page_count: int) -> int:
    if _libc.syscall(_CACHESTAT_SYSCALL, descriptor, _cachestat_range, _cachestat_result, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(_cachestat_result[0])


def _has_cachestat(directory: Path, names: Sequence[str]) -> bool:
    """Return whether cachestat(2) works. From Linux 6.5 it counts pages without mmap, several times faster.

    It is trusted only if it reports a page that was just read: on a stacked filesystem it reports none.
    """
    if sys.platform != "linux":
        return False
    for name in names:
        with open(f"{directory}/{name}", "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            if file.read(1):
                try:
                    return _count_with_cachestat(file.fileno(), 1) > 0
                except OSError:
                    return False
    return False
