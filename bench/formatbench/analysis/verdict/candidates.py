"""The stores that a verdict selects from, each under the workload that is closest to training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from formatbench.analysis.cautions import benefits_from_cache, is_disturbed, is_weak_shuffle
from formatbench.analysis.ranking import estimate_speedup, estimate_throughput, is_gain, list_measured_cases
from formatbench.analysis.scaling import (
    ScalingCurve,
    WorkerEstimate,
    build_scaling_curves,
    count_cores_per_host,
    estimate_required_workers,
    is_oversubscribed,
)
from formatbench.analysis.statistics.estimates import Estimate
from formatbench.analysis.verdict.criteria import LOSSLESS, Metrics
from formatbench.core.schema import FORMS
from formatbench.results.schema import DatasetRecord, Goal, ReadRecord, Result, StoreRecord, Through
from formatbench.results.search import Finalist, Projection, Search
from formatbench.type_hints import get_type_arguments

# The system and the training process need the rest, so the page cache never gets all of the memory.
CACHEABLE_FRACTION = 0.8

# Any loader predicts training throughput better than a reader alone.
_THROUGH = sorted(get_type_arguments(Through), key=lambda through: through == "reader")
_ACCESSES = ("shuffled", "buffered", "sequential")
_DELIVERIES = ("tensor", "pixels", "stored")


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate(Metrics):
    """A measured store that `run` or `tune` may select, or the unconverted source."""

    name: str
    case: ReadRecord
    store_record: StoreRecord | None
    """None for the source."""
    full_bytes: int
    """Of the whole dataset. 0 if unknown."""
    fits_in_memory: bool
    """Whether the whole dataset stays in the page cache."""
    is_remote: bool = False
    failed: bool = False
    """Under some other workload."""
    is_disturbed: bool = False
    """Other work shared its cores, so its throughput is too low."""
    worker_estimate: WorkerEstimate | None = None
    """None without a target throughput, or if the case was not timed end to end."""
    exceeds_cores: bool = False
    baseline: Candidate | None = None
    """The source, timed in the same rounds."""
    finalist: Finalist | None = None
    """The plan, if `tune` proposed it."""
    projection: Projection | None = None

    @property
    def store(self) -> StoreRecord:
        assert self.store_record is not None
        return self.store_record

    @cached_property
    def rate(self) -> Estimate:
        return estimate_throughput(self.case)

    @cached_property
    def gain(self) -> Estimate | None:
        """Its throughput over that of `baseline`, paired by round."""
        return estimate_speedup(self.case, self.baseline.case) if self.baseline else None

    @property
    def is_lossless(self) -> bool:
        return bool(self.fidelity and self.fidelity.identical)

    @property
    def reported_case(self) -> ReadRecord:
        """The case that a verdict reports. With a target throughput, the one that met it or came closest."""
        return self.worker_estimate.best.case if self.worker_estimate else self.case

    @property
    def delivers_tensors(self) -> bool:
        return "tensor" in (self.case.deliver, self.store.form)

    @property
    def is_cache_inflated(self) -> bool:
        """Whether its throughput benefits from a cache that the full dataset would not fit in."""
        return not self.fits_in_memory and benefits_from_cache(self.case)

    @property
    def meets_target(self) -> bool:
        """Whether the low end of a measured throughput's interval meets the target throughput."""
        return bool(self.worker_estimate and self.worker_estimate.basis == "measured")

    @property
    def can_meet_target(self) -> bool:
        """Whether it meets the target throughput, or is projected to with more workers."""
        return bool(self.worker_estimate and self.worker_estimate.workers)

    @property
    def cannot_meet_target(self) -> bool:
        """Whether more workers cannot meet the target.

        Cache-inflated and disturbed cases are inconclusive.
        """
        basis = self.worker_estimate.basis if self.worker_estimate else None
        return basis in ("past the limit", "stalled") and not self.is_disturbed


def get_host_memory_bytes(result: Result) -> int:
    """Return the memory of the smallest host, since every host eventually reads every sample."""
    return min((host.memory_bytes for host in result.hosts), default=result.machine.memory_bytes)


def get_effective_bytes(dataset: DatasetRecord, store: StoreRecord) -> int:
    """Return the size of `store`. Block padding counts only with a file per sample, where it scales."""
    return max(store.bytes, store.allocated_bytes) if store.files >= dataset.samples else store.bytes


def project_store_size(result: Result, dataset: DatasetRecord, store: StoreRecord) -> tuple[int, bool]:
    """Return the bytes of the full source in this format, and whether they fit in the page cache."""
    size_bytes = get_effective_bytes(dataset, store)
    full_bytes = round(size_bytes * max(dataset.population or 0, dataset.samples) / dataset.samples)
    return full_bytes, full_bytes <= CACHEABLE_FRACTION * get_host_memory_bytes(result)


def is_end_to_end(case: ReadRecord) -> bool:
    """Return whether `case` was timed where batches are received.

    A reader's throughput only ranks formats.
    """
    return case.through != "reader"


def get_target_throughput(result: Result, goal: Goal, case: ReadRecord) -> float | None:
    """Return `goal.need` or, with a step time, the throughput of one batch a step on each host."""
    step_seconds = result.request.step_seconds
    return goal.need or (case.hosts * case.batch_size / step_seconds if step_seconds else None)


def estimate_workers(
    result: Result, dataset: DatasetRecord, curve: ScalingCurve, target_throughput: float, hosts: int
) -> WorkerEstimate:
    """Return the workers that the full source requires. Tables and charts share this, so that they agree."""
    store = next(store for store in result.stores if store.id == curve.case.store)
    _, fits_in_memory = project_store_size(result, dataset, store)
    return estimate_required_workers(curve, target_throughput, hosts, fits_in_memory)


def build_candidates(result: Result, dataset: DatasetRecord, goal: Goal) -> list[Candidate]:
    """Return a candidate for each measured store of `dataset`, with the workers that `goal` requires."""
    curves = build_scaling_curves(result, dataset.name)
    curve_by_case = {id(point.case): curve for curve in curves for point in curve.points}
    failed_stores = {read.store for read in result.reads if read.status == "failed"}

    def add_worker_estimate(candidate: Candidate) -> Candidate:
        case, curve = candidate.case, curve_by_case[id(candidate.case)]
        if not (is_end_to_end(case) and (target := get_target_throughput(result, goal, case))):
            return candidate
        if case.is_baseline:
            curve = replace(curve, points=[point for point in curve.points if point.case is case])
        estimate = estimate_required_workers(curve, target, case.hosts, candidate.fits_in_memory)
        exceeds_cores = (estimate.workers or 0) > count_cores_per_host(result, case.hosts)
        return replace(candidate, worker_estimate=estimate, exceeds_cores=exceeds_cores)

    def complete_candidate(candidate: Candidate) -> Candidate:
        source_case = find_baseline_case(result, candidate.case)
        return replace(
            add_worker_estimate(candidate),
            is_remote=bool(result.machine.remote),
            failed=candidate.case.store in failed_stores,
            is_disturbed=_is_disturbed(result, candidate.case),
            baseline=add_worker_estimate(_build_source(source_case, result.search)) if source_case else None,
        )

    candidates = _build_plans(result, result.search) if result.search else _build_stores(result, dataset)
    return list(map(complete_candidate, candidates))


def find_baseline_case(result: Result, case: ReadRecord) -> ReadRecord | None:
    """Return the baseline of `case`: that of its workload, or the only one of a search."""
    return next((other for other in list_source_cases(result, case) if not other.is_peer), None)


def list_source_cases(result: Result, case: ReadRecord) -> list[ReadRecord]:
    """Return the cases of the baseline and the peers that `case` is compared with."""
    baselines = (other for other in list_measured_cases(result, case.dataset) if other.is_baseline)
    return [other for other in baselines if result.search or other.workload == case.workload]


def _build_stores(result: Result, dataset: DatasetRecord) -> Iterator[Candidate]:
    """Yield each store of a run, under the measured workload that is nearest to training."""
    closest_cases = _find_closest_to_training(result, dataset)
    for store in result.stores:
        if not (cases := [case for case in closest_cases if case.store == store.id]):
            continue
        full_bytes, fits_in_memory = project_store_size(result, dataset, store)
        cache = "warm" if fits_in_memory else "cold"
        case = _select_access_case([case for case in cases if case.cache == cache] or cases)
        yield Candidate(
            name=store.format,
            case=case,
            store_record=store,
            throughput=estimate_throughput(case).value,
            size_bytes=get_effective_bytes(dataset, store),
            full_bytes=full_bytes,
            max_full_bytes=full_bytes,
            fits_in_memory=fits_in_memory,
            convert_seconds=median(store.write_seconds),
            fidelity=None if store.lossy else LOSSLESS,
        )


def _build_plans(result: Result, search: Search) -> Iterator[Candidate]:
    """Yield each finalist of `search` that has trials."""
    dataset, stores = result.datasets[0], {store.id: store for store in result.stores}
    cases = {case.store: case for case in list_measured_cases(result, dataset.name)}
    for finalist in search.finalists:
        if case := cases.get(finalist.store):
            store, projection, images = stores[finalist.store], finalist.projection, finalist.plan.images
            yield Candidate(
                name=finalist.name,
                case=case,
                store_record=store,
                throughput=estimate_throughput(case).value,
                size_bytes=store.bytes,
                full_bytes=projection.size_bytes,
                max_full_bytes=projection.size_high_bytes,
                fits_in_memory=projection.fits_in_memory,
                convert_seconds=projection.convert_seconds,
                fidelity=store.fidelity,
                keeps_images=images.form == dataset.form
                and not (images.resizes or images.codec or images.restarts),
                finalist=finalist,
                projection=projection,
            )


def _build_source(case: ReadRecord, search: Search | None) -> Candidate:
    """Return the unconverted source, as timed by `case`. Only a `search` measures its size."""
    projection = search.source if search else None
    return Candidate(
        name=case.format,
        case=case,
        store_record=None,
        throughput=estimate_throughput(case).value,
        size_bytes=search.source_bytes if search else math.inf,
        full_bytes=projection.size_bytes if projection else 0,
        max_full_bytes=projection.size_high_bytes if projection else math.inf,
        fits_in_memory=projection.fits_in_memory if projection else case.cache != "cold",
        convert_seconds=0.0,
        fidelity=LOSSLESS,
        keeps_images=True,
        projection=projection,
    )


def _is_disturbed(result: Result, case: ReadRecord) -> bool:
    """Return whether `case` was descheduled. Only readers show that, so a loader uses its store's cases."""
    cases = list_measured_cases(result, case.dataset)
    evidence = [other for other in cases if other.store == case.store] if is_end_to_end(case) else [case]
    return any(is_disturbed(other) and not is_oversubscribed(result, other.workload) for other in evidence)


def _find_closest_to_training(result: Result, dataset: DatasetRecord) -> list[ReadRecord]:
    """Return the candidate cases. They differ only in store, cache and, for a remote store, access."""
    forms = (dataset.form, *FORMS)
    cases = [case for case in list_measured_cases(result, dataset.name) if case.has_store]
    specs = [case.spec for case in sorted(cases, key=lambda case: bool(case.lossy))]
    max_hosts = max((case.hosts for case in cases), default=1)

    def get_distance(case: ReadRecord) -> tuple[int, ...]:
        has_excess_workers = is_oversubscribed(result, case.workload)
        return (
            # Only readers run on several hosts, and one host's loader cannot stand for them all.
            _THROUGH.index(case.through if case.hosts == max_hosts else "reader"),
            0 if _can_replace_shuffled(result, dataset, case) else _ACCESSES.index(case.access),
            _DELIVERIES.index(case.deliver),
            forms.index(case.spec.form) if case.deliver == "stored" else 0,
            specs.index(case.spec) if case.deliver == "stored" else 0,
            -case.hosts,
            has_excess_workers,
            case.workers if has_excess_workers else -case.workers,
        )

    min_distance = min(map(get_distance, cases), default=None)
    return [case for case in cases if get_distance(case) == min_distance]


def _can_replace_shuffled(result: Result, dataset: DatasetRecord, case: ReadRecord) -> bool:
    """Whether a remote store's buffered case may compete with shuffled ones.

    The same buffer mixes a larger dataset less well, so a shuffle's quality on a subset does not count.
    """
    is_full_dataset = (dataset.population or 0) <= dataset.samples
    is_well_shuffled = case.access == "buffered" and case.shuffle is not None and not is_weak_shuffle(case)
    return bool(result.machine.remote) and is_full_dataset and is_well_shuffled


def _select_access_case(cases: list[ReadRecord]) -> ReadRecord:
    """Return a store's shuffled case, unless its buffered case is significantly faster."""
    first, *others = sorted(cases, key=lambda case: _ACCESSES.index(case.access))
    streaming_cases = (case for case in others if case.access != first.access)
    return next((case for case in streaming_cases if is_gain(estimate_speedup(case, first))), first)
