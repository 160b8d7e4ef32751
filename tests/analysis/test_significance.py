"""The seeded simulations, at a few of the settings that bench/targets/ranking_proof.py covers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from formatbench.analysis.ranking import count_rankings, rank_cases, rank_workloads
from formatbench.analysis.statistics.significance import find_significant_pairs
from runs import make_case, make_result

PROOF = runpy.run_path(Path(__file__).parents[2] / "bench" / "targets" / "ranking_proof.py")


@pytest.mark.parametrize(
    ("noise", "formats", "workloads", "rounds"),
    [("16%", 2, 5, 12), ("mixed", 13, 3, 6), ("heavy tails", 20, 1, 12)],
)
def test_identical_formats_are_separated_in_at_most_one_run_of_twenty(noise, formats, workloads, rounds):
    assert PROOF["compute_false_alarm_rate"](noise, formats, workloads, rounds, runs=400) <= 0.05


@pytest.mark.parametrize(("formats", "workloads"), [(2, 1), (13, 5)])
@pytest.mark.parametrize(("rounds", "gap"), [(12, 1 / 0.7), (6, 2)])
def test_a_real_gap_is_seen_in_nine_runs_of_ten(formats, workloads, rounds, gap):
    assert PROOF["compute_detection_rate"]("mixed", formats, workloads, rounds, runs=100, gap=gap) >= 0.9


def test_for_two_cases_it_is_the_paired_t_test():
    draws = np.random.default_rng(0).normal([[0.15], [0]], 0.1, (100, 2, 6))
    expected = [stats.ttest_rel(*logs, alternative="greater").pvalue < 0.02 / 3 for logs in draws]
    assert [find_significant_pairs(logs, ranking_count=3)[0, 1] for logs in draws] == expected
    assert 10 < sum(expected) < 90


def test_one_stalled_trial_hides_no_large_gap():
    rates = 1000 * np.random.default_rng(0).lognormal(0, 0.1, (13, 6))
    rates[0] /= [2, 2, 2, 2, 2, 10]
    last = rank_cases(
        [make_case(str(k), case_rates) for k, case_rates in enumerate(rates)], ranking_count=10
    )[-1]
    assert (last.case.format, last.outcome) == ("0", "slower")


def test_more_rankings_raise_the_significance_threshold():
    def get_outcome(datasets):
        rates = {"a": [1000] * 6, "b": [900, 900, 880, 750, 700, 900], "plain-read": [9000] * 6}
        result = make_result(*(make_case(n, r, dataset=d) for d in datasets for n, r in rates.items()))
        ((ranking,),) = rank_workloads(result, "p").values()
        return count_rankings(result), ranking.ranked_cases[1].outcome

    assert [get_outcome("p"), get_outcome("pqrstu")] == [(1, "slower"), (6, "too close to call")]
