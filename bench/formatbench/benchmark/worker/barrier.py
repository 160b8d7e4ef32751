"""Synchronize a measuring process with the others that share its epoch."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from formatbench.benchmark.jobs import BarrierArrival, BarrierRelease, WorkerRank


@dataclass(frozen=True)
class Barrier:
    """Every process of a trial runs the same steps, and waits for the others between them."""

    rank: WorkerRank
    exchange: Callable[[BarrierArrival], BarrierRelease] | None = None
    """Blocks until all processes have called it. A single process never calls it."""

    def wait_for_all(self, *payload: float) -> list[tuple[float, ...]]:
        """Wait for the other processes, and return every process's `payload`."""
        if self.exchange and self.rank.worker_count > 1:
            return self.exchange(BarrierArrival(payload=payload)).payloads
        return [payload]

    def wait_for_start(self) -> None:
        """Sleep until a common start time, since the release reaches the processes one after another."""
        if self.exchange and self.rank.worker_count > 1:
            start_time = self.exchange(BarrierArrival()).start_time - self.rank.clock_offset
            time.sleep(max(0.0, start_time - time.perf_counter()))
