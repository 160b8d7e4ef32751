"""What is inside the timed interval, shown with a fake clock."""

import os
from itertools import islice

import numpy as np
import pytest
from msgspec.structs import replace

from formatbench.benchmark import jobs
from formatbench.benchmark.drivers import plain_read, reader
from formatbench.benchmark.drivers.read_order import PassPlan, ReadOrder
from formatbench.benchmark.runner.aggregate import aggregate_trial
from formatbench.benchmark.worker import main as worker
from formatbench.benchmark.worker import stopwatch
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.trial import TrialRunner
from formatbench.core.columns import Ragged
from formatbench.formats.raw import Raw
from formatbench.images import pipeline
from formatbench.results.schema import ReadSettings, Stages
from formatbench.storage.local.page_cache import PageCache
from formatbench.stores import store as store_module
from samples import make_batch, write_test_store


class FakeClock:
    now = 1.0

    def __call__(self):
        return self.now

    def add_delay(self, monkeypatch, owner, name, seconds):
        function = getattr(owner, name)

        def call_with_delay(*arguments, **keywords):
            self.now += seconds
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call_with_delay)


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (reader, stopwatch, worker, pipeline):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


@pytest.fixture
def store(disk):
    batch, schema = make_batch("encoded", 32)
    return write_test_store(disk() / "store", "raw", schema, [batch])


@pytest.fixture
def job(tmp_path, store):
    np.save(tmp_path / "sizes.npy", np.full((2, 32), 100))
    return jobs.ReadJob(
        store=jobs.StoreReference(str(store.location), "raw", {}),
        settings=ReadSettings(access="sequential", cache="warm", deliver="stored", batch_size=8),
        pass_samples=32,
        seed=0,
        round=0,
        seconds=0.25,
        sizes_path=str(tmp_path / "sizes.npy"),
        can_evict=False,
    )


def with_settings(job, **settings):
    return replace(job, settings=replace(job.settings, **settings))


def create_runner(store, job):
    return TrialRunner(store, job, lambda: None, Barrier(job.rank))


def run_trial(store, job):
    return aggregate_trial(
        job, create_runner(store, job).run_trial(None).logs, len(np.load(job.sizes_path)[0])
    )


def iter_pass_ids(job, sample_count):
    return (pass_plan.ids for pass_plan in ReadOrder(job, sample_count, None).iter_pass_plans())


def test_opening_is_timed_and_passes_repeat_until_the_trial_is_long_enough(monkeypatch, clock, store, job):
    clock.add_delay(monkeypatch, Raw, "open", 0.0625)
    clock.add_delay(monkeypatch, PageCache, "warm", 100)
    trial = run_trial(store, job)
    assert (trial.passes, trial.samples, trial.bytes) == (4, 128, 12_800)
    assert (trial.seconds, trial.open_seconds, trial.first_batch_seconds) == (0.25, 0.25, 0.0625)


@pytest.fixture
def fractions_before_warming(monkeypatch, cold_disk):
    """The store's cached fraction at the start of each warming."""
    fractions, warm = [], PageCache.warm
    monkeypatch.setattr(
        PageCache,
        "warm",
        lambda cache, *_, **__: [fractions.append(cache.measure_cached_fraction()), warm(cache)],
    )
    return fractions


def test_small_store_is_warmed_once_during_loading(store, job, fractions_before_warming):
    runner = create_runner(store, replace(job, can_evict=True, seconds=0))
    assert fractions_before_warming == [0]
    assert runner.run_trial(None).logs[0].read_cost.disk_bytes == 0
    assert fractions_before_warming == [0]


def test_store_that_lost_a_page_is_evicted_and_warmed_again(store, job, fractions_before_warming):
    runner = create_runner(store, replace(job, can_evict=True, seconds=0))
    with (store.location.path / "id.bin").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert runner.run_trial(None).logs[0].open_cost.disk_bytes == 0
    assert fractions_before_warming == [0, 0]


def test_large_store_is_warmed_just_before_its_trial(store, job, fractions_before_warming):
    np.save(job.sizes_path, np.full((2, 32), 20 << 20))
    runner = create_runner(store, replace(job, can_evict=True, seconds=0))
    assert fractions_before_warming == []
    runner.run_trial(None)
    assert fractions_before_warming == [0]


def test_failed_early_warming_is_retried(monkeypatch, store, job, fractions_before_warming):
    with monkeypatch.context() as patch:
        patch.setattr(PageCache, "_read_files", lambda *arguments: None)
        runner = create_runner(store, replace(job, can_evict=True, seconds=0))
    assert runner.run_trial(None).logs[0].read_cost.disk_bytes == 0
    assert fractions_before_warming == [0, 0]


def test_short_pass_is_charged_its_fraction_of_one_open(monkeypatch, clock, store, job):
    clock.add_delay(monkeypatch, Raw, "open", 8)
    clock.add_delay(monkeypatch, Ragged, "copy", 1)
    job = with_settings(job, copied=("image",))
    full, quarter = (run_trial(store, replace(job, pass_samples=n)) for n in (32, 8))
    assert (full.seconds, quarter.seconds) == (12, 3)
    assert full.rate == quarter.rate
    assert (quarter.open_seconds, quarter.epoch_share, quarter.first_batch_seconds) == (8, 0.25, 9)


def test_a_borrowed_field_is_copied_inside_the_timer(monkeypatch, clock, store, job):
    clock.add_delay(monkeypatch, Ragged, "copy", 1)
    trial = run_trial(store, with_settings(job, copied=("image",)))
    assert (trial.passes, trial.seconds, trial.first_batch_seconds) == (1, 4, 1)


def test_decoding_is_timed(monkeypatch, clock, store, job):
    from formatbench.images import codec

    clock.add_delay(monkeypatch, codec, "decode_into", 1)
    job = with_settings(job, access="shuffled", deliver="pixels")
    assert run_trial(store, job).seconds == 32


def test_time_is_split_by_stage(monkeypatch, clock, store, job):
    from formatbench.images import codec

    monkeypatch.setattr(stopwatch.resource_usage, "get_cpu_seconds", cpu := FakeClock())
    monkeypatch.setattr(stopwatch.resource_usage, "get_user_and_system_seconds", lambda: (0, 0))
    clock.add_delay(monkeypatch, Ragged, "copy", 5)
    cpu.add_delay(monkeypatch, Ragged, "copy", 2)
    for fake_clock in (clock, cpu):
        fake_clock.add_delay(monkeypatch, codec, "decode_into", 1)
        fake_clock.add_delay(monkeypatch, pipeline, "render_region", 0.5)
    trial = run_trial(store, with_settings(job, access="shuffled", deliver="tensor", copied=("image",)))
    assert trial.stages == Stages(storage=12, parsing=8, decoding=32, resizing=16)
    assert (trial.seconds, trial.batches, trial.batch_p50_seconds) == (68, 4, 17)


def test_a_buffered_pass_reads_no_more_than_it_delivers(monkeypatch, clock, store, job):
    clock.add_delay(monkeypatch, Ragged, "copy", 1)
    job = with_settings(replace(job, pass_samples=24), access="buffered", buffer_samples=8, copied=("image",))
    trial = run_trial(store, job)
    assert (trial.samples, trial.seconds, trial.first_batch_seconds) == (24, 3, 2)


def test_a_pilot_stops_at_its_time_limit(monkeypatch, clock, store, job):
    clock.add_delay(monkeypatch, Ragged, "copy", 0.125)
    assert create_runner(store, with_settings(job, copied=("image",))).run_pilot() == 16


@pytest.mark.parametrize(("threads_seconds", "expected"), [(0, 5), (20, 25)])
def test_a_write_is_timed_through_its_sync_and_without_its_source(
    monkeypatch, tmp_path, clock, store, threads_seconds, expected
):
    cpu = FakeClock()
    monkeypatch.setattr(worker, "process_time", cpu)
    monkeypatch.setattr(worker, "thread_time", lambda: 0)
    cpu.add_delay(monkeypatch, Raw, "open", threads_seconds)
    clock.add_delay(monkeypatch, store_module, "sync_tree", 3)
    clock.add_delay(monkeypatch, Raw, "write", 2)
    clock.add_delay(monkeypatch, Raw, "open", 50)
    clock.add_delay(monkeypatch, worker, "sync_filesystem", 70)
    job = jobs.WriteJob(
        store=jobs.StoreReference(str(tmp_path / "new"), "raw", {}), source=str(store.location)
    )
    assert worker.prepare_task(job, lambda: None)(None).seconds == expected


def test_cold_passes_move_through_one_seeded_order(job):
    job = with_settings(replace(job, pass_samples=8), access="shuffled", cache="cold")
    epoch = np.concatenate(list(islice(iter_pass_ids(job, 32), 4)))
    assert sorted(epoch) == list(range(32)) != list(epoch)
    assert (
        list(next(iter_pass_ids(job, 32)))
        == list(epoch[:8])
        != list(next(iter_pass_ids(replace(job, round=1), 32)))
    )


@pytest.mark.parametrize("plan", [range(32), range(8), [31, 2, 7], [0]])
def test_a_plain_read_reads_as_many_bytes_as_the_samples_hold(monkeypatch, store, job, plan):
    from formatbench.core.columns import compute_row_bytes

    sizes = sum(compute_row_bytes(column) for column in next(store.iter_batches()).columns.values())
    read = []
    monkeypatch.setattr(
        plain_read.LocalRangeReader, "read_into", lambda _, piece, *at, **how: read.append(len(piece))
    )
    plain_read.PlainDriver(store, job, Barrier(job.rank), sizes).run_pass(PassPlan(np.array(plan)))
    assert sum(read) == sizes[list(plan)].sum()
