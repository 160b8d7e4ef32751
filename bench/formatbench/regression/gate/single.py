"""Measure one loader without a base."""

import time
from datetime import UTC, datetime
from pathlib import Path

from formatbench.benchmark.machine import describe_machine
from formatbench.regression.gate.loader_process import LoaderProcess, LoaderSpec, start_loader
from formatbench.results.loader_gate import LoaderResult

# Untimed reading after the first batch, to drain the queues that filled during startup.
WARM_UP_FRACTION = 0.1
# Workers deliver in bursts, so fewer batches than this are not representative at any duration.
MIN_BATCHES = 16


def create_result(head: LoaderSpec, base: LoaderSpec | None = None) -> LoaderResult:
    return LoaderResult(
        machine=describe_machine(Path.cwd(), None),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        head=head.to_record(),
        base=base.to_record() if base else None,
    )


def measure_loader(loader: LoaderSpec, seconds: float, rounds: int, timeout_seconds: float) -> LoaderResult:
    """Run one trial per round, each in a new process."""
    result, start, trials = create_result(loader), time.monotonic(), []
    for round_index in range(rounds):
        with start_loader(loader, timeout_seconds) as process:
            read_steady_state(process, seconds)
            trials.append(process.finish(describe=round_index == rounds - 1))
    result.head = process.record
    result.head.trials, result.elapsed_seconds = trials, time.monotonic() - start
    return result


def read_steady_state(process: LoaderProcess, seconds: float) -> int:
    """Warm up, then read without suspension. Return the number of samples read after the warm-up."""
    process.run_turn(seconds=seconds * WARM_UP_FRACTION, timed=False)
    initial_count = process.samples_read
    process.run_turn(initial_count + MIN_BATCHES * process.record.batch_samples, seconds)
    return process.samples_read - initial_count
