"""Read MDS or LitData shards: through their offsets, locally or remotely, or through the library."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, lengths_to_offsets
from formatbench.formats.base import SliceReader
from formatbench.formats.common.prefetch import Prefetcher, split_into_spans
from formatbench.formats.library import translate_read_errors
from formatbench.formats.offset_shards.codec import SampleCodec
from formatbench.formats.offset_shards.layout import Shard, compute_header_bytes, parse_offsets
from formatbench.storage.local.ranges import LocalFiles
from formatbench.storage.location import Location, Range


class ShardReader(SliceReader):
    """Loads every shard's offsets on opening, so that consecutive samples take one read."""

    reuses_buffers = False

    def __init__(self, location: Location, shards: Sequence[Shard], codec: SampleCodec) -> None:
        self._first_indices = lengths_to_offsets([shard.sample_count for shard in shards])
        super().__init__(self._first_indices.item(-1))
        self._location, self._codec, self._names = location, codec, [shard.name for shard in shards]
        tables = _load_offsets(location, shards)
        self._starts = np.concatenate([np.empty(0, np.int64), *(table[:-1] for table in tables)])
        self._sizes = np.concatenate([np.empty(0, np.int64), *map(np.diff, tables)])
        self._bounds: list[int] = self._first_indices.tolist()
        self._prefetcher = Prefetcher(location)
        self._local_files = LocalFiles(location.path) if location.path else None

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        if self._local_files:
            yield from super().scan(parts, batch_size)
            return
        spans = split_into_spans(parts, batch_size)
        fetched = self._prefetcher.fetch_groups(self._locate_samples(*span) for span in spans)
        for (start, stop), data in zip(spans, fetched, strict=True):
            yield self._unpack_samples(data, self._sizes[start:stop])

    def read(self, start: int, stop: int) -> Batch:
        data = self._fetch_ranges(self._locate_samples(start, stop), scattered=False)
        return self._unpack_samples(data, self._sizes[start:stop])

    def take(self, indices: Indices) -> Batch:
        shard_indices, sizes = self._first_indices.searchsorted(indices, "right") - 1, self._sizes[indices]
        names = map(self._names.__getitem__, shard_indices.tolist())
        ranges = list(zip(names, self._starts[indices].tolist(), sizes.tolist(), strict=True))
        return self._unpack_samples(self._fetch_ranges(ranges, scattered=True), sizes)

    def close(self) -> None:
        self._prefetcher.close()
        if self._local_files:
            self._local_files.close()

    def _locate_samples(self, start: int, stop: int) -> list[Range]:
        """Return the byte range of samples `start:stop` in each shard that contains some."""
        ranges = []
        while start < stop:
            shard = bisect_right(self._bounds, start) - 1
            last = min(stop, self._bounds[shard + 1]) - 1
            first_byte, end = self._starts.item(start), self._starts.item(last) + self._sizes.item(last)
            ranges.append((self._names[shard], first_byte, end - first_byte))
            start = last + 1
        return ranges

    def _fetch_ranges(self, ranges: list[Range], scattered: bool) -> Array:
        local_files = self._local_files
        return local_files.fetch(ranges, scattered) if local_files else self._location.fetch(ranges)

    def _unpack_samples(self, data: Array, sizes: Indices) -> Batch:
        with translate_read_errors(self._location):
            return self._codec.unpack(data, sizes)


def _load_offsets(location: Location, shards: Sequence[Shard]) -> list[Indices]:
    """Return each shard's offsets. Remote headers are fetched concurrently."""
    sizes = [compute_header_bytes(shard.sample_count) for shard in shards]
    data = location.fetch([(shard.name, 0, size) for shard, size in zip(shards, sizes, strict=True)])
    tables = []
    for shard, header in zip(shards, np.split(data, lengths_to_offsets(sizes)[1:]), strict=False):
        with translate_read_errors(f"{location}/{shard.name}"):
            tables.append(parse_offsets(header, shard.sample_count, shard.size_bytes))
    return tables


class LibraryReader(SliceReader):
    """Reads through the library's dataset, opened lazily as its options depend on the access pattern."""

    reuses_buffers = False

    def __init__(
        self, directory: str, sample_count: int, open_dataset: Callable[[str, bool], Any], codec: SampleCodec
    ) -> None:
        super().__init__(sample_count)
        self._directory, self._open_dataset, self._codec = directory, open_dataset, codec
        self._datasets: dict[bool, Any] = {}

    def read(self, start: int, stop: int) -> Batch:
        return self._read_batch(range(start, stop), scattered=False)

    def take(self, indices: Indices) -> Batch:
        return self._read_batch(indices.tolist(), scattered=True)

    def close(self) -> None:
        """Drop the datasets, which closes their files. Neither library has a `close` method."""
        self._datasets.clear()

    def _read_batch(self, indices: Iterable[int], scattered: bool) -> Batch:
        with translate_read_errors(self._directory):
            if scattered not in self._datasets:
                self._datasets[scattered] = self._open_dataset(self._directory, scattered)
            dataset = self._datasets[scattered]
            return self._codec.collate([dataset[index] for index in indices])
