"""Progress bars and messages, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from formatbench.reports.wording.text import to_printable
from formatbench.sources import downloads

# The estimate of the remaining time is unreliable below this completed fraction.
_MIN_FRACTION_FOR_ETA = 0.03
_LOG_INTERVAL_SECONDS = 60
_REDRAW_INTERVAL_SECONDS = 0.1
_NOTEBOOK_LINE_WIDTH = 80


def print_messages(*lines: str) -> None:
    for line in lines:
        print(to_printable(line), file=sys.stderr, flush=True)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback that takes the current activity and the completed fraction.

    It draws only when called, never from a thread, so it cannot disturb a trial. In a notebook it rewrites
    one line. In a log it prints a line when the activity changes, and once a minute.
    """
    console, start_seconds = Console(stderr=True), time.monotonic()
    is_live = console.is_terminal or console.is_jupyter
    interval_seconds = _REDRAW_INTERVAL_SECONDS if is_live else _LOG_INTERVAL_SECONDS
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    last_activity, last_draw_seconds = "", 0.0
    with Progress(
        *columns,
        console=Console(stderr=True, force_jupyter=False),
        auto_refresh=False,
        transient=True,
        disable=console.is_jupyter or not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=1.0, status="")

        def update_progress(activity: str, fraction: float) -> None:
            nonlocal last_activity, last_draw_seconds
            now, status = time.monotonic(), f"{fraction:4.0%}"
            if activity == last_activity and now - last_draw_seconds <= interval_seconds:
                return
            last_activity, last_draw_seconds = activity, now
            if fraction >= _MIN_FRACTION_FOR_ETA:
                minutes, seconds = divmod(round((now - start_seconds) * (1 - fraction) / fraction), 60)
                clock = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else minutes
                status += f", about {clock}:{seconds:02d} left"
            if console.is_jupyter:
                _rewrite_line(f"{activity} ({status.strip()})")
            elif is_live:
                description = to_printable(activity).ljust(28)
                bar.update(task, description=description, completed=fraction, status=status, refresh=True)
            else:
                print_messages(f"{activity} ({status.strip()})")

        try:
            yield update_progress
        finally:
            if console.is_jupyter:
                _rewrite_line("")


def _rewrite_line(line: str) -> None:
    print(f"\r{to_printable(line):{_NOTEBOOK_LINE_WIDTH}}\r", end="", file=sys.stderr, flush=True)


def enable_download_progress() -> None:
    downloads.progress_callback.set(_DownloadBar())


class _DownloadBar:
    """A bar on standard error for each file that is downloaded."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def __call__(self, file: str, done_bytes: int, total_bytes: int) -> None:
        if self._bar is None:
            label = TextColumn("Downloading {task.description}", markup=False)
            columns = label, BarColumn(), DownloadColumn(), TimeRemainingColumn()
            self._bar = Progress(*columns, console=Console(stderr=True, force_jupyter=False))
            self._bar.add_task(file)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done_bytes, total=total_bytes or None)
        if done_bytes == total_bytes:
            self._bar.stop()
            self._bar = None
