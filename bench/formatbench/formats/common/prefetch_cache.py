"""A cache of prefetched bytes, for libraries that request one range at a time.

The adapter predicts the ranges that the library will read, and fetches them concurrently. The library then
reads from memory. A cache miss is fetched on demand, which is slow but correct.
"""

import io
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise, tee
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.formats.common.columnar import Values
from formatbench.formats.common.prefetch import Prefetcher, Span
from formatbench.storage.location import Location, Range

type Locate = Callable[[int, int], Sequence[Range]]
"""Maps a start and a stop value index to the byte ranges that store those values."""


class _RangeMap:
    def __init__(self, pieces: dict[Range, Array]) -> None:
        self.pieces, self._sorted_ranges = pieces, sorted(pieces)

    def add_pieces(self, pieces: dict[Range, Array]) -> None:
        for byte_range in pieces.keys() - self.pieces.keys():
            insort(self._sorted_ranges, byte_range)
        self.pieces |= pieces

    def find_piece(self, name: str, start: int) -> Array | None:
        """Return the bytes from offset `start` to the end of the piece that contains it, if any."""
        if index := bisect_right(self._sorted_ranges, (name, start, 1 << 63)):
            piece_name, piece_start, size = byte_range = self._sorted_ranges[index - 1]
            if piece_name == name and start < piece_start + size:
                return self.pieces[byte_range][start - piece_start :]
        return None


class PrefetchCache(Prefetcher):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._pinned, self._transient = _RangeMap({}), _RangeMap({})

    def pin_ranges(self, ranges: Iterable[Range]) -> list[Array]:
        """Fetch `ranges` concurrently, and cache them until `clear`."""
        ranges = list(ranges)
        pieces = _split_by_range(self.location.fetch(ranges), ranges)
        self._pinned.add_pieces(pieces)
        return [pieces[byte_range] for byte_range in ranges]

    def clear(self) -> None:
        self._pinned, self._transient = _RangeMap({}), _RangeMap({})

    def cache_each_group(self, groups: Iterable[Sequence[Range]]) -> Iterator[None]:
        """Cache one of `groups` per iteration, prefetching the next.

        Consecutive groups share common ranges.
        """
        pairs = pairwise(chain([()], groups))
        steps = ((current, _exclude_ranges(current, previous)) for previous, current in pairs)
        planned, consumed = tee(steps)
        pieces: dict[Range, Array] = {}
        for data, (current, new) in zip(self.fetch_groups(new for _, new in planned), consumed, strict=True):
            pieces |= _split_by_range(data, new)
            pieces = {byte_range: pieces[byte_range] for byte_range in current}
            self._transient = _RangeMap(pieces)
            yield

    def has_range(self, name: str, start: int, size: int = 1) -> bool:
        """Return whether one cached piece holds `size` bytes of the file `name` from offset `start`."""
        return (piece := self._find_piece(name, start)) is not None and len(piece) >= size

    def read(self, name: str, start: int, size: int) -> Array:
        pieces, stop = [], start + size
        while start < stop:
            piece = self._find_piece(name, start)
            pieces.append(self.location.fetch([(name, start, stop - start)]) if piece is None else piece)
            start += len(pieces[-1])
        if len(pieces) == 1:
            return pieces[0][:size]
        return np.concatenate([np.empty(0, np.uint8), *pieces])[:size]

    def close(self) -> None:
        super().close()
        self.clear()

    def _find_piece(self, name: str, start: int) -> Array | None:
        piece = self._transient.find_piece(name, start)
        return self._pinned.find_piece(name, start) if piece is None else piece


class CachedFile(io.RawIOBase):
    """A file object that reads through `cache`, for libraries that take a Python stream."""

    def __init__(self, cache: PrefetchCache, name: str) -> None:
        self.cache, self.name = cache, name
        self.size_bytes = cache.location.ranges(name).size_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size_bytes)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        """Return a memoryview rather than `bytes`, to avoid a copy."""
        remaining = max(self.size_bytes - self._position, 0)
        data = self.read_at(self._position, remaining if size < 0 else min(size, remaining))
        self._position += len(data)
        return data.data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def read_at(self, start: int, size: int) -> Array:
        return self.cache.read(self.name, start, size)


class CachedValues(Values):
    """A column's values, decoded by its library from prefetched bytes."""

    def __init__(self, values: Values, cache: PrefetchCache, locate: Locate) -> None:
        self._values, self._cache, self._locate = values, cache, locate

    def stream(self, spans: Sequence[Span]) -> Iterator[Array]:
        cached = self._cache.cache_each_group(self._locate(*span) for span in spans)
        for span, _ in zip(spans, cached, strict=True):
            yield self._values.read(*span)

    def read(self, start: int, stop: int) -> Array:
        (values,) = self.stream([(start, stop)])
        return values

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        # Sorted, so that a chunk is fetched once even if it contains several runs.
        spans = list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True))
        order = sorted(set(spans))
        values_by_span = dict(zip(order, self.stream(order), strict=True))
        return np.concatenate([values_by_span[span] for span in spans] or [self._values.read(0, 0)])


def _exclude_ranges(ranges: Sequence[Range], excluded: Sequence[Range]) -> list[Range]:
    excluded_set = set(excluded)
    return [byte_range for byte_range in ranges if byte_range not in excluded_set]


def _split_by_range(data: Array, ranges: Sequence[Range]) -> dict[Range, Array]:
    offset = 0
    return {byte_range: data[offset : (offset := offset + byte_range[2])] for byte_range in ranges}
