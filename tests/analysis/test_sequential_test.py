"""The gate's statistics, on a seeded machine with heavy-tailed noise and drift."""

from collections import Counter
from itertools import cycle, repeat

import numpy as np
import pytest
from scipy.stats import binom, ttest_1samp

from formatbench.analysis.statistics.estimates import estimate_ratio_of_totals
from formatbench.analysis.statistics.sequential_test import LOOK_PAIR_COUNTS, MIN_PAIRS, run_sequential_test

GATES = 300


def simulate_pairs(rng, slowdown, noise, slow_fraction):
    """Simulate drift of up to 1.6 times, a slowdown within each pair, and an outlier in one process of 20."""
    count = LOOK_PAIR_COUNTS[-1]
    drift = np.log(1.6) / 2 * np.sin(np.cumsum(rng.normal(0.1, 0.1, 2 * count)))
    outliers = (rng.random(2 * count) < 0.05) * rng.exponential(0.4, 2 * count)
    times = np.exp(drift + noise * rng.standard_t(3, 2 * count) + outliers).reshape(count, 2) * [1, 1.05]
    base, head = rng.permuted(times, axis=1).T
    return np.column_stack([base, head * (1 + slowdown) * np.where(rng.random(count) < slow_fraction, 7, 1)])


def pair_with_unit_base(ratios):
    return ((1.0, ratio) for ratio in ratios)


def simulate_gates(slowdown, noise=0.07, budget=LOOK_PAIR_COUNTS[-1], slow_fraction=0):
    """Simulate gates in which `slow_fraction` of the head's processes take seven times as long."""
    rng = np.random.default_rng([round(slowdown * 100), round(noise * 100), budget])
    return [
        run_sequential_test(simulate_pairs(rng, slowdown, noise, slow_fraction)[:budget], 0.10)
        for _ in range(GATES)
    ]


def count_outcome_fractions(decisions):
    return Counter({name: n / GATES for name, n in Counter(d.outcome for d in decisions).items()})


@pytest.mark.parametrize("noise", [0.02, 0.07])
@pytest.mark.slow
def test_identical_code_passes(noise):
    fractions = count_outcome_fractions(simulate_gates(0, noise))
    assert fractions["regression"] <= 0.02
    assert fractions["undecided"] <= 0.2


@pytest.mark.parametrize("noise", [0.02, 0.07])
def test_a_slowdown_of_a_fifth_is_caught(noise):
    assert count_outcome_fractions(simulate_gates(0.2, noise))["regression"] >= 0.95


@pytest.mark.parametrize("budget", [20, 60, MIN_PAIRS, LOOK_PAIR_COUNTS[-1]])
def test_a_head_that_is_seven_times_slower_in_one_pair_of_twenty_does_not_pass(budget):
    assert count_outcome_fractions(simulate_gates(0, 0.02, budget, slow_fraction=0.05))["pass"] <= 0.05


def test_rare_slowdown_fails_on_total_time():
    decision = run_sequential_test(pair_with_unit_base(cycle([1, 1, 1, 1, 4])), 0.1)
    assert (decision.outcome, decision.measure) == ("regression", "total time")
    assert decision.low < 0.6 < decision.high


def test_a_head_that_saves_time_in_all_does_not_fail_for_its_typical_pair():
    assert run_sequential_test(cycle([(5, 1.2), *[(1, 1.2)] * 9]), 0.1).outcome == "pass"


def test_the_bounds_on_total_time_are_where_a_paired_t_test_begins_to_refuse():
    base, head = simulate_pairs(np.random.default_rng(0), 0.1, 0.07, 0)[:40].T
    ratio = estimate_ratio_of_totals(head, base, 0.01)
    assert ratio.value == pytest.approx(head.sum() / base.sum())
    for bound in (ratio.low, ratio.high):
        assert ttest_1samp(head - bound * base, 0).pvalue == pytest.approx(0.02)


@pytest.mark.parametrize(("noise", "budget"), [(0.02, 108), (0.07, 7), (0.07, MIN_PAIRS), (0.2, 108)])
@pytest.mark.slow
def test_a_slowdown_at_the_threshold_seldom_passes_and_intervals_cover_it(noise, budget):
    decisions = simulate_gates(0.1, noise, budget)
    assert count_outcome_fractions(decisions)["pass"] <= 0.05
    # The simulation's own error has to be allowed for.
    assert sum(d.low is None or d.low <= 0.1 <= d.high for d in decisions) >= binom.ppf(0.01, GATES, 0.95)


def test_extreme_noise_raises_no_more_false_alarms_than_the_allowance():
    assert count_outcome_fractions(simulate_gates(0, noise=0.4))["regression"] <= 0.025


def test_it_takes_no_pair_after_deciding():
    ratios = iter([1.3] * 12)
    decision = run_sequential_test(pair_with_unit_base(ratios), 0.1)
    assert (decision.outcome, decision.pairs, len(list(ratios))) == ("regression", 10, 2)
    assert decision.slowdown == pytest.approx(0.3)


@pytest.mark.parametrize(("count", "outcome"), [(0, "undecided"), (5, "undecided"), (6, "regression")])
def test_five_pairs_decide_nothing(count, outcome):
    decision = run_sequential_test([(1.0, 2.0)] * count, 0.1)
    assert (decision.outcome, decision.pairs, decision.low is None) == (outcome, count, count < 6)


def test_a_sure_slowdown_below_the_threshold_passes():
    assert run_sequential_test(repeat((1, 1.05)), 0.1).outcome == "pass"
    assert run_sequential_test(repeat((1, 1.05)), 0.04).outcome == "regression"


def test_undecided_names_the_smallest_slowdown_that_would_have_been_seen():
    noise = np.exp(np.linspace(-0.6, 0.6, 9))
    decision = run_sequential_test(pair_with_unit_base(noise), 0.1)
    assert decision.outcome == "undecided"
    assert (
        run_sequential_test(pair_with_unit_base(noise * (1 + decision.detectable) * 1.001), 0.1).outcome
        == "regression"
    )
    assert (
        run_sequential_test(pair_with_unit_base(noise * (1 + decision.detectable) * 0.999), 0.1).outcome
        == "undecided"
    )


def test_endless_pairs_end_at_the_last_look():
    decision = run_sequential_test(cycle([(1, 2.1), (2, 1.05)]), 0.1)
    assert (decision.outcome, decision.pairs) == ("undecided", LOOK_PAIR_COUNTS[-1])
