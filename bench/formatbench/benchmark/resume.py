"""Decide which work of an interrupted run is kept, and which is repeated."""

from collections.abc import Iterable

from formatbench.errors import InputError
from formatbench.results.schema import ReadRecord, Result, Workload


class CannotResumeError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The run cannot be resumed: {cause}. Restore that, or start a new run.")


def prepare_resume(previous: Result, current: Result) -> None:
    """Prepare `previous` for more trials. Raise `CannotResumeError` if they would not be comparable."""
    for name in current.versions | previous.versions:
        if current.versions.get(name) != previous.versions.get(name):
            raise CannotResumeError(f"the version of {name} has changed")
    hosts = [[(host.processor, host.cores) for host in result.hosts] for result in (current, previous)]
    if hosts[0] != hosts[1]:
        raise CannotResumeError("the hosts (--scheduler) have changed")
    if current.machine != previous.machine:
        raise CannotResumeError("the machine or its disk (--dir) has changed")
    # Ratios are paired by round, which cancels the machine's drift only if cases run back to back.
    for case in find_cases_in_partial_round(previous.reads):
        case.void_trials.append(f"round {case.trials.pop().round + 1}: the run stopped mid-round")
    previous.resumed.append(current.started)


def find_cases_in_partial_round(reads: Iterable[ReadRecord]) -> list[ReadRecord]:
    """Return the cases with a trial in a round that other cases of their workload have not finished."""
    cases_by_workload: dict[tuple[str, Workload], list[ReadRecord]] = {}
    for read in reads:
        if read.status == "ok":
            cases_by_workload.setdefault((read.dataset, read.workload), []).append(read)
    ahead_cases = []
    for cases in cases_by_workload.values():
        min_trial_count = min(len(case.trials) for case in cases)
        ahead_cases += [case for case in cases if len(case.trials) > min_trial_count]
    return ahead_cases


def is_measured(result: Result, name: str) -> bool:
    """Return whether dataset `name` is finished. Datasets run in order, and end with the truncation test."""
    names = [dataset.name for dataset in result.datasets]
    outcomes = [store.cut_file for store in result.stores if store.dataset == name and store.status == "ok"]
    return name in names[:-1] or (bool(outcomes) and all(outcomes))
