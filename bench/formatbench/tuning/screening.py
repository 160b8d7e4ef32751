"""Preliminary timings of cached stores: a run's driver, without the cost of starting a process."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import numpy as np

from formatbench.benchmark.drivers.loader import LoaderDriver
from formatbench.benchmark.jobs import ReadJob, StoreReference
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.results.schema import ReadSettings, Settings
from formatbench.stores.checksums import compute_sample_checksums
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.store import Store


def _guard_with_checksums(store: Store) -> GuardedStore:
    """Return `store`, verified on read as a converted store is. The checksums exist only in memory."""
    guarded, schema, format = GuardedStore.from_store(store), store.schema, store.format
    if format.has_record_checksums():
        return guarded
    checksums = [compute_sample_checksums(batch, schema, format) for batch in store.iter_batches()]
    return replace(guarded, sample_checksums=np.concatenate(checksums))


def time_in_process(cases: Sequence[tuple[Store, ReadSettings]], settings: Settings) -> list[float]:
    """Return the throughput of each of `cases`: the median of `settings.rounds` interleaved passes."""
    with ExitStack() as stack:
        drivers = []
        for store, read_settings in cases:
            job = ReadJob(
                store=StoreReference(str(store.location), "", {}),
                settings=read_settings,
                pass_samples=0,
                seed=settings.seed,
                round=0,
                seconds=settings.trial_seconds,
                pass_seconds=settings.trial_seconds,
                sizes_path="",
            )
            guarded = _guard_with_checksums(store)
            drivers.append(driver := LoaderDriver(guarded, job, Barrier(job.rank), np.empty(0, np.int64)))
            stack.callback(driver.release_resources)
            driver.run_warmup_pass(lambda seconds: False)
        rounds = [[driver.run_timed_pass(None) for driver in drivers] for _ in range(settings.rounds)]
    # As in a trial, a pass is charged for its fraction of one opening of the store.
    return [
        median(
            1 / (timing.read_cost.seconds / len(timing.ids) + timing.open_cost.seconds / store.schema.samples)
            for timing in passes
        )
        for (store, _), passes in zip(cases, zip(*rounds, strict=True), strict=True)
    ]
