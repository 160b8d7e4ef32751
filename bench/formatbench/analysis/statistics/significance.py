"""Test which differences are significant, corrected for the number of pairs that a run compares."""

import numpy as np

from formatbench.analysis.statistics.estimates import compute_critical_t
from formatbench.core.columns import Array

# The probability that a run separates any two identical formats. The documented bound is 5%, and the margin
# allows for noise that is not normal, or not equal for all cases.
FAMILYWISE_ERROR_RATE = 0.04
# A pair counts in the pooled variance for at most this many times the median pair's.
_MAX_VARIANCE_RATIO = 4


def find_significant_pairs(log_rates: Array, ranking_count: int) -> Array:
    """Return whether each row of `log_rates` (cases by rounds) is significantly faster than each other row.

    This is the randomized block analysis, with rounds as blocks. The error rate is divided equally among
    `ranking_count` rankings, and then among this one's pairs, so it holds whichever case leads.
    """
    (case_count, round_count), differences = log_rates.shape, log_rates[:, None] - log_rates
    pooled_variance, pair_variances = estimate_variances(log_rates)
    threshold = compute_critical_value(case_count, round_count, ranking_count) / round_count**0.5
    on_average = differences.mean(axis=2) > threshold * np.sqrt(pair_variances)
    # One stalled trial makes a pair look noisy, but should not hide a gap that every round shows.
    in_every_round = differences.min(axis=2) > threshold * pooled_variance**0.5
    is_significant: Array = on_average | in_every_round
    return is_significant


def estimate_variances(log_rates: Array) -> tuple[float, Array]:
    """Return the pooled variance of a log ratio, and the larger of that and each pair's own variance.

    Pooling corrects for a few rounds that agree by chance. A noisy case keeps its own variance, and does not
    weaken the comparison of the others.
    """
    pair_variances = (log_rates[:, None] - log_rates).var(axis=2, ddof=1)
    off_diagonal = pair_variances[~np.eye(len(log_rates), dtype=bool)]
    pooled_variance = float(np.minimum(off_diagonal, _MAX_VARIANCE_RATIO * np.median(off_diagonal)).mean())
    return pooled_variance, np.maximum(pair_variances, pooled_variance)


def compute_critical_value(case_count: int, round_count: int, ranking_count: int) -> float:
    """Return the critical value in standard errors, from Student's t with the Bonferroni correction."""
    tail_probability = FAMILYWISE_ERROR_RATE / (ranking_count * case_count * (case_count - 1))
    return compute_critical_t((case_count - 1) * (round_count - 1), tail_probability)
