"""`formatbench compare`, as a user calls it."""

import json

import pytest

from saved_runs import run_in_process, write_benchmarks

NAME = "test_read[<b>|*]"


@pytest.mark.parametrize(
    ("head", "flags", "code"),
    [
        ({NAME: 1.01}, ("--drift", "2%"), 0),
        ({NAME: 1.01}, (), 3),
        ({NAME: 2}, (), 1),
        ({NAME: 2}, ("--threshold", "300%"), 0),
        ({"renamed": 1}, (), 4),
    ],
)
def test_it_exits_by_the_outcome(tmp_path, head, flags, code):
    write_benchmarks(tmp_path / "base.json", {NAME: 1}, numpy="1")
    write_benchmarks(tmp_path / "head.json", head, numpy="2")
    files = ("--markdown", "s.md", "-o", "c.json", "--benchmark-json", "b.json")
    process = run_in_process("compare", "base.json", "head.json", *flags, *files, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (code, "")
    assert NAME in process.stdout
    assert r"test\_read\[&lt;b&gt;\|\*\]" in (tmp_path / "s.md").read_text()
    assert json.loads((tmp_path / "c.json").read_text())["versions_changed"] == ["numpy 1 → 2"]
    assert [item["name"] for item in json.loads((tmp_path / "b.json").read_text())["benchmarks"]] == list(
        head
    )


def test_input_is_never_overwritten(tmp_path):
    write_benchmarks(tmp_path / "a.json", {NAME: 1})
    process = run_in_process("compare", "a.json", "a.json", "-o", "./a.json", cwd=tmp_path)
    assert (process.returncode, "already one of" in process.stderr) == (2, True)
