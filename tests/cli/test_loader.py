"""`formatbench loader`, as a user calls it. Base and head differ so much that no noise can matter."""

import json
import venv

import pytest

from formatbench.cli.commands.loader_gate import _parse_arguments
from loaders import HERE
from saved_runs import run_in_process

QUICK = ("--seconds", 0.005)


def test_one_loader_is_measured_and_written_in_every_output_format(tmp_path):
    (tmp_path / "summary.md").write_text("Earlier step\n")
    files = ("-o", "out/r.json", "--markdown", "summary.md", "--benchmark-json", "b.json")
    process = run_in_process(
        "loader", HERE + "make_batches", "--count", 9, "--rounds", 2, *QUICK, *files, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    for title in ("steady samples/s", "start-up", "first batch", "stall p99", "CPU", "peak memory"):
        assert title in process.stdout
        assert f"| {title} |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "summary.md").read_text().startswith("Earlier step\n")
    head = json.loads((tmp_path / "out/r.json").read_text())["head"]
    (benchmark,) = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert head["epoch_samples"] == 270
    assert benchmark["stats"]["data"] == pytest.approx([t["seconds"] / t["samples"] for t in head["trials"]])
    assert run_in_process("compare", "out/r.json", "out/r.json", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("flags", "code", "outcome"),
    [
        (("--arg", "work=50000", "--base-arg", "work=1"), 1, "regression"),
        (("--arg", "work=1", "--base-arg", "work=50000", "--min-pairs", "8"), 0, "pass"),
        (("--base", HERE + "make_batches", "--budget", "1ms"), 3, "undecided"),
        (("--base", HERE + "make_slow_batches"), 4, "not comparable"),
    ],
)
@pytest.mark.slow
def test_a_gate_exits_by_its_outcome(tmp_path, flags, code, outcome):
    process = run_in_process(
        "loader", HERE + "make_batches", *flags, *QUICK, "--json", "--markdown", "s.md", cwd=tmp_path
    )
    assert (process.returncode, json.loads(process.stdout)["decision"]["outcome"]) == (code, outcome)
    assert (tmp_path / "s.md").read_text().startswith(f"## Loader gate: {outcome}\n")


def test_the_base_may_be_an_environment_without_formatbench(tmp_path):
    venv.create(tmp_path / "old", symlinks=True)
    (site,) = (tmp_path / "old").glob("lib/*/site-packages")
    (site / "numpy-0.1.dist-info").mkdir()
    (site / "numpy-0.1.dist-info/METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    (site / "numpy-0.1.dist-info/RECORD").write_text("numpy.py,,\n")
    (site / "numpy.py").touch()
    (tmp_path / "mine.py").write_text("import numpy\ndef make(): return [[0]] * 30")
    flags = ("--base-python", "old", "--budget", "1ms", *QUICK)
    process = run_in_process("loader", "mine:make", *flags, cwd=tmp_path, PYTHONPATH="")
    assert (process.returncode, "numpy 0.1 → " in process.stdout) == (3, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.py", "old"]


def test_arguments_are_json_or_else_text():
    requested = ["a=8", "b=False", "c=data/x=1", 'd="8"', "e=[1, 2]", "f=", "g=NaN", "h=007"]
    expected = {"a": 8, "b": False, "c": "data/x=1", "d": "8", "e": [1, 2], "f": "", "g": "NaN", "h": "007"}
    assert _parse_arguments("--arg", requested) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine.py"], "Write module:function"),
        (["absent:make"], "no module 'absent'"),
        ([HERE + "make_batches", "--base", HERE + "plian"], "has no 'plian'"),
        (["m:f", "--threshold", "0.1"], "with its sign"),
        (["m:f", "--threshold", "5%"], "no base is named"),
        (["m:f", "--no-turns"], "no base is named"),
        (["m:f", "--base", "m:g", "--budget", "10"], "in ms, s, m or h"),
        (["m:f", "--arg", "size"], "key=value"),
        (["m:f", "--count", "0"], "--count is '0'"),
        (["m:f", "--base-python", "nowhere"], "is not a program"),
        (["m:f", "--base-rev", "HEAD"], "needs a git repository"),
        (["m:f", "--base", "m:g", "--rounds", 3], "Drop --rounds"),
        (["m:f", "-o", "."], "is a directory"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, message):
    process = run_in_process("loader", *arguments, cwd=tmp_path, GIT_CEILING_DIRECTORIES=str(tmp_path.parent))
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert message in process.stderr
