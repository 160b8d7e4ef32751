"""`formatbench run` with concurrent runs, full disks and overlapping paths."""

import errno
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest

from forks import use_fork_server
from formatbench.api import output_paths
from formatbench.formats.library import Library
from formatbench.results.file import encode_result, load_result
from formatbench.results.schema import Goal, Request
from runs import BAD_FORMAT_PREFIX, make_case, make_result
from saved_runs import run_in_process

TINY = ("digits", "--samples", 20)
REMOTE = ("run", *TINY, "-f", "lmdb", "--workers", 3, "--dir", "memory://bucket/x")


def save_result(directory, **changes):
    result = make_result(make_case("raw", [1, 2]))
    for name, value in changes.items():
        setattr(result, name, value)
    (directory / "results").mkdir()
    (path := directory / "results/run-1.json").write_bytes(encode_result(result))
    return path


def test_runs_that_start_in_one_second_get_a_result_file_each(tmp_path, monkeypatch):
    monkeypatch.setattr(output_paths.time, "strftime", lambda pattern: "run-now")
    with (
        output_paths.lock_new_result_path(tmp_path) as first,
        output_paths.lock_new_result_path(tmp_path) as second,
    ):
        assert (first.name, second.name) == ("run-now.json", "run-now-2.json")
    assert not list((tmp_path / "results").iterdir())


def test_active_run_is_neither_resumed_nor_replaced(tmp_path):
    with output_paths.lock_result_path(path := save_result(tmp_path, finished=None)):
        assert "no interrupted run" in run_in_process("run", "--resume", cwd=tmp_path).stderr
        assert "written by another run" in run_in_process("run", *TINY, "-o", path, cwd=tmp_path).stderr
    assert output_paths.find_interrupted_result(tmp_path) == path


def test_a_run_killed_before_its_verdict_gets_it_on_resuming(tmp_path):
    path = save_result(tmp_path)
    with mock.patch("formatbench.api.execution.open_sources", return_value=[]):
        assert run_in_process("run", "--resume", "--no-report", cwd=tmp_path).returncode == 0
    assert [verdict.dataset for verdict in load_result(path).verdict] == ["cells"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EFBIG])
@pytest.mark.parametrize("command", [("run", *TINY), ("convert", *TINY, "out")])
def test_a_full_disk_is_named(tmp_path, command, code):
    first_write = (
        "prepared_source.PreparedSource.__init__" if command[0] == "run" else "spool.Spool.save_state"
    )
    with mock.patch(f"formatbench.conversion.{first_write}", side_effect=OSError(code, os.strerror(code))):
        process = run_in_process(*command, "-f", "raw", cwd=tmp_path)
    assert (process.returncode, f"{tmp_path} is full" in process.stderr) == (2, True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("command", [("run", *TINY), ("convert", *TINY, "out", "-fraw"), ("claims",)])
def test_read_only_directory_is_named(tmp_path, command):
    # Permissions would not stop root.
    with mock.patch("os.access", return_value=False):
        process = run_in_process(*command, cwd=tmp_path)
    assert (process.returncode, "is not writable" in process.stderr, os.listdir(tmp_path)) == (2, True, [])


def test_a_source_of_no_samples_is_refused(tmp_path):
    (tmp_path / "none.tfrecord").touch()
    process = run_in_process("run", "none.tfrecord", cwd=tmp_path)
    assert (process.returncode, "no records" in process.stderr, os.listdir(tmp_path)) == (
        2,
        True,
        ["none.tfrecord"],
    )


@pytest.mark.parametrize("source", ["data", "data/", "data/manifest.json", "data/*/a.jpg"])
def test_a_remote_source_is_never_written_to(tmp_path, source):
    pytest.importorskip("fsspec")
    process = run_in_process(
        "run", f"memory://bucket/{source}", "--dir", "memory://bucket/data/x", cwd=tmp_path
    )
    assert (process.returncode, "is inside the source" in process.stderr) == (2, True)
    output_paths.check_url_outside_sources("memory://bucket/data-2", [f"memory://bucket/{source}"])


def test_each_workers_copy_is_planned_for(tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    pytest.importorskip("lmdb")
    output = " ".join(run_in_process(*REMOTE, "--budget", "1m", "--dry-run", cwd=tmp_path).stdout.split())
    assert all(
        expected_text in output
        for expected_text in ("budget of 60 s", "prefix of memory://bucket/x", "first: lmdb.")
    )
    monkeypatch.setattr("formatbench.formats.lmdb.Lmdb.estimate_bytes", lambda *_: 10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=25 * 10**6))
    assert "takes about 30 MB" in run_in_process(*REMOTE, cwd=tmp_path).stderr


def test_a_run_with_an_option_of_a_later_version_is_not_resumed(tmp_path):
    save_result(tmp_path, finished=None, request=Request(source_options={"later": 1}))
    process = run_in_process("run", "--resume", cwd=tmp_path)
    assert (process.returncode, "option 'later'" in process.stderr) == (2, True)


def test_resuming_names_a_result_that_it_cannot_read(tmp_path):
    save_result(tmp_path, finished=None, schema=99)
    assert "run-1.json has schema 99, newer" in run_in_process("run", "--resume", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("flags", "is_compatible"),
    [
        ((), True),
        (("--budget", "60s"), True),
        (("digits", "--need", 5), True),
        (("--samples", 20), True),
        (("--budget", "2m"), False),
        (("--samples", 21), False),
        (("--prefer", "size"), False),
    ],
)
def test_resuming_takes_any_of_the_runs_own_settings_and_no_others(tmp_path, flags, is_compatible):
    options = {"samples": 20, "seed": 3}
    request = Request(sources=("digits",), source_options=options, budget_seconds=60, goal=Goal(need=5))
    save_result(tmp_path, finished=None, request=request)
    with mock.patch("formatbench.api.execution.Run", side_effect=KeyboardInterrupt) as run_mock:
        process = run_in_process("run", "--resume", *flags, cwd=tmp_path)
    assert ("same sources and settings" in process.stderr) != is_compatible
    if is_compatible:
        assert (run_mock.call_args.args[0], run_mock.call_args.args[1][0].info.samples) == (request, 20)


def test_a_result_that_another_run_added_to_meanwhile_is_not_overwritten(tmp_path):
    path = save_result(tmp_path, finished=None)
    later = encode_result(make_result(make_case("raw", [1, 2, 3])))
    with mock.patch(
        "formatbench.api.execution.open_sources", side_effect=lambda _: [] * path.write_bytes(later)
    ):
        process = run_in_process("run", "--resume", cwd=tmp_path)
    assert (process.returncode, "changed by another run" in process.stderr, path.read_bytes()) == (
        2,
        True,
        later,
    )


def test_a_run_stopped_while_preparing_neither_replaces_a_result_nor_blocks_its_name(tmp_path):
    before = (finished := save_result(tmp_path)).read_bytes()
    with mock.patch(
        "formatbench.conversion.prepared_source.PreparedSource.__init__", side_effect=KeyboardInterrupt
    ):
        processes = [
            run_in_process("run", *TINY, "-o", path, cwd=tmp_path) for path in (finished, "r.json", "r.json")
        ]
    assert [(process.returncode, "--resume" in process.stderr) for process in processes[:2]] == [
        (130, False),
        (130, True),
    ]
    assert (finished.read_bytes(), processes[2].returncode) == (before, 130)
    assert (
        "had finished"
        in run_in_process("run", "--resume", "-o", finished, "--no-report", cwd=tmp_path).stderr
    )


@pytest.fixture
def no_lance(monkeypatch):
    from formatbench.formats.lance import Lance

    monkeypatch.setattr(Lance, "library", Library("pylance", "no_such_module"))


def test_a_run_in_which_no_case_can_run_is_refused(tmp_path, no_lance):
    process = run_in_process("run", *TINY, "-f", "lance", cwd=tmp_path)
    assert (process.returncode, process.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert process.stderr.startswith(
        "Error: No case can run. lance: no_such_module is not installed; pip install"
    )


def test_skipped_explicit_format_is_reported_before_the_run(tmp_path, no_lance):
    with mock.patch("formatbench.api.execution.Run.measure", side_effect=KeyboardInterrupt):
        assert (
            "digits/lance is skipped" in run_in_process("run", *TINY, "-fraw", "-flance", cwd=tmp_path).stderr
        )
        assert "skipped" not in run_in_process("run", *TINY, "-f", "all", cwd=tmp_path).stderr


@use_fork_server()
def test_a_run_whose_cases_all_turn_out_to_be_skipped_exits_2(tmp_path):
    process = run_in_process(
        "run", *TINY, "-f", BAD_FORMAT_PREFIX + "Declining", "--quick", "--no-report", cwd=tmp_path
    )
    assert (process.returncode, "No case can run" in process.stderr, "Result: " in process.stdout) == (
        2,
        True,
        True,
    )
    assert "--resume" not in process.stderr


@pytest.mark.parametrize(("workers", "expects_warning"), [(1000, True), (700, True), (8, False)])
def test_warns_if_workers_would_exhaust_memory(tmp_path, monkeypatch, workers, expects_warning):
    monkeypatch.setattr("formatbench.benchmark.machine.get_usable_memory_bytes", lambda: 16 * 10**9)
    flags = "--samples", 1000, "-f", "raw", "--workers", workers, "--dry-run"
    process = run_in_process("run", "digits", *flags, cwd=tmp_path)
    assert (process.returncode, "of memory, and there is 16" in process.stderr) == (0, expects_warning)


@use_fork_server()
def test_a_filesystem_that_hides_its_cache_is_measured_with_an_unknown_one(tmp_path, monkeypatch):
    for count in ("mincore.count_cached_pages", "page_cache._count_with_cachestat"):
        monkeypatch.setattr(f"formatbench.storage.local.{count}", lambda descriptor, pages: 0)
    process = run_in_process(
        "run", *TINY, "-f", "raw", "--quick", "--no-report", "-o", "out.json", cwd=tmp_path
    )
    reads = load_result(tmp_path / "out.json").reads
    assert {(read.status, read.cache, len(read.trials)) for read in reads} == {("ok", "unknown", 1)}
    assert all(read.trials[0].traffic is None for read in reads)
    assert (process.returncode, "cache of its own" in process.stdout, "remote" in process.stdout) == (
        0,
        True,
        False,
    )
