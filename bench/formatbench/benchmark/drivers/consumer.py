"""Time a loader in the process that consumes its batches, like a training loop with an empty step."""

import os
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from time import perf_counter
from typing import Any

import numpy as np

from formatbench.benchmark.drivers.base import BatchCallback, Driver, PassResult
from formatbench.benchmark.drivers.shuffle_quality import measure_shuffle_quality
from formatbench.benchmark.jobs import ReadJob
from formatbench.benchmark.user_code import load_function
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.stopwatch import Cost, Stopwatch
from formatbench.core.columns import Indices
from formatbench.errors import VerificationError
from formatbench.process.tree import ProcessTree
from formatbench.results.schema import LoaderSettings, Shuffle
from formatbench.stores.store import Store
from formatbench.stores.verify import check_ids

# Warm-up passes grow by this factor until one lasts this long. That one sets the length of the timed ones.
_GROWTH_FACTOR = 4
_CALIBRATION_SECONDS = 0.1
# A pass needs a second batch from each worker, to tell reading from opening.
_MIN_CYCLES = 2
# A cold pass leaves most of the store uncached, even with what the workers prefetch.
_COLD_FRACTION = 0.05
_MIN_COLD_CYCLES = 3

Batches = Generator[Mapping[str, Any]]


class ConsumerDriver(Driver):
    """A pass is a whole epoch or, if that would take too long, its first *cycles*.

    A cycle is one batch from each worker. Ending on a whole cycle keeps every worker busy throughout.
    """

    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        self._settings, self._loader_settings = job.settings, job.settings.loader or LoaderSettings()
        transform = self._loader_settings.transform
        self._transform = load_function("--transform", transform) if transform else None
        self._seed = job.seed + job.round
        self._sample_count = store.schema.samples
        self._cycle_samples = job.settings.workers * job.settings.batch_size
        self._next_epoch, self._cycle_count = 0, _MIN_CYCLES
        self._full_epoch_ids: Sequence[Indices] | None = None
        self._process_tree = ProcessTree(os.getpid())

    @abstractmethod
    def iter_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        """Yield an epoch's batches, of which only `cycle_count` cycles are consumed. None means all."""

    @abstractmethod
    def plan_batch_ids(self, epoch: int) -> Sequence[Indices] | None:
        """Return the IDs of each batch of `epoch`, or None if they are unknown without reading it."""

    def run_warmup_pass(self, on_batch: BatchCallback) -> PassResult:
        cycle_count, result = 1, self._run_pass(1, on_batch)
        self.startup_seconds = result.open_cost.seconds + result.arrivals[0]
        max_cycles = self._sample_count
        if self._settings.cache == "cold":
            max_cycles = max(_MIN_COLD_CYCLES, int(self._sample_count * _COLD_FRACTION / self._cycle_samples))
        while True:
            result = self._run_pass(cycle_count, on_batch)
            seconds = result.open_cost.seconds + result.read_cost.seconds
            is_longest = cycle_count >= max_cycles or len(result.ids) == self._sample_count
            if seconds >= _CALIBRATION_SECONDS or is_longest:
                break
            cycle_count *= _GROWTH_FACTOR
        affordable_cycles = round(self._job.pass_seconds / seconds * len(result.ids) / self._cycle_samples)
        self._cycle_count = max(_MIN_CYCLES, min(max_cycles, affordable_cycles))
        return result

    def run_timed_pass(self, on_batch: BatchCallback | None) -> PassResult:
        return self._run_pass(self._cycle_count, None)

    def measure_shuffle(self) -> Shuffle | None:
        batches = self.plan_batch_ids(0) or self._full_epoch_ids
        return measure_shuffle_quality(batches) if batches else None

    def _run_pass(self, cycle_count: int, on_batch: BatchCallback | None) -> PassResult:
        epoch, worker_count = self._next_epoch, self._settings.workers
        is_full_epoch = cycle_count * self._cycle_samples >= self._sample_count
        self._next_epoch += 1
        ids, arrivals = list[bytes](), list[float]()
        children_before = self._process_tree.get_descendant_usage()
        stopwatch = Stopwatch()
        with closing(self.iter_batches(epoch, None if is_full_epoch else cycle_count)) as batches:
            for batch in batches:
                ids.append(batch["id"].tobytes())
                arrivals.append(perf_counter() - stopwatch.start)
                # Sampling the workers takes milliseconds, so it is done at powers of two only.
                if on_batch and len(ids).bit_count() == 1:
                    on_batch(arrivals[-1])
                if len(ids) == cycle_count * worker_count and not is_full_epoch:
                    break
            # A whole epoch is timed to the end of the loop, since every epoch pays for ending its workers.
            cost = stopwatch.stop()
            children_after = self._process_tree.get_descendant_usage()
        cpu_seconds, disk_bytes = np.subtract(children_after, children_before).tolist()
        cost = cost._replace(
            cpu_seconds=cost.cpu_seconds + cpu_seconds, disk_bytes=cost.disk_bytes + int(disk_bytes)
        )
        delivered = [np.frombuffer(id_bytes, np.int64) for id_bytes in ids]
        self._check_batch_ids(delivered, epoch, is_full_epoch)
        if is_full_epoch:
            self._full_epoch_ids = delivered
        return split_open_cost(np.concatenate(delivered), cost, stopwatch.start, arrivals, worker_count)

    def _check_batch_ids(self, batches: Sequence[Indices], epoch: int, is_full_epoch: bool) -> None:
        error_context = f"through {self._settings.driver}"
        if not batches:
            raise VerificationError(f"read {error_context}, it gave no samples")
        ids, sample_count = np.concatenate(batches), self._sample_count
        if planned := self.plan_batch_ids(epoch):
            planned = planned if is_full_epoch else planned[: len(batches)]
            check_ids(ids, np.concatenate(planned), error_context)
        # This check is independent of the order that the loader reports.
        expected_ids = np.arange(sample_count) if is_full_epoch else np.unique(ids.clip(0, sample_count - 1))
        check_ids(np.sort(ids), expected_ids, f"{error_context} and sorted")


def split_open_cost(
    ids: Indices, cost: Cost, start: float, arrivals: Sequence[float], worker_count: int
) -> PassResult:
    """Split `cost` into opening and reading. Opening is the first cycle's excess over a later cycle."""
    open_seconds = 0.0
    if len(arrivals) >= _MIN_CYCLES * worker_count:
        first_seconds = arrivals[worker_count - 1]
        later_seconds = (cost.seconds - first_seconds) * worker_count / (len(arrivals) - worker_count)
        open_seconds = max(0.0, first_seconds - later_seconds)
    open_cost = Cost(open_seconds, cost.cpu_seconds * open_seconds / cost.seconds)
    read_cost = cost._replace(
        seconds=cost.seconds - open_seconds, cpu_seconds=cost.cpu_seconds - open_cost.cpu_seconds
    )
    read_arrivals = [max(0.0, arrival - open_seconds) for arrival in arrivals]
    return PassResult(ids, open_cost, read_cost, start + open_seconds, read_arrivals)
