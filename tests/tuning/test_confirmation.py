"""How confirmation rounds spend a budget, with a fake clock."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from formatbench.results.schema import Goal, Request
from formatbench.results.search import Search, SearchRequest
from formatbench.tuning import confirmation
from formatbench.tuning.budget import Budget
from runs import make_case, make_result


@pytest.fixture
def rounds(monkeypatch):
    def run_confirmation(budget_seconds, baseline_rate, need=None):
        """Return each case's rounds and the elapsed seconds. A trial reads 1,000 samples twice."""
        rates = {"a": 4000, "b": 4000, "c": 4000, "d": 4000, "files": baseline_rate}
        result, clock = make_result(*(make_case(name, []) for name in "abcd")), SimpleNamespace(now=0.0)
        result.reads.append(baseline_case := make_case("files", [], driver="baseline"))
        result.request, result.settings = Request(goal=Goal(need=need)), replace(result.settings, rounds=12)
        result.datasets[0].round_seconds = []
        finalists = [SimpleNamespace(store=store.id) for store in result.stores]
        result.search = Search(request=SearchRequest(), finalists=finalists)

        def make_reads(runner, step_seconds, cases=()):
            def run_round(index, activity):
                for case in cases or runner.reads:
                    case.trials = make_case("", [rates[case.format]] * (index + 1)).trials
                    clock.now += 0.45 + 2 * case.trials[0].seconds

            return SimpleNamespace(prepare_cases=lambda: None, run_round=run_round)

        monkeypatch.setattr(confirmation, "ReadScheduler", make_reads)
        budget = Budget(budget_seconds, clock=lambda: clock.now)
        confirmation.confirm_finalists(
            result,
            SimpleNamespace(restart_processes=lambda: None),
            SimpleNamespace(reads=[baseline_case]),
            budget,
        )
        assert [store.id for store in result.stores] == [item.store for item in result.search.finalists]
        return {case.format: len(case.trials) for case in result.reads}, clock.now

    return run_confirmation


def test_large_budget_is_not_exhausted(rounds):
    counts, seconds = rounds(300, 500)
    assert counts == dict.fromkeys([*"abcd", "files"], 12)
    assert seconds < 100


def test_last_finalists_are_dropped_so_that_the_rest_can_be_ranked(rounds):
    counts, seconds = rounds(28, 3000)
    assert counts == dict.fromkeys([*"abc", "files"], 6)
    assert seconds <= 28


def test_slow_baseline_is_skipped_unless_it_may_meet_the_target(rounds):
    counts, seconds = rounds(40, 200)
    assert (counts["files"], counts["d"], seconds <= 40) == (1, 7, True)
    counts, seconds = rounds(40, 200, need=220)
    assert (counts["files"], seconds <= 40) == (counts["a"], True)


def test_one_round_runs_whatever_the_budget(rounds):
    assert set(rounds(0.1, 3000)[0].values()) == {1}
