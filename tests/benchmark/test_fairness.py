"""One real run of adapters that each break a fairness rule, and what the harness reports about them."""

import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from forks import use_fork_server
from formatbench.analysis.cautions import detect_cautions
from formatbench.analysis.ranking import rank_workloads
from formatbench.errors import InputError
from formatbench.reports.wording.notes import describe_missing_cases, format_label, list_run_notes
from runs import BAD_FORMAT_PREFIX, TinyDataset, run_benchmark

EXPECTED_FAILURES = {
    "Proxy": "a lazy object",
    "Dropping": "returned sample 8 at index 7; expected sample 7",
    "Repeating": "returned duplicate sample 6 at index 7; expected sample 7",
    "Corrupting": "'boxes' of sample 7",
    "Narrowing": "'label' came back as int32",
    "Forgetting": "'name' is missing",
    "Sorting": "read by index",
    "Reencoding": "must never be re-encoded",
    "DroppingWhenTimed": "in a timed trial",
    "Raising": "RuntimeError: no luck (bad_formats.py",
    "RaisingEarly": "RuntimeError: no luck",
    "Tolerant": "only floats may be rounded",
    "CrashingEarly": "crashed (Abort",
    "Unable": "RuntimeError: no luck",
    "Linking": "more is a link",
}
OTHER_FORMATS = ("Lazy", "Reusing", "Crashing", "Sparse", "Spilling", "Miscounting", "Threaded", "Unready")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
@use_fork_server()
def result(disk):
    formats = (
        "raw",
        "jpeg",
        "tfrecord:compression=gzip",
        *(BAD_FORMAT_PREFIX + name for name in (*EXPECTED_FAILURES, *OTHER_FORMATS)),
    )
    return run_benchmark(disk(), formats=formats)


@pytest.fixture
def cold_result(result, cold_disk):
    return result


def find_store(result, name):
    return next(store for store in result.stores if store.format in (name, BAD_FORMAT_PREFIX + name))


def find_cases(result, name):
    """Return the sequential case, then the shuffled one."""
    return [read for read in result.reads if read.format in (name, BAD_FORMAT_PREFIX + name)]


@pytest.mark.parametrize(("name", "reason"), EXPECTED_FAILURES.items())
def test_a_store_that_fails_is_named_and_never_ranked(result, name, reason):
    store = find_store(result, name)
    assert (store.status, store.verified) == ("failed", False)
    assert reason in store.reason
    assert {case.status for case in find_cases(result, name)} == {"failed"}
    rankings = [ranking for group in rank_workloads(result, "tiny").values() for ranking in group]
    assert store.id not in {
        ranked_case.case.store for ranking in rankings for ranked_case in ranking.ranked_cases
    }
    assert any(
        store.format in line and reason in line
        for line in describe_missing_cases(result.stores, result.reads)
    )


@pytest.mark.parametrize("name", ["raw", "jpeg", "Unready"])
def test_correct_formats_are_unaffected_by_failing_ones(result, name):
    assert find_store(result, name).verified
    assert [(case.status, len(case.trials), case.copied) for case in find_cases(result, name)] == [
        ("ok", 1, ())
    ] * 2
    assert result.failed


def test_mapped_and_reused_memory_is_copied(result):
    assert [case.copied for case in find_cases(result, "Lazy")] == [("image",), ()]
    assert [case.copied for case in find_cases(result, "Reusing")] == [("image",), ("image",)]
    assert "copied" in detect_cautions(find_cases(result, "Lazy")[0])


def test_a_crash_fails_its_own_case_only(result):
    sequential, shuffled = find_cases(result, "Crashing")
    assert (sequential.status, shuffled.status) == ("ok", "failed")
    assert "crashed (Segmentation fault" in shuffled.reason
    assert "my last words" in shuffled.reason


def test_all_cases_of_a_workload_do_the_same_work(result):
    for workload in {read.workload for read in result.reads}:
        timed = [read for read in result.reads if read.workload == workload and read.trials]
        assert len({read.trials[0].samples for read in timed}) == 1
        assert len({read.trials[0].bytes for read in timed if read.form == "pixels"}) == 1
    batch = TinyDataset().batch
    payload = sum(getattr(column, "values", column).nbytes for column in batch.columns.values())
    assert find_cases(result, "raw")[0].trials[0].bytes == payload


def test_a_lossy_step_is_labelled(result):
    assert "PSNR" in find_store(result, "jpeg").lossy[0]
    assert all(
        "lossy" in format_label(result, record)
        for record in [find_store(result, "jpeg"), *find_cases(result, "jpeg")]
    )
    assert format_label(result, find_store(result, "raw")) == "raw"


def test_cold_reads_come_from_the_device_and_warm_ones_do_not(cold_result):
    warm, shuffled = (case.trials[0] for case in find_cases(cold_result, "raw"))
    assert warm.disk_bytes == 0
    assert shuffled.disk_bytes >= shuffled.bytes


@use_fork_server()
def test_private_cache_fails_the_cold_read_check(cold_disk):
    result = run_benchmark(
        cold_disk(),
        TinyDataset("pixels", 2000),
        formats=(BAD_FORMAT_PREFIX + "Remembering",),
        access=("shuffled",),
    )
    assert "without fetching them" in result.stores[0].reason


def test_a_store_that_one_pass_warms_is_a_cold_start(cold_result):
    assert format_label(cold_result, find_cases(cold_result, "raw")[1]) == "raw (cold start)"


def test_size_breakdown_covers_every_byte_of_a_valid_store(result):
    valid_stores = [
        store for store in result.stores if store.verified and store is not find_store(result, "Miscounting")
    ]
    assert [sum(store.size_breakdown.values()) for store in valid_stores] == [
        store.bytes for store in valid_stores
    ]
    assert find_store(result, "tfrecord:compression=gzip").uncompressed_size_breakdown


def test_size_breakdown_error_does_not_fail_the_store(result):
    store = find_store(result, "Miscounting")
    assert (store.verified, store.size_breakdown) == (True, {})
    assert "no size breakdown" in store.notes[0]


def test_bytes_written_outside_a_store_are_reported(cold_result):
    assert [store.format for store in cold_result.stores if "outside its store" in " ".join(store.notes)] == [
        BAD_FORMAT_PREFIX + "Spilling"
    ]


def test_size_includes_sidecars_and_separates_apparent_from_allocated(result):
    plain, sparse = find_store(result, "raw"), find_store(result, "Sparse")
    assert sparse.files == plain.files + 1
    assert 8_000_000 <= sparse.bytes - plain.bytes < 8_001_000
    assert sparse.allocated_bytes < 1_000_000


@linux_only
def test_threads_are_pinned_and_reported(result):
    case = find_cases(result, "Threaded")[0]
    assert case.status == "ok"
    assert case.trials[0].threads == 2
    assert "threads" in detect_cautions(case)


def test_every_form_has_a_raw_io_limit(result):
    limits = [(read.format, read.access) for read in result.reads if read.is_limit and read.trials]
    assert sorted(limits) == [
        (name, access)
        for name in ("plain-read", "plain-read:form=encoded")
        for access in ("sequential", "shuffled")
    ]


def test_a_case_that_cannot_run_keeps_its_row(result):
    sequential, shuffled = find_cases(result, "tfrecord:compression=gzip")
    assert (sequential.status, shuffled.status) == ("ok", "skipped")
    assert "drop its compression" in shuffled.reason


def test_our_own_reader_is_disclosed(result):
    assert any("tf.data" in note for note in list_run_notes(result))


def test_each_round_has_fresh_processes_and_the_idle_ones_are_suspended(tmp_path):
    run_benchmark(
        tmp_path,
        formats=(f"{BAD_FORMAT_PREFIX}Logging:log={tmp_path}/log",),
        rounds=2,
        access=("sequential",),
    )
    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert len({line[0] for line in lines}) == 2
    assert all(psutil.STATUS_STOPPED in line[1:] for line in lines)


def test_a_hung_adapter_is_killed_with_its_children(tmp_path):
    pids = tmp_path / "pids"
    result = run_benchmark(tmp_path, formats=(f"{BAD_FORMAT_PREFIX}Hanging:pids={pids}",), timeout_seconds=2)
    assert "no progress for 2 s" in result.stores[0].reason
    alive = [psutil.Process(pid) for pid in map(int, pids.read_text().split()) if psutil.pid_exists(pid)]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(alive, 1)[1])


@use_fork_server()
def test_full_disk_stops_the_run_without_failing_a_format(tmp_path):
    with pytest.raises(InputError, match="is full"):
        run_benchmark(tmp_path, formats=(BAD_FORMAT_PREFIX + "FillingTheDisk",))


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
@use_fork_server()
def test_no_case_is_reported_cold_on_tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        by_default = run_benchmark(Path(directory, "a"), formats=("raw",))
        requested = run_benchmark(Path(directory, "b"), formats=("raw",), cache=("cold",))
    assert {(read.cache, read.status) for read in by_default.reads} == {("warm", "ok")}
    assert "tmpfs" in " ".join(list_run_notes(by_default))
    assert "cold" not in " ".join(list_run_notes(by_default)).lower()
    assert {(read.status, len(read.trials)) for read in requested.reads} == {("skipped", 0)}
