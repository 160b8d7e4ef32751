"""The `Location` of a local directory."""

import errno
import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, Literal

from formatbench.core.columns import Array, Indices
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.faults import create_missing_file_error, create_size_mismatch_error
from formatbench.storage.local.ranges import LocalFiles, LocalRangeReader, open_for_reading, prefetch_ranges
from formatbench.storage.location import Location, Range, RangeReader

# Deleting a file can wait for the device, as on a disk mounted with `discard`, and those waits can overlap.
_UNLINK_THREAD_COUNT = 32
_UNLINK_BATCH_SIZE = 16


class LocalLocation(Location):
    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.url = self.path.as_uri()
        self._prefix = f"{self.path}/"

    def __str__(self) -> str:
        return str(self.path)

    def open(self, name: str, mode: Literal["rb", "wb"] = "rb") -> BinaryIO:
        if mode == "wb":
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            return open(self._prefix + name, mode)
        except FileNotFoundError:
            raise create_missing_file_error(self._prefix + name) from None

    def ranges(self, name: str) -> RangeReader:
        return LocalRangeReader(self._prefix + name)

    def read_files(self, names: Sequence[str], sizes: Indices) -> Array:
        # Each read requests one extra byte, which detects a grown file without a stat call.
        out = allocate_aligned(int(sizes.sum()) + 1)
        view, offset = out.data, 0
        is_prefetched = False
        # Open relative to `dir_fd`, or a deep scratch path would slow a format with many files.
        directory = open_for_reading(self._prefix)
        try:
            for index, (name, size) in enumerate(zip(names, sizes.tolist(), strict=True)):
                descriptor = os.open(name, os.O_RDONLY, dir_fd=directory)
                try:
                    buffers = [view[offset : offset + size + 1]]
                    if is_prefetched or (read_bytes := _read_if_cached(descriptor, buffers)) != size:
                        if not is_prefetched:
                            prefetch_ranges(partial(self._iter_ranges, names[index:], sizes[index:]))
                        read_bytes, is_prefetched = os.readv(descriptor, buffers), True
                finally:
                    os.close(descriptor)
                if read_bytes != size:
                    raise create_size_mismatch_error(self._prefix + name, size)
                offset += size
        except FileNotFoundError as error:
            raise create_missing_file_error(self._prefix + error.filename) from None
        finally:
            os.close(directory)
        return out[:-1]

    def _iter_ranges(self, names: Sequence[str], sizes: Indices) -> Iterator[tuple[RangeReader, int, int]]:
        for index, name in enumerate(names):
            with closing(self.ranges(name)) as file:
                yield file, 0, sizes.item(index)

    def write_file(self, name: str, data: bytes | Array) -> None:
        path, flags = self._prefix + name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
        try:
            remaining = memoryview(data if isinstance(data, bytes) else data.data)
            while remaining:
                remaining = remaining.cast("B")[os.write(descriptor, remaining) :]
        finally:
            os.close(descriptor)

    def list(self) -> list[str]:
        start = len(self._prefix)
        return sorted(f"{parent}/{name}"[start:] for parent, _, names in os.walk(self.path) for name in names)

    def sizes(self) -> dict[str, int]:
        return {name: os.lstat(self._prefix + name).st_size for name in self.list()}

    def fetch(self, requests: Sequence[Range]) -> Array:
        with closing(LocalFiles(self.path)) as files:
            return files.fetch(requests, scattered=True)

    def stream(self, requests: Iterable[Range]) -> Generator[Array]:
        for name, group in groupby(requests, itemgetter(0)):
            with closing(self.ranges(name)) as file:
                for _, start, size in group:
                    yield file.read(start, size)

    def write_files(self, files: Iterable[tuple[str, bytes | Array]]) -> None:
        for name, data in files:
            self.write_file(name, data)

    def child(self, name: str) -> LocalLocation:
        return LocalLocation(self.path / name)

    def download(self, directory: Path) -> None:
        shutil.copytree(self.path, directory, dirs_exist_ok=True)

    def upload(self, directory: Path) -> None:
        shutil.copytree(directory, self.path, dirs_exist_ok=True)

    def remove(self) -> None:
        if self.path.is_symlink():
            raise OSError(errno.ENOTDIR, "A symbolic link is not removed as a directory", str(self.path))
        for directory, _, names in os.walk(self.path):
            _unlink_concurrently([f"{directory}/{name}" for name in names])
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)


def _read_if_cached(descriptor: int, buffers: list[memoryview]) -> int:
    """Read without blocking and return the byte count, or -1 if nothing is cached or this is unsupported."""
    try:
        return os.preadv(descriptor, buffers, 0, os.RWF_NOWAIT)
    except OSError, AttributeError, NotImplementedError:
        return -1


def _unlink_concurrently(paths: Sequence[str]) -> None:
    """Delete `paths` on a thread pool. Failures are left for `rmtree` to report."""

    def unlink_batch(start: int) -> None:
        for path in paths[start : start + _UNLINK_BATCH_SIZE]:
            with suppress(OSError):
                os.unlink(path)

    if len(paths) > _UNLINK_BATCH_SIZE:
        with ThreadPoolExecutor(_UNLINK_THREAD_COUNT) as pool:
            list(pool.map(unlink_batch, range(0, len(paths), _UNLINK_BATCH_SIZE)))
