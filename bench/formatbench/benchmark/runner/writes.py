"""Timed writes and verification of a dataset's stores."""

from collections.abc import Sequence

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.job_runner import JobRunner
from formatbench.errors import VerificationError
from formatbench.results.schema import StoreRecord
from formatbench.storage.usage import measure_disk_usage

# A write that sends the device this many times the store's size, plus the slack, has put bytes elsewhere.
_MAX_WRITE_AMPLIFICATION = 3
_WRITE_SLACK_BYTES = 2 << 20
_AMPLIFICATION_NOTE = (
    "It wrote several times its own size: pages written twice, temporary files, or data outside its store. "
    "Data outside is neither sized nor evicted."
)


def write_stores(runner: JobRunner) -> None:
    """Make the timed writes that the records still lack, and leave every store in place."""
    stores, write_count, written_ids = runner.stores.values(), runner.settings.writes, set[str]()
    for write_index in range(write_count):
        pending = [store for store in stores if len(store.write_seconds) <= write_index]
        _run_write_jobs(runner, pending, f"write {write_index + 1} of {write_count}")
        written_ids.update(store.id for store in pending)
        runner.restart_processes()
    # A resumed run has the times of its stores, but no longer their files.
    _run_write_jobs(runner, [store for store in stores if store.id not in written_ids], "rewriting")
    runner.restart_processes()


def verify_stores(runner: JobRunner) -> None:
    stores, create_job = list(runner.stores.values()), runner.create_verify_job
    for store, _, response in runner.run_jobs(stores, create_job, jobs.VerifyResponse, "verifying"):
        store.verified = True
        _add_notes(store, response.notes)
        store.size_breakdown = response.size_breakdown
        store.uncompressed_size_breakdown = response.uncompressed_breakdown
        # `stock` uses a different reader from the one that was verified.
        for case in (case for case in runner.list_cases(store) if case.through != "stock"):
            is_indexed = case.access == "shuffled"
            case.copied = response.borrowed_by_index if is_indexed else response.borrowed_sequential


def _run_write_jobs(runner: JobRunner, stores: Sequence[StoreRecord], activity: str) -> None:
    def create_write_job(store: StoreRecord) -> jobs.WriteJob:
        source = str(runner.get_source_location(store.spec))
        return jobs.WriteJob(store=runner.create_reference(store), source=source)

    for store, _, response in runner.run_jobs(stores, create_write_job, jobs.WriteResponse, activity):
        if len(store.write_seconds) < runner.settings.writes:
            store.write_seconds.append(response.seconds)
            store.write_cpu_seconds.append(response.cpu_seconds)
        try:
            usage = measure_disk_usage(runner.locations[store.id])
        except VerificationError as error:
            runner.record_failure(store, jobs.FailureResponse(cause="wrong", reason=str(error)))
            continue
        store.bytes, store.files = usage.apparent_bytes, usage.file_count
        store.allocated_bytes = usage.allocated_bytes
        if response.disk_bytes > _MAX_WRITE_AMPLIFICATION * usage.allocated_bytes + _WRITE_SLACK_BYTES:
            _add_notes(store, [_AMPLIFICATION_NOTE])


def _add_notes(store: StoreRecord, notes: Sequence[str]) -> None:
    store.notes = tuple(dict.fromkeys([*store.notes, *notes]))
