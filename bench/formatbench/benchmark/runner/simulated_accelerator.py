"""A simulated accelerator, fed with the batch times that a trial measured."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# Each worker may be this many batches ahead of the accelerator, as in PyTorch's DataLoader.
PREFETCH_FACTOR = 2
# The trial's batches are repeated up to this many, so that it is the steady state that is measured.
_MIN_STEPS = 2000


class Delivery(NamedTuple):
    worker: int
    seconds: float
    """The worker's time to produce the batch."""
    step_seconds: float
    """The accelerator's time to process it."""


def simulate_utilization(deliveries: Sequence[Delivery], prefetch: int = PREFETCH_FACTOR) -> float:
    """Return step time over total time, excluding the wait for the first batch, as MLPerf Storage does.

    The accelerator consumes `deliveries` in order. Its clock is simulated: a trial is a fraction of an epoch,
    and over so few real steps, prefetched batches would hide stalls.
    """
    workers = {delivery.worker for delivery in deliveries}
    ready_times = dict.fromkeys(workers, 0.0)
    consume_times = {worker: deque([0.0] * prefetch, prefetch) for worker in workers}
    first_start, idle_time, busy_seconds = None, 0.0, 0.0
    for worker, seconds, step_seconds in [*deliveries] * -(-_MIN_STEPS // len(deliveries)):
        ready_times[worker] = max(ready_times[worker], consume_times[worker][0]) + seconds
        start = max(idle_time, ready_times[worker])
        consume_times[worker].append(start)
        first_start = start if first_start is None else first_start
        idle_time, busy_seconds = start + step_seconds, busy_seconds + step_seconds
    return min(1.0, busy_seconds / (idle_time - (first_start or 0.0)))
