"""How throughput scales with workers and hosts, and how many workers a target throughput requires."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Literal

from formatbench.analysis.cautions import benefits_from_cache, is_cold_start
from formatbench.analysis.ranking import estimate_speedup, estimate_throughput, list_measured_cases
from formatbench.analysis.statistics.estimates import Estimate
from formatbench.results.schema import ReadRecord, Result, Workload

# If the last workers each added less than this fraction of the mean per worker, scaling has stalled.
_MIN_MARGINAL_EFFICIENCY = 0.25

type Basis = Literal["measured", "projected", "past the limit", "stalled", "cold start", "copy first"]


@dataclass(frozen=True)
class ScalingPoint:
    case: ReadRecord
    rate: Estimate
    """Samples a second, over all workers and hosts."""
    efficiency: Estimate | None
    """Each reader's rate over that at the curve's first point, paired by round. None at that point."""
    is_oversubscribed: bool
    """There were more workers than cores."""

    @property
    def reader_count(self) -> int:
        return self.case.workers * self.case.hosts


@dataclass(frozen=True)
class ScalingCurve:
    """One store, plain read or baseline, under one access, cache, delivery and driver."""

    points: list[ScalingPoint]
    """The fewest readers first."""
    limits: dict[int, float]
    """For each number of hosts, the best rate of a plain read of the same bytes."""

    @property
    def case(self) -> ReadRecord:
        return self.points[0].case


@dataclass(frozen=True)
class WorkerEstimate:
    """The number of workers that a target throughput requires."""

    basis: Basis
    workers: int | None
    """On each host. None unless the basis is `measured` or `projected`."""
    best: ScalingPoint
    """The point that reached the rate or, if none did, the fastest."""
    limit: float | None = None
    worker_range: tuple[int, int] | None = None
    """The minimum and maximum of a projection, given this run's noise and scaling."""
    assumes_scaling: bool = False
    """The run has only one count of workers to project from."""


def count_cores_per_host(result: Result, host_count: int) -> float:
    """Return the cores of each of the first `host_count` hosts. Hosts on one machine share its cores."""
    if not (used_hosts := result.hosts[:host_count]):
        return result.machine.cores
    hosts_per_machine = Counter(host.machine for host in used_hosts)
    return min(host.cores / hosts_per_machine[host.machine] for host in used_hosts)


def is_oversubscribed(result: Result, workload: Workload) -> bool:
    return workload.workers > count_cores_per_host(result, workload.hosts)


def is_single_machine(result: Result) -> bool:
    return len(result.hosts) > 1 and len({host.machine for host in result.hosts}) == 1


def find_slowest_host(case: ReadRecord) -> tuple[int, float] | None:
    """Return the slowest host's index in `Result.hosts` and its median throughput."""
    rates: dict[int, list[float]] = {}
    for trial in case.trials:
        for host in {worker.host for worker in trial.workers}:
            host_values = [worker for worker in trial.workers if worker.host == host]
            if seconds := max(worker.seconds for worker in host_values):
                rates.setdefault(host, []).append(sum(worker.samples for worker in host_values) / seconds)
    medians = ((host, median(host_rates)) for host, host_rates in sorted(rates.items()))
    return min(medians, key=lambda pair: pair[1], default=None)


def build_scaling_curves(result: Result, dataset: str) -> list[ScalingCurve]:
    """Group the dataset's cases into curves, those of one point and of plain reads included."""
    cases = list_measured_cases(result, dataset)
    groups: dict[tuple[str, ...], list[ReadRecord]] = {}
    for case in cases:
        groups.setdefault((case.store, case.access, case.cache, case.deliver, case.through), []).append(case)
    return [_build_curve(result, group, cases) for group in groups.values()]


def estimate_required_workers(
    curve: ScalingCurve, target_throughput: float, hosts: int, fits_in_memory: bool
) -> WorkerEstimate:
    """Return the fewest measured workers whose lower bound meets `target_throughput`, or else a projection.

    Unless the full dataset `fits_in_memory`, cases that benefit from the cache are not evidence.
    """
    points = [point for point in curve.points if point.case.hosts == hosts]
    trusted = [point for point in points if fits_in_memory or not benefits_from_cache(point.case)]
    if sufficient_point := next((point for point in trusted if point.rate.low >= target_throughput), None):
        return WorkerEstimate("measured", sufficient_point.case.workers, sufficient_point)
    best, limit = max(points, key=lambda point: point.rate.value), curve.limits.get(hosts)
    if any(is_cold_start(point.case) for point in points):
        return WorkerEstimate("cold start", None, best)
    if not trusted:
        return WorkerEstimate("copy first", None, best)
    # A loader with more reads in flight may pass a plain read, which is then no limit.
    if limit is not None and best.rate.value <= limit < target_throughput:
        return WorkerEstimate("past the limit", None, best, limit)
    # Oversubscribed points do not predict the throughput with one core for each worker.
    *earlier_points, last = [point for point in points if not point.is_oversubscribed] or points[:1]
    marginal_rate = rate_per_worker = last.rate.value / last.case.workers
    if earlier_points and (growth := estimate_speedup(last.case, earlier_points[-1].case)):
        added_workers = last.case.workers - earlier_points[-1].case.workers
        marginal_rate = min(rate_per_worker, last.rate.value * (1 - 1 / growth.value) / added_workers)
    if marginal_rate < _MIN_MARGINAL_EFFICIENCY * rate_per_worker:
        return WorkerEstimate("stalled", None, best, limit)

    def project_worker_count(rate: float, rate_per_added_worker: float) -> int:
        gain = rate_per_added_worker * rate / last.rate.value
        return last.case.workers + max(1, math.ceil((target_throughput - rate) / gain))

    min_workers = project_worker_count(last.rate.high, rate_per_worker)
    max_workers = project_worker_count(last.rate.low, marginal_rate)
    workers = project_worker_count(last.rate.value, marginal_rate)
    return WorkerEstimate("projected", workers, best, limit, (min_workers, max_workers), not earlier_points)


def _build_curve(result: Result, group: list[ReadRecord], cases: list[ReadRecord]) -> ScalingCurve:
    first, *rest = sorted(group, key=lambda case: (case.workers * case.hosts, case.hosts))
    points = []
    for case in (first, *rest):
        efficiency = None if case is first else _compute_efficiency(case, first)
        shares_cores = is_oversubscribed(result, case.workload)
        points.append(ScalingPoint(case, estimate_throughput(case), efficiency, shares_cores))
    limits: dict[int, float] = {}
    read_key = (first.spec, first.access, first.cache)
    for case in cases:
        if case.is_limit and (case.spec, case.access, case.cache) == read_key:
            limits[case.hosts] = max(limits.get(case.hosts, 0), estimate_throughput(case).value)
    return ScalingCurve(points, limits)


def _compute_efficiency(case: ReadRecord, base: ReadRecord) -> Estimate | None:
    growth = estimate_speedup(case, base)
    return growth.multiply_by(base.workers * base.hosts / (case.workers * case.hosts)) if growth else None
