"""Where a run's wall time goes: `python bench/targets/run_profile.py [ARGUMENT OF formatbench run...]`."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

from formatbench.api import execution
from formatbench.benchmark import jobs
from formatbench.benchmark.runner.pool import WorkerPool
from formatbench.benchmark.runner.process import LocalProcessManager
from formatbench.cli.app import main
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.storage.local.location import LocalLocation

LOADING = "starting and loading processes, with early warming and deleting of earlier writes"
seconds = Counter[str]()


def instrument_method(owner: object, name: str, charge: str | Callable[[Any, float], None]) -> None:
    function = getattr(owner, name)

    def time_call(*arguments: Any) -> Any:
        start = time.perf_counter()
        answer = function(*arguments)
        spent = time.perf_counter() - start
        seconds.update({charge: spent}) if isinstance(charge, str) else charge(answer, spent)
        return answer

    setattr(owner, name, time_call)


def record_job_time(answer: jobs.Response, spent: float) -> None:
    if isinstance(answer, jobs.TrialResponse):
        timed = max(log.read_cost.seconds + log.open_cost.seconds for log in answer.logs)
        seconds.update({"timed reading": timed, "evicting, warming and the discarded passes": spent - timed})
    else:
        seconds["writing" if isinstance(answer, jobs.WriteResponse) else "verifying, pilots and damage"] += (
            spent
        )


if __name__ == "__main__":
    instrument_method(WorkerPool, "_run_loaded_job", record_job_time)
    instrument_method(WorkerPool, "_wait_until_loaded", LOADING)
    instrument_method(LocalProcessManager, "close", LOADING)
    instrument_method(PreparedSource, "_write_store", "generating and preparing the data")
    instrument_method(LocalLocation, "remove", "deleting the last stores")
    instrument_method(execution, "_publish_result", "the tables and the report")
    sys.argv[1:1] = ["run"]
    began, here = time.perf_counter(), os.getcwd()
    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=here) as scratch:
        os.chdir(scratch)
        with redirect_stdout(sys.stderr), suppress(SystemExit):
            main()
        os.chdir(here)
    whole = time.perf_counter() - began
    for step, spent in [*seconds.most_common(), ("the rest", whole - seconds.total()), ("in all", whole)]:
        print(f"{spent:6.1f} s  {step}")
