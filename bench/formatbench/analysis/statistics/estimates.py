"""Estimates of medians and ratios, with 95% intervals that are robust to outliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from formatbench.core.columns import Array

# The probability on each side of an interval.
_TAIL_PROBABILITY = 0.025
# Below this many values no such interval exists: even their whole range covers less than 95%.
MIN_ROUNDS = 6


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    is_interval: bool
    """Whether low and high are a 95% interval. With too few values they are only the range."""

    def multiply_by(self, factor: float) -> Estimate:
        return Estimate(self.value * factor, self.low * factor, self.high * factor, self.is_interval)


def estimate_median(values: Sequence[float]) -> Estimate:
    """Return the median of `values`, with the sign test's interval."""
    rank = _compute_critical_rank((1,) * len(values), _TAIL_PROBABILITY)
    return _estimate_from_sorted(np.sort(values), rank)


def estimate_paired_ratio(
    numerators: Sequence[float] | Array, denominators: Sequence[float] | Array
) -> Estimate:
    return estimate_ratio(np.divide(numerators, denominators).tolist(), _TAIL_PROBABILITY)


def estimate_ratio(ratios: Sequence[float], tail_probability: float) -> Estimate:
    """Return the Hodges-Lehmann estimate of `ratios`, on logarithms, with a signed-rank interval.

    The interval excludes `tail_probability` on each side, and assumes that the logarithms are symmetric.
    """
    logs = np.log(ratios)
    first, second = _get_pair_indices(len(logs))
    walsh_averages = np.sort(logs[first] + logs[second]) / 2
    rank = _compute_critical_rank(tuple(range(1, len(logs) + 1)), tail_probability)
    log = _estimate_from_sorted(walsh_averages, rank)
    return Estimate(math.exp(log.value), math.exp(log.low), math.exp(log.high), log.is_interval)


def estimate_ratio_of_totals(numerators: Array, denominators: Array, tail_probability: float) -> Estimate:
    """Return the ratio of the sums of paired values, with Fieller's interval (an inverted paired t-test)."""
    count, ratio = len(numerators), float(numerators.sum() / denominators.sum())
    if count >= MIN_ROUNDS:
        covariance = np.cov(numerators / numerators.mean(), denominators / denominators.mean())
        t = compute_critical_t(count - 1, tail_probability)
        (numerator_term, cross_term), (_, denominator_term) = (1 - covariance * t**2 / count).tolist()
        # Otherwise the denominators vary so much that the interval is unbounded.
        if denominator_term > 0:
            margin = math.sqrt(max(cross_term**2 - numerator_term * denominator_term, 0))
            low = max(cross_term - margin, 0) / denominator_term
            high = (cross_term + margin) / denominator_term
            return Estimate(ratio, ratio * low, ratio * high, is_interval=True)
    return Estimate(ratio, ratio, ratio, is_interval=False)


def find_best_row(log_rates: Array) -> int:
    """Return the row of `log_rates` (cases by rounds) with the best paired ratios to all other rows."""
    first, second = _get_pair_indices(log_rates.shape[1])
    means = log_rates[:, first] + log_rates[:, second]
    return int(np.argmax([np.median(row - means, axis=1).sum() for row in means]))


def compute_critical_t(degrees_of_freedom: float, tail_probability: float) -> float:
    """Return the value of Student's t that is exceeded with `tail_probability`."""
    # Imported lazily: it is slow to import, and a quick run does not use it.
    from scipy.special import stdtrit

    return -float(stdtrit(degrees_of_freedom, tail_probability))


@cache
def _get_pair_indices(count: int) -> tuple[Array, ...]:
    return np.triu_indices(count)


@cache
def _compute_critical_rank(weights: tuple[int, ...], tail_probability: float) -> int:
    """Return how many of the lowest sums of a random subset of `weights` fit in `tail_probability`."""
    probabilities = np.ones(1)
    for weight in weights:
        probabilities = (np.pad(probabilities, (0, weight)) + np.pad(probabilities, (weight, 0))) / 2
    return int(np.searchsorted(np.cumsum(probabilities), tail_probability, side="right"))


def _estimate_from_sorted(sorted_values: Array, rank: int) -> Estimate:
    low_index = max(rank - 1, 0)
    median = float(sorted_values[len(sorted_values) // 2] + sorted_values[(len(sorted_values) - 1) // 2]) / 2
    return Estimate(median, float(sorted_values[low_index]), float(sorted_values[-1 - low_index]), rank > 0)
