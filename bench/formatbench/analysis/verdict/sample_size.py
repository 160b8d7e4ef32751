"""Estimate the rounds and the budget that would resolve an outcome of `too close to call`."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from formatbench.analysis.ranking import MAX_TIE_RATIO, MIN_SPEEDUP, build_rate_matrix, count_rankings
from formatbench.analysis.statistics.significance import compute_critical_value, estimate_variances
from formatbench.analysis.verdict.candidates import Candidate
from formatbench.analysis.verdict.selection import Selection
from formatbench.results.schema import MAX_ROUNDS, DatasetRecord, Result

# In standard errors: half of a 95% interval, and the margin for 80% power.
_INTERVAL_Z_SCORE = 2.0
_POWER_Z_SCORE = 0.84


@dataclass(frozen=True)
class SampleSizeEstimate:
    max_possible_gap: float
    """The largest relative difference from the leader that the intervals allow."""
    rounds: int
    budget_seconds: float | None


def estimate_sample_size(
    result: Result, dataset: DatasetRecord, selection: Selection
) -> SampleSizeEstimate | None:
    """Return what would resolve the undecided leaders, or None if there are none or they are irrelevant."""
    undecided = selection.filter_by_outcome("too close to call")
    if not undecided or selection.choice not in selection.leaders:
        return None
    rounds = _estimate_rounds(result, selection, undecided)
    max_possible_gap = max(selection.ranked_cases[candidate].max_possible_gap for candidate in undecided)
    return SampleSizeEstimate(max_possible_gap, rounds, _estimate_budget_seconds(result, dataset, rounds))


def _estimate_rounds(result: Result, selection: Selection, competitors: list[Candidate]) -> int:
    """Return the rounds for each of `competitors` to tie or be slower, if means and variances hold."""
    cases = [candidate.case for candidate in selection.pool]
    log_rates = np.log(build_rate_matrix(cases))
    row_by_store = {case.store: index for index, case in enumerate(cases)}
    leader_row, round_count = row_by_store[selection.leader.store.id], log_rates.shape[1]
    critical = compute_critical_value(len(cases), 2 * round_count, count_rankings(result))
    _, variance = estimate_variances(log_rates)
    required_rounds, z_score = 1.5 * round_count, _INTERVAL_Z_SCORE + _POWER_Z_SCORE
    for row in (row_by_store[competitor.store.id] for competitor in competitors):
        gap = abs(float(np.mean(log_rates[leader_row] - log_rates[row])))
        # The largest standard error at which each outcome would be reached.
        tie_error = (math.log(MAX_TIE_RATIO) - gap) / z_score
        slower_error = min((gap - math.log(MIN_SPEEDUP)) / z_score, gap / (critical + _POWER_Z_SCORE))
        required_rounds = max(required_rounds, variance[leader_row, row] / max(tie_error, slower_error) ** 2)
    return _round_up_coarsely(required_rounds)


def _estimate_budget_seconds(result: Result, dataset: DatasetRecord, rounds: int) -> float | None:
    """Return the budget with which the same command gives `dataset` that many `rounds`, if known."""
    if not dataset.round_seconds or rounds > MAX_ROUNDS:
        return None
    # A run shares its budget among its datasets by their cases, however long those take.
    case_datasets = [read.dataset for read in result.reads if read.status == "ok"]
    fraction = case_datasets.count(dataset.name) / len(case_datasets)
    seconds = (dataset.setup_seconds + rounds * median(dataset.round_seconds)) / fraction
    return 60.0 * _round_up_coarsely(seconds / 60)


def _round_up_coarsely(value: float) -> int:
    """Round `value` up to a step that reflects the precision of the estimate."""
    step = 1 if value <= 20 else 5 if value <= 100 else 10 if value <= 200 else 50
    return step * math.ceil(value / step)
