"""Estimate the completed fraction of a conversion, over all passes, from the time that each takes."""

from collections.abc import Callable
from time import perf_counter

from formatbench.process.signals import raise_if_interrupted


class PassProgress:
    """Projects the current pass from its own rate, and later passes from the latest I/O time per sample.

    Later passes only copy the same bytes. `report` receives the stage's name and the completed fraction.
    """

    def __init__(self, pass_count: int, report: Callable[[str, float], None]) -> None:
        self._remaining_passes, self._report = pass_count, report
        self._start_time, self._fraction = perf_counter(), 0.0
        self._io_seconds, self._io_samples = 0.0, 0.0

    def skip_passes(self, pass_count: int = 1) -> None:
        """Exclude `pass_count` passes that an earlier conversion finished."""
        self._remaining_passes -= pass_count

    def begin_pass(
        self,
        stage: str,
        sample_count: int,
        *,
        pass_count: int = 1,
        resume_at: int = 0,
        is_io_only: bool = True,
    ) -> None:
        """Begin `pass_count` passes.

        Unless `is_io_only`, the caller reports its I/O time with `record_io`.
        """
        self._remaining_passes -= pass_count
        self._stage, self._sample_count, self._is_io_only = stage, sample_count, is_io_only
        self._pass_samples = pass_count * sample_count - resume_at
        self._processed_samples, self._pass_start_time = 0.0, perf_counter()
        self._report(stage, self._fraction)

    def record_io(self, sample_count: int, seconds: float) -> None:
        self._io_samples += sample_count
        self._io_seconds += seconds

    def advance(self, sample_count: float) -> None:
        raise_if_interrupted()
        now = perf_counter()
        self._processed_samples += sample_count
        if self._is_io_only:
            self._io_samples, self._io_seconds = self._processed_samples, now - self._pass_start_time
        pending_samples = max(self._pass_samples - self._processed_samples, 0)
        remaining_seconds = (now - self._pass_start_time) * pending_samples / (self._processed_samples or 1)
        later_samples = self._remaining_passes * self._sample_count
        remaining_seconds += later_samples * self._io_seconds / (self._io_samples or 1)
        elapsed_seconds = now - self._start_time
        if elapsed_seconds:
            self._fraction = max(self._fraction, elapsed_seconds / (elapsed_seconds + remaining_seconds))
        self._report(self._stage, self._fraction)
