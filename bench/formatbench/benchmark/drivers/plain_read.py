"""The `plain-read` driver: read as many bytes as a pass's samples hold, contiguously and without parsing."""

import mmap
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter

from formatbench.benchmark.drivers.base import BatchCallback, OrderedDriver, PassResult
from formatbench.benchmark.drivers.read_order import PassPlan
from formatbench.benchmark.jobs import ReadJob
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.stopwatch import Cost, Stopwatch
from formatbench.core.columns import Indices
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.local.ranges import LocalRangeReader, prefetch_ranges
from formatbench.stores.store import Store

_BUFFER_BYTES = 1 << 20
# An extent up to this size ends before the kernel's readahead has ramped up, so it is prefetched in chunks.
# For a longer one, readahead keeps more bytes in flight and is faster.
_MAX_PREFETCHED_BYTES = 4 << 20
_PREFETCH_CHUNK_BYTES = 128 << 10
# A remote store is downloaded in requests of this size, several at a time.
_REQUEST_BYTES = 4 << 20

_Extent = tuple[str, int, int]
"""A file name, and the start and end offsets to read."""


class PlainDriver(OrderedDriver):
    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        self._location = store.location
        fields = (store.schema["image"], *store.schema.annotations)
        self._files = [(f"{field.name}.bin", field.total * field.value_bytes) for field in fields]
        self._buffer = allocate_aligned(_BUFFER_BYTES).data

    def run_pass(self, pass_plan: PassPlan, on_batch: BatchCallback | None = None) -> PassResult:
        extents = self._plan_extents(pass_plan.ids) if len(pass_plan.ids) else []
        result = (self._read_local if self._location.path else self._read_remote)(pass_plan.ids, extents)
        self._barrier.wait_for_all()
        if on_batch:
            on_batch(result.read_cost.seconds)
        return result

    def _plan_extents(self, ids: Indices) -> list[_Extent]:
        """Return extents in this worker's own region of the bytes, at an offset that varies with the pass."""
        rank, size = self._barrier.rank, sum(size for _, size in self._files)
        remaining_bytes = int(self._stored_bytes[ids].sum())
        slack_bytes = max(0, size // rank.worker_count - remaining_bytes)
        shift_bytes = slack_bytes * int(ids[0]) // len(self._stored_bytes)
        offset = min(size * rank.worker // rank.worker_count + shift_bytes, size - remaining_bytes)
        offset -= offset % mmap.PAGESIZE
        extents = []
        for name, size in self._files:
            if (end := min(size, offset + remaining_bytes)) > offset:
                extents.append((name, offset, end))
                remaining_bytes -= end - offset
            offset = max(0, offset - size)
        return extents

    def _read_local(self, ids: Indices, extents: list[_Extent]) -> PassResult:
        paths, first_read_time = [f"{self._location.path}/{name}" for name, _, _ in extents], 0.0
        with ExitStack() as stack:
            stopwatch = Stopwatch()
            files = [stack.enter_context(closing(LocalRangeReader(path))) for path in paths]
            open_cost = stopwatch.stop()
            self._barrier.wait_for_start()
            stopwatch = Stopwatch()
            for file, (_, start, end) in zip(files, extents, strict=True):
                if end - start <= _MAX_PREFETCHED_BYTES:
                    prefetch_ranges(partial(_iter_chunks, file, start, end, _PREFETCH_CHUNK_BYTES))
                for offset in range(start, end, _BUFFER_BYTES):
                    file.read_into(self._buffer[: end - offset], offset, scattered=False)
                    first_read_time = first_read_time or perf_counter()
            return _finish_pass(ids, open_cost, stopwatch, first_read_time)

    def _read_remote(self, ids: Indices, extents: list[_Extent]) -> PassResult:
        requests = [chunk for extent in extents for chunk in _iter_chunks(*extent, _REQUEST_BYTES)]
        self._barrier.wait_for_start()
        stopwatch, first_read_time = Stopwatch(), 0.0
        for _ in self._location.stream(requests):
            first_read_time = first_read_time or perf_counter()
        return _finish_pass(ids, Cost(), stopwatch, first_read_time)


def _finish_pass(ids: Indices, open_cost: Cost, stopwatch: Stopwatch, first_read_time: float) -> PassResult:
    read_cost = stopwatch.stop()
    arrivals = [first_read_time - stopwatch.start] if first_read_time else []
    return PassResult(ids, open_cost, read_cost, stopwatch.start, arrivals)


def _iter_chunks[T](file: T, start: int, end: int, chunk_bytes: int) -> Iterator[tuple[T, int, int]]:
    return ((file, offset, min(chunk_bytes, end - offset)) for offset in range(start, end, chunk_bytes))
