"""Detect conditions in a case's trials that make its throughput misleading."""

import math
from statistics import median
from typing import Literal

from formatbench.analysis.ranking import Ranking
from formatbench.results.schema import ReadRecord, Trial

# Above this cached fraction of a store, a shuffled pass does not represent data larger than memory.
COLD_START_CACHED_FRACTION = 0.25
# A higher CPU utilization means that the reader escaped its CPU affinity.
_MAX_SINGLE_CORE_UTILIZATION = 1.15
# A warm read does no I/O, so a lower CPU utilization means that it was descheduled.
_MIN_WARM_UTILIZATION = 0.8
_MAX_RATIO_TO_IO_LIMIT = 1.5
_MAX_WARM_DISK_FRACTION = 0.02
# Below this quality, batches sample noticeably less of the dataset than in a full shuffle.
_MIN_SHUFFLE_QUALITY = 0.9
# Readers that start further apart than this fraction of a pass are not concurrent for all of it.
_MAX_START_SKEW_FRACTION = 0.1

type Caution = Literal[
    "cold start",
    "copied",
    "weak shuffle",
    "few batches",
    "copy first",
    "disturbed",
    "cores",
    "threads",
    "device",
    "skew",
    "retries",
]


def is_cold_start(case: ReadRecord) -> bool:
    if case.access != "shuffled" or case.is_limit:
        return False
    fractions = [trial.cached_share for trial in case.trials if trial.cached_share is not None]
    return bool(fractions) and median(fractions) > COLD_START_CACHED_FRACTION


def benefits_from_cache(case: ReadRecord) -> bool:
    """Return whether the page cache raises the throughput of `case`, although it is not labeled warm."""
    return is_cold_start(case) or case.copy_first


def is_weak_shuffle(case: ReadRecord) -> bool:
    return case.access == "buffered" and _has_low_shuffle_quality(case)


def is_disturbed(case: ReadRecord) -> bool:
    """Return whether warm trials were descheduled, by other processes or by the case's own workers."""
    # A real loader's workers also wait for the loop that takes their batches.
    is_warm_reader = case.through == "reader" and case.cache == "warm"
    return is_warm_reader and _compute_cpu_utilization(case) < _MIN_WARM_UTILIZATION


def find_cases_above_io_limit(ranking: Ranking) -> list[ReadRecord]:
    """Return the warm cases far above the raw I/O limit, which a reader that copies its bytes cannot be."""
    cases = ranking.ranked_cases
    limits = [ranked.rate.high for ranked in cases if ranked.case.is_limit and ranked.case.cache == "warm"]
    max_rate = _MAX_RATIO_TO_IO_LIMIT * max(limits, default=math.inf)
    return [ranked.case for ranked in cases if ranked.rate.low > max_rate]


def detect_cautions(case: ReadRecord, is_oversubscribed: bool = False) -> list[Caution]:
    """Return the cautions that apply to `case`. If `is_oversubscribed`, waiting for a core is expected."""
    trials, is_pinned = case.trials, case.through == "reader"
    uses_multiple_cores = _compute_cpu_utilization(case) > _MAX_SINGLE_CORE_UTILIZATION
    skew = median((t.start_skew_seconds or 0) * t.passes / t.seconds for t in trials)
    conditions: dict[Caution, object] = {
        "cold start": is_cold_start(case),
        "copied": case.copied,
        "weak shuffle": is_weak_shuffle(case),
        "few batches": case.access == "shuffled" and _has_low_shuffle_quality(case),
        "copy first": case.copy_first,
        "disturbed": is_disturbed(case) and not is_oversubscribed,
        "cores": is_pinned and uses_multiple_cores,
        "threads": is_pinned and not uses_multiple_cores and any(trial.threads > 1 for trial in trials),
        "device": case.cache == "warm"
        and any((t.disk_bytes or 0) > _MAX_WARM_DISK_FRACTION * t.bytes for t in trials),
        "skew": skew > _MAX_START_SKEW_FRACTION,
        "retries": count_retries(case),
    }
    return [caution for caution, is_present in conditions.items() if is_present]


def count_retries(case: ReadRecord) -> int | None:
    """Return the retried requests of all trials, or None if the store was local."""
    retries = [trial.traffic.retries for trial in case.trials if trial.traffic]
    return sum(retries) if retries else None


def _has_low_shuffle_quality(case: ReadRecord) -> bool:
    return case.shuffle is not None and case.shuffle.quality < _MIN_SHUFFLE_QUALITY


def _compute_cpu_utilization(case: ReadRecord) -> float:
    return median(_compute_trial_utilization(case, trial) for trial in case.trials)


def _compute_trial_utilization(case: ReadRecord, trial: Trial) -> float:
    """Return CPU time over each worker's own duration, since a worker that finishes early is then idle."""
    if worker_seconds := sum(worker.seconds for worker in trial.workers):
        return sum(worker.cpu_seconds for worker in trial.workers) / worker_seconds
    return trial.cpu_seconds / trial.seconds / (case.workers * case.hosts)
