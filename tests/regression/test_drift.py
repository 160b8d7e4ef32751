"""Timings of two saved runs, by seeded simulation."""

import numpy as np
import pytest

from formatbench.regression.comparison import compare_runs
from saved_runs import make_noisy_run

NOISY = {"noise": 0.1, "drift": 0.05, "cases": 24, "controls": 8}


def simulate_comparisons(count, slower=None, **noise):
    rng = np.random.default_rng(0)
    machines = np.exp(rng.normal(0, 0.15, (count, 2)))
    runs = (
        (make_noisy_run(rng, None, old, **noise), make_noisy_run(rng, slower, new, **noise))
        for old, new in machines
    )
    return [compare_runs(base, head, 0.1) for base, head in runs]


@pytest.mark.parametrize("noise", [NOISY, {"noise": 0.002, "drift": 0.08}])
def test_identical_code_has_a_low_false_positive_rate(noise):
    assert sum(comparison.outcome == "regression" for comparison in simulate_comparisons(200, **noise)) <= 10


def test_one_case_that_takes_three_times_as_long_is_found_on_a_noisy_machine():
    comparisons = simulate_comparisons(40, {"case 3": 3}, **NOISY)
    regressed_cases = [
        [c.case for c in comparison.checks if c.outcome == "regression"] for comparison in comparisons
    ]
    assert regressed_cases.count(["case 3"]) >= 36


def test_a_slowdown_at_the_threshold_seldom_passes():
    comparisons = simulate_comparisons(200, {"case 0": 1.1}, noise=0.02, drift=0.02)
    assert sum(comparison.checks[0].outcome == "pass" for comparison in comparisons) <= 10


ALL_CASES = {f"case {n}": 1.3 for n in range(12)}
CONTROLS = {f"control {n}": 0.7 for n in range(4)}


@pytest.mark.parametrize(
    ("head", "outcome"),
    [
        ({}, "pass"),
        ({"slowdowns": {"case 1": 0.5}}, "pass"),
        ({"slowdowns": {"case 1": 1.2}}, "regression"),
        ({"slowdowns": ALL_CASES}, "regression"),
        ({"machine_factor": 1.5}, "undecided"),
        ({"slowdowns": CONTROLS}, "undecided"),
        ({"slowdowns": ALL_CASES, "machine_factor": 0.7}, "undecided"),
    ],
)
def test_a_change_is_judged_against_the_controls(head, outcome):
    rng = np.random.default_rng(0)
    assert compare_runs(make_noisy_run(rng), make_noisy_run(rng, **head), 0.1).outcome == outcome


@pytest.mark.parametrize(
    ("factor", "drift", "outcome"),
    [
        (1, None, "undecided"),
        (1.3, None, "undecided"),
        (2, None, "regression"),
        (1, 0.02, "pass"),
        (1.3, 0.02, "regression"),
    ],
)
def test_without_controls_the_drift_is_assumed_unless_it_is_given(factor, drift, outcome):
    rng = np.random.default_rng(0)
    base, head = make_noisy_run(rng, controls=0), make_noisy_run(rng, {"case 0": factor}, controls=0)
    assert compare_runs(base, head, 0.1, drift).outcome == outcome
