"""Ranged reads of local files. Every format that formatbench parses itself gets the same tuning from here."""

import mmap
import os
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import DamagedError
from formatbench.storage import in_flight
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.faults import create_missing_file_error, create_truncated_file_error
from formatbench.storage.local import mincore
from formatbench.storage.location import Range, RangeReader, RowAccess
from formatbench.storage.spans import are_in_bounds, join_runs

# Above this mean range size, a system call per range is cheap relative to the copy, and mmap gains nothing.
_MAX_MAPPED_RANGE_BYTES = 16 << 10
# With fewer ranges per file, reading them is faster than probing whether they are cached.
_MIN_MAPPED_RANGES = 8
# If this many of a batch's ranges are cached, the rest are assumed to be. Later batches probe only one.
_PROBE_COUNT = 4
# While probes keep hitting the cache, the interval between probed batches doubles, up to this limit.
_MAX_UNPROBED_BATCHES = 31
# The most files that one reader keeps open.
MAX_OPEN_FILES = 128
# All readers of a process keep at most this fraction of its `RLIMIT_NOFILE` open, and one file each.
_DESCRIPTOR_FRACTION = 0.25
# A reader of more files than this does not use mmap, since it would map each file for only a few ranges.
MAX_MAPPED_FILES = 64

_open_descriptors: set[int] = set()


class LocalRangeReader(RangeReader):
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = open_for_reading(path)
        _open_descriptors.add(self._descriptor)
        self.size_bytes = os.fstat(self._descriptor).st_size
        self._is_random_access = self._was_cached = False
        self._map: mmap.mmap | None = None
        self._pages: mincore.MappedPages | None = None
        # conda's Python is built without this flag, and tmpfs refuses it.
        self._nowait_flag: int = getattr(os, "RWF_NOWAIT", 0)
        self._is_mincore_untried = True
        self.unprobed_batches = self.probe_interval = 0

    def read(self, start: int, size: int) -> Array:
        self.check_range(start, size)
        out = allocate_aligned(size, start)
        self.read_into(out.data, start, scattered=False)
        return out

    def gather(self, starts: Indices, sizes: Indices, access: RowAccess = "auto") -> Array:
        if not are_in_bounds(starts, sizes, self.size_bytes):
            raise self._create_truncated_error(int((starts + sizes).max()))
        lengths = sizes.tolist()
        total_bytes = sum(lengths)
        use_mmap = self._should_use_mmap(access, starts[:_PROBE_COUNT].tolist(), len(starts), total_bytes)
        if access == "mmap" or not use_mmap:
            prefetch_ranges(lambda: ((self, starts.item(row), size) for row, size in enumerate(lengths)))
        if use_mmap:
            return join_runs(np.frombuffer(self.get_mapping(), np.uint8), starts, sizes)
        out = allocate_aligned(total_bytes)
        view, offset = out.data, 0
        for start, size in zip(starts.tolist(), lengths, strict=True):
            self.read_into(view[offset : offset + size], start, True)
            offset += size
        return out

    def rows(self, indices: Indices, row_bytes: int, start: int = 0, access: RowAccess = "auto") -> Array:
        probe_offsets = [start + row * row_bytes for row in indices[:_PROBE_COUNT].tolist()]
        if not self._should_use_mmap(access, probe_offsets, len(indices), len(indices) * row_bytes):
            return self.gather(indices * row_bytes + start, np.full(len(indices), row_bytes), "pread")
        row_count = indices.item(indices.argmax()) + 1
        self.check_range(start, row_count * row_bytes)
        if access == "mmap":
            prefetch_ranges(lambda: ((self, start + row * row_bytes, row_bytes) for row in indices.tolist()))
        table = np.ndarray((row_count, row_bytes), np.uint8, self.get_mapping(), start)
        out = allocate_aligned(len(indices) * row_bytes)
        # "clip" only stops NumPy from copying twice: the indices are known to fit.
        table.take(indices, axis=0, out=out.reshape(-1, row_bytes), mode="clip")
        return out

    def close(self) -> None:
        """Close the file. The mapping lives until its last view, which a traceback may hold, is released."""
        if self._descriptor >= 0:
            _open_descriptors.discard(self._descriptor)
            os.close(self._descriptor)
        self._map, self._pages, self._descriptor = None, None, -1

    def check_range(self, start: int, size: int) -> None:
        if start < 0 or not 0 <= size <= self.size_bytes - start:
            raise self._create_truncated_error(start + size)

    def read_into(self, buffer: memoryview, start: int, scattered: bool) -> None:
        if scattered != self._is_random_access:
            self._set_access_pattern(scattered)
        while (read_bytes := os.preadv(self._descriptor, [buffer], start)) != len(buffer):
            if not read_bytes:
                raise self._create_truncated_error(start + len(buffer))
            buffer, start = buffer[read_bytes:], start + read_bytes

    def get_sequential_descriptor(self) -> int:
        """Return the file's descriptor, with readahead enabled."""
        if self._is_random_access:
            self._set_access_pattern(scattered=False)
        return self._descriptor

    def prefetch_range(self, start: int, size: int) -> None:
        """Ask the kernel to start fetching a range, without waiting for it."""
        os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def get_mapping(self) -> mmap.mmap:
        # Accessing a mapping past the end of its file raises SIGBUS, so the size is checked on every call.
        if os.lseek(self._descriptor, 0, os.SEEK_END) < self.size_bytes:
            raise self._create_truncated_error(self.size_bytes)
        if self._map is None:
            self._map = mmap.mmap(self._descriptor, self.size_bytes, access=mmap.ACCESS_READ, trackfd=False)
            self._map.madvise(mmap.MADV_RANDOM)
        return self._map

    def is_cached(self, offsets: list[int]) -> bool:
        if not self._nowait_flag:
            return self._is_cached_by_mincore(offsets)
        if not self._is_random_access:
            self._set_access_pattern(scattered=True)
        probe = [bytearray(1)]
        try:
            return all(os.preadv(self._descriptor, probe, offset, self._nowait_flag) for offset in offsets)
        except BlockingIOError:
            return False
        except OSError, NotImplementedError:
            self._nowait_flag = 0
            return self._is_cached_by_mincore(offsets)

    def _is_cached_by_mincore(self, offsets: list[int]) -> bool:
        if self._is_mincore_untried:
            self._is_mincore_untried = False
            with suppress(OSError):
                if mincore.is_reliable_for(self._path):
                    self._pages = mincore.MappedPages(self._descriptor, self.size_bytes)
        return self._pages is not None and all(map(self._pages.is_cached, offsets))

    def _should_use_mmap(
        self, access: RowAccess, probes: list[int], range_count: int, total_bytes: int
    ) -> bool:
        if access != "auto":
            return access == "mmap" and total_bytes > 0
        if not _is_mmap_faster(range_count, total_bytes):
            return False
        self._was_cached = self.is_cached(probes[:1] if self._was_cached else probes)
        return self._was_cached

    def _set_access_pattern(self, scattered: bool) -> None:
        self._is_random_access = scattered
        set_access_pattern(self._descriptor, scattered)

    def _create_truncated_error(self, required_bytes: int) -> DamagedError:
        return create_truncated_file_error(self._path, os.fstat(self._descriptor).st_size, required_bytes)


class LocalFiles:
    """Reads ranges of many files in one directory into one buffer. The files stay open between calls."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[str, LocalRangeReader] = {}
        self._sizes: dict[str, int] = {}

    def fetch(self, ranges: Sequence[Range], scattered: bool) -> Array:
        total_bytes, files, sizes = 0, self._files, self._sizes
        for name, start, size in ranges:
            if not 0 <= start <= start + size <= sizes.get(name, -1):
                self.get_reader(name).check_range(start, size)
            total_bytes += size
        if scattered and (views := self._map_files(ranges, total_bytes)):
            chunks = [views[name][start : start + size] for name, start, size in ranges]
            return np.frombuffer(bytearray().join(chunks), np.uint8)
        if scattered:
            prefetch_ranges(lambda: ((self.get_reader(name), start, size) for name, start, size in ranges))
        out = allocate_aligned(total_bytes, ranges[0][1] if ranges else 0)
        view, offset = out.data, 0
        for name, start, size in ranges:
            reader = files.get(name) or self.get_reader(name)
            reader.read_into(view[offset : offset + size], start, scattered)
            offset += size
        return out

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _map_files(self, ranges: Sequence[Range], total_bytes: int) -> dict[str, memoryview] | None:
        """Return a mapping of each file, or None if mmap is not the faster way to read `ranges`."""
        if len(self._sizes) > MAX_MAPPED_FILES:
            return None
        names = {name for name, _, _ in ranges}
        if not _is_mmap_faster(len(ranges), total_bytes, len(names)) or not all(map(self._sizes.get, names)):
            return None
        if not all(self.get_reader(name).is_cached([start]) for name, start, _ in ranges[:_PROBE_COUNT]):
            return None
        return {name: memoryview(self.get_reader(name).get_mapping()) for name in names}

    def get_reader(self, name: str) -> LocalRangeReader:
        """Return the open file `name`. It may be closed by the next call."""
        if name not in self._files:
            max_count = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _DESCRIPTOR_FRACTION
            # A reader closes only its own files, since another thread may be reading the others. A negative
            # limit is `RLIM_INFINITY`.
            while len(self._files) >= MAX_OPEN_FILES or (
                self._files and 0 < max_count <= len(_open_descriptors)
            ):
                self._files.pop(next(iter(self._files))).close()
            self._files[name] = LocalRangeReader(f"{self._directory}/{name}")
            self._sizes.setdefault(name, self._files[name].size_bytes)
            self._files[name].check_range(0, self._sizes[name])
        return self._files[name]


def prefetch_ranges(ranges: Callable[[], Iterable[tuple[RangeReader, int, int]]]) -> None:
    """Submit all of a batch's ranges to the kernel, so that the device fetches them concurrently.

    `ranges` yields (file, offset, size). If the first few are cached, the rest are assumed to be, and are
    never computed.
    """
    if not hasattr(os, "posix_fadvise"):
        return

    def iter_local_ranges() -> Iterator[tuple[LocalRangeReader, int, int]]:
        for file, start, size in ranges():
            # To the kernel, a size of 0 means the rest of the file.
            if size > 0 and isinstance(file, LocalRangeReader):
                yield file, start, size

    if (first_file := next(iter_local_ranges(), (None,))[0]) is None:
        return
    if first_file.unprobed_batches:
        first_file.unprobed_batches -= 1
        return
    probes = islice(iter_local_ranges(), _PROBE_COUNT)
    if all(file.is_cached([start + size // 2]) for file, start, size in probes):
        first_file.unprobed_batches = first_file.probe_interval
        first_file.probe_interval = min(2 * first_file.probe_interval + 1, _MAX_UNPROBED_BATCHES)
        return
    first_file.probe_interval = 0
    request_count = 0
    for file, start, size in iter_local_ranges():
        file.prefetch_range(start, size)
        request_count += 1
    in_flight.record_depth(request_count)


def _is_mmap_faster(range_count: int, total_bytes: int, file_count: int = 1) -> bool:
    """Applies to cached ranges only: mmap faults in uncached ones a page at a time, which is slower."""
    has_small_ranges = 0 < total_bytes <= range_count * _MAX_MAPPED_RANGE_BYTES
    return has_small_ranges and range_count >= _MIN_MAPPED_RANGES * file_count


def set_access_pattern(descriptor: int, scattered: bool) -> None:
    """Disable readahead if `scattered`: it helps sequential reads, and wastes device time on random ones."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM if scattered else os.POSIX_FADV_NORMAL)


def open_for_reading(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise create_missing_file_error(path) from None
