"""The time budget of a search, and its progress."""

from collections.abc import Callable
from time import monotonic

from formatbench.benchmark.schedule import ProgressCallback


class Budget:
    """A timer that starts on construction. `reserved_seconds` are excluded, for work after the search."""

    def __init__(
        self, seconds: float, reserved_seconds: float = 0.0, clock: Callable[[], float] = monotonic
    ) -> None:
        self._seconds, self._clock = max(seconds - reserved_seconds, seconds / 2), clock
        self.progress: ProgressCallback = lambda activity, fraction: None
        self._start_seconds = clock()

    @property
    def spent_seconds(self) -> float:
        return self._clock() - self._start_seconds

    @spent_seconds.setter
    def spent_seconds(self, seconds: float) -> None:
        """A resumed search is not charged for making its stores again."""
        self._start_seconds = self._clock() - seconds

    @property
    def remaining_seconds(self) -> float:
        return self._seconds - self.spent_seconds

    @property
    def spent_fraction(self) -> float:
        return self.spent_seconds / self._seconds

    def report_progress(self, activity: str) -> None:
        self.progress(activity, min(0.99, self.spent_fraction))
