"""Read ranges or indices of a store in batches of one size."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.errors import DamagedError
from formatbench.formats.base import Reader
from formatbench.stores.buffer_ownership import copy_borrowed_fields


def take_batches(
    reader: Reader, indices: Indices, batch_size: int, borrowed_fields: Sequence[str] = ()
) -> Iterator[Batch]:
    """Read `indices` by random access. `borrowed_fields` are copied."""
    return copy_borrowed_fields(map(reader.take, split_indices(indices, batch_size)), borrowed_fields)


def scan_batches(
    reader: Reader, ranges: Sequence[range], batch_size: int, borrowed_fields: Sequence[str] = ()
) -> Iterator[Batch]:
    """Read `ranges` sequentially. `borrowed_fields` are copied."""
    parts = list(_split_at_part_ends(ranges, reader.parts))
    batches = reader.scan(parts, batch_size) if parts else ()
    return rebatch_samples(copy_borrowed_fields(batches, borrowed_fields), batch_size)


def split_indices(indices: Indices, batch_size: int) -> list[Indices]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def rebatch_samples(batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
    """Yield batches of `batch_size`, then the remainder. Only one that spans two input batches is copied."""
    pending: list[Batch] = []
    pending_count = 0
    for batch in batches:
        count = len(batch.columns["id"])
        if count == batch_size and not pending:
            yield batch
            continue
        start = 0
        while start < count:
            stop = min(count, start + batch_size - pending_count)
            pending.append(batch if stop - start == count else batch.slice(start, stop))
            pending_count, start = pending_count + stop - start, stop
            if pending_count == batch_size:
                yield _join_batches(pending)
                pending, pending_count = [], 0
    if pending:
        yield _join_batches(pending)


def limit_samples(batches: Iterator[Batch], max_samples: int) -> Iterator[Batch]:
    """Yield the first `max_samples` samples, without advancing `batches` any further."""
    while max_samples > 0 and (batch := next(batches, None)) is not None:
        count = len(batch.columns["id"])
        yield batch if count <= max_samples else batch.slice(0, max_samples)
        max_samples -= count


def select_rows(batches: Iterable[Batch], rows: Indices) -> Iterator[Batch]:
    """Yield only `rows`, which are ascending indices into the concatenation of `batches`."""
    row_count = stop = 0
    for batch in batches:
        count = len(batch.columns["id"])
        start, stop = stop, int(rows.searchsorted(row_count + count))
        if stop > start:
            yield batch if stop - start == count else batch.take(rows[start:stop] - row_count)
        row_count += count
    if stop < len(rows):
        raise DamagedError(
            f"The scan of the store ended after {row_count:,} samples; expected at least {rows[-1] + 1:,}. "
            "Copy or write the store again."
        )


def _split_at_part_ends(ranges: Iterable[range], parts: Sequence[range]) -> Iterator[range]:
    stops = [part_index.stop for part_index in parts]
    for remaining in ranges:
        # If the parts end before the store does, so does the scan. The caller's check of the ids reports it.
        while remaining and (part_index := bisect_right(stops, remaining.start)) < len(stops):
            yield remaining[: stops[part_index] - remaining.start]
            remaining = remaining[stops[part_index] - remaining.start :]


def _join_batches(batches: list[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else Batch.join(batches)
