"""Prefetching from remote storage, where request latency outweighs the cost of extra bytes.

Requests depend only on the workload, never on timing, so they are reproducible.
"""

import io
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import tee
from typing import Any, BinaryIO, cast

import numpy as np

from formatbench.core.columns import Array
from formatbench.storage.faults import create_missing_file_error
from formatbench.storage.location import Location, Range

type Span = tuple[int, int]
"""A start and a stop, of samples or of values."""

# Requests start small, so that a short pass uses many connections and its first batch arrives early. Each may
# then be a fixed fraction of all bytes requested so far, up to the size that AWS recommends.
_MIN_REQUEST_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 8 << 20
_GROWTH_DIVISOR = 8
_FILE_BLOCK_BYTES = 256 << 10


class Prefetcher:
    """Runs a reader's prefetching streams. `close` waits for in-flight requests, so none completes later."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._open_streams = weakref.WeakSet[Generator[Any]]()

    def fetch_groups(self, groups: Iterable[Sequence[Range]]) -> Iterator[Array]:
        """Yield the joined bytes of each of `groups`. Adjacent ranges are coalesced, across groups too."""
        return self._track_stream(self._fetch_groups(groups))

    def open_ranges(self, ranges: Sequence[Range]) -> Iterator[BinaryIO]:
        """Yield each of `ranges` as a non-seekable stream that is valid until the next iteration."""
        block_starts = [range(start, start + size, _FILE_BLOCK_BYTES) for _, start, size in ranges]
        blocks = self.fetch_groups(
            [(name, offset, min(_FILE_BLOCK_BYTES, starts.stop - offset))]
            for (name, _, _), starts in zip(ranges, block_starts, strict=True)
            for offset in starts
        )
        for starts in block_starts:
            file_blocks = (next(blocks) for _ in starts)
            yield cast(BinaryIO, io.BufferedReader(_BlockStream(file_blocks), _FILE_BLOCK_BYTES))
            deque(file_blocks, 0)

    def open_files(self, names: Sequence[str]) -> Iterator[BinaryIO]:
        """Yield each file of `names`, for the caller to close. Remote prefetching continues across files."""
        if self.location.path:
            return map(self.location.open, names)
        sizes = self.location.sizes()
        if absent := set(names) - sizes.keys():
            raise create_missing_file_error(f"{self.location}/{min(absent)}")
        return self.open_ranges([(name, 0, sizes[name]) for name in names])

    def map_spans[T](
        self, function: Callable[[int, int], T], spans: Iterable[Span], concurrency: int
    ) -> Iterator[T]:
        """Yield `function(start, stop)` for each of `spans`, running up to `concurrency` calls ahead."""
        return self._track_stream(_map_in_threads(function, spans, concurrency))

    def close(self) -> None:
        for stream in list(self._open_streams):
            stream.close()

    def _track_stream[T](self, stream: Generator[T]) -> Iterator[T]:
        self._open_streams.add(stream)
        return stream

    def _fetch_groups(self, groups: Iterable[Sequence[Range]]) -> Generator[Array]:
        planned, consumed = tee(groups)
        buffered: Array = np.empty(0, np.uint8)
        requests = _coalesce_ranges(byte_range for group in planned for byte_range in group)
        with closing(self.location.stream(requests)) as blocks:
            for group in consumed:
                pieces, remaining_bytes = [], sum(size for _, _, size in group)
                while remaining_bytes > len(buffered):
                    pieces += [buffered] if len(buffered) else []
                    remaining_bytes, buffered = remaining_bytes - len(buffered), next(blocks)
                last, buffered = buffered[:remaining_bytes], buffered[remaining_bytes:]
                yield np.concatenate([*pieces, last]) if pieces else last


def split_into_spans(parts: Iterable[range], size: int) -> list[Span]:
    return [(start, min(start + size, part.stop)) for part in parts for start in part[::size]]


def prefetch_items[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items` in order, consuming the iterator `count` elements ahead."""
    buffer = deque[T]()
    for item in items:
        buffer.append(item)
        if len(buffer) > count:
            yield buffer.popleft()
    yield from buffer


def _coalesce_ranges(ranges: Iterable[Range]) -> Iterator[Range]:
    """Yield the bytes of `ranges` in order, merging adjacent ranges and splitting at the request size."""
    name, start, size, requested_bytes = "", 0, 0, 0
    for next_range in ranges:
        if not next_range[2]:
            continue
        if next_range[:2] == (name, start + size) and next_range[2] > 0:
            size += next_range[2]
        else:
            if size:
                yield name, start, size
            requested_bytes += size
            name, start, size = next_range
        while size >= (
            max_bytes := min(max(requested_bytes // _GROWTH_DIVISOR, _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
        ):
            yield name, start, max_bytes
            start, size, requested_bytes = start + max_bytes, size - max_bytes, requested_bytes + max_bytes
    if size:
        yield name, start, size


def _map_in_threads[T](
    function: Callable[[int, int], T], spans: Iterable[Span], concurrency: int
) -> Generator[T]:
    with ThreadPoolExecutor(concurrency) as pool:
        for future in prefetch_items((pool.submit(function, *span) for span in spans), concurrency):
            yield future.result()


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks = blocks
        self._buffered = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._buffered and (block := next(self._blocks, None)) is not None:
            self._buffered = block.data
        byte_count = min(len(buffer), len(self._buffered))
        buffer[:byte_count], self._buffered = self._buffered[:byte_count], self._buffered[byte_count:]
        return byte_count
