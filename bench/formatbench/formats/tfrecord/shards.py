"""The files of a store.

Of `n` samples in `k` files, `data-0000i-of-0000k.tfrecord` holds those from `n * i // k` on. Its sidecar
`data-0000i-of-0000k.index` is little-endian int64: the offset of each record, then the size of the file.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby, pairwise

import numpy as np

from formatbench.core.batch import Batch
from formatbench.errors import DamagedError, InputError
from formatbench.formats.common.column_files import ColumnWriter
from formatbench.formats.tfrecord.layout import Layout
from formatbench.storage.location import Location
from formatbench.tfrecord.compression import Compression
from formatbench.tfrecord.encoding import RecordSink, encode_records

_SUFFIXES = {"none": "", "gzip": ".gz", "zlib": ".zz"}


class Shards:
    def __init__(self, location: Location, sample_count: int, count: int, compression: Compression) -> None:
        self.location = location
        self.compression = compression
        self.count = count
        self.bounds = [sample_count * shard // count for shard in range(count + 1)]
        self.ranges = [range(start, stop) for start, stop in pairwise(self.bounds)]

    def get_name(self, shard: int) -> str:
        return f"{self._get_stem(shard)}.tfrecord{_SUFFIXES[self.compression]}"

    def get_index_name(self, shard: int) -> str:
        return f"{self._get_stem(shard)}.index"

    def get_path(self, shard: int) -> str:
        return f"{self.location}/{self.get_name(shard)}"

    def split_range(self, indices: range) -> Iterator[tuple[int, range]]:
        """Yield each shard that `indices` overlaps, and the record indices within it."""
        start = indices.start
        if indices and not 0 <= start < indices.stop <= self.bounds[-1]:
            raise InputError(f"{self.location} was made for {self.bounds[-1]:,} samples, not {indices}.")
        while start < indices.stop:
            shard = bisect.bisect_right(self.bounds, start) - 1
            first, stop = self.bounds[shard], min(indices.stop, self.bounds[shard + 1])
            yield shard, range(start - first, stop - first)
            start = stop

    def find_whole_shards(self, parts: Sequence[range]) -> list[int]:
        """Return the shards that make up `parts`.

        Raise `InputError` if a part covers only some of a shard.
        """
        pieces = [piece for part in parts for piece in self.split_range(part)]
        if any(len(record_indices) != len(self.ranges[shard]) for shard, record_indices in pieces):
            raise InputError(f"{self.location} has no index, so it can only be read in whole shards.")
        return [shard for shard, _ in pieces]

    def make_count_error(self, shard: int, actual: str) -> DamagedError:
        return DamagedError(
            f"{self.get_path(shard)} has {actual} records, but {len(self.ranges[shard]):,} were written. "
            "Copy or write the store again."
        )

    def write(self, layout: Layout, batches: Iterable[Batch], index: bool) -> None:
        for shard, pieces in groupby(self._split_batches(batches), lambda piece: piece[0]):
            with ExitStack() as files:
                file = files.enter_context(self.location.open(self.get_name(shard), "wb"))
                sidecar = files.enter_context(ColumnWriter(self.location))
                sink = RecordSink(file, self.compression)
                for _, batch in pieces:
                    if batch is None:
                        ends = np.zeros(1, np.int64)
                    else:
                        framed = encode_records(layout.encode(batch), len(batch))
                        sink.write(framed.values)
                        ends = framed.offsets
                    if index:
                        sidecar.append_offsets(self.get_index_name(shard), ends)
                sink.finish()

    def _split_batches(self, batches: Iterable[Batch]) -> Iterator[tuple[int, Batch | None]]:
        """Yield `batches` split at shard boundaries. A leading None opens shard 0 even for an empty store."""
        yield 0, None
        written = 0
        for batch in batches:
            start = 0
            for shard, record_indices in self.split_range(range(written, written + len(batch))):
                stop = start + len(record_indices)
                yield shard, batch if len(record_indices) == len(batch) else batch.slice(start, stop)
                start = stop
            written += len(batch)
        if written != self.bounds[-1]:
            raise InputError(
                f"{self.location} was made for {self.bounds[-1]:,} samples, but got {written:,}."
            )

    def _get_stem(self, shard: int) -> str:
        return f"data-{shard:05}-of-{self.count:05}"
