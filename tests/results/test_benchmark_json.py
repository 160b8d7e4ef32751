import pytest

from formatbench.results.benchmark_json import export_run, import_run
from formatbench.results.runs import from_result
from runs import make_case, make_result

RATES = [100, 104, 98, 103, 20, 101, 99]
RUN = from_result(make_result(make_case("raw", RATES), make_case("plain-read", RATES)))


def test_an_export_has_the_statistics_that_pytest_benchmark_computes():
    expected = pytest.importorskip("pytest_benchmark.stats").Stats()
    for rate in RATES:
        expected.update(1 / rate)
    actual = export_run(RUN)["benchmarks"][1]["stats"]
    assert {key: actual[key] for key in expected.fields} == pytest.approx(expected.as_dict())


def test_an_export_is_read_back_with_its_trials_sizes_and_controls():
    imported = import_run(export_run(RUN))
    assert (imported.started, imported.versions, list(imported.cases)) == (
        RUN.started,
        RUN.versions,
        list(RUN.cases),
    )
    for name, case in RUN.cases.items():
        for field in ("seconds", "unit", "identity", "is_control", "control_group"):
            assert getattr(imported.cases[name], field) == getattr(case, field)
    assert imported.cases["cells / raw / write"].sizes == {"bytes": 2_000_000}
