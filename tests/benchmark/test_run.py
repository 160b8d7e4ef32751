import shutil
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from formatbench.benchmark import jobs, schedule
from formatbench.benchmark import run as run_module
from formatbench.benchmark.run import Run
from formatbench.benchmark.runner import dataset_run
from formatbench.benchmark.runner.pool import WorkerPool
from formatbench.benchmark.worker import main as worker
from formatbench.errors import InputError
from formatbench.results.file import load_result
from formatbench.results.schema import Request
from formatbench.stores import modification_guard
from runs import TinyDataset, plan_run, run_benchmark

WARM = {"access": ("sequential",), "cache": ("warm",)}


@pytest.fixture
def job_groups(monkeypatch):
    """Runs jobs in this process, which is faster, and records the groups that they were submitted in."""
    groups = []

    def run_in_process(pool, pending_jobs):
        groups.append(pending_jobs)
        return (worker.prepare_task(job, lambda: None)(None) for job in pending_jobs)

    monkeypatch.setattr(WorkerPool, "run_jobs", run_in_process)
    return groups


def test_a_loader_is_timed_with_checksums_that_do_not_count_as_size(tmp_path, job_groups, monkeypatch):
    checked_counts, compute = [], modification_guard.compute_mixed_checksums

    def count_checked(columns, row_count):
        checked_counts.append(row_count)
        return compute(columns, row_count)

    monkeypatch.setattr(modification_guard, "compute_mixed_checksums", count_checked)
    sizes = []
    for through in ("reader", "loader"):
        (tmp_path / through).mkdir()
        result = run_benchmark(tmp_path / through, formats=("raw",), through=(through,), workers=(1,), **WARM)
        assert bool(checked_counts) == (through == "loader")
        sizes.append([(store.bytes, store.size_breakdown) for store in result.stores])
    assert sizes[0] == sizes[1]


def filter_trial_groups(groups):
    return [
        group
        for group in groups
        if group and isinstance(group[0], jobs.ReadJob) and group[0].purpose == "trial"
    ]


def create_interrupting_callback(run, after_trials):
    def interrupt_at_trial_count(activity, fraction):
        if sum(len(read.trials) for read in run.result.reads) == after_trials:
            raise KeyboardInterrupt

    return interrupt_at_trial_count


def run_until_interrupted(directory, after_trials, **request):
    run = plan_run(directory, **request)
    with pytest.raises(KeyboardInterrupt):
        run.measure(directory / "result.json", 60, create_interrupting_callback(run, after_trials))
    return load_result(directory / "result.json")


def test_each_round_runs_every_case_once_in_a_new_order(tmp_path, job_groups):
    result = run_benchmark(tmp_path, formats=("raw", "hdf5", "tfrecord"), rounds=6, writes=3, **WARM)
    rounds = filter_trial_groups(job_groups)
    assert [{job.round for job in group} for group in rounds] == [{index} for index in range(6)]
    orders = [tuple(job.store.path_or_url for job in group) for group in rounds]
    assert {len(set(order)) for order in orders} == {4}
    assert len(set(orders)) > 3
    assert [len(store.write_seconds) for store in result.stores] == [3, 3, 3]
    assert load_result(tmp_path / "result.json") == result
    assert not list((tmp_path / "scratch").iterdir())


def test_the_slowest_pilot_sets_the_pass_for_all(tmp_path, job_groups, monkeypatch):
    from formatbench.benchmark.worker.trial import TrialRunner

    counts = iter([40, 16])
    monkeypatch.setattr(TrialRunner, "run_pilot", lambda self: next(counts))
    result = run_benchmark(tmp_path, formats=("raw", "hdf5"), **WARM)
    assert [read.trials[0].samples for read in result.reads] == [16, 16, 16]


@pytest.mark.parametrize(
    ("kind", "deliver", "image_bytes"), [("pixels", "tensor", 4), ("tensor", "stored", 4)]
)
def test_bytes_are_those_delivered(tmp_path, job_groups, kind, deliver, image_bytes):
    dataset = TinyDataset(kind)
    result = run_benchmark(tmp_path, dataset, formats=("raw",), deliver=(deliver,), **WARM)
    annotation_bytes = sum(
        getattr(c, "values", c).nbytes for name, c in dataset.batch.columns.items() if name != "image"
    )
    assert result.reads[0].trials[0].bytes == annotation_bytes + image_bytes * dataset.batch["image"].size


def test_clips_support_every_delivery_and_float32_is_skipped(tmp_path, job_groups):
    result = run_benchmark(tmp_path, TinyDataset("clips", 9), deliver=("stored", "pixels", "tensor"), **WARM)
    assert Counter(store.status for store in result.stores) == {"ok": 4, "skipped": 1}
    assert "clips vary in length" in next(
        store.reason for store in result.stores if store.format == "float32"
    )
    assert all(read.trials for read in result.reads if read.format != "float32")
    assert {read.lossy for read in result.reads if read.format == "raw"} == {(), ("resized to 224×224",)}


def test_one_sample_is_enough(tmp_path, job_groups):
    result = run_benchmark(tmp_path, TinyDataset("encoded", 1))
    assert {(read.status, read.trials[0].samples) for read in result.reads} == {("ok", 1)}


def test_resumed_run_keeps_complete_rounds_and_repeats_the_partial_one(tmp_path, job_groups):
    request = {"formats": ("raw", "hdf5"), "rounds": 3, **WARM}
    previous = run_until_interrupted(tmp_path / "a", 4, **request)
    kept_trials, partial_counts = (
        [read.trials[:1] for read in previous.reads],
        [len(read.trials) - 1 for read in previous.reads],
    )
    writes = [list(store.write_seconds) for store in previous.stores]
    assert (previous.finished, sorted(partial_counts)) == (None, [0, 0, 1])
    job_groups.clear()
    run = plan_run(tmp_path / "b", **request)
    run.resume(previous)
    run.measure(tmp_path / "b.json", 60, lambda activity, fraction: None)
    for read, before in zip(run.result.reads, kept_trials, strict=True):
        assert [trial.round for trial in read.trials] == [0, 1, 2]
        assert read.trials[: len(before)] == before
    assert [[job.round for job in group] for group in filter_trial_groups(job_groups)] == [
        [1, 1, 1],
        [2, 2, 2],
    ]
    assert [len(read.void_trials) for read in run.result.reads] == partial_counts
    assert [store.write_seconds for store in run.result.stores] == writes
    assert run.result.finished
    assert run.result.resumed


def test_a_large_result_is_saved_once_a_round_and_when_the_run_is_stopped(tmp_path, job_groups, monkeypatch):
    monkeypatch.setattr(run_module, "_LARGE_RESULT_BYTES", 0)
    run, saved = plan_run(tmp_path, formats=("raw", "hdf5"), rounds=3, **WARM), []

    def count_saved_trials():
        return sum(len(read.trials) for read in load_result(tmp_path / "r.json").reads)

    def record_saved_trials(activity, fraction):
        saved.extend([count_saved_trials()] * ("round" in activity))
        create_interrupting_callback(run, 8)(activity, fraction)

    with pytest.raises(KeyboardInterrupt):
        run.measure(tmp_path / "r.json", 60, record_saved_trials)
    assert (saved, count_saved_trials()) == ([0, 0, 3, 3, 3, 6, 6, 6], 8)


def test_a_dataset_that_was_finished_is_not_set_up_again(tmp_path, job_groups):
    previous = run_benchmark(tmp_path / "a", formats=("raw",), **WARM)
    previous.finished, previous.stores[0].cut_file = None, "noticed"
    (run := plan_run(tmp_path / "b", formats=("raw",), **WARM)).resume(previous)
    job_groups.clear()
    run.measure(tmp_path / "b.json", 60, lambda activity, fraction: None)
    assert (job_groups, bool(run.result.finished)) == ([], True)


def test_resuming_refuses_other_samples_or_another_machine(tmp_path, job_groups):
    previous = run_until_interrupted(tmp_path / "a", 1, formats=("raw",), **WARM)
    run = plan_run(tmp_path / "b", TinyDataset(seed=1), formats=("raw",), **WARM)
    with pytest.raises(InputError, match="version of numpy"):
        run.resume(replace(previous, versions=previous.versions | {"numpy": "0"}))
    with pytest.raises(InputError, match="machine"):
        run.resume(replace(previous, machine=replace(previous.machine, filesystem="nfs")))
    run.resume(previous)
    with pytest.raises(InputError, match="samples of tiny have changed"):
        run.measure(tmp_path / "b.json", 60, lambda activity, fraction: None)


def test_free_space_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="Lower --samples"):
        run_benchmark(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["scratch"]


@pytest.mark.parametrize("kind", ["pixels", "encoded", "clips"])
@pytest.mark.slow
def test_the_estimate_of_disk_covers_the_stores(tmp_path, job_groups, kind):
    run = plan_run(tmp_path, TinyDataset(kind, 400 if kind == "pixels" else 40), **WARM)
    run.measure(tmp_path / "result.json", 60, lambda activity, fraction: None)
    written = sum(store.bytes for store in run.result.stores)
    assert written < sum(store.estimated_bytes for store in run.plans[0].stores) < 4 * written


@pytest.fixture
def minute_clock(monkeypatch):
    """A clock on which every job takes a minute."""
    now, load = [0.0], worker.prepare_task

    def prepare_slowly(*arguments):
        now[0] += 60
        return load(*arguments)

    monkeypatch.setattr(worker, "prepare_task", prepare_slowly)
    for module in (dataset_run, run_module, schedule):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("budget", "max_rounds", "rounds"), [(1, None, 1), (12.9, None, 4), (13, None, 5), (13, 2, 2)]
)
def test_a_budget_runs_as_many_whole_rounds_as_fit(
    tmp_path, job_groups, minute_clock, budget, max_rounds, rounds
):
    result = run_benchmark(tmp_path, formats=("raw",), rounds=max_rounds, budget_seconds=60 * budget, **WARM)
    assert [len(read.trials) for read in result.reads] == [rounds, rounds]
    assert (result.datasets[0].setup_seconds, result.datasets[0].round_seconds) == (180, [120] * rounds)


@pytest.mark.parametrize("stops", [(), (5,), (3, 7), (13,)])
@pytest.mark.slow
def test_budget_allows_the_same_rounds_after_any_number_of_resumes(tmp_path, job_groups, minute_clock, stops):
    request = Request(formats=("raw",), writes=1, batch_size=8, budget_seconds=60 * 26, **WARM)
    (other := TinyDataset()).info.name = "other"
    for index, stop in enumerate([*stops, None]):
        (scratch := tmp_path / str(index)).mkdir()
        run = Run(request, [TinyDataset(), other], scratch, "test")
        run.result.settings = replace(run.result.settings, trial_seconds=0.0)
        if index:
            run.resume(load_result(tmp_path / "r.json"))
        with suppress(KeyboardInterrupt):
            run.measure(tmp_path / "r.json", 60, create_interrupting_callback(run, stop))
    assert [len(read.trials) for read in run.result.reads] == [5] * 4
    assert [record.round_seconds for record in run.result.datasets] == [[120] * 5] * 2


def test_a_round_that_was_stopped_after_its_last_trial_still_counts_against_the_budget(
    tmp_path, job_groups, minute_clock
):
    request = {"formats": ("raw",), "rounds": None, "budget_seconds": 60 * 13, **WARM}
    run = plan_run(tmp_path / "b", **request)
    run.resume(run_until_interrupted(tmp_path / "a", 4, **request))
    run.measure(tmp_path / "b.json", 60, lambda activity, fraction: None)
    assert set(run.result.datasets[0].round_seconds) == {120}
