"""Time the finalists and the baseline in paired rounds, dropping cases that exceed the budget."""

from formatbench.analysis.ranking import estimate_speedup, estimate_throughput
from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.benchmark.runner.job_runner import JobRunner
from formatbench.benchmark.runner.reads import ReadScheduler
from formatbench.results.schema import ReadRecord, Result, Settings
from formatbench.tuning.budget import Budget

_MAX_FINALISTS = 6
_MIN_FINALISTS = 2
# About what a trial takes beyond its timed part: starting a process, and a discarded pass.
_TRIAL_OVERHEAD_SECONDS = 0.45
# Noise alone never produces a throughput ratio this large.
_DECISIVE_RATIO = 3


def count_affordable_finalists(settings: Settings, budget: Budget) -> int:
    """Return how many finalists `budget` can write and time for `MIN_ROUNDS`, besides the baseline."""
    seconds = (MIN_ROUNDS + 1) * (_TRIAL_OVERHEAD_SECONDS + 2 * settings.trial_seconds)
    return min(_MAX_FINALISTS, max(_MIN_FINALISTS, int(budget.remaining_seconds / seconds) - 1))


def confirm_finalists(result: Result, finalists: JobRunner, baseline: JobRunner, budget: Budget) -> None:
    """Run rounds until `budget` is spent. Each round gives the finalists new processes.

    The baseline keeps its process: it has no selection bias, and loading PyTorch takes seconds.
    """
    round_seconds = result.datasets[0].round_seconds
    ReadScheduler(finalists, None).prepare_cases()
    finalists_seconds, baseline_seconds = 0.0, 0.0
    for round_index in range(len(round_seconds), result.settings.rounds):
        assert result.search is not None
        # The time that this round may take, if there are to be enough of them to rank.
        allowed_seconds = budget.remaining_seconds / max(1, MIN_ROUNDS - round_index)
        includes_baseline = all(len(case.trials) >= round_index for case in baseline.reads)
        is_costly = baseline_seconds > 2 * finalists_seconds / len(result.search.finalists)
        is_over_budget = finalists_seconds + baseline_seconds > allowed_seconds
        if is_over_budget and is_costly and _is_baseline_decided(result, baseline):
            includes_baseline = False
        baseline_seconds = baseline_seconds if includes_baseline else 0.0
        while (
            round_index < MIN_ROUNDS
            and finalists_seconds + baseline_seconds > allowed_seconds
            and len(result.search.finalists) > _MIN_FINALISTS
        ):
            finalists_seconds *= 1 - _drop_last_finalist(result)
        predicted_seconds = finalists_seconds + baseline_seconds
        if round_index and max(predicted_seconds, min(round_seconds) / 2) >= budget.remaining_seconds:
            break
        round_start, activity = budget.spent_seconds, f"confirming, round {round_index + 1}"
        if includes_baseline:
            ReadScheduler(baseline, None).run_round(round_index, activity)
            baseline_seconds = budget.spent_seconds - round_start
            if not round_index:
                # Its first round includes loading PyTorch, so it does not predict the next.
                baseline_seconds = sum(map(_estimate_trial_seconds, baseline.reads))
        finalists_start = budget.spent_seconds
        finalists.restart_processes()
        cases = [case for case in result.reads if case.has_store]
        ReadScheduler(finalists, None, cases).run_round(round_index, activity)
        finalists_seconds = budget.spent_seconds - finalists_start
        if not round_index:
            # The first round is often slow, and must not cause a finalist to be dropped.
            finalists_seconds = min(finalists_seconds, sum(map(_estimate_trial_seconds, cases)))
        round_seconds.append(budget.spent_seconds - round_start)


def _is_baseline_decided(result: Result, baseline: JobRunner) -> bool:
    """Return whether the baseline is decisively behind the first finalist, and far from the target."""
    target = result.request.goal.need
    return all(
        (gain := estimate_speedup(result.reads[0], case)) is not None
        and gain.low > _DECISIVE_RATIO
        and not (target and 1 / _DECISIVE_RATIO < estimate_throughput(case).value / target < _DECISIVE_RATIO)
        for case in baseline.reads
    )


def _drop_last_finalist(result: Result) -> float:
    """Drop the lowest-priority finalist, regardless of its timings, and return its fraction of a round."""
    assert result.search is not None
    dropped = result.search.finalists.pop().store
    costs = {case.store: _estimate_trial_seconds(case) for case in result.reads if case.has_store}
    result.stores = [store for store in result.stores if store.id != dropped]
    result.reads = [case for case in result.reads if case.store != dropped]
    return costs[dropped] / sum(costs.values())


def _estimate_trial_seconds(case: ReadRecord) -> float:
    return _TRIAL_OVERHEAD_SECONDS + 2 * sum(trial.seconds for trial in case.trials[:1])
