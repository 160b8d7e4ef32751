"""`formatbench report`, with one result file and with several."""

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from formatbench.cli.app import app
from formatbench.errors import InputError
from formatbench.reports import report_directory
from formatbench.reports.wording.verdict import compute_verdicts
from formatbench.results.file import encode_result
from formatbench.results.schema import Goal, Request
from full_results import UNSAFE_STRINGS
from runs import make_case, make_result


@pytest.fixture(autouse=True)
def working_directory_without_charts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report_directory, "get_chart_entries", lambda result: ())


def make_run_result(rate=1000, dataset="cells", **fields):
    fields = {"access": "shuffled", "deliver": "tensor", "dataset": dataset} | fields
    rates = [rate * factor for factor in (0.8, 1, 1, 1, 1, 1.25)]
    return make_result(make_case("raw", rates, **fields), make_case("hdf5", [3 * r for r in rates], **fields))


def run_report(tmp_path, *flags, **results):
    for name, result in results.items():
        (tmp_path / f"{name}.json").write_bytes(encode_result(result))
    files = [f"{name}.json" for name in results]
    process = CliRunner().invoke(app, ["report", *files, *flags], catch_exceptions=False)
    return " ".join(process.stdout.split())


def test_flags_override_the_goal_without_changing_the_file(tmp_path):
    result = make_run_result()
    result.request = Request(sources=("cells",), goal=Goal(need=2400))
    result.verdict = compute_verdicts(result)
    assert "-f hdf5" in run_report(tmp_path, a=result)
    output = run_report(tmp_path, "--max-size", "3MB", a=result)
    page, markdown = ((tmp_path / "a-report" / name).read_text() for name in ("report.html", "report.md"))
    for text in (output, page, markdown):
        assert ("-f raw" in text, "-f hdf5" in text, "2,400" in text) == (True, False, True)
    assert "--need 2400 --max-size 3.00MB" in page
    assert (tmp_path / "a.json").read_bytes() == encode_result(result)
    assert output.endswith("Report: a-report/report.html")


def test_side_by_side_shows_differences_and_an_unpaired_ratio(tmp_path):
    other = make_run_result(2000)
    other.machine = replace(other.machine, filesystem="xfs")
    output = run_report(tmp_path, a=make_run_result(), b=other, c=make_run_result(500))
    assert "storage ext4 xfs ext4" in output
    assert "raw 1.00k 2.00k 500 2.0× 1.28–3.1 0.50× 0.32–0.78" in output
    assert ("not paired" in output, "Warnings" in output) == (True, False)
    assert all(f"Verdict of {name}" in output for name in ("A (a.json)", "B (b.json)", "C (c.json)"))
    assert "| raw | 1.00k | 2.00k | 500 | 2.0× |" in (tmp_path / "a-vs-2-runs-report/report.md").read_text()
    assert ">1.28–3.1<" in (tmp_path / "a-vs-2-runs-report/report.html").read_text()


def test_other_work_or_other_data_gets_a_warning_and_no_ratio(tmp_path):
    other = make_run_result(2000)
    other.reads[0].batch_size = 64
    output = run_report(tmp_path, a=make_run_result(), b=other)
    assert "raw did other work: batch size 32 → 64" in output
    assert "hdf5 3.00k 6.00k 2.0× 1.28–3.1 raw 1.00k 2.00k other work" in output
    other.datasets[0].fingerprint = "v1:1"
    output = run_report(tmp_path, a=make_run_result(), b=other)
    assert "cells is not the same data in A and B" in output
    assert "hdf5 3.00k 6.00k other data" in output
    assert "is not the same data" in (tmp_path / "a-vs-b-report/report.html").read_text()


def test_remote_run_is_compared_with_local_and_never_called_cold(tmp_path):
    remote = make_run_result(250, cache="unknown")
    remote.machine = replace(remote.machine, remote="s3")
    output = run_report(tmp_path, a=make_run_result(cache="cold"), b=remote)
    assert "cold, to tensor (in B remote, with the cache unknown)" in output
    assert "raw 1.00k 250 0.25×" in output
    assert "in B remote" not in run_report(
        tmp_path, a=make_run_result(cache="cold", deliver="pixels"), b=remote
    )


def test_a_remote_report_says_nothing_of_sizes_on_disk(tmp_path):
    result = make_run_result(cache="unknown")
    result.datasets[0].population = 5000
    phrases = ("size on disk", "projected on disk", "they take on disk", "is synced")
    for remote in (None, "s3"):
        result.machine = replace(result.machine, remote=remote)
        run_report(tmp_path, a=result)
        page = (tmp_path / "a-report/report.html").read_text()
        assert [phrase in page for phrase in phrases] == [not remote] * 4


def test_a_copy_of_a_dataset_under_another_name_is_that_dataset(tmp_path):
    copy = make_run_result(2000, dataset="cells-on-nfs")
    output = run_report(tmp_path, a=make_run_result(), b=copy)
    assert ("raw 1.00k 2.00k 2.0×" in output, "Warnings" in output) == (True, False)
    assert "formatbench convert cells-on-nfs" in output
    copy.datasets[0].fingerprint = "v1:1"
    assert "cells is not in B" in run_report(tmp_path, a=make_run_result(), b=copy)


def test_runs_with_nothing_in_common_say_so(tmp_path):
    other = make_run_result(dataset=UNSAFE_STRINGS[3])
    other.datasets[0].fingerprint = "v1:1"
    output = run_report(tmp_path, a=make_run_result(), b=make_run_result(cache="cold"), c=other)
    assert "No read of cells was measured in two runs" in output
    assert "cells is not in C" in output
    assert ("[bold]\\x1b[31m" in output, "\x1b" in output) == (True, False)


def test_eight_runs_fit_the_terminal_with_nothing_cut(tmp_path):
    runs = {f"run{index}": make_run_result(1000 * index) for index in range(1, 9)}
    for name, result in runs.items():
        result.machine = replace(result.machine, processor=f"{name} " + "with a long name " * 3)
    output = run_report(tmp_path, **runs)
    assert "processor H run8 with a long name with a long name with a long name" in output
    assert "raw 1.00k 8.00k 8.0× 5.1–12" in output


def test_too_many_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="at most 8"):
        run_report(tmp_path, *["a.json"] * 9)
