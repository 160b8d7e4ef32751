"""A run's progress, and each dataset's part of its time budget."""

from collections.abc import Callable
from time import monotonic

ProgressCallback = Callable[[str, float], None]
"""Receives the current activity, and the fraction of the run that is finished."""


class Schedule:
    """`steps` is each dataset's amount of work. A budget counts from `start_time`, on the monotonic clock."""

    def __init__(
        self, progress: ProgressCallback, steps: list[float], start_time: float, budget_seconds: float | None
    ) -> None:
        self._progress, self._steps, self._start_time = progress, steps, start_time
        self._budget_seconds = None if budget_seconds is None else max(budget_seconds, 1e-3)
        self._name, self._done_steps, self._end_step = "", 0.0, 0.0
        self._dataset_start_time = start_time
        self.deadline: float | None = None

    def begin_dataset(self, index: int, name: str) -> None:
        """Give dataset `index` a part of the remaining time, in proportion to its work."""
        self._name, self._done_steps = name, sum(self._steps[:index])
        self._dataset_start_time = monotonic()
        self._end_step = self._done_steps + self._steps[index]
        if self._budget_seconds is not None:
            remaining_seconds = self._start_time + self._budget_seconds - monotonic()
            self.deadline = monotonic() + remaining_seconds * self._steps[index] / sum(self._steps[index:])

    @property
    def dataset_seconds(self) -> float:
        """The elapsed time of the current dataset."""
        return monotonic() - self._dataset_start_time

    def set_elapsed_seconds(self, seconds: float) -> None:
        """Count the dataset as having taken `seconds`, so that a resumed run's second setup is free."""
        refunded_seconds = self.dataset_seconds - seconds
        self._start_time += refunded_seconds
        if self.deadline is not None:
            self.deadline += refunded_seconds

    def advance_progress(self, activity: str, steps: float) -> None:
        self._done_steps = min(self._end_step, self._done_steps + steps)
        fraction = self._done_steps / sum(self._steps)
        if self._budget_seconds is not None:
            fraction = min(0.99, (monotonic() - self._start_time) / self._budget_seconds)
        self._progress(f"{self._name}: {activity}", fraction)
