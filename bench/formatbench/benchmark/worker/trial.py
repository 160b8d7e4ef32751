"""One worker's part in a trial: set the cache state, run a warm-up pass, then time and check passes."""

import gc
import io
import os
import pkgutil
from collections.abc import Callable
from time import perf_counter

import numpy as np

from formatbench.benchmark.drivers import DRIVERS
from formatbench.benchmark.drivers.base import Driver, PassResult
from formatbench.benchmark.jobs import ReadJob, TrialResponse, WorkerLog
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.stopwatch import sum_costs
from formatbench.core.columns import Array
from formatbench.errors import UnsupportedError
from formatbench.process import resource_usage
from formatbench.process.tree import ProcessTree
from formatbench.storage import in_flight
from formatbench.storage.factory import create_location
from formatbench.stores.store import Store

# Unless the cache is cold, the warm-up pass only has to load code, connect and stabilize the allocator.
_WARM_UP_SECONDS = 0.05
# A trial that is mostly opening ends at this many times its length, however little has been charged.
_MAX_WALL_TIME_FACTOR = 4
# A barrier across hosts takes far longer than a short pass, so a trial also ends at this multiple.
_MAX_ELAPSED_FACTOR = 12
# Larger stores are warmed just before their trial: together they would evict each other.
_MAX_EARLY_WARM_BYTES = 512 << 20


class TrialRunner:
    """Everything slow to load is loaded on construction, while nothing is being timed."""

    def __init__(self, store: Store, job: ReadJob, progress: Callable[[], None], barrier: Barrier) -> None:
        self._job, self._progress, self._barrier = job, progress, barrier
        self._stored_bytes, self._delivered_bytes = _load_sizes(job.sizes_path)
        driver_class = pkgutil.resolve_name(DRIVERS[job.settings.driver])
        self._driver: Driver = driver_class(store, job, barrier, self._stored_bytes)
        # One process on each host manages its page cache.
        self._cache = self._driver.create_page_cache() if job.rank.owns_page_cache else None
        self._is_cold = job.settings.cache == "cold"
        self._process_tree = ProcessTree(os.getpid())
        self._is_warmed_early = self._warm_early()

    def run_pilot(self) -> int:
        """Return how many samples this case reads in the time that a pass may take."""
        delivered_count = len(self._run_warmup_pass(self._job.seconds).ids)
        batch_size = self._job.settings.batch_size
        # Whole batches, whatever the reader gave: one that miscounts must not spoil the others' passes.
        return min(self._job.pass_samples, max(1, -(-delivered_count // batch_size)) * batch_size)

    def run_trial(self, core: int | None) -> TrialResponse:
        job = self._job
        self._run_warmup_pass(float("inf") if self._is_cold else _WARM_UP_SECONDS)
        gc.collect()
        self._barrier.wait_for_all()
        if self._is_cold:
            self._evict_cache()
        in_flight.pop_max_depth()
        passes: list[PassResult] = []
        cached_fractions: list[float] = []
        seconds = wall_seconds = 0.0
        sample_count = stored_bytes = delivered_bytes = 0
        start_time, is_finished = perf_counter(), False
        while not is_finished:
            result = self._driver.run_timed_pass(self._report_progress if job.purpose == "count" else None)
            passes.append(result._replace(ids=result.ids[:0].copy()))
            sample_count += len(result.ids)
            stored_bytes += int(self._stored_bytes[result.ids].sum())
            delivered_bytes += int(self._delivered_bytes[result.ids].sum())
            # All workers receive the same timings, so they all stop after the same pass.
            costs = result.open_cost.seconds, result.read_cost.seconds
            timings = self._barrier.wait_for_all(*costs, perf_counter() - start_time)
            open_seconds, read_seconds, elapsed = map(max, zip(*timings, strict=True))
            # A loader opens its store once an epoch, so a pass is charged for its fraction of one opening.
            epoch_fraction = (job.pass_samples or len(result.ids)) / len(self._stored_bytes)
            seconds += read_seconds + epoch_fraction * open_seconds
            wall_seconds += read_seconds + open_seconds
            scaled_elapsed = elapsed / _MAX_ELAPSED_FACTOR if job.rank.worker_count > 1 else 0.0
            is_finished = max(seconds, wall_seconds / _MAX_WALL_TIME_FACTOR, scaled_elapsed) >= job.seconds
            cached_fractions += self._evict_cache() if self._is_cold else []
            self._progress()
        log = WorkerLog(
            core=core,
            pass_samples=sample_count / len(passes),
            start_times=[result.start_time + job.rank.clock_offset for result in passes],
            read_seconds=[result.read_cost.seconds for result in passes],
            open_seconds=[result.open_cost.seconds for result in passes],
            arrivals=[result.arrivals for result in passes],
            open_cost=sum_costs(result.open_cost for result in passes),
            read_cost=sum_costs(result.read_cost for result in passes),
            convert_cost=sum_costs(result.convert_cost for result in passes),
            decoding_seconds=sum(result.decoding_seconds for result in passes),
            counts_disk=resource_usage.get_disk_io_bytes() is not None,
            cached_fractions=cached_fractions,
            cache_bytes=self._cache.size_bytes if self._cache else 0,
            sums={"bytes": delivered_bytes, "stored_bytes": stored_bytes},
            peaks={
                "peak_memory_bytes": self._process_tree.peak_memory_bytes,
                "threads": self._process_tree.max_thread_count,
                "startup_seconds": self._driver.startup_seconds,
                "reads_in_flight": in_flight.pop_max_depth() or None,
            },
        )
        measures_shuffle = (job.purpose, job.round, job.rank.worker) == ("trial", 0, 0)
        shuffle = self._driver.measure_shuffle() if measures_shuffle else None
        self._driver.release_resources()
        return TrialResponse(logs=[log], shuffle=shuffle)

    def _report_progress(self, seconds: float) -> bool:
        self._progress()
        return False

    def _run_warmup_pass(self, limit_seconds: float) -> PassResult:
        """Memory is sampled here, after each batch, so that timed passes do not pay for it."""

        def handle_batch(seconds: float) -> bool:
            if self._job.purpose == "trial":
                self._process_tree.sample_usage()
            self._progress()
            return seconds >= limit_seconds

        if not (self._is_warmed_early and self._cache and self._cache.measure_cached_fraction() == 1):
            self._set_cache_state()
        self._barrier.wait_for_all()
        handle_batch(0.0)
        return self._driver.run_warmup_pass(handle_batch)

    def _warm_early(self) -> bool:
        """Warm a small store while other processes load, so that disk and CPU work overlap.

        A job with several workers is warmed later, since they must synchronize around an eviction.
        """
        is_small = self._stored_bytes.sum() <= _MAX_EARLY_WARM_BYTES
        if self._is_cold or self._job.rank.worker_count > 1 or not is_small or not self._cache:
            return False
        try:
            self._set_cache_state()
        except UnsupportedError:
            # Other stores may have evicted it. It is retried alone before its trial.
            return False
        return True

    def _set_cache_state(self) -> None:
        if self._is_cold or self._job.can_evict:
            # How pages entered the cache changes how fast they are read, so a warm store is evicted too.
            self._evict_cache()
        if self._cache and not self._is_cold:
            self._cache.warm(self._progress, may_be_hidden=not self._job.can_evict)

    def _evict_cache(self) -> list[float]:
        """Evict, once all readers have closed. Return the cached fraction if this process owns a cache."""
        self._driver.release_resources()
        cached_before = None
        if self._job.settings.hosts > 1:
            # Hosts may share a machine, so each measures before any evicts.
            cached_before = self._cache.measure_cached_fraction() if self._cache else None
            self._barrier.wait_for_all()
        cached_fractions = [self._cache.evict()] if self._cache else []
        self._barrier.wait_for_all()
        return cached_fractions if cached_before is None else [cached_before]


def _load_sizes(path_or_url: str) -> Array:
    directory, _, name = path_or_url.rpartition("/")
    location = create_location(directory)
    if location.path:
        return np.load(location.path / name, mmap_mode="r")  # type: ignore[no-any-return]
    with location.open(name) as file:
        return np.load(io.BytesIO(file.read()))  # type: ignore[no-any-return]
