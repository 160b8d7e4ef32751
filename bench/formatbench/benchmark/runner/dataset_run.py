"""Measure one prepared dataset: its stores, then as many rounds as are asked for or fit in its time."""

from collections.abc import Callable, Sequence
from contextlib import closing
from time import monotonic

from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.benchmark.runner.corruption import run_corruption_tests
from formatbench.benchmark.runner.job_runner import JobRunner
from formatbench.benchmark.runner.reads import ReadScheduler
from formatbench.benchmark.runner.writes import verify_stores, write_stores
from formatbench.benchmark.schedule import Schedule
from formatbench.results.schema import DatasetRecord, ReadRecord

# The next round is expected to take as long as the longest of this many before it.
_RECENT_ROUNDS = 3


def measure_dataset(
    runner: JobRunner,
    record: DatasetRecord,
    schedule: Schedule,
    *,
    step_seconds: float | None,
    test_corruption: bool,
    follow_up: Callable[[], Sequence[ReadRecord]] = tuple,
) -> None:
    """Do the work that the records still lack. `follow_up` returns cases that depend on the results."""
    round_count, reads = runner.settings.rounds, ReadScheduler(runner, step_seconds)
    test_corruption = test_corruption and runner.dataset_locations.stores.path is not None
    with closing(runner):
        write_stores(runner)
        verify_start = monotonic()
        verify_stores(runner)
        # The corruption test is two more verifications, so time is reserved for them.
        reserve_seconds = 2 * (monotonic() - verify_start) * test_corruption
        reads.prepare_cases()
        record.setup_seconds = record.setup_seconds or schedule.dataset_seconds
        schedule.set_elapsed_seconds(record.setup_seconds + sum(record.round_seconds))
        deadline = schedule.deadline
        for round_index in range(len(record.round_seconds), round_count):
            cases = [case for case in runner.reads if case.status == "ok"]
            pending_count = sum(len(case.trials) <= round_index for case in cases)
            expected_seconds = max(record.round_seconds[-_RECENT_ROUNDS:], default=0) + reserve_seconds
            # The first round always runs, and so does the rest of one that was interrupted.
            is_optional = round_index > 0 and pending_count == len(cases)
            if not cases or (is_optional and deadline and monotonic() + expected_seconds > deadline):
                break
            runner.restart_processes()
            start = monotonic()
            activity = f"round {round_index + 1}" + ("" if deadline else f" of {round_count}")
            reads.run_round(round_index, activity)
            if pending_count:
                record.round_seconds.append((monotonic() - start) * len(cases) / pending_count)
            else:
                # The run was stopped after this round's last trial, so its wall time was not saved.
                timed_seconds = sum(case.trials[round_index].seconds for case in cases)
                record.round_seconds.append(max([timed_seconds, *record.round_seconds[-1:]]))
        if follow_up_cases := follow_up():
            runner.restart_processes()
            reads = ReadScheduler(runner, step_seconds, follow_up_cases)
            # These trials are not ranked, so they need no new process each. At least one runs.
            for round_index in range(min(len(record.round_seconds), MIN_ROUNDS)):
                reads.run_round(round_index, "reading the selected store through DataLoader")
                if deadline and monotonic() > deadline:
                    break
        if test_corruption:
            run_corruption_tests(runner)
