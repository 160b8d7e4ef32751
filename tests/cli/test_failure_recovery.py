"""The command in a subprocess, with signals, full disks and extreme data."""

import os
import resource
import signal
import subprocess
import tempfile
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from PIL import Image

import formatbench as library
from fork_warnings import allow_fork_warnings
from formatbench.results.file import load_result
from runs import COMMAND
from source_files import make_image_bytes, make_voc_xml, write_files

# Setting a resource limit for a command takes a fork.
pytestmark = [pytest.mark.slow, allow_fork_warnings]

BRIEF = ("--access", "sequential", "--cache", "warm", "--writes", 1, "--no-report", "-o", "r.json")
DIGITS = ("digits", "--samples", 2000)


class Shell:
    """Starts commands in a directory, with a unique TMPDIR that identifies their processes."""

    def __init__(self, directory):
        self.working_directory, self.temporary_directory = directory / "here", directory / "temporary"
        for entry in (self.working_directory, self.temporary_directory):
            entry.mkdir()

    def start(self, *arguments, file_bytes=None):
        def set_limits():
            if file_bytes is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            cwd=self.working_directory,
            env=os.environ | {"TMPDIR": str(self.temporary_directory)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
            preexec_fn=set_limits,
        )

    def run(self, *arguments, **limits):
        process = self.start(*arguments, **limits)
        output = process.communicate()[0]
        assert "Traceback" not in output
        return process.returncode, output

    def interrupt(self, arguments, trigger, signal_number):
        """Signal the process group, as a terminal does, once `trigger` is printed or returns true."""
        with self.start(*arguments) as process:
            if isinstance(trigger, str):
                assert any(trigger in line for line in process.stdout)
            else:
                while not trigger():
                    assert process.poll() is None, process.stdout.read()
                    time.sleep(0.01)
            os.killpg(process.pid, signal_number)
            assert "Traceback" not in process.stdout.read()
        assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 130)
        psutil.wait_procs(self.list_processes(), 3)
        assert not self.list_processes()
        assert signal_number == signal.SIGKILL or not self.list_leftovers()

    def list_processes(self):
        processes = psutil.process_iter(["environ"], ad_value=None)
        return [
            entry
            for entry in processes
            if (entry.info["environ"] or {}).get("TMPDIR") == str(self.temporary_directory)
        ]

    def list_leftovers(self):
        return [
            *self.temporary_directory.iterdir(),
            *self.working_directory.glob(".formatbench-*"),
            *self.working_directory.rglob(".*.json.*"),
        ]

    def load_result_file(self):
        return load_result(self.working_directory / "r.json")


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def assert_complete(result, rounds):
    assert (bool(result.finished), len(result.verdict), result.failed) == (True, 1, False)
    assert {tuple(trial.round for trial in read.trials) for read in result.reads} == {tuple(range(rounds))}
    assert len(result.datasets[0].round_seconds) == rounds
    assert all(store.verified and len(store.write_seconds) == 1 and store.cut_file for store in result.stores)


@pytest.mark.parametrize(
    ("phase", "signal_number"),
    [
        ("preparing", signal.SIGINT),
        ("preparing", signal.SIGKILL),
        ("write 1", signal.SIGTERM),
        ("verifying", signal.SIGHUP),
        ("pilot", signal.SIGINT),
        ("round 1", signal.SIGKILL),
        ("round 2", signal.SIGHUP),
        ("corruption", signal.SIGTERM),
    ],
)
def test_a_run_that_is_stopped_in_any_phase_is_resumed_to_the_same_shape(shell, phase, signal_number):
    shell.interrupt(
        ("run", *DIGITS, "-f", "raw", "-f", "tfrecord", "--rounds", 2, *BRIEF), phase, signal_number
    )
    assert shell.run("run", "--resume", "-o", "r.json", "--no-report")[0] == 0
    assert_complete(shell.load_result_file(), 2)
    assert not shell.list_leftovers()


def test_a_run_that_is_stopped_in_its_report_gets_it_on_resuming(shell):
    shell.interrupt(("run", *DIGITS, "-f", "raw", "--quick", "-o", "r.json"), "Verdict", signal.SIGINT)
    before = shell.load_result_file()
    assert shell.run("run", "--resume", "-o", "r.json")[0] == 0
    assert (shell.load_result_file(), (shell.working_directory / "r-report/report.html").exists()) == (
        before,
        True,
    )


def test_a_run_with_a_budget_is_resumed(shell):
    arguments = ("run", *DIGITS, "-f", "raw", "--budget", "10m", "--rounds", 2, *BRIEF)
    shell.interrupt(arguments, "round 1", signal.SIGINT)
    assert shell.run("run", "--resume", "--budget", "10m", "-o", "r.json", "--no-report")[0] == 0
    assert_complete(shell.load_result_file(), 2)


@pytest.mark.needs("distributed")
@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_a_run_on_a_local_cluster_is_resumed(shell, signal_number):
    arguments = ("run", *DIGITS, "-f", "raw", "--rounds", 2, "--scheduler", "local", *BRIEF)
    shell.interrupt(arguments, "round 1", signal_number)
    assert "(--scheduler)" in shell.run("run", "--resume", "-o", "r.json")[1]
    assert shell.run(*arguments, "--resume")[0] == 0
    assert_complete(shell.load_result_file(), 2)
    assert ({read.hosts for read in shell.load_result_file().reads}, shell.list_leftovers()) == ({1, 2}, [])


@pytest.mark.parametrize(
    ("phase", "signal_number"), [("Reading", signal.SIGINT), ("Writing", signal.SIGKILL)]
)
def test_a_conversion_that_is_stopped_leaves_the_old_store(shell, phase, signal_number):
    shell.run("convert", "digits", "--samples", 5, "store", "-f", "raw")
    arguments = ("convert", "digits", "store", "-f", "jpeg", "--overwrite", "--samples")
    shell.interrupt((*arguments, 10_000), phase, signal_number)
    assert len(library.open(shell.working_directory / "store")) == 5
    assert (shell.run(*arguments, 6)[0], shell.list_leftovers(), os.listdir(shell.working_directory)) == (
        0,
        [],
        ["store"],
    )


def test_next_command_deletes_files_extracted_by_a_killed_one(shell):
    with zipfile.ZipFile(shell.working_directory / "a.zip", "w") as archive:
        archive.writestr("a.jpg", make_image_bytes())
    shell.interrupt(("run", "a.zip", "-f", "raw", *BRIEF), "preparing", signal.SIGKILL)
    assert list(shell.temporary_directory.iterdir())
    assert (shell.run("inspect", "a.zip")[0], list(shell.temporary_directory.iterdir())) == (0, [])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_gate_that_is_stopped_leaves_no_process_and_no_checkout(shell, signal_number):
    loader = "def make():\n    while True:\n        yield [0]\n"
    write_files(shell.working_directory, {"load.py": loader})
    for git_arguments in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m First"):
        subprocess.run(
            ["git", *git_arguments.split()], cwd=shell.working_directory, check=True, capture_output=True
        )
    gate = ("loader", "load.py:make", "--count", 1, "--base-rev", "HEAD", "--count-seconds", 0.1)
    shell.interrupt(
        gate, lambda: any(entry.status() == "stopped" for entry in shell.list_processes()), signal_number
    )
    shell.run(*gate, "--budget", "1s", "--seconds", 0.01)
    assert not shell.list_leftovers()


def test_claims_that_are_stopped_leave_nothing(shell):
    shell.interrupt(("claims", "--only", 13, "--quick"), "verifying", signal.SIGTERM)
    assert not list(shell.working_directory.iterdir())


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", pytest.param("lmdb", marks=pytest.mark.needs("lmdb"))])
def test_full_disk_does_not_fail_the_format_and_the_run_resumes(shell, name):
    # The prepared images fit, and no file that holds more than those.
    limit = {"file_bytes": 2000 * 28 * 28 + 4096}
    code, output = shell.run("convert", *DIGITS, "store", "-f", name, **limit)
    assert (code, "is full (File too large)" in output, "Rerun" in output) == (2, True, True)
    assert os.listdir(shell.working_directory) == [".store.converting"]
    assert shell.run("convert", *DIGITS, "store", "-f", name, "--resume")[0] == 0
    assert (len(library.open(shell.working_directory / "store")), os.listdir(shell.working_directory)) == (
        2000,
        ["store"],
    )
    code, output = shell.run("run", *DIGITS, "-f", name, "--rounds", 1, *BRIEF, **limit)
    assert (code, "is full (File too large)" in output, "--resume" in output) == (2, True, True)
    assert shell.run("run", "--resume", "-o", "r.json", "--no-report")[0] == 0
    assert_complete(shell.load_result_file(), 1)


def test_a_disk_that_is_full_from_the_start_is_named(shell):
    code, output = shell.run("run", *DIGITS, file_bytes=4096)
    assert (
        code,
        f"{shell.working_directory} is full" in output,
        list(shell.working_directory.iterdir()),
    ) == (2, True, [])


def test_full_disk_during_extraction_names_tmpdir(shell):
    with zipfile.ZipFile(shell.working_directory / "a.zip", "w") as archive:
        # Images are read in place, and only annotations are unpacked.
        archive.writestr("a.jpg", make_image_bytes())
        archive.writestr("a.xml", make_voc_xml(*[("cat", 1, 1, 9, 9)] * 100))
    code, output = shell.run("inspect", "a.zip", file_bytes=4096)
    assert (code, "TMPDIR" in output, shell.list_leftovers()) == (2, True, [])


def test_concurrent_runs_finish_and_each_result_path_has_one_writer(shell):
    arguments = ("run", *DIGITS, "-f", "raw", "--rounds", 2, *BRIEF)
    with shell.start(*arguments) as named, shell.start(*arguments[:-2]) as unnamed:
        assert any("preparing" in line for line in named.stdout)
        named.send_signal(signal.SIGSTOP)
        refusal = shell.run(*arguments)
        named.send_signal(signal.SIGCONT)
        for process in (named, unnamed):
            process.stdout.read()
    assert (refusal[0], "by another run" in refusal[1], shell.list_leftovers()) == (2, True, [])
    for path in (shell.working_directory / "r.json", next(shell.working_directory.glob("results/*.json"))):
        assert_complete(load_result(path), 2)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_a_run_that_asks_only_for_cold_reads_on_tmpfs_is_refused(shell):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        code, output = shell.run("run", *DIGITS, "--cache", "cold", "--dir", directory)
        assert (code, "No case can run" in output, os.listdir(directory)) == (2, True, [])


def test_a_50_megapixel_image_and_one_of_10_000_boxes_are_measured(shell):
    boxes = [("cell", n % 100, n // 100, n % 100 + 5, n // 100 + 5) for n in range(10_000)]
    source = write_files(
        shell.working_directory / "set", {"vast.xml": make_voc_xml(*boxes, size=(8660, 5774))}
    )
    Image.linear_gradient("L").resize((8660, 5774)).convert("RGB").save(source / "vast.jpg")
    assert shell.run("run", "set", "-f", "raw", "-f", "tfrecord", "--rounds", 1, *BRIEF)[0] == 0
    assert_complete(shell.load_result_file(), 1)
    assert shell.load_result_file().datasets[0].boxes == 10_000
