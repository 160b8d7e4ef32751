"""The datasets that the suite measures, and the library versions that go into its JSON."""

import pytest

from formatbench.benchmark.machine import get_library_versions
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.sources.builtin import open_builtin

SAMPLES = {"thumbs": 5000, "scenes": 100}


def pytest_addoption(parser):
    parser.addoption("--samples", type=int, help="Samples of each dataset, in place of the suite's own.")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["versions"] = get_library_versions()


@pytest.fixture(scope="session", params=SAMPLES)
def prepared(request, tmp_path_factory):
    samples = request.config.getoption("samples", None) or SAMPLES[request.param]
    return PreparedSource(open_builtin(request.param, samples), tmp_path_factory.mktemp(request.param))
