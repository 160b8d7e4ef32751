"""Synthetic saved runs with seeded noise, and a helper that runs a command in this process."""

import io
import json
from contextlib import chdir, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from formatbench.cli.app import main
from formatbench.results.runs import Case, SavedRun

START = datetime(2026, 1, 1, tzinfo=UTC)


def run_in_process(*arguments, cwd, **environment):
    """Run the command in this process, which avoids the import time of a new one."""
    with (
        chdir(cwd),
        mock.patch("sys.argv", ["formatbench", *map(str, arguments)]),
        mock.patch("signal.signal"),
        mock.patch.dict("os.environ", environment),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    output = stdout.buffer.getvalue().decode()
    return SimpleNamespace(returncode=exit_info.value.code, stdout=output, stderr=stderr.getvalue())


def make_noisy_run(
    rng, slowdowns=None, machine_factor=1.0, noise=0.01, drift=0.0, cases=12, controls=4, day=0, **fields
):
    """Build a run. `noise` varies by trial and `drift` by case. `slowdowns` maps case names to factors."""

    def make_case(name):
        level = machine_factor * (slowdowns or {}).get(name, 1) * np.exp(drift * rng.standard_t(5))
        return Case(list(level * np.exp(noise * rng.standard_t(4, 6))), is_control=name.startswith("control"))

    names = [f"case {n}" for n in range(cases)] + [f"control {n}" for n in range(controls)]
    defaults = {"kind": "run", "commit": f"commit{day}", "machine": {"cores": 2}, "versions": {"numpy": "1"}}
    return SavedRun(
        started=START + timedelta(day), cases={name: make_case(name) for name in names}, **defaults | fields
    )


def write_benchmarks(path, seconds, day=1, commit="a" * 40, **versions):
    """Write a pytest-benchmark file without raw data, with only the keys that formatbench reads."""
    content = {
        "machine_info": {
            "node": path.name,
            "system": "Linux",
            "python_version": "3.12.1",
            "versions": versions,
        },
        "commit_info": {"id": commit},
        "datetime": f"2026-01-{day:02d}T00:00:00",
        "benchmarks": [{"fullname": name, "stats": {"median": value}} for name, value in seconds.items()],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
