"""Rank the cases of each workload, and detect ties."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from formatbench.analysis.statistics.estimates import (
    MIN_ROUNDS,
    Estimate,
    estimate_median,
    estimate_paired_ratio,
    find_best_row,
)
from formatbench.analysis.statistics.significance import find_significant_pairs
from formatbench.core.columns import Array
from formatbench.core.schema import FORMS
from formatbench.images.spec import ImageSpec
from formatbench.results.schema import ReadRecord, Result, Workload
from formatbench.results.verdict import RankOutcome

# A case is faster if its ratio's whole interval is above the first, and ties if within the second.
MIN_SPEEDUP = 1.05
MAX_TIE_RATIO = 1.10

type Outcome = RankOutcome | Literal["limit", "baseline", "set aside"]


@dataclass(frozen=True)
class RankedCase:
    case: ReadRecord
    rate: Estimate
    """Samples a second."""
    outcome: Outcome
    ratio: Estimate | None = None
    """To the leader, paired by round. None where nothing is ranked."""
    is_leader: bool = False
    is_selected: bool = False
    """Whether the verdict selected this case."""

    @property
    def amplification(self) -> float | None:
        """Bytes fetched from the device for each byte of the samples as stored. Only a cold case has one."""
        trials = self.case.trials
        ratios = [t.fetched_bytes / t.stored_bytes for t in trials if t.disk_bytes and t.stored_bytes]
        return median(ratios) if ratios and self.case.cache == "cold" else None

    @property
    def sort_ratio(self) -> float:
        """The sort key of tables and charts: the ratio to the leader, capped at 1 unless excluded."""
        ratio = self.ratio.value if self.ratio else 1.0
        return ratio if self.outcome == "set aside" else min(ratio, 1.0)

    @property
    def max_possible_gap(self) -> float:
        """The largest relative difference from the leader, in either direction, within the interval."""
        return max(self.ratio.high, 1 / self.ratio.low) - 1 if self.ratio else 0.0


@dataclass(frozen=True)
class Ranking:
    """Cases that did the same work: all of a workload or, for `stored`, those of one image spec."""

    spec: ImageSpec | None
    ranked_cases: list[RankedCase]
    """Fastest first, by the ratios paired by round. The baseline and the plain reads come last."""


def list_measured_cases(result: Result, dataset: str) -> list[ReadRecord]:
    """Return the cases of `dataset` that have trials, except failed cases and those of failed stores."""
    verified = {store.id for store in result.stores if store.verified and store.status == "ok"}
    cases = (case for case in result.reads if case.dataset == dataset and case.status == "ok")
    return [case for case in cases if case.trials and (not case.has_store or case.store in verified)]


def rank_workloads(
    result: Result, dataset: str, is_excluded: Callable[[ReadRecord], bool] = lambda case: False
) -> dict[Workload, list[Ranking]]:
    """Rank each measured workload of `dataset`. A case for which `is_excluded` gets a ratio but no rank."""
    source_form = next(record.form for record in result.datasets if record.name == dataset)
    forms, quick, ranking_count = [None, source_form, *FORMS], result.settings.quick, count_rankings(result)

    def build_ranking(spec: ImageSpec | None, cases: list[ReadRecord]) -> Ranking:
        store_ids = {case.store for case in cases if case.has_store and not is_excluded(case)}
        return Ranking(spec, rank_cases(cases, quick, ranking_count, store_ids or None))

    def get_form_index(spec: ImageSpec | None) -> int:
        return forms.index(spec.form if spec else None)

    return {
        workload: [build_ranking(spec, specs[spec]) for spec in sorted(specs, key=get_form_index)]
        for workload, specs in _group_cases(result, dataset).items()
    }


def list_ranked_cases(result: Result, dataset: str) -> list[RankedCase]:
    """Return every measured case of `dataset`, ordered by workload and rank."""
    rankings = (ranking for group in rank_workloads(result, dataset).values() for ranking in group)
    return [ranked_case for ranking in rankings for ranked_case in ranking.ranked_cases]


def count_rankings(result: Result) -> int:
    """Return the number of rankings in `result`, which share the familywise error rate."""
    workloads = (specs for data in result.datasets for specs in _group_cases(result, data.name).values())
    groups = (cases for specs in workloads for cases in specs.values())
    return max(1, sum(sum(case.has_store for case in cases) > 1 for cases in groups))


def rank_cases(
    cases: Sequence[ReadRecord],
    quick: bool = False,
    ranking_count: int = 1,
    store_ids: Collection[str] | None = None,
) -> list[RankedCase]:
    """Rank `cases`, or only those of `store_ids`. All of them contribute to the noise estimate."""
    stored = [case for case in cases if case.has_store]
    rows = [i for i, case in enumerate(stored) if store_ids is None or case.store in store_ids]
    rates, leader = build_rate_matrix(stored), None

    def build_unranked(case: ReadRecord, outcome: Outcome) -> RankedCase:
        return RankedCase(case, estimate_throughput(case), outcome, leader and estimate_speedup(case, leader))

    if quick or not rows or rates.shape[1] < MIN_ROUNDS:
        ranked = [build_unranked(case, "unranked") for case in stored]
    else:
        ranked = [
            RankedCase(stored[i], estimate_throughput(stored[i]), outcome, ratio, is_leader=not rank)
            for rank, (i, outcome, ratio) in enumerate(rank_by_throughput(rates, ranking_count, rows))
        ]
        leader = ranked[0].case
        ranked += [build_unranked(case, "set aside") for i, case in enumerate(stored) if i not in rows]
        ranked.sort(key=lambda ranked_case: -ranked_case.sort_ratio)
    references = (case for case in cases if not case.has_store)
    return ranked + [build_unranked(case, "limit" if case.is_limit else "baseline") for case in references]


def rank_by_throughput(
    rates: Array, ranking_count: int, rows: Sequence[int]
) -> list[tuple[int, RankOutcome, Estimate]]:
    """Return the index, outcome and ratio to the leader of each of `rows` of `rates`, best first."""
    log_rates = np.log(rates)
    leader = rows[find_best_row(log_rates[list(rows)])]
    unit_ratio = Estimate(1.0, 1.0, 1.0, is_interval=True)
    if len(rows) == 1:
        return [(leader, "alone", unit_ratio)]
    is_slower = find_significant_pairs(log_rates, ranking_count)[leader]
    ratios = {row: estimate_paired_ratio(rates[row], rates[leader]) for row in rows if row != leader}
    order = sorted(ratios, key=lambda row: -ratios[row].value)
    others = [(row, classify_difference(ratios[row], is_slower[row]), ratios[row]) for row in order]
    outcomes = {outcome for _, outcome, _ in others}
    precedence: tuple[RankOutcome, ...] = ("too close to call", "tie")
    outcome: RankOutcome = next((candidate for candidate in precedence if candidate in outcomes), "fastest")
    return [(leader, outcome, unit_ratio), *others]


def classify_difference(ratio_to_leader: Estimate, is_significant: bool) -> RankOutcome:
    if is_significant and ratio_to_leader.high < 1 / MIN_SPEEDUP:
        return "slower"
    is_tie = ratio_to_leader.low >= 1 / MAX_TIE_RATIO and ratio_to_leader.high <= MAX_TIE_RATIO
    return "tie" if is_tie else "too close to call"


def is_gain(ratio: Estimate | None) -> bool:
    """Return whether the whole 95% interval of `ratio` is above `MIN_SPEEDUP`."""
    return ratio is not None and ratio.is_interval and ratio.low > MIN_SPEEDUP


def build_rate_matrix(cases: Sequence[ReadRecord]) -> Array:
    """Return the throughputs as cases by rounds, for the rounds that all `cases` have."""
    by_round = [{trial.round: trial.rate for trial in case.trials} for case in cases]
    rounds = sorted(set.intersection(*map(set, by_round))) if cases else []
    return np.array([[rates[round_index] for round_index in rounds] for rates in by_round])


def estimate_throughput(case: ReadRecord) -> Estimate:
    return estimate_median([trial.rate for trial in case.trials])


def estimate_speedup(case: ReadRecord, reference: ReadRecord) -> Estimate | None:
    """Return the throughput of `case` over `reference`'s, paired by round. None without a common round."""
    rates, reference_rates = build_rate_matrix([case, reference])
    return estimate_paired_ratio(rates, reference_rates) if len(rates) else None


def find_pareto_front[Item](
    items: Iterable[Item], get_size: Callable[[Item], float], get_rate: Callable[[Item], float]
) -> list[Item]:
    """Return the `items` that no other beats on both size and rate, smallest first. Exact ties are kept."""
    front: list[Item] = []
    for item in sorted(items, key=lambda item: (get_size(item), -get_rate(item))):
        is_tie = front and (get_size(item), get_rate(item)) == (get_size(front[-1]), get_rate(front[-1]))
        if not front or is_tie or get_rate(item) > get_rate(front[-1]):
            front.append(item)
    return front


def _group_cases(result: Result, dataset: str) -> dict[Workload, dict[ImageSpec | None, list[ReadRecord]]]:
    groups: dict[Workload, dict[ImageSpec | None, list[ReadRecord]]] = {}
    for case in list_measured_cases(result, dataset):
        spec = case.spec if case.deliver == "stored" else None
        groups.setdefault(case.workload, {}).setdefault(spec, []).append(case)
    return groups
