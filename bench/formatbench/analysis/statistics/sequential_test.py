"""A group sequential test of whether the head takes more time than the base.

Only total time can pass, since that is the user's cost. It needs many pairs: a slowdown that affects few
processes is invisible until it affects one. A slowdown of every process shows much sooner in the typical
pair, which is robust to a disturbed process, so that statistic can fail a gate early.

Checking an interval after every pair would inflate its error rate. So the pairs are analyzed only at planned
counts (looks), which share one error budget.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from formatbench.analysis.statistics.estimates import Estimate, estimate_ratio, estimate_ratio_of_totals
from formatbench.results.loader_gate import Decision, Measure, Outcome

type Pair = tuple[float, float]

LOOK_PAIR_COUNTS = (10, 15, 22, 32, 48, 72, 108, 162, 243)
# The probability, on each side and over all looks, that an interval misses the true slowdown.
_TAIL_PROBABILITY = 0.025
# A slowdown that affects one process in 20 misses this many in a row with `_TAIL_PROBABILITY`.
MIN_PAIRS = 72
# Each look spends this fraction of the remaining error budget, and the last spends all of it. Total time
# spends none before `min_pairs`, so fewer looks share its budget.
_TYPICAL_SPENDING_FRACTION = 0.25
_TOTAL_SPENDING_FRACTION = 0.5


def run_sequential_test(pairs: Iterable[Pair], threshold: float, min_pairs: int = MIN_PAIRS) -> Decision:
    """Consume `pairs` of base and head seconds per sample, until they are conclusive or exhausted."""
    observed_pairs: list[Pair] = []
    typical_tail = total_tail = _TAIL_PROBABILITY
    for pair in pairs:
        observed_pairs.append(pair)
        if len(observed_pairs) == max(LOOK_PAIR_COUNTS[-1], min_pairs):
            break
        if len(observed_pairs) in (*LOOK_PAIR_COUNTS, min_pairs):
            typical_spent = typical_tail * _TYPICAL_SPENDING_FRACTION
            total_spent = total_tail * _TOTAL_SPENDING_FRACTION
            decision = _analyze_pairs(observed_pairs, threshold, min_pairs, typical_spent, total_spent)
            if decision.outcome != "undecided":
                return decision
            typical_tail -= typical_spent
            total_tail -= total_spent if len(observed_pairs) >= min_pairs else 0
    return _analyze_pairs(observed_pairs, threshold, min_pairs, typical_tail, total_tail)


def classify_ratio(ratio: Estimate, threshold: float) -> Outcome:
    if ratio.is_interval and ratio.low > 1 and ratio.value >= 1 + threshold:
        return "regression"
    return "pass" if ratio.is_interval and ratio.high < 1 + threshold else "undecided"


def _analyze_pairs(
    pairs: Sequence[Pair], threshold: float, min_pairs: int, typical_tail: float, total_tail: float
) -> Decision:
    if not pairs:
        return Decision(outcome="undecided", threshold=threshold, measure="total time")
    base, head = np.transpose(pairs)
    typical = estimate_ratio((head / base).tolist(), typical_tail)
    total = estimate_ratio_of_totals(head, base, total_tail)
    detectable = max(threshold, typical.value / typical.low - 1) if typical.is_interval else None

    def build_decision(outcome: Outcome, measure: Measure, ratio: Estimate) -> Decision:
        return Decision(
            outcome=outcome,
            threshold=threshold,
            measure=measure,
            pairs=len(pairs),
            min_pairs=min_pairs,
            slowdown=ratio.value - 1,
            low=ratio.low - 1 if ratio.is_interval else None,
            high=ratio.high - 1 if ratio.is_interval else None,
            detectable=detectable,
        )

    if classify_ratio(typical, threshold) == "regression" and total.value >= 1 + threshold:
        return build_decision("regression", "typical pair", typical)
    if total.is_interval and len(pairs) >= min_pairs:
        if total.high < 1 + threshold:
            return build_decision("pass", "total time", total)
        # This second failure condition is stricter than the first, so it adds no false positives.
        if total.low >= 1 + threshold:
            return build_decision("regression", "total time", total)
    return build_decision("undecided", "total time", total)
