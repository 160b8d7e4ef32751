"""Runs without long trials or rendered report figures."""

from contextlib import contextmanager
from unittest import mock

from msgspec.structs import replace

from forks import use_fork_server
from formatbench.benchmark.plan import create_run_settings


@contextmanager
def shorten_runs():
    """Measuring processes are forked, and a trial is a single pass. A context manager, and a decorator."""

    def create_short_settings(request):
        return replace(create_run_settings(request), trial_seconds=0.0)

    with (
        use_fork_server(),
        mock.patch("formatbench.benchmark.run.create_run_settings", create_short_settings),
        skip_figure_rendering(),
    ):
        yield


def skip_figure_rendering():
    """Build a report's figures without rendering them. Their files are not valid images."""
    return mock.patch("formatbench.reports.report_directory.encode_png", return_value=b"not drawn")
