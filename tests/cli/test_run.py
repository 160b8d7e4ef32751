"""`formatbench run` and `report`, as a user calls them."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from PIL import Image

from forks import use_fork_server
from runs import BAD_FORMAT_PREFIX, COMMAND
from runs import run_cli_subprocess as in_new_process
from saved_runs import run_in_process

SMALL = ("digits", "--samples", 20, "--quick", "--access", "sequential", "--cache", "warm")


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "timed out after 120 s"
        time.sleep(0.02)


@use_fork_server()
def test_a_run_prints_a_table_and_its_report_can_be_redrawn(tmp_path):
    process = run_in_process("run", *SMALL, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert all(f"\n{name} " in process.stdout for name in ("tfrecord", "raw", "float32", "hdf5", "jpeg"))
    assert len(process.stdout.splitlines()) <= 40
    assert max(map(len, process.stdout.splitlines())) <= 100
    assert "ranks nothing" in process.stdout
    assert "left)" in process.stderr
    assert list_names(tmp_path) == ["reports", "results"]
    (result,), (report,) = (tmp_path / "results").iterdir(), (tmp_path / "reports").iterdir()
    second_process = in_new_process("report", result, "-o", "again", cwd=tmp_path)
    assert second_process.stdout.partition("\nReport")[0] == process.stdout.partition("\nResult")[0]
    assert list_names(tmp_path / "again") == list_names(report)
    assert all(
        path.read_bytes() == (tmp_path / "again" / path.name).read_bytes() for path in report.iterdir()
    )


def test_a_dry_run_lists_the_cases_and_leaves_nothing(tmp_path):
    process = run_in_process("run", "clips", "--samples", 2, "--dry-run", "--dir", "new/deep", cwd=tmp_path)
    assert "to tensor" in process.stdout
    assert "float32: skipped, clips vary in length" in process.stdout
    assert "MB of disk" in process.stdout
    assert (process.returncode, list_names(tmp_path)) == (0, [])


@use_fork_server()
def test_a_failed_case_exits_1(tmp_path):
    process = run_in_process(
        "run", *SMALL, "-f", BAD_FORMAT_PREFIX + "Raising", "--no-report", "-o", "r.json", cwd=tmp_path
    )
    assert (process.returncode, list_names(tmp_path)) == (1, ["r.json"])
    assert "FAILED" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere"),
        (["-f", "hdf"], "Did you mean 'hdf5'?"),
        (["--access", "sequential,random"], "--access cannot be 'random'"),
        (["--size", "0x5"], "like 224x224"),
        (["--resume"], "no interrupted run"),
        (["digits", "-o", "mine.txt"], "mine.txt exists and is not a result file"),
        (["digits", "--dir", "mine.txt/below"], "mine.txt is not a directory"),
        (["digits", "--report", "mine.txt"], "mine.txt is not a directory"),
    ],
)
def test_bad_input_gets_one_message_and_costs_nothing(tmp_path, arguments, message):
    (tmp_path / "mine.txt").write_text("precious")
    process = run_in_process("run", *arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr
    assert (list_names(tmp_path), (tmp_path / "mine.txt").read_text()) == (["mine.txt"], "precious")


@use_fork_server()
def test_nothing_is_written_into_a_source(tmp_path):
    source = tmp_path / "pictures"
    source.mkdir()
    Image.new("RGB", (20, 10), "red").save(source / "a.jpg")
    refused = run_in_process("run", "pictures", "--dir", "pictures/scratch", cwd=tmp_path)
    assert (refused.returncode, "inside the source" in refused.stderr) == (2, True)
    process = run_in_process(
        "run", ".", *SMALL[3:], "-f", "raw:form=tensor", "--size", "8x4", "--no-report", cwd=source
    )
    assert (process.returncode, list_names(source)) == (0, ["a.jpg"])
    tensor = json.loads(next((tmp_path / "results").iterdir()).read_text())["datasets"][0]["tensor"]
    assert (tensor["width"], tensor["height"]) == (8, 4)


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@use_fork_server()
@pytest.mark.slow
def test_an_interrupted_run_is_resumed(tmp_path, signal_number, code):
    def load_trials():
        paths = list(tmp_path.glob("results/*.json"))
        return [read["trials"] for read in json.loads(paths[0].read_text())["reads"]] if paths else []

    arguments = ["run", *map(str, SMALL), "-f", "raw", "--rounds", "4", "--no-report"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: any(load_trials()))
        process.send_signal(signal_number)
        output = process.communicate()[1]
    assert process.returncode == code
    assert "Traceback" not in output
    if signal_number == signal.SIGINT:
        assert ("--resume" in output, list_names(tmp_path)) == (True, ["results"])
    saved_trials = [item[: min(map(len, load_trials()))] for item in load_trials()]
    assert "same sources and settings" in run_in_process("run", "thumbs", "--resume", cwd=tmp_path).stderr
    resumed = run_in_process(
        *(arguments if signal_number == signal.SIGINT else ["run", "--no-report"]), "--resume", cwd=tmp_path
    )
    assert (resumed.returncode, list_names(tmp_path)) == (0, ["results"])
    assert [
        (len(after), after[: len(before)]) for after, before in zip(load_trials(), saved_trials, strict=True)
    ] == [(4, k) for k in saved_trials]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_hung_adapter_does_not_outlive_a_killed_run(tmp_path):
    pids = tmp_path / "pids"
    arguments = ["run", *map(str, SMALL), "-f", f"{BAD_FORMAT_PREFIX}Hanging:pids={pids}"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        worker, child = (psutil.Process(int(pid)) for pid in pids.read_text().split())
        process.kill()
    child.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_help_loads_nothing_heavy(tmp_path):
    process = in_new_process("run", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--dry-run" in process.stdout
    assert "typer" in loaded
    assert not loaded & {"numpy", "rich", "pandas", "matplotlib", "h5py", "PIL"}
