from msgspec.structs import replace

from formatbench.benchmark.jobs import ReadJob, StoreReference, WorkerLog
from formatbench.benchmark.runner.aggregate import aggregate_trial, estimate_epoch_traffic
from formatbench.benchmark.worker.stopwatch import Cost
from formatbench.results.schema import EpochTraffic, ReadSettings, Traffic

JOB = ReadJob(
    store=StoreReference("", "", {}),
    settings=ReadSettings(access="shuffled", cache="unknown", deliver="stored", hosts=2, batch_size=10),
    pass_samples=40,
    seed=0,
    round=0,
    seconds=0,
    sizes_path="s3://bucket/sizes.npy",
)


def create_log(start, arrivals, open_seconds):
    return WorkerLog(
        core=None,
        pass_samples=20,
        start_times=[start],
        read_seconds=arrivals[-1:],
        open_seconds=[open_seconds],
        arrivals=[arrivals],
        open_cost=Cost(open_seconds, requests=3, remote_bytes=100),
        read_cost=Cost(arrivals[-1], requests=21, remote_bytes=2000, retries=1),
        convert_cost=Cost(),
        decoding_seconds=0,
        counts_disk=True,
        cached_fractions=[],
        cache_bytes=0,
        sums={"bytes": 3000, "stored_bytes": 2000},
        peaks={"peak_memory_bytes": start, "threads": 1, "startup_seconds": None},
    )


LOGS = [create_log(100, [1, 2], 4), create_log(101, [2, 8], 2)]


def test_throughput_is_all_samples_over_the_shared_window():
    trial = aggregate_trial(JOB, LOGS, sample_count=160)
    assert (trial.samples, trial.seconds, trial.start_skew_seconds) == (40, 9 + 4 / 4, 1)
    assert (trial.first_batch_seconds, trial.batch_p50_seconds, trial.batch_p99_seconds) == (4, 1, 6)
    assert [(worker.host, worker.seconds) for worker in trial.workers] == [(0, 3), (1, 8.5)]
    assert (trial.traffic, trial.disk_bytes) == (Traffic(requests=48, bytes=4200, retries=2), None)


def test_each_host_has_its_own_accelerator_and_the_slowest_sets_the_pace():
    assert round(aggregate_trial(JOB, LOGS, 160, step_seconds=0.85).busy_share, 2) == 0.2
    one_host = replace(JOB, settings=replace(JOB.settings, workers=2, hosts=1))
    assert round(aggregate_trial(one_host, LOGS, 160, step_seconds=0.85).busy_share, 2) == 0.4


def test_epoch_traffic_has_one_open_per_worker_and_no_retries():
    expected = EpochTraffic(requests=6 + 4 * 40, bytes=200 + 4 * 4000, counted_samples=40)
    assert estimate_epoch_traffic(JOB, LOGS, sample_count=160) == expected


def test_logged_fields_are_summed_or_maximized_over_workers():
    trial = aggregate_trial(JOB, LOGS, sample_count=160)
    assert (trial.bytes, trial.stored_bytes) == (6000, 4000)
    assert (trial.peak_memory_bytes, trial.threads, trial.startup_seconds) == (101, 1, None)
