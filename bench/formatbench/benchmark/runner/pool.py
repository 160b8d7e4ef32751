"""Give each store its own processes, run one job at a time, and synchronize a job's workers."""

from collections.abc import Iterator, Sequence
from time import perf_counter

from msgspec.structs import replace

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.process import (
    HostLostError,
    LocalProcessManager,
    ProcessKey,
    ProcessManager,
)
from formatbench.results.workload import BASELINE, PEERS

# Loading gets at least this timeout, since some libraries take seconds to import.
MIN_LOAD_TIMEOUT_SECONDS = 60.0
# Each idle process holds tens of megabytes, so at most this many are preloaded on a host.
_MAX_PROCESSES = 48
# One that has imported PyTorch holds hundreds.
_MAX_TORCH_PROCESSES = 8


class WorkerPool:
    """Keeps new processes for each store until `close`. All but those of the current job are suspended."""

    def __init__(self, timeout_seconds: float, processes: ProcessManager | None = None) -> None:
        self._timeout_seconds, self._processes = timeout_seconds, processes or LocalProcessManager()
        self._live_keys: set[ProcessKey] = set()

    def run_jobs(self, pending_jobs: Sequence[jobs.Job]) -> Iterator[jobs.Response]:
        """Yield each job's response, in order. The jobs must have distinct stores and equal worker counts.

        All are loaded before any is timed: trials that run back to back have more stable ratios.
        """
        done_count = 0
        while done_count < len(pending_jobs):
            process_count, _ = _count_processes_and_hosts(pending_jobs[0])
            group_size = max(1, _get_max_processes(pending_jobs[0]) // process_count)
            group = pending_jobs[done_count : done_count + group_size]
            try:
                for response in self._run_group(group):
                    done_count += 1
                    yield response
            except HostLostError as error:
                self.close()
                done_count += 1
                yield jobs.FailureResponse(cause="void", reason=str(error))

    def close(self) -> None:
        self._stop_processes(list(self._live_keys))

    def restart_processes(self) -> None:
        """Stop all processes except those of the baseline and the peers, which are slow to load."""
        self._stop_processes([key for key in self._live_keys if key.driver not in (BASELINE, *PEERS)])

    def _run_group(self, group: Sequence[jobs.Job]) -> Iterator[jobs.Response]:
        worker_count, host_count = _count_processes_and_hosts(group[0])
        ranks = self._processes.assign_ranks(worker_count, host_count)
        keys_by_job = [[_create_key(job, rank.worker, worker_count) for rank in ranks] for job in group]
        required_keys = {key for keys in keys_by_job for key in keys}
        first_host_count = sum(key.host == 0 for key in self._live_keys | required_keys)
        if first_host_count > _get_max_processes(group[0]):
            self._stop_processes(list(self._live_keys - required_keys))
        self._live_keys |= required_keys
        lines = {
            key: jobs.encode_message(replace(job, rank=rank) if isinstance(job, jobs.ReadJob) else job)
            for job, keys in zip(group, keys_by_job, strict=True)
            for key, rank in zip(keys, ranks, strict=True)
        }
        self._processes.send(lines)
        load_failures = [self._wait_until_loaded(keys) for keys in keys_by_job]
        for keys, load_failure in zip(keys_by_job, load_failures, strict=True):
            yield load_failure or self._run_loaded_job(keys)

    def _wait_until_loaded(self, keys: list[ProcessKey]) -> jobs.FailureResponse | None:
        reports = self._receive_reports(keys, max(self._timeout_seconds, MIN_LOAD_TIMEOUT_SECONDS))
        if isinstance(reports, jobs.FailureResponse):
            return reports
        self._processes.suspend(keys)
        return None

    def _run_loaded_job(self, keys: list[ProcessKey]) -> jobs.Response:
        payloads: list[tuple[float, ...]] = []
        while True:
            start_time = perf_counter() + self._processes.estimate_broadcast_seconds(len(keys))
            release = jobs.BarrierRelease(start_time=start_time, payloads=payloads)
            self._processes.send(dict.fromkeys(keys, jobs.encode_message(release)))
            reports = self._receive_reports(keys, self._timeout_seconds)
            if isinstance(reports, jobs.FailureResponse):
                return reports
            payloads = [message.payload for message in reports if isinstance(message, jobs.BarrierArrival)]
            if not payloads:
                self._processes.suspend(keys)
                return jobs.merge_responses(reports)

    def _receive_reports(
        self, keys: list[ProcessKey], timeout_seconds: float
    ) -> list[jobs.Report] | jobs.FailureResponse:
        """Return each process's next report. If one failed, stop all, since the rest would wait forever."""
        lines = self._processes.listen(keys, timeout_seconds)
        reports = [jobs.decode_message(lines[key], jobs.Report) for key in keys if key in lines]
        for message in reports:
            if isinstance(message, jobs.FailureResponse):
                self._stop_processes(keys)
                return message
        return reports

    def _stop_processes(self, keys: list[ProcessKey]) -> None:
        if keys:
            self._live_keys.difference_update(keys)
            self._processes.close(keys)


def _count_processes_and_hosts(job: jobs.Job) -> tuple[int, int]:
    """Return the measuring processes per host, and the host count. A loader starts its own workers."""
    if not isinstance(job, jobs.ReadJob):
        return 1, 1
    return 1 if jobs.is_loader_job(job) else job.settings.workers, job.settings.hosts


def _create_key(job: jobs.Job, worker: int, workers_per_host: int) -> ProcessKey:
    driver = job.settings.driver if jobs.is_loader_job(job) else ""
    return ProcessKey(job.store.path_or_url, *divmod(worker, workers_per_host), driver)


def _get_max_processes(job: jobs.Job) -> int:
    imports_torch = jobs.is_loader_job(job) and job.settings.through != "loader"
    return _MAX_TORCH_PROCESSES if imports_torch else _MAX_PROCESSES
