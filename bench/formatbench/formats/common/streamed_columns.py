"""`columnar` for remote storage: a scan prefetches the bulk fields of the next batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, build_column
from formatbench.core.schema import Field, Schema
from formatbench.formats.common.columnar import BulkColumn, ColumnarReader, StoredColumn, Values
from formatbench.formats.common.prefetch import Prefetcher, Span, split_into_spans
from formatbench.formats.common.prefetch_cache import Locate
from formatbench.storage.location import Location


class StreamedValues(Values, Protocol):
    def stream(self, spans: Sequence[Span]) -> Iterator[Array]:
        """Yield the result of `read` for each of `spans`."""


class StreamedBulk(BulkColumn, Protocol):
    def stream(self, spans: Sequence[Span]) -> Iterator[Column]:
        """Yield the result of `slice` for each of `spans`."""


class UnencodedValues(StreamedValues):
    """Values stored in their in-memory layout, so that exactly their bytes can be fetched."""

    def __init__(self, prefetcher: Prefetcher, field: Field, locate: Locate) -> None:
        self._prefetcher, self._locate = prefetcher, locate
        self._dtype, self._shape = field.stored_dtype, field.shape

    def stream(self, spans: Sequence[Span]) -> Iterator[Array]:
        fetched = self._prefetcher.fetch_groups(self._locate(*span) for span in spans)
        for (start, stop), data in zip(spans, fetched, strict=True):
            yield self._view_values(stop - start, data)

    def read(self, start: int, stop: int) -> Array:
        return self._view_values(stop - start, self._prefetcher.location.fetch(self._locate(start, stop)))

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        ranges = [byte_range for span in spans for byte_range in self._locate(*span)]
        return self._view_values(int(lengths.sum()), self._prefetcher.location.fetch(ranges))

    def _view_values(self, count: int, data: Array) -> Array:
        return np.ndarray((count, *self._shape), self._dtype, data)


class StreamedColumn(StoredColumn):
    _values: StreamedValues

    def stream(self, spans: Sequence[Span]) -> Iterator[Column]:
        fetched = self._values.stream([self._locate_rows(*span)[0] for span in spans])
        for span, values in zip(spans, fetched, strict=True):
            yield build_column(values, *self._locate_rows(*span)[1])


class StreamedReader(ColumnarReader):
    _bulk: Mapping[str, StreamedBulk]

    def __init__(
        self, schema: Schema, annotations: Batch, bulk: Mapping[str, StreamedBulk], close: Callable[[], None]
    ) -> None:
        super().__init__(schema, annotations, bulk, close)

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        spans = split_into_spans(parts, batch_size)
        for span, *columns in zip(spans, *(bulk.stream(spans) for bulk in self._bulk.values()), strict=True):
            yield Batch(self._annotations.slice(*span) | dict(zip(self._bulk, columns, strict=True)))


def make_contiguous_locator(name: str, first_byte: int, value_bytes: int) -> Locate:
    """Return a `Locate` for values stored contiguously in the file `name`, from `first_byte`."""
    return lambda start, stop: [(name, first_byte + start * value_bytes, (stop - start) * value_bytes)]


def open_unencoded_reader(
    location: Location,
    schema: Schema,
    annotations: Batch,
    offsets: Mapping[str, Sequence[Indices]],
    locate: Mapping[str, Locate],
) -> StreamedReader:
    """Return a reader of a store whose bulk fields are unencoded, at the ranges that `locate` returns."""
    prefetcher = Prefetcher(location)
    values = {field.name: UnencodedValues(prefetcher, field, locate[field.name]) for field in schema.bulk}
    bulk = {name: StreamedColumn(values[name], offsets[name]) for name in values}
    return StreamedReader(schema, annotations, bulk, prefetcher.close)
