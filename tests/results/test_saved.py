import pytest

from formatbench.errors import InputError
from formatbench.results.file import encode_result
from formatbench.results.saved import load_run, load_runs
from runs import make_case, make_result
from saved_runs import write_benchmarks


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"benchmarks": 3}', '{"schema": 1}', '{"schema": 1, "kind": "loader"}']
)
def test_another_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(InputError, match=r"odd\.json is not a valid"):
        load_run(tmp_path / "odd.json")


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "fast"])
def test_an_impossible_time_is_refused(tmp_path, seconds):
    write_benchmarks(tmp_path / "b.json", {"case": seconds})
    with pytest.raises(InputError, match="not a valid saved run"):
        load_run(tmp_path / "b.json")


def test_runs_load_in_chronological_order_and_other_files_are_named(tmp_path):
    write_benchmarks(tmp_path / "a.json", {"case": 1}, day=9)
    write_benchmarks(tmp_path / "below/b.json", {"case": 1}, day=3)
    (tmp_path / "c.json").write_bytes(encode_result(make_result(make_case("raw", [1]))))
    (tmp_path / "d.json").write_text("{")
    runs, (load_error,) = load_runs(tmp_path)
    assert list(runs) == ["c.json", "below/b.json", "a.json"]
    assert "d.json" in load_error
