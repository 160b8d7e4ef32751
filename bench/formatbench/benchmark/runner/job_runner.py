"""Run a job for each store or case record, and write failures into the records."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.pool import WorkerPool
from formatbench.benchmark.runner.process import ProcessManager
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.errors import InputError, RemoteError
from formatbench.formats.registry import get_origin
from formatbench.images.spec import ImageSpec
from formatbench.results.schema import ReadRecord, Settings, StoreRecord
from formatbench.sources.baseline import Baseline
from formatbench.storage.location import Location

# A job fails after this many consecutive void attempts.
_MAX_VOID_ATTEMPTS = 3


@dataclass(frozen=True)
class StoreLocations:
    """Where one dataset is measured."""

    directory: Path
    """The local scratch directory."""
    stores: Location
    """That directory, or a remote prefix."""
    can_evict: bool
    timeout_seconds: float
    cluster: ProcessManager | None = None
    """Where reading happens, if not here."""


class JobRunner:
    """Runs jobs. `on_step` is called after each with a description of the activity, and saves the result.

    Without a `baseline`, a case of that driver reads a fallback that is built from the prepared source.
    """

    def __init__(
        self,
        prepared: PreparedSource,
        stores: Sequence[StoreRecord],
        reads: Sequence[ReadRecord],
        dataset_locations: StoreLocations,
        settings: Settings,
        on_step: Callable[[str], None],
        baseline: Baseline | None = None,
    ) -> None:
        self.prepared, self.reads, self.baseline = prepared, reads, baseline
        self.dataset_locations, self.settings, self.on_step = dataset_locations, settings, on_step
        self.stores = {store.id: store for store in stores}
        root, cluster = dataset_locations.stores, dataset_locations.cluster
        self.locations = {store.id: root.child(f"store-{index}") for index, store in enumerate(stores)}
        self.pool = WorkerPool(dataset_locations.timeout_seconds)
        self._reader_pool = WorkerPool(dataset_locations.timeout_seconds, cluster) if cluster else self.pool
        self._random = random.Random(f"{settings.seed} {prepared.info.name}")

    def run_jobs[Record: (StoreRecord, ReadRecord), Job: jobs.Job, Response: jobs.Response](
        self,
        records: Sequence[Record],
        create_job: Callable[[Record], Job],
        expected: type[Response],
        activity: str,
    ) -> Iterator[tuple[Record, Job, Response]]:
        """Run a job for each record with status "ok", in random order, and yield those that succeed."""
        pending, void_counts = [record for record in records if record.status == "ok"], Counter[int]()
        self._random.shuffle(pending)
        while pending:
            pending_jobs = [create_job(record) for record in pending]
            retries: list[Record] = []
            # A loader is timed on this machine, which has the user's files and transform.
            is_reader = isinstance(pending_jobs[0], jobs.ReadJob) and not jobs.is_loader_job(pending_jobs[0])
            pool = self._reader_pool if is_reader else self.pool
            for record, job, response in zip(pending, pending_jobs, pool.run_jobs(pending_jobs), strict=True):
                if isinstance(response, expected):
                    yield record, job, response
                elif isinstance(response, jobs.FailureResponse) and response.cause == "void":
                    assert isinstance(record, ReadRecord)
                    record.void_trials.append(f"{activity}: {response.reason}")
                    void_counts[id(record)] += 1
                    if void_counts[id(record)] < _MAX_VOID_ATTEMPTS:
                        retries.append(record)
                    else:
                        self.record_failure(record, response)
                elif isinstance(response, jobs.FailureResponse):
                    self.record_failure(record, response)
                self.on_step(activity)
            pending = retries

    def record_failure(self, record: StoreRecord | ReadRecord, failure: jobs.FailureResponse) -> None:
        if failure.cause == "remote":
            # This is not the format's fault, so its case stays pending for a resumed run.
            raise RemoteError(failure.reason)
        if failure.cause == "full":
            flag = "--dir" if self.dataset_locations.stores.path else "TMPDIR"
            raise InputError(f"The disk is full ({failure.reason}). Free some space, or change {flag}.")
        if isinstance(record, ReadRecord) and failure.cause == "wrong" and record.has_store:
            # Wrong data in one workload invalidates every measurement of the store.
            record = self.stores[record.store]
        record.status = "skipped" if failure.cause == "unsupported" else "failed"
        record.reason = failure.reason
        if isinstance(record, StoreRecord):
            record.verified = False
            for case in self.list_cases(record):
                if case.status == "ok":
                    case.status, case.reason = record.status, record.reason

    def restart_processes(self) -> None:
        """Use new processes for later jobs, except in a quick run, where startup would dominate."""
        if not self.settings.quick:
            self.pool.restart_processes()
            self._reader_pool.restart_processes()

    def close(self) -> None:
        self.pool.close()
        self._reader_pool.close()

    def list_cases(self, store: StoreRecord) -> list[ReadRecord]:
        return [case for case in self.reads if case.store == store.id]

    def create_reference(self, store: StoreRecord) -> jobs.StoreReference:
        path_or_url = str(self.locations[store.id])
        return jobs.StoreReference(path_or_url, store.adapter, store.options, get_origin(store.adapter))

    def create_verify_job(self, store: StoreRecord, is_corrupted: bool = False) -> jobs.VerifyJob:
        source = str(self.get_source_location(store.spec))
        reference, batch_size = self.create_reference(store), self.reads[0].batch_size
        has_loader_case = any(case.through in ("loader", "dataloader") for case in self.list_cases(store))
        return jobs.VerifyJob(
            reference, source, batch_size, is_corrupted, has_loader_case and not is_corrupted
        )

    def get_source_location(self, spec: ImageSpec) -> Location:
        return self.prepared.get_store(spec).location
