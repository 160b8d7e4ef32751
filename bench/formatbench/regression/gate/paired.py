"""The regression gate: measure pairs of new base and head processes until a decision or the deadline.

The two processes of a pair take short turns in random order, so that both see the same machine load. The idle
process is suspended, with all its workers.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec.structs import replace

from formatbench.analysis.statistics.estimates import estimate_paired_ratio
from formatbench.analysis.statistics.sequential_test import MIN_PAIRS, classify_ratio, run_sequential_test
from formatbench.regression.gate.loader_process import LoaderError, LoaderSpec, start_loader
from formatbench.regression.gate.pilot import NotComparableError, Pilot, run_pilot
from formatbench.regression.gate.single import WARM_UP_FRACTION, create_result
from formatbench.results.loader_gate import Decision, LoaderRecord, LoaderResult, LoaderTrial

type _Progress = Callable[[int], None]

# Minimum turn lengths, which keep the cost of resuming a small fraction of a turn.
_MIN_TURN_SECONDS = 0.025
_MIN_TURN_BATCHES = 2
# Suspension does not stop a disk, a server or a timer, so turns would hide the time spent waiting for them.
# Turns are disabled if CPU utilization is low, or grows by this factor when taking turns.
_MIN_CPU_UTILIZATION = 0.5
_MAX_CPU_UTILIZATION_GROWTH = 1.25
_IO_WAIT_NOTE = (
    "A loader seems to wait for something that suspension does not stop, such as a disk or a server, or else "
    "other work shares its cores. So each process read without a pause, which is noisier than taking turns."
)


@dataclass(frozen=True)
class GateSettings:
    threshold: float = 0.10
    budget_seconds: float = 600.0
    min_pairs: int = MIN_PAIRS
    seconds: float = 0.3
    """The approximate read time of the slower process of a pair."""
    count_seconds: float = 5.0
    """The time limit for counting the samples in each loader's epoch."""
    timeout_seconds: float = 120.0
    take_turns: bool = True


def run_gate(
    base: LoaderSpec, head: LoaderSpec, settings: GateSettings, progress: _Progress = lambda _: None
) -> LoaderResult:
    """Test whether `head` is slower than `base`. `progress` is called with the number of completed pairs."""
    result, start = create_result(head, base), time.monotonic()
    try:
        pilot = run_pilot(base, head, settings.seconds, settings.count_seconds, settings.timeout_seconds)
        result.base, result.head, result.notes = *pilot.records, pilot.notes
        pairs = _iter_pairs((base, head), pilot, settings, result, start + settings.budget_seconds, progress)
        times = ((1 / old.rate, 1 / new.rate) for old, new in pairs)
        result.decision = run_sequential_test(times, settings.threshold, settings.min_pairs)
        if result.decision.outcome == "pass" and (
            caveat := _check_epoch_time(*pilot.records, settings.threshold)
        ):
            result.decision = replace(result.decision, outcome="undecided", reason=caveat)
    except (NotComparableError, LoaderError) as error:
        reason = str(error)
        if isinstance(error, LoaderError):
            # A mistyped base is an input error. A base that fails, or did not exist yet, is not comparable.
            if error.loader is head or (error.unusable and base.target != head.target and not base.redirect):
                raise
            reason = f"The base cannot be measured. {error}"
        result.decision = Decision(outcome="not comparable", threshold=settings.threshold, reason=reason)
    result.elapsed_seconds = time.monotonic() - start
    return result


def _check_epoch_time(base: LoaderRecord, head: LoaderRecord, threshold: float) -> str | None:
    """Describe a regression in epoch time, which steady-state throughput misses if work moved to startup."""
    if not (samples := head.epoch_samples):
        return None
    old, new = (
        [trial.first_batch_seconds + samples / trial.rate for trial in side.trials] for side in (base, head)
    )
    ratio = estimate_paired_ratio(new, old)
    if classify_ratio(ratio, threshold) != "regression":
        return None
    return (
        f"The steady rate passes, but with the wait for its first batch the head's epoch takes "
        f"{ratio.value - 1:.0%} longer. That may not matter on a longer epoch: gate one to find out."
    )


def _iter_pairs(
    loaders: tuple[LoaderSpec, LoaderSpec],
    pilot: Pilot,
    settings: GateSettings,
    result: LoaderResult,
    deadline: float,
    progress: _Progress,
) -> Iterator[list[LoaderTrial]]:
    """Yield pairs while another is likely to end before `deadline`, adding each to the pilot's records."""
    if settings.take_turns and min(trial.cpu_share for trial in pilot.trials) < _MIN_CPU_UTILIZATION:
        result.notes.append(_IO_WAIT_NOTE)
    elif settings.take_turns:
        batches = pilot.samples // max(1, *(record.batch_samples for record in pilot.records))
        result.turns = max(1, min(batches // _MIN_TURN_BATCHES, int(pilot.seconds / _MIN_TURN_SECONDS)))
    pair_count, last_seconds = 0, 0.0
    while (start := time.monotonic()) + last_seconds < deadline:
        progress(pair_count)
        pair = _run_pair(loaders, pilot.samples, result.turns, settings.timeout_seconds)
        last_seconds = time.monotonic() - start
        growth = (new.cpu_share / old.cpu_share for old, new in zip(pilot.trials, pair, strict=True))
        if not pair_count and result.turns > 1 and max(growth) > _MAX_CPU_UTILIZATION_GROWTH:
            result.turns = 1
            result.notes.append(_IO_WAIT_NOTE)
            continue
        for record, trial in zip(pilot.records, pair, strict=True):
            record.trials.append(trial)
        pair_count += 1
        yield pair


def _run_pair(
    loaders: tuple[LoaderSpec, LoaderSpec], samples: int, turn_count: int, timeout_seconds: float
) -> list[LoaderTrial]:
    with ExitStack() as stack:
        processes = {}
        for side in _shuffle_sides():
            processes[side] = stack.enter_context(start_loader(loaders[side], timeout_seconds))
        startup_samples = max(process.samples_read for process in processes.values())
        warm_up_samples = startup_samples + round(samples * WARM_UP_FRACTION)
        for turn in range(turn_count + 1):
            for side in _shuffle_sides():
                processes[side].run_turn(warm_up_samples + samples * turn // turn_count, timed=turn > 0)
        return [processes[side].finish() for side in (0, 1)]


def _shuffle_sides() -> list[int]:
    return random.SystemRandom().sample((0, 1), 2)
