"""Prefetch batches with worker threads or processes, across epochs, and yield them in order."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.formats.base import Reader
from formatbench.loading.delivery import BatchDelivery
from formatbench.loading.inputs import BatchPreprocessor, TransformedBatch
from formatbench.loading.sampler import Sampler
from formatbench.loading.user_transform import preserve_generator_states, seed_generators
from formatbench.loading.worker_process import WorkerProcess
from formatbench.stores.owned_reader import OwnedBatchReader
from formatbench.stores.store import Store

_THREAD_NAME = "formatbench-loader"

type _Position = tuple[int, int]
"""An epoch, and the index of a batch in it."""


@dataclass(kw_only=True, eq=False)
class WorkerPool:
    """Makes the batches of one `sampler`. Its threads, processes and files live until `close`."""

    store: Store
    sampler: Sampler
    preprocessor: BatchPreprocessor
    delivery: BatchDelivery
    worker_count: int
    prefetch: int
    uses_processes: bool
    prefetches_next_epoch: bool
    pid: int = field(default_factory=os.getpid)
    _processes: list[WorkerProcess] = field(default_factory=list)
    _stream: Generator[Any] | None = None
    _position: _Position | None = None

    def get_batch(self, epoch: int, batch_index: int) -> Any:
        """Return a batch. Unless it follows the previous one, the prefetched batches are discarded."""
        if self._stream is None or self._position != (epoch, batch_index):
            self.stop_reading()
            iter_batches = self._iter_with_workers if self.worker_count else self._iter_inline
            self._stream = iter_batches(epoch, batch_index)
        is_last = batch_index + 1 == self.sampler.batch_count
        self._position = (epoch + 1, 0) if is_last else (epoch, batch_index + 1)
        return next(self._stream)

    def stop_reading(self) -> None:
        """Join the threads and close the files. The processes, which are slow to start, stay."""
        if stream := self._stream:
            self._stream = None
            stream.close()

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        if threading.current_thread().name.startswith(_THREAD_NAME):
            # The garbage collector finalizes a loader in any thread, and a thread cannot join itself.
            threading.Thread(target=self.close).start()
            return
        with ExitStack() as stack:
            while self._processes:
                # Kill the process before joining the threads, or a hung transform would block the exit.
                stack.enter_context(closing(self._processes.pop())).kill()
            self.stop_reading()

    def _iter_epochs(self, first_epoch: int, start_batch: int) -> Iterator[_Position]:
        yield first_epoch, start_batch
        if self.prefetches_next_epoch:
            yield from ((epoch, 0) for epoch in count(first_epoch + 1))

    def _iter_inline(self, first_epoch: int, start_batch: int) -> Generator[Any]:
        with self._open_reader() as reader:
            for epoch, start in self._iter_epochs(first_epoch, start_batch):
                for batch in self.sampler.read_batches(reader, epoch, start):
                    prepared = self.delivery.prepare_batch(
                        self.preprocessor, self._transform_inline(batch, epoch)
                    )
                    yield self.delivery.finish_batch(prepared)

    def _iter_with_workers(self, first_epoch: int, start_batch: int) -> Generator[Any]:
        # Start the processes first, since a fork is safest while there are no threads.
        while self.uses_processes and len(self._processes) < self.worker_count:
            self._processes.append(WorkerProcess(self.preprocessor))
        with ExitStack() as reader_stack, ExitStack() as thread_stack:
            # Threads share one queue. Processes are assigned round-robin, so that a stateful transform is
            # deterministic.
            executors = [
                (_start_thread_pool(thread_stack, 1), child.transform_batch) for child in self._processes
            ] or [(_start_thread_pool(thread_stack, self.worker_count), self.preprocessor.transform_batch)]
            plan_reads = self._create_read_planner(reader_stack, thread_stack)

            def submit_batches() -> Iterator[Future[Any]]:
                for epoch, start in self._iter_epochs(first_epoch, start_batch):
                    for batch_index, read_batch in enumerate(plan_reads(epoch, start), start):
                        pool, transform_batch = executors[batch_index % len(executors)]
                        yield pool.submit(self._run_worker, transform_batch, read_batch, epoch)

            futures = submit_batches()
            pending = deque(islice(futures, min(self.worker_count * self.prefetch, self.sampler.batch_count)))
            thread_stack.callback(lambda: [future.cancel() for future in pending])
            while pending:
                batch = self.delivery.finish_batch(pending.popleft().result())
                pending.extend(islice(futures, 1))
                if pending and pending[0].done() and not pending[0].exception():
                    self.delivery.start_transfer(pending[0].result())
                yield batch

    def _create_read_planner(
        self, reader_stack: ExitStack, thread_stack: ExitStack
    ) -> Callable[[int, int], Iterator[Callable[[], Batch]]]:
        """Return a function of an epoch and a start batch that yields, for each batch, a function to read it.

        With indexed reads, each worker has its own reader. A sequential scan runs on one extra thread.
        """
        readers_by_thread: dict[int, Reader] = {}
        # Some libraries are configured through globals while a store is opened.
        open_lock = threading.Lock()

        def get_reader() -> Reader:
            if (thread_id := threading.get_ident()) not in readers_by_thread:
                with open_lock:
                    readers_by_thread[thread_id] = reader_stack.enter_context(self._open_reader())
            return readers_by_thread[thread_id]

        def take_batch(ids: Indices) -> Batch:
            return get_reader().take(ids)

        def plan_takes(epoch: int, start_batch: int) -> Iterator[Callable[[], Batch]]:
            for ids in islice(self.sampler.iter_batch_indices(epoch), start_batch, None):
                yield partial(take_batch, ids)

        def scan_batches(epoch: int, start_batch: int) -> Generator[Batch]:
            yield from self.sampler.read_batches(get_reader(), epoch, start_batch)

        def plan_scan(epoch: int, start_batch: int) -> Iterator[Callable[[], Batch]]:
            scans.add(scan := scan_batches(epoch, start_batch))
            for _ in range(start_batch, self.sampler.batch_count):
                yield read_pool.submit(next, scan).result

        if self.sampler.is_indexed:
            return plan_takes
        scans = weakref.WeakSet[Generator[Batch]]()
        thread_stack.callback(lambda: [scan.close() for scan in list(scans)])
        read_pool = _start_thread_pool(thread_stack, 1)
        return plan_scan

    def _run_worker(
        self,
        transform_batch: Callable[[Batch, int], TransformedBatch],
        read_batch: Callable[[], Batch],
        epoch: int,
    ) -> Any:
        return self.delivery.prepare_batch(self.preprocessor, transform_batch(read_batch(), epoch))

    def _open_reader(self) -> Reader:
        return OwnedBatchReader(self.store, writable=self.store.schema.form != "encoded")

    def _transform_inline(self, batch: Batch, epoch: int) -> TransformedBatch:
        if self.preprocessor.transform is None:
            return self.preprocessor.transform_batch(batch, epoch)
        with preserve_generator_states():
            seed_generators(self.sampler.seed, epoch, batch["id"].item(0))
            return self.preprocessor.transform_batch(batch, epoch)


def _start_thread_pool(stack: ExitStack, thread_count: int) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(thread_count, _THREAD_NAME)
    stack.callback(pool.shutdown, cancel_futures=True)
    return pool
