"""Indexes for millions of paths, with 8 bytes of overhead per path. A dict or a set takes 50 to 200."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse

import numpy as np

from formatbench.core.columns import Array

type Strings = Sequence[str] | Array

_ROW_MASK = 0xFFFF_FFFF
_CHUNK_SIZE = 4096


class PathIndex:
    """Finds `paths` by `key`, which is recomputed on each lookup rather than stored."""

    def __init__(self, paths: Strings, key: Callable[[str], str]) -> None:
        self._paths, self._key = paths, key
        # The high half of each code is from the key's hash, and the low half is the path's row.
        codes = np.fromiter(map(hash, map(key, paths)), np.int64, len(paths))
        codes &= ~_ROW_MASK
        codes |= np.arange(len(paths), dtype=np.uint32)
        codes.sort()
        self._codes = codes.data

    def __contains__(self, key: str) -> bool:
        return bool(self.find_rows(key, max_count=1))

    def find_rows(self, key: str, max_count: int | None = None) -> list[int]:
        """Return the indices of the paths with `key` in ascending order, at most `max_count` of them."""
        codes, min_code, rows = self._codes, hash(key) & ~_ROW_MASK, list[int]()
        index = bisect_left(codes, min_code)
        while index < len(codes) and (row := codes[index] - min_code) <= _ROW_MASK:
            if self._key(self._paths[row]) == key:
                rows.append(row)
                if len(rows) == max_count:
                    break
            index += 1
        return rows

    def find_paths(self, key: str) -> list[str]:
        return [self._paths[row] for row in self.find_rows(key)]

    def has_duplicate_keys(self) -> bool:
        """Return whether any two paths have the same key."""
        codes = np.asarray(self._codes)
        colliding_rows = codes[1:][(codes[1:] ^ codes[:-1]).view(np.uint64) <= _ROW_MASK] & _ROW_MASK
        return any(len(self.find_rows(self._key(self._paths[row]))) > 1 for row in colliding_rows)


class PathSet:
    """A set of paths that stores large additions in a sorted list, and only small ones in a `set`."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._sorted_paths = sorted(paths)
        self._unsorted_paths: set[str] = set()

    def __contains__(self, path: str) -> bool:
        index = bisect_left(self._sorted_paths, path)
        return path in self._sorted_paths[index : index + 1] or path in self._unsorted_paths

    def add(self, paths: Strings) -> None:
        if len(paths) < _CHUNK_SIZE:
            self._unsorted_paths.update(paths)
        else:
            self._sorted_paths.extend(paths)
            self._sorted_paths.sort()

    def remove(self, paths: Iterable[str]) -> None:
        if removed := set(paths):
            self._sorted_paths = [path for path in self._sorted_paths if path not in removed]
            self._unsorted_paths -= removed

    def iter_missing(self, paths: Sequence[str]) -> Iterator[str]:
        """Yield the `paths` that are not in this set. It is fastest if they are sorted."""
        for start in range(0, len(paths), _CHUNK_SIZE):
            chunk = paths[start : start + _CHUNK_SIZE]
            low = bisect_left(self._sorted_paths, min(chunk))
            high = bisect_right(self._sorted_paths, max(chunk))
            candidates = set(self._sorted_paths[low:high]) if high - low <= 4 * _CHUNK_SIZE else self
            missing = filterfalse(candidates.__contains__, chunk)
            yield from filterfalse(self._unsorted_paths.__contains__, missing)


def search_sorted(sorted_paths: Sequence[str], paths: Strings) -> Array:
    """Return the index or insertion point of each of `paths` in `sorted_paths`."""
    return np.fromiter(map(partial(bisect_left, sorted_paths), paths), np.int32, len(paths))
