"""What each worker reads in each pass. With random access that never depends on the format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from formatbench.benchmark.jobs import ReadJob
from formatbench.core.columns import Indices
from formatbench.loading.sampler import Sampler, Scan, expand_ranges, slice_ranges
from formatbench.results.schema import ReadSettings


class PassPlan(NamedTuple):
    ids: Indices
    """The samples that must be delivered, in order."""
    ranges: Sequence[range] = ()
    """The ranges to scan for them, unless they are read by index."""


def create_sampler(settings: ReadSettings, sample_count: int, seed: int, worker_count: int) -> Sampler:
    """Create the sampler of worker 0 of `worker_count`, for a store with random access."""
    return Sampler(
        sample_count=sample_count,
        batch_size=settings.batch_size,
        shuffle=settings.access != "sequential",
        buffer=settings.buffer_samples,
        seed=seed,
        world_size=worker_count,
    )


class ReadOrder:
    """Divides an epoch into passes. `streamed_parts` are those of a store without random access."""

    def __init__(self, job: ReadJob, sample_count: int, streamed_parts: Sequence[range] | None) -> None:
        self._job, self._parts = job, streamed_parts or ()
        sampler = create_sampler(job.settings, sample_count, job.seed, job.rank.worker_count)
        self.sampler = replace(sampler, rank=job.rank.worker, random_access=not streamed_parts)

    def iter_pass_plans(self) -> Iterator[PassPlan]:
        job, sampler = self._job, self.sampler
        if not sampler.is_indexed:
            return repeat(self._plan_scan())
        order = replace(sampler, rank=0, world_size=1).plan_epoch(job.round)
        assert not isinstance(order, Scan)
        shard_indices = np.arange(job.pass_samples)[sampler.get_rank_slice(job.pass_samples)]
        if job.settings.cache == "warm":
            return repeat(PassPlan(order[shard_indices]))
        # Other passes advance through the order, so that no drive or server has just seen their blocks.
        return (PassPlan(order[(shard_indices + start) % len(order)]) for start in count(0, job.pass_samples))

    def list_epoch_batches(self) -> list[Indices]:
        """Return the batches of a whole epoch, one from each worker in turn."""
        return self.sampler.interleave_ranks(self._job.round, self._parts)

    def _plan_scan(self) -> PassPlan:
        """Return the start of this worker's scan, up to its quota of the pass."""
        job, sampler, shards = self._job, self.sampler, []
        for rank in range(sampler.world_size):
            scan = replace(sampler, rank=rank).plan_epoch(job.round, self._parts)
            assert isinstance(scan, Scan)
            shards.append(scan.ranges)
        sizes = [sum(map(len, shard)) for shard in shards]
        quota = compute_quotas(sizes, job.pass_samples, sampler.batch_size)[sampler.rank]
        ranges = slice_ranges(shards[sampler.rank], slice(0, quota))
        batches = sampler.group_indices(expand_ranges(ranges), job.round)
        ids = np.concatenate([np.empty(0, np.int64), *batches])
        # A part without random access is opened whole, and abandoned once the quota is reached.
        return PassPlan(ids, ranges if sampler.random_access else shards[sampler.rank][: len(ranges)])


def compute_quotas(shard_sizes: Sequence[int], sample_count: int, batch_size: int) -> list[int]:
    """Split a pass in proportion to the workers' `shard_sizes`, in whole batches where possible.

    A worker that a format leaves idle for an epoch is therefore equally idle in a pass.
    """
    if sample_count >= sum(shard_sizes):
        return list(shard_sizes)
    assigned = [0] * len(shard_sizes)
    active_workers = [worker for worker, size in enumerate(shard_sizes) if size]
    while remaining := sample_count - sum(assigned):
        worker = min(active_workers, key=lambda index: assigned[index] / shard_sizes[index])
        assigned[worker] += min(batch_size, remaining, shard_sizes[worker] - assigned[worker])
    return assigned
