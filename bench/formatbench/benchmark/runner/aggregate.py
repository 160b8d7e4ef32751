"""Aggregate the workers' logs into one trial."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain, pairwise
from statistics import median
from typing import Any

import numpy as np

from formatbench.benchmark.jobs import ReadJob, WorkerLog
from formatbench.benchmark.runner.simulated_accelerator import PREFETCH_FACTOR, Delivery, simulate_utilization
from formatbench.benchmark.worker.stopwatch import Cost, sum_costs
from formatbench.errors import VerificationError
from formatbench.results.schema import EpochTraffic, Stages, Traffic, Trial, Worker
from formatbench.storage.urls import is_url

# A cold trial that fetched less than this fraction of its samples' stored bytes got them elsewhere.
_MIN_FETCHED_FRACTION = 0.25


def aggregate_trial(
    job: ReadJob, logs: Sequence[WorkerLog], sample_count: int, step_seconds: float | None = None
) -> Trial:
    """Build a trial from `logs`, which are in worker order, host by host. `sample_count` is the dataset's."""
    settings, pass_samples = job.settings, sum(log.pass_samples for log in logs)
    epoch_fraction, is_remote = pass_samples / sample_count, is_url(job.sizes_path)
    logs_per_host = len(logs) // settings.hosts
    open_cost, read_cost = sum_costs(log.open_cost for log in logs), sum_costs(log.read_cost for log in logs)
    open_seconds = float(np.max([log.open_seconds for log in logs], axis=0).sum())
    # A worker with an empty shard is not part of the timing window.
    active_logs = [log for log in logs if log.pass_samples]
    starts = np.array([log.start_times for log in active_logs])
    starts -= starts.min(axis=0)
    window_seconds = float((starts + [log.read_seconds for log in active_logs]).max(axis=0).sum())
    batch_seconds = [] if settings.is_limit else [*chain(*map(_list_batch_seconds, logs))]
    first_batch_seconds = np.min([_list_first_batch_seconds(log) for log in active_logs], axis=0)
    cached_fractions = [fraction for log in logs for fraction in log.cached_fractions]
    total = sum_costs([open_cost, read_cost])
    traffic = Traffic(requests=total.requests, bytes=total.remote_bytes, retries=total.retries)
    # The requests of a plain dataset are made in its workers, where they are not counted.
    counts_traffic = is_remote and settings.driver not in ("dataloader", "stock") and not settings.is_baseline
    workers = (_summarize_worker(log, i // logs_per_host, epoch_fraction) for i, log in enumerate(logs))
    utilizations = []
    if step_seconds and not settings.is_limit:
        # A loader's one log stands for all its workers.
        prefetch = PREFETCH_FACTOR * settings.workers // logs_per_host
        for host_logs in batched(logs, logs_per_host, strict=False):
            deliveries = list(_iter_deliveries(host_logs, settings.batch_size, epoch_fraction, step_seconds))
            if deliveries:
                utilizations.append(simulate_utilization(deliveries, prefetch))
    return Trial(
        round=job.round,
        samples=round(len(logs[0].start_times) * pass_samples),
        seconds=window_seconds + epoch_fraction * open_seconds,
        cpu_seconds=read_cost.cpu_seconds + epoch_fraction * open_cost.cpu_seconds,
        disk_bytes=total.disk_bytes if logs[0].counts_disk and not is_remote else None,
        first_batch_seconds=float(np.median(first_batch_seconds)),
        passes=len(logs[0].start_times),
        epoch_share=epoch_fraction,
        open_seconds=open_seconds,
        open_disk_bytes=0 if is_remote else open_cost.disk_bytes,
        cached_share=median(cached_fractions) if cached_fractions else None,
        core=logs[0].core,
        batches=len(batch_seconds),
        batch_p50_seconds=_compute_quantile(batch_seconds, 0.5) if batch_seconds else None,
        batch_p99_seconds=_compute_quantile(batch_seconds, 0.99) if batch_seconds else None,
        stages=_compute_stages(logs, epoch_fraction, is_remote) if settings.driver == "reader" else None,
        # Hosts train synchronously, so the one that stalls most sets the pace.
        busy_share=min(utilizations, default=None),
        traffic=traffic if counts_traffic else None,
        start_skew_seconds=float(np.median(starts.max(axis=0))) if len(logs) > 1 else None,
        workers=tuple(workers) if len(logs) > 1 else (),
        **_merge_logged_fields(logs),
    )


def check_fetched_bytes(trial: Trial, logs: Sequence[WorkerLog], epoch_bytes: int) -> None:
    """Raise unless a cold `trial` fetched its samples. `epoch_bytes` is the stored size of all samples."""
    size_bytes = logs[0].cache_bytes
    compression = min(1, size_bytes / epoch_bytes)
    # Some filesystems count no device bytes. There, what the passes left in the cache is the evidence.
    fetched_bytes = trial.fetched_bytes or sum(sum(log.cached_fractions) for log in logs) * size_bytes
    if fetched_bytes < _MIN_FETCHED_FRACTION * compression * trial.stored_bytes:
        raise VerificationError(
            "it delivered samples without fetching them from its store, "
            "so it keeps a cache that outlives close() or holds data elsewhere"
        )


def estimate_epoch_traffic(job: ReadJob, logs: Sequence[WorkerLog], sample_count: int) -> EpochTraffic:
    """Extrapolate from one pass. Each worker opens the store once per epoch; reading scales with samples."""
    open_cost, read_cost = sum_costs(log.open_cost for log in logs), sum_costs(log.read_cost for log in logs)
    scale = sample_count / job.pass_samples
    read_requests = round((read_cost.requests - read_cost.retries) * scale)
    return EpochTraffic(
        requests=open_cost.requests - open_cost.retries + read_requests,
        bytes=open_cost.remote_bytes + round(read_cost.remote_bytes * scale),
        counted_samples=job.pass_samples,
    )


def _merge_logged_fields(logs: Sequence[WorkerLog]) -> dict[str, Any]:
    """Return the fields of a trial that its workers log by name."""
    return {name: sum(log.sums[name] for log in logs) for name in logs[0].sums} | {
        name: max((log.peaks[name] for log in logs if log.peaks[name] is not None), default=None)
        for name in logs[0].peaks
    }


def _summarize_worker(log: WorkerLog, host: int, epoch_fraction: float) -> Worker:
    batch_seconds = _list_batch_seconds(log) or [0.0]
    return Worker(
        host=host,
        core=log.core,
        samples=round(log.pass_samples * len(log.start_times)),
        seconds=log.read_cost.seconds + epoch_fraction * log.open_cost.seconds,
        cpu_seconds=log.read_cost.cpu_seconds + epoch_fraction * log.open_cost.cpu_seconds,
        first_batch_seconds=median(_list_first_batch_seconds(log)),
        batch_p50_seconds=_compute_quantile(batch_seconds, 0.5),
        batch_p99_seconds=_compute_quantile(batch_seconds, 0.99),
        peak_memory_bytes=log.peaks["peak_memory_bytes"],
    )


def _list_first_batch_seconds(log: WorkerLog) -> list[float]:
    return [seconds + sum(times[:1]) for seconds, times in zip(log.open_seconds, log.arrivals, strict=True)]


def _compute_intervals(arrivals: Sequence[float]) -> list[float]:
    return [current - previous for previous, current in pairwise([0.0, *arrivals])]


def _list_batch_seconds(log: WorkerLog) -> list[float]:
    return [interval for arrivals in log.arrivals for interval in _compute_intervals(arrivals)]


def _compute_quantile(values: Sequence[float], fraction: float) -> float:
    """Return a quantile without interpolation, so that it is the time of a real batch."""
    return float(np.quantile(values, fraction, method="inverted_cdf"))


def _iter_deliveries(
    logs: Sequence[WorkerLog], batch_size: int, epoch_fraction: float, step_seconds: float
) -> Iterator[Delivery]:
    """Yield one host's batches round-robin. A partial batch takes a proportionally shorter step."""
    for pass_index in range(len(logs[0].start_times)):
        intervals = [_compute_intervals(log.arrivals[pass_index]) for log in logs]
        for batch_index in range(max(map(len, intervals))):
            for worker, (log, worker_intervals) in enumerate(zip(logs, intervals, strict=True)):
                if batch_index < len(worker_intervals):
                    open_seconds = epoch_fraction * log.open_seconds[pass_index] / len(worker_intervals)
                    produce_seconds = worker_intervals[batch_index] + open_seconds
                    fill_fraction = min(1, max(0, log.pass_samples / batch_size - batch_index))
                    yield Delivery(worker, produce_seconds, step_seconds * fill_fraction)


def _compute_stages(logs: Sequence[WorkerLog], epoch_fraction: float, is_remote: bool) -> Stages:
    convert_cost = sum_costs(log.convert_cost for log in logs)
    open_cost, read_cost = sum_costs(log.open_cost for log in logs), sum_costs(log.read_cost for log in logs)
    costs = zip(read_cost, open_cost, convert_cost, strict=True)
    reader_cost = Cost._make(read + epoch_fraction * opening - convert for read, opening, convert in costs)
    if is_remote:
        # Requests run on other threads, and that work is a cost of the storage, not of the format.
        parsing = reader_cost.thread_seconds
    else:
        ticks = reader_cost.user_ticks + reader_cost.kernel_ticks
        parsing = reader_cost.cpu_seconds * (reader_cost.user_ticks / ticks if ticks > 1e-9 else 1)
    seconds = max(0.0, reader_cost.seconds)
    parsing = min(max(0.0, parsing), seconds)
    decoding = sum(log.decoding_seconds for log in logs)
    resizing = max(0.0, convert_cost.seconds - decoding)
    return Stages(storage=seconds - parsing, parsing=parsing, decoding=decoding, resizing=resizing)
