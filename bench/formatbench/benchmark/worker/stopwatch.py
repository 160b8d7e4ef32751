"""Measure the cost of an operation: wall time, CPU, disk and network."""

from collections.abc import Iterable
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from formatbench.process import resource_usage
from formatbench.storage.remote import traffic


class Cost(NamedTuple):
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    thread_seconds: float = 0.0
    """The part of `cpu_seconds` that the calling thread spent."""
    user_ticks: float = 0.0
    kernel_ticks: float = 0.0
    """The two tick counts are sampled, so only their ratio is meaningful."""
    disk_bytes: int = 0
    requests: int = 0
    remote_bytes: int = 0
    retries: int = 0


def sum_costs(costs: Iterable[Cost]) -> Cost:
    return Cost._make(map(sum, zip(Cost(), *costs, strict=True)))


class Stopwatch:
    """Starts on construction. The counters are read outside the measured interval.

    Without `count_io` it reads only the CPU counters, which is cheap enough for every batch.
    """

    def __init__(self, count_io: bool = True) -> None:
        self._start_io_counters = _read_io_counters() if count_io else ()
        self._start_cpu_counters = _read_cpu_counters()
        self.start = perf_counter()

    def stop(self) -> Cost:
        seconds = perf_counter() - self.start
        after = (*_read_cpu_counters(), *(_read_io_counters() if self._start_io_counters else ()))
        before = (*self._start_cpu_counters, *self._start_io_counters)
        deltas: list[Any] = [end - start for end, start in zip(after, before, strict=True)]
        return Cost(seconds, *deltas)


def _read_cpu_counters() -> tuple[float, ...]:
    return resource_usage.get_cpu_seconds(), thread_time(), *resource_usage.get_user_and_system_seconds()


def _read_io_counters() -> tuple[int, ...]:
    return resource_usage.get_disk_io_bytes() or 0, *traffic.get_counts()
