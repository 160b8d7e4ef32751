"""A Lance dataset on S3, read in place with requests that do not depend on timing."""

from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Any

from formatbench.core.batch import Batch
from formatbench.core.columns import Column, Indices, slice_column
from formatbench.core.schema import Schema
from formatbench.formats.common.arrow_columns import PYARROW, ArrowCodec
from formatbench.formats.common.prefetch import Prefetcher, Span
from formatbench.formats.lance.client import Connection
from formatbench.formats.library import count_samples_in
from formatbench.storage.location import Location

# A scan is split into short concurrent runs, because one long scan keeps fetching after it is dropped.
_RUN_BYTES = 4 << 20
_CONCURRENT_RUNS = 8
# Loading page indexes blocks the reader for two round trips, so it is amortized over this many runs.
_RUNS_PER_INDEX_LOAD = 32


class RemoteDataset:
    """A dataset on S3. Small fields are loaded whole, since each would cost one request per sample."""

    def __init__(
        self, connection: Connection, location: Location, schema: Schema, codec: type[ArrowCodec]
    ) -> None:
        self._connection, self._schema, self._codec = connection, schema, codec
        self.prefetcher, self.call_with_retries = Prefetcher(location), connection.call_with_retries
        row_count, columns = self.call_with_retries(lambda dataset: (dataset.count_rows(), dataset.schema))
        codec(schema.fields).check_file(columns, row_count, schema.samples, connection.url)

    def load_annotations(self) -> Batch:
        fields = [field for field in self._schema.fields if not field.bulk]
        if not self._schema.samples:
            return Batch({field.name: field.empty() for field in fields})
        names, codec = [field.name for field in fields], ArrowCodec(fields)
        return self.call_with_retries(lambda dataset: codec.from_arrow(dataset.to_table(columns=names)))

    def open_bulk_columns(self) -> dict[str, _RemoteColumn]:
        max_run_length = count_samples_in(_RUN_BYTES, self._schema)
        codecs = {f.name: (self._codec if f.role == "image" else ArrowCodec)([f]) for f in self._schema.bulk}
        return {name: _RemoteColumn(self, codec, max_run_length) for name, codec in codecs.items()}

    def close(self) -> None:
        self.prefetcher.close()
        self._connection.close()


class _RemoteColumn:
    """One bulk field, which a scan fetches in runs of at most `max_run_length` samples."""

    def __init__(self, remote: RemoteDataset, codec: ArrowCodec, max_run_length: int) -> None:
        self._remote, self._codec, self._max_run_length = remote, codec, max_run_length
        self._names = codec.schema.names
        self._has_indexes = _has_page_indexes(codec.schema.field(0).type)
        self._preloaded = set[int]()

    def slice(self, start: int, stop: int) -> Column:
        return self._read_column(methodcaller("to_table", self._names, offset=start, limit=stop - start))

    def take(self, indices: Indices) -> Column:
        return self._read_column(lambda dataset: dataset.take(indices.tolist(), self._names))

    def stream(self, spans: Sequence[Span]) -> Iterator[Column]:
        runs: list[list[Span]] = []
        for start, stop in spans:
            if not (runs and runs[-1][-1][1] == start and stop - runs[-1][0][0] <= self._max_run_length):
                runs.append([])
            runs[-1].append((start, stop))
        extents = [(run[0][0], run[-1][1]) for run in runs]
        ready = self._preload_page_indexes(extents) if self._has_indexes and extents else extents
        fetched = self._remote.prefetcher.map_spans(self.slice, ready, _CONCURRENT_RUNS)
        for run, column in zip(runs, fetched, strict=True):
            yield from (slice_column(column, start - run[0][0], stop - run[0][0]) for start, stop in run)

    def _preload_page_indexes(self, runs: Sequence[Span]) -> Iterator[Span]:
        """Yield each of `runs` after Lance has cached the index of any page that it shares with another.

        Lance caches a page's index only when it arrives, so concurrent runs may each fetch it. Lance does not
        expose page boundaries, but a shared page contains the sample at which one run stops and the one at
        which the other starts. Reading those samples loads the index.
        """
        outermost = {min(start for start, _ in runs), max(stop for _, stop in runs)}
        for first in range(0, len(runs), _RUNS_PER_INDEX_LOAD):
            group = runs[first : first + _RUNS_PER_INDEX_LOAD]
            self._preload_samples({edge for run in group for edge in run} - outermost)
            yield from group

    def _preload_samples(self, indices: set[int]) -> None:
        if new := sorted(indices - self._preloaded):
            self._remote.call_with_retries(lambda dataset: dataset.take(new, self._names))
            self._preloaded.update(new)

    def _read_column(self, read: Callable[[Any], Any]) -> Column:
        batch = self._remote.call_with_retries(lambda dataset: self._codec.from_arrow(read(dataset)))
        return batch.columns[self._names[0]]


def _has_page_indexes(arrow_type: Any) -> bool:
    """Return whether Lance indexes the pages of `arrow_type`.

    It computes offsets of large fixed-size values.
    """
    return not (PYARROW.get_module().types.is_fixed_size_binary(arrow_type) and arrow_type.byte_width >= 256)
