import numpy as np
import pytest

from formatbench.analysis.ranking import rank_cases, rank_workloads
from runs import make_case, make_result

DRIFT = np.array([100, 160, 70, 120, 90, 150.0])


def rank_outcomes(quick=False, **ratios):
    cases = [make_case(name, DRIFT[: len(ratio)] * ratio) for name, ratio in ratios.items()]
    return [(ranked_case.case.format, ranked_case.outcome) for ranked_case in rank_cases(cases, quick)]


@pytest.mark.parametrize(
    ("ratios", "leader", "other"),
    [
        ([0.95] * 6, "fastest", "slower"),
        ([0.96] * 6, "tie", "tie"),
        ([0.92, 0.92, 0.92, 0.92, 0.92, 1.09], "tie", "tie"),
        ([0.5, 0.5, 0.5, 0.5, 0.5, 0.96], "too close to call", "too close to call"),
        ([0.92, 0.92, 0.92, 0.92, 0.92, 1.11], "too close to call", "too close to call"),
    ],
)
def test_the_whole_interval_decides(ratios, leader, other):
    assert rank_outcomes(b=ratios, a=[1] * 6) == [("a", leader), ("b", other)]


def test_max_possible_gap():
    ranked_cases = rank_cases([make_case("a", DRIFT), make_case("b", DRIFT * [0.8, 1, 1, 1, 1, 0.9])])
    assert ranked_cases[1].max_possible_gap == pytest.approx(0.25)


def test_five_rounds_or_a_quick_run_rank_nothing():
    assert rank_outcomes(a=[1] * 5, b=[9] * 5) == [("a", "unranked"), ("b", "unranked")]
    assert rank_outcomes(a=[1] * 6, b=[9] * 5) == [("a", "unranked"), ("b", "unranked")]
    assert rank_outcomes(quick=True, a=[1] * 6, b=[9] * 6) == [("a", "unranked"), ("b", "unranked")]


def test_a_plain_read_never_wins():
    assert rank_outcomes(**{"plain-read": [9] * 6, "a": [1] * 6}) == [("a", "alone"), ("plain-read", "limit")]


@pytest.mark.parametrize(("deliver", "groups"), [("stored", [["a"], ["b"]]), ("tensor", [["b", "a"]])])
def test_forms_meet_only_at_the_same_delivery(deliver, groups):
    result = make_result(
        make_case("a", DRIFT, deliver=deliver),
        make_case("b", DRIFT * 2, deliver=deliver, form="tensor"),
    )
    (rankings,) = rank_workloads(result, "cells").values()
    assert [
        [ranked_case.case.format for ranked_case in ranking.ranked_cases] for ranking in rankings
    ] == groups
