"""The selection rule of `run` and `tune`. docs/verdict.md describes its steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from formatbench.analysis.ranking import MAX_TIE_RATIO, RankedCase, estimate_speedup, is_gain, rank_cases
from formatbench.analysis.verdict.candidates import Candidate
from formatbench.analysis.verdict.criteria import (
    SPEED_OBJECTIVES,
    Constraints,
    Objective,
    get_sort_key,
    score_fidelity,
)

# Sizes within this ratio count as equal: a container's overhead should not outweigh a measured throughput.
MAX_EQUAL_SIZE_RATIO = 1.02
# Leaders with at least this fraction of the highest throughput count as equally fast.
MIN_EQUAL_SPEED_RATIO = 0.94
# With too few rounds for an interval, only a ratio beyond this counts as a difference.
_PRELIMINARY_GAIN = 1.25


@dataclass(frozen=True)
class Selection:
    """The outcome of `select_candidate`, with the intermediate sets that explain it."""

    pool: list[Candidate]
    objective: Objective
    """The objective that was applied. It is one of speed if no candidate met the target throughput."""
    ranked_cases: dict[Candidate, RankedCase]
    """The candidates that satisfy the constraints, fastest first."""
    finalists: list[Candidate]
    """Those that the objective was applied to."""
    is_narrowed_by_target: bool
    """Whether the target throughput changed the finalists."""
    choice: Candidate
    """The best store. If none is eligible, the fastest, and `keeps_source` is true."""
    keeps_source: bool = False

    @property
    def selected(self) -> Candidate:
        return self.choice.baseline if self.keeps_source and self.choice.baseline else self.choice

    @property
    def eligible(self) -> list[Candidate]:
        return list(self.ranked_cases)

    @property
    def is_preliminary(self) -> bool:
        """Whether there were too few rounds to rank the candidates."""
        return any(ranked.outcome == "unranked" for ranked in self.ranked_cases.values())

    @property
    def leader(self) -> Candidate:
        return self.eligible[0]

    @property
    def leaders(self) -> list[Candidate]:
        return _find_leaders(self.ranked_cases)

    def get_lead_over(self, candidate: Candidate) -> float:
        """Return the leader's throughput over that of the eligible `candidate`, paired by round."""
        return 1 / _get_speed_ratio(self.ranked_cases[candidate])

    def filter_by_outcome(self, outcome: str) -> list[Candidate]:
        """Return the eligible candidates, other than the leader, that have `outcome`."""
        return [other for other in self.eligible[1:] if self.ranked_cases[other].outcome == outcome]


def select_candidate(
    candidates: list[Candidate], constraints: Constraints, objective: Objective, ranking_count: int = 1
) -> Selection | None:
    """Select the best of `candidates` under `objective`, or its baseline if converting gains nothing.

    `ranking_count` is the number of rankings that share the run's error rate. Returns None if nothing
    satisfies `constraints`.
    """
    if not (eligible := _filter_eligible(candidates, constraints)):
        usable = (candidate for candidate in candidates if not candidate.failed)
        fastest = max(usable, key=lambda candidate: candidate.throughput, default=None)
        if fastest and fastest.baseline and constraints.allows(fastest.baseline):
            return Selection(candidates, objective, {}, [], False, fastest, keeps_source=True)
        return None
    ranked = rank_candidates(candidates, eligible, ranking_count)
    sufficient = list(ranked)
    if constraints.target_throughput and any(candidate.worker_estimate for candidate in ranked):
        sufficient = [candidate for candidate in ranked if _may_meet_target(candidate, constraints)]
    if not sufficient:
        sufficient = [candidate for candidate in ranked if candidate.can_meet_target] or list(ranked)
        objective = objective if objective in SPEED_OBJECTIVES else "speed"
    contenders = _find_leaders(ranked) if objective in SPEED_OBJECTIVES else list(ranked)
    finalists = [candidate for candidate in contenders if candidate in sufficient] or sufficient
    choice = _apply_objective({candidate: ranked[candidate] for candidate in finalists}, objective)
    selection = Selection(candidates, objective, ranked, finalists, finalists != contenders, choice)
    return replace(selection, keeps_source=_should_keep_source(selection, constraints))


def rank_candidates(
    candidates: Sequence[Candidate], entrants: Sequence[Candidate], ranking_count: int
) -> dict[Candidate, RankedCase]:
    """Rank `entrants`, fastest first. All `candidates` contribute to the estimate of the noise."""
    by_store = {candidate.case.store: candidate for candidate in entrants}
    cases = rank_cases([candidate.case for candidate in candidates], False, ranking_count, by_store)
    cases = [ranked for ranked in cases if ranked.case.store in by_store]
    if cases[0].outcome == "unranked":
        cases.sort(key=lambda ranked: -ranked.rate.value)
        cases = [replace(ranked, ratio=estimate_speedup(ranked.case, cases[0].case)) for ranked in cases]
    return {by_store[ranked.case.store]: ranked for ranked in cases}


def find_smallest(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the `candidates` whose size is within `MAX_EQUAL_SIZE_RATIO` of the smallest."""
    min_bytes = min(candidate.size_bytes for candidate in candidates)
    return [candidate for candidate in candidates if candidate.size_bytes <= MAX_EQUAL_SIZE_RATIO * min_bytes]


def is_faster_than_source(candidate: Candidate) -> bool:
    """Return whether the whole interval of `candidate.gain`, or else its range, shows a gain."""
    gain = candidate.gain
    return is_gain(gain) or (gain is not None and gain.low > _PRELIMINARY_GAIN)


def _filter_eligible(candidates: list[Candidate], constraints: Constraints) -> list[Candidate]:
    """Apply `constraints`. An unmeasured loss or an inflated throughput is accepted only as a fallback."""
    allowed = [candidate for candidate in filter(constraints.allows, candidates) if not candidate.failed]
    verified = [candidate for candidate in allowed if candidate.fidelity]
    if all(candidate.cannot_meet_target for candidate in verified):
        verified = [candidate for candidate in allowed if candidate.can_meet_target] or verified
    usable = verified or allowed
    return [candidate for candidate in usable if not candidate.is_cache_inflated] or usable


def _may_meet_target(candidate: Candidate, constraints: Constraints) -> bool:
    """Return whether `candidate` meets the target throughput, or does in trials that the cache inflated."""
    target = constraints.target_throughput or math.inf
    return candidate.meets_target or (candidate.is_cache_inflated and candidate.rate.low >= target)


def _get_speed_ratio(ranked: RankedCase) -> float:
    return ranked.ratio.value if ranked.ratio else 1.0


def _find_leaders(ranked: dict[Candidate, RankedCase]) -> list[Candidate]:
    """Return the candidates in `ranked` that were not shown to be slower than the first."""
    return [
        candidate
        for candidate, case in ranked.items()
        if case.outcome != "slower"
        and (case.outcome != "unranked" or _get_speed_ratio(case) * _PRELIMINARY_GAIN >= 1)
    ]


def _apply_objective(finalists: dict[Candidate, RankedCase], objective: Objective) -> Candidate:
    """Return the best of `finalists`, which are ordered fastest first, under `objective`."""
    match objective:
        case "speed":
            return next(iter(finalists))
        case "size" | "speed then size":
            return find_smallest(list(finalists))[0]
        case "speed then fidelity":
            return _break_tie_by_fidelity({c: _get_speed_ratio(case) for c, case in finalists.items()})
        case _:
            return min(finalists, key=lambda entry: (get_sort_key(entry, objective), entry.case.workers))


def _break_tie_by_fidelity(speed_ratios: dict[Candidate, float]) -> Candidate:
    """Of the equally fast candidates in `speed_ratios`, return the first by a key that has no noise."""

    def get_key(candidate: Candidate) -> tuple[float, ...]:
        case = candidate.case
        is_unusual = case.access != "shuffled", case.format.partition(":")[0] != "raw"
        return -score_fidelity(candidate.fidelity), *is_unusual, case.workers, candidate.size_bytes

    min_ratio = max(speed_ratios.values()) / _PRELIMINARY_GAIN
    close = [candidate for candidate, ratio in speed_ratios.items() if ratio >= min_ratio]
    close = [entry for entry in close if not any(_may_be_slower(entry, other) for other in close)]
    # Each way to store and decode the images is represented by its first candidate by key.
    by_images = {(c.case.spec, c.case.loader): c for c in sorted(close, key=get_key, reverse=True)}
    min_ratio = MIN_EQUAL_SPEED_RATIO * max(speed_ratios[candidate] for candidate in by_images.values())
    return min((entry for entry in by_images.values() if speed_ratios[entry] >= min_ratio), key=get_key)


def _may_be_slower(candidate: Candidate, other: Candidate) -> bool:
    """Return whether `candidate` is a higher quality of `other`, and was not shown to tie with it."""
    spec, other_spec = candidate.case.spec, other.case.spec
    is_same_size = spec.to_pixel_spec() == other_spec.to_pixel_spec()
    is_variant = is_same_size and spec.codec and spec.codec == other_spec.codec
    if not is_variant or score_fidelity(candidate.fidelity) <= score_fidelity(other.fidelity):
        return False
    ratio = estimate_speedup(candidate.case, other.case)
    return ratio is None or not ratio.is_interval or ratio.low < 1 / MAX_TIE_RATIO


def _should_keep_source(selection: Selection, constraints: Constraints) -> bool:
    """Return whether the source satisfies `constraints`, and no store improves on it under the objective."""
    choice, source = selection.choice, selection.choice.baseline
    if not (source and choice.gain and constraints.allows(source)) or choice.is_remote:
        return False
    if _may_meet_target(choice, constraints) and not source.meets_target:
        return False
    match selection.objective:
        case "fidelity":
            return True
        case "size":
            is_smallest = choice.keeps_images or source.size_bytes <= choice.size_bytes
            return is_smallest and math.isfinite(source.size_bytes)
        case "write":
            return False
        case _:
            return not any(map(is_faster_than_source, selection.eligible))
