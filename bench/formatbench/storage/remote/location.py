"""A prefix on remote storage. Nothing is cached, and the same work always makes the same requests."""

import errno
import os
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Literal, cast

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError, VerificationError
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.faults import create_size_mismatch_error, create_truncated_file_error
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location, Range, RangeReader, RowAccess
from formatbench.storage.remote.cleanup import remove_on_exit
from formatbench.storage.remote.event_loop import (
    InFlightQueue,
    get_client,
    get_filesystem_class,
    run_concurrently,
    run_coroutine,
)
from formatbench.storage.remote.files import PART_BYTES, RemoteFileReader, RemoteFileWriter
from formatbench.storage.remote.versions import VersionPins, get_range
from formatbench.storage.urls import validate_url

# The prefetch window starts this small and grows with the bytes read, so that a short pass wastes little.
_FIRST_WINDOW_BYTES = 16 << 20
_MAX_UNCHECKED_BYTES = 1 << 30


class RemoteLocation(Location):
    """It holds no connection, so it can be pickled or forked. Each process makes its own connections."""

    path = None

    def __init__(self, url: str, pins: VersionPins | None = None) -> None:
        self.url, self._pins = validate_url(url), pins
        get_filesystem_class(self.url)
        self._written_names: list[str] | None = None

    def __str__(self) -> str:
        return self.url

    @property
    def is_bucket(self) -> bool:
        return "/" not in self.url.partition("://")[2].lstrip("/")

    @property
    def unpinned_read_count(self) -> int:
        return self._pins.unpinned_read_count if self._pins else 0

    def pin_versions(self) -> RemoteLocation:
        return RemoteLocation(self.url, VersionPins())

    def open(self, name: str, mode: Literal["rb", "wb"] = "rb") -> BinaryIO:
        if mode == "wb":
            return cast(BinaryIO, RemoteFileWriter(self._register_file(name)))
        return cast(BinaryIO, RemoteFileReader(f"{self.url}/{name}", self._pins))

    def ranges(self, name: str) -> RangeReader:
        return _RemoteRangeReader(self, name)

    def fetch(self, requests: Sequence[Range]) -> Array:
        return run_coroutine(self._fetch_ranges(requests, {}))

    def stream(self, requests: Iterable[Range]) -> Generator[Array]:
        queue, allowed_bytes = InFlightQueue[Array](), _FIRST_WINDOW_BYTES
        try:
            for request in requests:
                queue.submit_request(self._fetch_ranges([request], {}), request[2])
                while len(queue) > 1 and (queue.is_full or queue.size_bytes >= allowed_bytes):
                    data = queue.pop_result()
                    allowed_bytes += len(data)
                    yield data
            while queue:
                yield queue.pop_result()
        except GeneratorExit:
            queue.drain_requests()
            raise
        finally:
            queue.cancel_requests()

    def read_files(self, names: Sequence[str], sizes: Indices) -> Array:
        out = allocate_aligned(int(sizes.sum()))

        async def read_file(file: Range) -> None:
            name, offset, size = file
            # One extra byte detects a grown file, without fetching all of it.
            chunks, _, _ = await get_range(f"{self.url}/{name}", 0, size + 1, self._pins)
            if sum(map(len, chunks)) != size:
                raise create_size_mismatch_error(f"{self.url}/{name}", size)
            _copy_chunks(chunks, out.data, offset)

        files = zip(names, (sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True)
        run_coroutine(run_concurrently(read_file, files))
        return out

    def write_file(self, name: str, data: bytes | Array) -> None:
        with self.open(name, "wb") as file:
            file.write(data if isinstance(data, bytes) else data.data)

    def write_files(self, files: Iterable[tuple[str, bytes | Array]]) -> None:
        client, queue = get_client(self.url), InFlightQueue[None]()
        try:
            for name, data in files:
                if (size := len(data) if isinstance(data, bytes) else data.nbytes) >= PART_BYTES:
                    self.write_file(name, data)
                    continue
                while queue.is_full:
                    queue.pop_result()
                body = data if isinstance(data, bytes) else data.tobytes()
                queue.submit_request(client.put(self._register_file(name), body), size)
            while queue:
                queue.pop_result()
        finally:
            # A cancelled request may still complete, and its file would outlive the cleanup.
            queue.drain_requests()

    def list(self) -> list[str]:
        return [*self.sizes()]

    def sizes(self) -> dict[str, int]:
        return dict(sorted(run_coroutine(get_client(self.url).list_files(self.url)).items()))

    def is_empty(self) -> bool:
        return not run_coroutine(get_client(self.url).list_files(self.url, stop_at_first=True))

    def child(self, name: str) -> RemoteLocation:
        return RemoteLocation(f"{self.url}/{name}", self._pins)

    def download(
        self,
        directory: Path,
        sizes: dict[str, int] | None = None,
        on_progress: Callable[[int], None] = lambda size: None,
    ) -> None:
        """Download the files in `sizes`, by default all. `on_progress` receives each part's size."""
        sizes, target = self.sizes() if sizes is None else sizes, LocalLocation(directory)
        for name in sizes:
            if {"", ".", ".."} & set(name.split("/")):
                raise InputError(f"{self} holds {name!r}, which cannot be the name of a file. Rename it.")
        directory.mkdir(parents=True, exist_ok=True)
        if (required_bytes := sum(sizes.values())) > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"{os.strerror(errno.ENOSPC)}: "
                f"a copy of {self} takes {required_bytes:,} bytes, but {directory} has {free_bytes:,} free."
            )
        parts = (part for name, size in sizes.items() for part in _split_range(name, 0, size))
        with closing(self.stream(parts)) as chunks:
            for name, size in sizes.items():
                with target.open(name, "wb") as file:
                    for _ in range(0, size, PART_BYTES):
                        on_progress(file.write(next(chunks).data))

    def verify_upload(self, directory: Path) -> None:
        """Raise `VerificationError` unless this prefix has the files of `directory`, with the same bytes."""
        source = LocalLocation(directory)
        if not self.sizes().items() >= (sizes := source.sizes()).items():
            raise VerificationError(f"{self} does not list the files that were sent to it.")
        parts = [part for name, size in sizes.items() for part in _split_range(name, 0, size)]
        with closing(self.stream(parts)) as remote_parts, closing(source.stream(parts)) as local_parts:
            for (name, _, _), actual, expected in zip(parts, remote_parts, local_parts, strict=True):
                if not np.array_equal(actual, expected):
                    raise VerificationError(f"{self}/{name} came back with other bytes than were sent.")

    def upload(self, directory: Path) -> None:
        sizes = LocalLocation(directory).sizes()
        small_names = [name for name in sizes if sizes[name] < PART_BYTES]
        self.write_files((name, (directory / name).read_bytes()) for name in small_names)
        for name in (name for name in sizes if sizes[name] >= PART_BYTES):
            with (directory / name).open("rb") as source, self.open(name, "wb") as target:
                shutil.copyfileobj(source, target, PART_BYTES)

    def remove(self) -> None:
        if self.is_bucket:
            raise InputError(f"{self} is a whole bucket, which is never emptied. Name a prefix within it.")
        run_coroutine(get_client(self.url).delete(self.url, self.list(), remove_prefix=True))

    def delete_files(self, names: Sequence[str]) -> None:
        """Delete only the files in `names`, including unfinished uploads of them."""
        if names:
            run_coroutine(get_client(self.url).delete(self.url, names, remove_prefix=False))

    @contextmanager
    def write_with_rollback(self) -> Iterator[RemoteLocation]:
        """Yield this prefix, which must be empty. If the block fails, delete what it wrote."""
        if not self.is_empty():
            raise InputError(f"{self} already has files in it. Name a new prefix.")
        recording = RemoteLocation(self.url)
        written_names = recording._written_names = []
        with remove_on_exit(self, lambda: self.delete_files(written_names), on_success=False):
            yield recording

    def _register_file(self, name: str) -> str:
        if self._written_names is not None:
            self._written_names.append(name)
        return f"{self.url}/{name}"

    async def _fetch_ranges(self, requests: Sequence[Range], file_sizes: dict[str, int]) -> Array:
        """Fetch `requests`, and record in `file_sizes` the file sizes that the responses give."""
        client = get_client(self.url)

        async def check_in_bounds(name: str, end: int, is_in_bounds: bool) -> None:
            if not is_in_bounds:
                url = f"{self.url}/{name}"
                size = file_sizes[name] if name in file_sizes else await client.get_size(url)
                raise create_truncated_file_error(url, size, end)

        merged_ranges = _coalesce_ranges(requests)
        for name, start, size in merged_ranges:
            # Check before allocating, since a corrupt index can request any size.
            if size > _MAX_UNCHECKED_BYTES and name not in file_sizes:
                file_sizes[name] = await client.get_size(f"{self.url}/{name}")
            is_within = start + size <= file_sizes.get(name, start + size)
            await check_in_bounds(name, start + size, start >= 0 and size >= 0 and is_within)
        out, offset, parts = allocate_aligned(sum(size for _, _, size in merged_ranges)), 0, []
        for part in (part for merged_range in merged_ranges for part in _split_range(*merged_range)):
            parts.append((part, offset))
            offset += part[2]

        async def read_part(part_and_offset: tuple[Range, int]) -> None:
            (name, start, size), offset = part_and_offset
            chunks, file_bytes, _ = await get_range(f"{self.url}/{name}", start, size, self._pins)
            if file_bytes is not None:
                file_sizes[name] = file_bytes
            await check_in_bounds(name, start + size, sum(map(len, chunks)) == size)
            _copy_chunks(chunks, out.data, offset)

        await run_concurrently(read_part, parts)
        return out


class _RemoteRangeReader(RangeReader):
    def __init__(self, location: RemoteLocation, name: str) -> None:
        self._location, self._name = location, name
        self._file_sizes: dict[str, int] = {}

    @cached_property
    def size_bytes(self) -> int:  # type: ignore[override]
        if self._name not in self._file_sizes:
            url = f"{self._location}/{self._name}"
            self._file_sizes[self._name] = run_coroutine(get_client(url).get_size(url))
        return self._file_sizes[self._name]

    def read(self, start: int, size: int) -> Array:
        return run_coroutine(self._location._fetch_ranges([(self._name, start, size)], self._file_sizes))

    def gather(self, starts: Indices, sizes: Indices, access: RowAccess = "auto") -> Array:
        requests = [(self._name, *span) for span in zip(starts.tolist(), sizes.tolist(), strict=True)]
        return run_coroutine(self._location._fetch_ranges(requests, self._file_sizes))

    def rows(self, indices: Indices, row_bytes: int, start: int = 0, access: RowAccess = "auto") -> Array:
        return self.gather(indices * row_bytes + start, np.full(len(indices), row_bytes))

    def close(self) -> None:
        """Do nothing: the reader holds no resources."""


def _coalesce_ranges(requests: Iterable[Range]) -> list[Range]:
    """Merge each range into the previous one if they are adjacent."""
    merged: list[Range] = []
    for name, start, size in requests:
        last_name, last_start, last_size = merged[-1] if merged else ("", 0, 0)
        if size > 0 and last_size > 0 and (name, start) == (last_name, last_start + last_size):
            merged[-1] = (name, last_start, last_size + int(size))
        elif size:
            merged.append((name, int(start), int(size)))
    return merged


def _split_range(name: str, start: int, size: int) -> Iterator[Range]:
    """Split a range into parts for concurrent fetching, since one connection is slow."""
    end = start + size
    return ((name, offset, min(PART_BYTES, end - offset)) for offset in range(start, end, PART_BYTES))


def _copy_chunks(chunks: Sequence[bytes], out: memoryview, offset: int) -> None:
    for chunk in chunks:
        out[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
