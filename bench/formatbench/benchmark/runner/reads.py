"""Run a dataset's cases: pilots, remote traffic counts, and rounds of trials."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from formatbench.benchmark import jobs
from formatbench.benchmark.runner import aggregate
from formatbench.benchmark.runner.baseline import save_baseline
from formatbench.benchmark.runner.job_runner import JobRunner
from formatbench.errors import VerificationError
from formatbench.formats.registry import get_origin
from formatbench.results.schema import EpochTraffic, ReadRecord, Workload

# A cold shuffled pass reads this fraction of the samples, so that the store stays almost wholly uncached.
_COLD_FRACTION = 0.02
# Shuffled requests are counted over this many batches a worker: an epoch of them could take hours.
_COUNTED_BATCHES = 8
# A loader's throughput is reported as an absolute figure, so its trials are this many times as long.
_LOADER_TRIAL_FACTOR = 2


class ReadScheduler:
    """Runs the measurements that `cases`, by default the runner's, still lack."""

    def __init__(
        self, runner: JobRunner, step_seconds: float | None, cases: Sequence[ReadRecord] = ()
    ) -> None:
        self._runner, self._step_seconds = runner, step_seconds
        self._sample_count = runner.prepared.source_store.schema.samples
        self._cases_by_workload: dict[Workload, list[ReadRecord]] = {}
        for read in cases or runner.reads:
            self._cases_by_workload.setdefault(read.workload, []).append(read)
        self._pilot_samples: dict[Workload, int] = {}
        self._epoch_traffic: dict[tuple[str, Workload], EpochTraffic] = {}
        self._uploaded_urls: set[str] = set()
        self._epoch_bytes = cache(lambda spec: int(runner.prepared.compute_sample_bytes(spec).sum()))

    def prepare_cases(self) -> None:
        for workload, cases in self._cases_by_workload.items():
            if workload.through == "reader" and not any(case.pass_samples for case in cases):
                pass_samples = self._choose_pass_samples(cases)
                for case in cases:
                    case.pass_samples = pass_samples
            if not self._runner.dataset_locations.stores.path and workload.through in ("reader", "loader"):
                self._count_traffic([case for case in cases if not (case.epoch_traffic or case.is_baseline)])

    def run_round(self, round_index: int, activity: str) -> None:
        for cases in self._cases_by_workload.values():
            pending = [case for case in cases if len(case.trials) <= round_index]
            results = self._runner.run_jobs(pending, self._create_job, jobs.TrialResponse, activity)
            for case, job, response in results:
                trial = aggregate.aggregate_trial(job, response.logs, self._sample_count, self._step_seconds)
                try:
                    if case.cache == "cold":
                        aggregate.check_fetched_bytes(trial, response.logs, self._epoch_bytes(case.spec))
                except VerificationError as error:
                    self._runner.record_failure(case, jobs.FailureResponse(cause="wrong", reason=str(error)))
                else:
                    case.trials.append(trial)
                    case.pass_samples = case.pass_samples or trial.samples // trial.passes
                    case.shuffle = case.shuffle or response.shuffle

    def _choose_pass_samples(self, cases: Sequence[ReadRecord]) -> int:
        """Return one pass length for all `cases`: the whole dataset, unless the slowest takes too long."""
        first, max_samples = cases[0], self._sample_count
        process_count, workload = first.workers * first.hosts, replace(first.workload, workers=1, hosts=1)
        if (first.access, first.cache) == ("shuffled", "cold"):
            batch_count = max(1, math.floor(max_samples * _COLD_FRACTION / first.batch_size / process_count))
            max_samples = min(max_samples, batch_count * first.batch_size * process_count)
        if max_samples > first.batch_size * process_count and workload not in self._pilot_samples:

            def create_pilot_job(case: ReadRecord) -> jobs.ReadJob:
                job = self._create_job(replace(case, workers=1, hosts=1))
                return replace(job, purpose="pilot", pass_samples=max_samples, seconds=job.pass_seconds)

            store_cases = [case for case in cases if not case.is_limit]
            results = self._runner.run_jobs(store_cases, create_pilot_job, jobs.PilotResponse, "pilot")
            sample_counts = [response.sample_count for _, _, response in results]
            self._pilot_samples[workload] = min(sample_counts, default=max_samples)
        return min(max_samples, self._pilot_samples.get(workload, max_samples) * process_count)

    def _count_traffic(self, cases: Sequence[ReadRecord]) -> None:
        """Count an epoch's traffic in a separate pass, since trial lengths vary between runs."""

        def get_key(case: ReadRecord) -> tuple[str, Workload]:
            return case.store, _to_counting_case(case).workload

        def create_count_job(case: ReadRecord) -> jobs.ReadJob:
            case, sample_count = _to_counting_case(case), self._sample_count
            if case.access == "shuffled" and not case.is_limit:
                cycle_samples = case.batch_size * case.workers * case.hosts
                sample_count = min(sample_count, _COUNTED_BATCHES * cycle_samples)
            job = self._create_job(case)
            return replace(job, purpose="count", round=0, seconds=0.0, pass_samples=sample_count)

        pending = [case for case in cases if get_key(case) not in self._epoch_traffic]
        results = self._runner.run_jobs(pending, create_count_job, jobs.TrialResponse, "counting requests")
        for case, job, response in results:
            epoch_traffic = aggregate.estimate_epoch_traffic(job, response.logs, self._sample_count)
            self._epoch_traffic[get_key(case)] = epoch_traffic
        for case in cases:
            case.epoch_traffic = self._epoch_traffic.get(get_key(case)) if case.status == "ok" else None
            if (traffic := case.epoch_traffic) and case.through == "loader" and not case.copy_first:
                # Each of a loader's readers fetches the manifest again, to see that the store is the same.
                reader_count = _to_counting_case(case).workers
                case.epoch_traffic = replace(traffic, requests=traffic.requests + reader_count)

    def _create_job(self, case: ReadRecord) -> jobs.ReadJob:
        runner, settings, locations = self._runner, self._runner.settings, self._runner.dataset_locations
        job = jobs.ReadJob(
            store=self._create_store_reference(case),
            settings=replace(case.settings, buffer_samples=None) if case.is_limit else case.settings,
            pass_samples=case.pass_samples,
            seed=settings.seed,
            round=len(case.trials),
            seconds=settings.trial_seconds,
            pass_seconds=settings.pass_seconds,
            sizes_path=f"{locations.stores}/{self._save_sample_sizes(case)}",
            can_evict=locations.can_evict,
        )
        if case.is_baseline:
            # The user's files may be on a disk that cannot be evicted, and be read warm all the same.
            path = save_baseline(runner.baseline, runner.prepared.source_store, locations.directory)
            job = replace(job, baseline_path=str(path), can_evict=False)
        if jobs.is_loader_job(job):
            return replace(job, pass_samples=0, seconds=_LOADER_TRIAL_FACTOR * job.seconds)
        return job

    def _create_store_reference(self, case: ReadRecord) -> jobs.StoreReference:
        """Return the store of `case`, or else the prepared source, which a remote plain read uploads."""
        if case.has_store:
            return self._runner.create_reference(self._runner.stores[case.store])
        source, stores = self._runner.get_source_location(case.spec), self._runner.dataset_locations.stores
        if case.is_limit and source.path and not stores.path:
            directory, source = source.path, stores.child(f"plain-{source.path.name}")
            if source.url not in self._uploaded_urls:
                source.upload(directory)
                self._uploaded_urls.add(source.url)
        return jobs.StoreReference(str(source), "raw", {}, get_origin("raw"))

    def _save_sample_sizes(self, case: ReadRecord) -> str:
        """Save each sample's size, locally and next to the stores, and return the file's name."""
        locations, prepared, spec = self._runner.dataset_locations, self._runner.prepared, case.spec
        delivered_form = spec.form if case.is_limit or case.deliver == "stored" else case.deliver
        path = locations.directory / f"sizes-{prepared.format_spec_name(spec)}-{delivered_form}.npy"
        if not path.exists():
            stored_bytes = prepared.compute_sample_bytes(spec)
            np.save(path, np.stack([stored_bytes, prepared.compute_sample_bytes(spec, delivered_form)]))
            if not locations.stores.path:
                locations.stores.write_file(path.name, path.read_bytes())
        return path.name


def _to_counting_case(case: ReadRecord) -> ReadRecord:
    """Return the `reader` case that makes the same requests. `Loader` has one stream for all workers."""
    is_one_stream = case.through == "loader" and case.access != "shuffled"
    workers = 1 if is_one_stream else case.workers
    driver = "reader" if case.has_store else case.driver
    return replace(case, deliver="stored", through="reader", driver=driver, workers=workers, loader=None)
