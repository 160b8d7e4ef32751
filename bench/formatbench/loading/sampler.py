"""The sample order of `open`, `Loader` and the benchmark's trials."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices, lengths_to_offsets
from formatbench.errors import InputError
from formatbench.formats.base import Reader
from formatbench.loading.batch_reading import (
    limit_samples,
    rebatch_samples,
    scan_batches,
    select_rows,
    split_indices,
    take_batches,
)
from formatbench.loading.shuffle_buffer import round_up_to_batch_size, shuffle_batches
from formatbench.stores.buffer_ownership import copy_borrowed_fields
from formatbench.stores.store import Store

NO_RANDOM_ACCESS_MESSAGE = (
    "with these options the format can only be read in order; "
    "shuffle it through a buffer, or drop its compression or index option"
)

# Interleaved scans are read in chunks so small that the shuffle buffer holds at least this many of each.
_MIN_BUFFERED_CHUNKS = 4


class Scan(NamedTuple):
    """A sequential read of a store."""

    ranges: Sequence[range]
    rows: Indices | None = None
    """The samples to keep, as ascending indices into the concatenated `ranges`. None keeps all."""


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Decides which samples one rank reads in an epoch, and in which order. It has no mutable state.

    Methods that take `parts` need the reader's parts only if the store has no random access.
    """

    sample_count: int
    """The number of samples in the store."""
    split_members: Indices | None = field(default=None, compare=False)
    """The ascending store indices of the selected split. None selects the whole store."""
    random_access: bool = True
    batch_size: int = 1
    shuffle: bool = False
    buffer: int | None = None
    """If set, shuffled blocks are scanned through a shuffle buffer of this many samples."""
    interleaved_scans: int = 1
    """How many scans of different parts fill the buffer together. It needs `equal_batch_counts`."""
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    equal_batch_counts: bool = False
    """Give every rank as many batches, even if several must then scan the same sequential part."""
    drop_last: bool = False
    """Applies only with `equal_batch_counts`."""
    pad_last_batch: bool = False
    """Give the ranks' last batches one size. Concatenated in rank order, they end in the repeated samples."""

    def __post_init__(self) -> None:
        if self.equal_batch_counts and self.selected_count < self.world_size:
            raise InputError(f"{self.selected_count} samples are too few for world_size={self.world_size}.")

    @classmethod
    def from_store(cls, store: Store, split: str | None = None, **settings: Any) -> Sampler:
        """Create a sampler of the split named `split`, or of all samples. `settings` are the other fields."""
        return cls(
            sample_count=store.schema.samples,
            split_members=store.schema.get_split_indices(split, store.location),
            random_access=store.format.abilities.random_access,
            **settings,
        )

    @property
    def selected_count(self) -> int:
        """The number of samples in an epoch, on all ranks together."""
        return self.sample_count if self.split_members is None else len(self.split_members)

    @property
    def batch_count(self) -> int:
        """The number of batches of each rank, with `equal_batch_counts`."""
        step = self.batch_size * self.world_size
        return self.selected_count // step if self.drop_last else -(-self.selected_count // step)

    @property
    def is_indexed(self) -> bool:
        """Whether each batch is one random-access read, independent of the other batches."""
        if self.buffer or not self.random_access:
            return False
        members = self.split_members
        return self.shuffle or (members is not None and bool(members[-1] - members[0] >= len(members)))

    def to_store_indices(self, indices: Indices) -> Indices:
        """Convert `indices` into the selected split to indices into the store."""
        return indices if self.split_members is None else self.split_members[indices]

    def get_rank_slice(self, count: int) -> slice:
        """Return this rank's slice of `count` items. Unless padded, the lengths differ by at most one."""
        if self.pad_last_batch:
            full_samples = (self.batch_count - 1) * self.batch_size
            remainder = count - full_samples * self.world_size
            start, stop = (
                rank * full_samples + min(rank * self._last_batch_size, remainder)
                for rank in (self.rank, self.rank + 1)
            )
            # A rank that has only padding needs a sample to repeat.
            return slice(min(start, count - 1), stop)
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def plan_epoch(self, epoch: int, parts: Sequence[range] = (), skip_samples: int = 0) -> Indices | Scan:
        """Return the store indices that this rank takes in `epoch`, or its scan, before the shuffle buffer.

        `skip_samples` omits the first samples of a scan. It needs `equal_batch_counts`.
        """
        count = self.selected_count
        rank_slice = self.get_rank_slice(count)
        if self.is_indexed:
            order = generate_permutation(count, self.seed, epoch) if self.shuffle else np.arange(count)
            return self.to_store_indices(order[rank_slice])
        if self.equal_batch_counts:
            blocks = self._order_blocks(self.sample_count, parts, epoch)
            rows = self._find_split_rows(blocks)
            rank_slice = slice(rank_slice.start + skip_samples, rank_slice.stop)
            if self.interleaved_scans > 1 and (self.buffer or 0) >= count:
                # So small a selection is cheap for every rank to scan whole, and its parts may be sorted.
                selection = np.sort(generate_permutation(count, self.seed, epoch)[rank_slice])
            else:
                selection = np.arange(rank_slice.start, rank_slice.stop)
            rows = selection if rows is None else rows[selection]
            return self._trim_scan(blocks, rows)
        if not self.random_access:
            if (members := self.split_members) is not None:
                parts = [part for part in parts if np.ptp(members.searchsorted([part.start, part.stop]))]
            blocks = self._order_blocks(count, parts, epoch)[self.rank :: self.world_size]
            return Scan(blocks, self._find_split_rows(blocks))
        blocks = slice_ranges(self._order_blocks(count, parts, epoch), rank_slice)
        if self.split_members is None:
            return Scan(blocks)
        indices = self.split_members[expand_ranges(blocks)]
        gaps = np.flatnonzero(np.diff(indices) != 1) + 1
        # Runs that are shorter than a batch are read faster by index.
        if not blocks or len(gaps) > max(len(blocks), len(indices) // self.batch_size):
            return indices
        return Scan([range(run[0], run[-1] + 1) for run in np.split(indices, gaps)])

    def iter_batch_indices(self, epoch: int, parts: Sequence[range] = ()) -> Iterator[Indices]:
        """Yield the store indices of each batch that `read_batches` yields in `epoch`, without reading."""
        plan = self.plan_epoch(epoch, parts)
        if isinstance(plan, Scan):
            batches = self._interleave_scans(plan, _scan_ids)
            plan = np.concatenate([np.empty(0, np.int64), *(batch["id"] for batch in batches)])
        return self.group_indices(plan, epoch)

    def group_indices(self, indices: Indices, epoch: int) -> Iterator[Indices]:
        """Yield the batches that this rank delivers in `epoch` if it reads `indices` in this order."""
        groups = split_indices(indices, self.batch_size)
        if not (self.buffer or self.equal_batch_counts):
            return iter(groups)
        batches = self.apply_buffer((Batch({"id": group}) for group in groups), epoch)
        return (batch["id"] for batch in self._equalize_count(batches))

    def interleave_ranks(self, epoch: int, parts: Sequence[range] = ()) -> list[Indices]:
        """Return the store indices of every rank's batches in `epoch`, in round-robin order."""
        ranks = (replace(self, rank=rank).iter_batch_indices(epoch, parts) for rank in range(self.world_size))
        return [indices for step in zip_longest(*ranks) for indices in step if indices is not None]

    def read_batches(
        self, reader: Reader, epoch: int, start_batch: int = 0, borrowed_fields: Sequence[str] = ()
    ) -> Iterator[Batch]:
        """Yield this rank's batches of `epoch` from `reader`, beginning with number `start_batch`.

        `borrowed_fields` are copied.
        """
        if self.is_indexed:
            batch_indices = islice(self.iter_batch_indices(epoch), start_batch, None)
            return copy_borrowed_fields(map(reader.take, batch_indices), borrowed_fields)
        can_seek = self.equal_batch_counts and self.random_access and not self.buffer
        # The last batch may need a sample of the one before it, so that one is read too.
        skipped_count = max(start_batch - 1, 0) if can_seek else 0
        plan = self.plan_epoch(epoch, reader.parts, skipped_count * self.batch_size)
        if not isinstance(plan, Scan):
            batches = take_batches(reader, plan, self.batch_size, borrowed_fields)
        else:
            batches = self._interleave_scans(plan, partial(self._read_scan, reader, borrowed_fields))
        batches = self._equalize_count(self.apply_buffer(batches, epoch), skipped_count)
        return islice(batches, start_batch - skipped_count, None)

    def apply_buffer(self, batches: Iterator[Batch], epoch: int) -> Iterator[Batch]:
        """Pass `batches` through this rank's shuffle buffer for `epoch`, if there is a `buffer`."""
        if not self.buffer:
            return batches
        # A buffer that holds all of the rank's samples gives the same order as any larger one.
        max_samples = -(-self.selected_count // (self.world_size if self.equal_batch_counts else 1))
        generator = np.random.default_rng([self.seed, epoch, self.rank + 1])
        return shuffle_batches(batches, min(self.buffer, max_samples), self.batch_size, generator)

    @property
    def _last_batch_size(self) -> int:
        return -(-self.selected_count // self.world_size) - (self.batch_count - 1) * self.batch_size

    def _read_scan(
        self, reader: Reader, borrowed_fields: Sequence[str], scan: Scan, batch_size: int
    ) -> Iterator[Batch]:
        batches = scan_batches(reader, scan.ranges, batch_size, borrowed_fields)
        if scan.rows is None:
            return batches
        if self.equal_batch_counts:
            # The rest of the last part belongs to the next rank.
            batches = limit_samples(batches, scan.rows.item(-1) + 1)
        return rebatch_samples(select_rows(batches, scan.rows), batch_size)

    def _interleave_scans(
        self, scan: Scan, read_scan: Callable[[Scan, int], Iterator[Batch]]
    ) -> Iterator[Batch]:
        """Split `scan` into `interleaved_scans` groups of ranges, and read them so that all end together."""
        scan_count = min(self.interleaved_scans, len(scan.ranges))
        if scan_count < 2:
            return read_scan(scan, self.batch_size)
        assert scan.rows is not None
        chunk_size = min(max((self.buffer or 0) // (scan_count * _MIN_BUFFERED_CHUNKS), 1), self.batch_size)
        offsets = lengths_to_offsets([len(span) for span in scan.ranges])
        streams, progress = [], []
        for first, stop in pairwise(
            index * len(scan.ranges) // scan_count for index in range(scan_count + 1)
        ):
            rows = scan.rows[slice(*scan.rows.searchsorted(offsets[[first, stop]]))] - offsets[first]
            streams.append(read_scan(Scan(scan.ranges[first:stop], rows), chunk_size))
            progress.append(np.arange(0, len(rows), chunk_size) / len(rows))
        stream_indices = np.repeat(np.arange(scan_count), list(map(len, progress)))
        order = stream_indices[np.argsort(np.concatenate(progress), kind="stable")]
        return rebatch_samples((next(streams[index]) for index in order), self.batch_size)

    def _order_blocks(self, count: int, parts: Sequence[range], epoch: int) -> list[range]:
        """Return the ranges to scan, shuffled if there is a `buffer`.

        With random access they are equal blocks of `count` samples, so that the order is the same for every
        format. Otherwise they are `parts`.
        """
        if self.random_access:
            size = round_up_to_batch_size(self.buffer, self.batch_size) if self.buffer else max(count, 1)
            parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
        if not self.buffer:
            return list(parts)
        return [parts[index] for index in generate_permutation(len(parts), self.seed, epoch)]

    def _find_split_rows(self, ranges: Sequence[range]) -> Indices | None:
        """Return the indices of the split's samples in the concatenated `ranges`. None without a split."""
        if self.split_members is None:
            return None
        return np.flatnonzero(np.isin(expand_ranges(ranges), self.split_members, kind="table"))

    def _trim_scan(self, blocks: Sequence[range], rows: Indices) -> Scan:
        """Return the shortest scan of `rows`, which index the concatenated `blocks`."""
        ranges, selected_rows, block_start, scanned_count = [], [], 0, 0
        for block in blocks:
            first, stop = rows.searchsorted([block_start, block_start + len(block)])
            if len(block_rows := rows[first:stop] - block_start):
                start = int(block_rows[0]) if self.random_access else 0
                ranges.append(block[start : block_rows[-1] + 1] if self.random_access else block)
                selected_rows.append(block_rows - start + scanned_count)
                scanned_count += len(ranges[-1])
            block_start += len(block)
        return Scan(ranges, np.concatenate(selected_rows))

    def _equalize_count(self, batches: Iterator[Batch], skipped_count: int = 0) -> Iterator[Batch]:
        """With `equal_batch_counts`, limit or extend `batches` to `batch_count - skipped_count`."""
        if not self.equal_batch_counts:
            return batches
        rank_slice, count = self.get_rank_slice(self.selected_count), self.batch_count - skipped_count
        if self.pad_last_batch:
            return _pad_last_batch(batches, count, self._last_batch_size)
        if rank_slice.stop - rank_slice.start > (self.batch_count - 1) * self.batch_size:
            return islice(batches, count)
        return _split_last_batch(batches, count - 1)


def _scan_ids(scan: Scan, batch_size: int) -> Iterator[Batch]:
    ids = expand_ranges(scan.ranges)[slice(None) if scan.rows is None else scan.rows]
    return (Batch({"id": group}) for group in split_indices(ids, batch_size))


def _pad_last_batch(batches: Iterator[Batch], count: int, size: int) -> Iterator[Batch]:
    """Yield `count` batches. The last is filled to `size` from itself, or else from the previous one."""
    batch = None
    for batch_number in range(1, count + 1):
        batch = next(batches, batch)
        assert batch is not None
        yield batch if batch_number < count else batch.take(np.arange(size) % len(batch))


def _split_last_batch(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    """Yield `count` batches, and the last sample as one more. A last batch of one sample is repeated."""
    for batch_number, batch in enumerate(islice(batches, count), 1):
        if batch_number < count:
            yield batch
        else:
            yield from (batch.slice(0, max(len(batch) - 1, 1)), batch.take(np.array([len(batch) - 1])))


def generate_permutation(count: int, seed: int, epoch: int) -> Indices:
    """Return a permutation of `range(count)` that depends only on `seed` and `epoch`."""
    # NumPy keeps the streams of RandomState stable across releases, but not those of Generator.
    return np.random.RandomState(np.random.PCG64([seed, epoch])).permutation(count)


def slice_ranges(ranges: Iterable[range], selection: slice) -> list[range]:
    """Return the `selection` of the concatenated `ranges`, as non-empty ranges."""
    selected_ranges, start = [], 0
    for span in ranges:
        if selected := span[max(selection.start - start, 0) : max(selection.stop - start, 0)]:
            selected_ranges.append(selected)
        start += len(span)
    return selected_ranges


def expand_ranges(ranges: Iterable[range]) -> Indices:
    """Return the indices in `ranges` as one array."""
    return np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in ranges)])
