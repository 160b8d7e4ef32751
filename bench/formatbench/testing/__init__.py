"""The conformance suite for formats.

With pytest, subclass `FormatTests`. Without it, call `check_format`, or run `formatbench formats --check`.
"""

import tempfile
import traceback
import unittest
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from formatbench.errors import FormatbenchError, RemoteError, UnsupportedError
from formatbench.formats.registry import parse_format
from formatbench.storage.scratch import create_remote_scratch, create_scratch_directory
from formatbench.storage.urls import to_local_path
from formatbench.testing.checks import CHECKS, FormatUnderTest

__all__ = ["FormatTests", "Outcome", "check_format"]


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Literal["passed", "skipped", "failed"]
    detail: str = ""
    """The failure, or why the format does not support some or all of the check."""


def check_format(format: str, dir: str | None = None) -> list[Outcome]:
    """Run every check on `format`, written as for `-f`: `name:option=value` or `file.py:Class`.

    The stores go in a temporary directory or prefix under `dir`, a path or a URL, and are removed.
    """
    return [_run_check(format, check, dir)[0] for check in CHECKS]


class FormatTests:
    """A pytest test for each check. Name the subclass `Test…` and set `format`, written as for `-f`."""

    format: str
    dir: str | None = None
    """As for `check_format`."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "check" in metafunc.fixturenames:
            metafunc.parametrize("check", CHECKS)

    def test_conforms(self, check: str) -> None:
        outcome, cause = _run_check(self.format, check, self.dir)
        if outcome.status == "skipped":
            raise unittest.SkipTest(outcome.detail)
        if outcome.status == "failed":
            raise AssertionError(outcome.detail) from cause


def _run_check(format_spec: str, check: str, dir: str | None) -> tuple[Outcome, Exception | None]:
    name, format = parse_format(format_spec)
    path = to_local_path(dir) if dir else None
    with (
        create_scratch_directory(Path(path or tempfile.gettempdir())) as scratch,
        create_remote_scratch(dir) if dir and path is None else nullcontext() as remote,
    ):
        (scratch / "stores").mkdir()
        subject = FormatUnderTest(name, format, scratch / "stores", remote)
        try:
            CHECKS[check](subject)
        except RemoteError:
            # A server error is not a failure of the format.
            raise
        except Exception as error:
            # Any exception is a failure, except `UnsupportedError` from `resolve`, before a dataset is
            # written.
            if subject.tested_datasets or not isinstance(error, UnsupportedError):
                detail = ": ".join([*subject.tested_datasets[-1:], _describe_error(error)])
                return Outcome(check, "failed", detail), error
            subject.skip_reasons.append(str(error))
    if not subject.tested_datasets:
        return Outcome(check, "skipped", next(iter(subject.skip_reasons), "it holds none of the forms")), None
    return Outcome(check, "passed", "; ".join(dict.fromkeys(subject.skip_reasons))), None


def _describe_error(error: Exception) -> str:
    if isinstance(error, FormatbenchError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"it raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
