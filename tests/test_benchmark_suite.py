"""`bench/loaders` runs, and `compare` understands what pytest-benchmark makes of it."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from formatbench.results.saved import load_run
from source_files import list_installed_formats

SUITE = Path(__file__).parents[1] / "bench/loaders"


@pytest.mark.slow
def test_the_suite_covers_every_formats_write_and_read(tmp_path):
    pytest.importorskip("pytest_benchmark")
    command = [sys.executable, "-m", "pytest", SUITE, "--samples=4", "-p", "no:cacheprovider"]
    command += ["--benchmark-max-time=0", f"--basetemp={tmp_path / 'scratch'}", "--benchmark-json=run.json"]
    # pytest-benchmark times nothing if it sees that it was started from a parallel run.
    alone = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=alone)
    assert ran.returncode == 0, ran.stdout
    run = load_run(tmp_path / "run.json")
    cases = {name.partition("::")[2]: case for name, case in run.cases.items()}
    for dataset, format in product(("thumbs", "scenes"), list_installed_formats()):
        assert cases[f"test_write[{dataset}-{format}]"].sizes["bytes"] > 0
        assert cases[f"test_read[{dataset}-{format}-shuffled]"].identity["samples"] == 4
    assert sum(case.is_control for case in cases.values()) == 3
    assert "h5py" in run.versions
