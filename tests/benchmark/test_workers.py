"""Real processes that share an epoch."""

import os

import pytest

from forks import use_fork_server
from formatbench.benchmark.runner import pool
from runs import BAD_FORMAT_PREFIX, TinyDataset, run_benchmark

STREAM = "tfrecord:compression=gzip,shards=1"


@pytest.fixture(scope="module")
@use_fork_server()
def result(disk):
    return run_benchmark(
        disk(),
        TinyDataset("encoded", 100),
        formats=("raw", STREAM),
        access=("sequential", "shuffled", "buffered"),
        cache=("cold", "warm"),
        deliver=("tensor",),
        tensor_size=(8, 8),
        workers=(1, 3),
        buffer_samples=16,
        step_seconds=10.0,
        through=("reader",),
    )


def find_cases(result, **expected):
    matches = [
        read
        for read in result.reads
        if read.trials and all(getattr(read, name) == value for name, value in expected.items())
    ]
    assert matches
    return matches


def test_only_shuffled_access_to_a_stream_is_skipped(result, cold_disk):
    missing = {(read.format, read.access) for read in result.reads if not read.trials}
    assert missing == {(STREAM, "shuffled")}


def test_workers_share_the_samples_and_one_window(result):
    for case in find_cases(result, workers=3):
        (trial,) = case.trials
        assert sum(worker.samples for worker in trial.workers) == trial.samples == case.pass_samples
        reading = [worker for worker in trial.workers if worker.samples]
        # Opening is charged to the window at the slowest worker's time, so only reading is compared.
        assert trial.seconds >= max(worker.seconds for worker in reading) - 1e-9
        assert trial.cpu_seconds == pytest.approx(sum(worker.cpu_seconds for worker in trial.workers))
        assert trial.peak_memory_bytes == max(worker.peak_memory_bytes for worker in trial.workers) > 10**6


def test_delivered_bytes_do_not_depend_on_worker_count(result):
    warm_cases = [case for case in find_cases(result, cache="warm") if not case.is_limit]
    assert {case.pass_samples for case in warm_cases} == {100}
    assert len({case.trials[0].bytes for case in warm_cases}) == 1


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs pinning")
def test_each_worker_has_its_own_core_while_there_are_enough(result):
    for case in find_cases(result, workers=3):
        assert len({worker.core for worker in case.trials[0].workers}) == min(3, result.machine.cores)


def test_one_shard_leaves_the_other_workers_idle(result):
    for case in find_cases(result, workers=3, format=STREAM):
        assert [worker.samples for worker in case.trials[0].workers] == [100, 0, 0]


def test_every_access_has_its_shuffle_measured(result):
    quality = {
        (case.format, case.access): case.shuffle.quality
        for case in find_cases(result, workers=1, cache="warm")
        if not case.is_limit
    }
    assert quality["raw", "sequential"] == 0 < quality[STREAM, "buffered"] < quality["raw", "shuffled"]
    assert {case.buffer_samples for case in find_cases(result, access="buffered")} == {16}


def test_a_slow_step_keeps_the_accelerator_busy(result):
    assert all(case.trials[0].busy_share > 0.99 for case in find_cases(result, format="raw"))
    assert {case.trials[0].busy_share for case in find_cases(result, format="plain-read")} == {None}


@use_fork_server()
def test_one_worker_that_dies_fails_only_its_own_case(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_PROCESSES", 4)
    formats = ("raw", f"{BAD_FORMAT_PREFIX}DiesInTheSecondHalf")
    result = run_benchmark(tmp_path, formats=formats, access=("sequential",), cache=("warm",), workers=(2,))
    assert [read.status for read in result.reads] == ["ok", "failed", "ok"]
    assert "exited with status 7" in result.reads[1].reason
