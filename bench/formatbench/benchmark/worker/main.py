"""The measuring process. For each job it loads what it needs, waits to be released, and responds."""

import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter, process_time, thread_time
from typing import cast

from msgspec.structs import replace

from formatbench.benchmark import jobs
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.core.batch import Batch
from formatbench.errors import FormatbenchError, RemoteError, UnsupportedError, VerificationError
from formatbench.formats.library import Library
from formatbench.formats.raw import Raw
from formatbench.formats.registry import build_format
from formatbench.process import resource_usage
from formatbench.storage.factory import create_location
from formatbench.storage.faults import find_disk_full_message
from formatbench.storage.remote import traffic
from formatbench.storage.sync import sync_filesystem, sync_tree
from formatbench.storage.urls import redact_secrets
from formatbench.stores.store import Store, plan_manifest, write_store

_HEARTBEAT_INTERVAL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1

Progress = Callable[[], None]
Task = Callable[[int | None], jobs.Response]
Exchange = Callable[[jobs.BarrierArrival], jobs.BarrierRelease]


def prepare_task(job: jobs.Job, progress: Progress, exchange: Exchange | None = None) -> Task:
    """Do the untimed setup of `job`. The returned task takes the core that it is pinned to."""
    if isinstance(job, jobs.ProbeJob):
        from formatbench.benchmark.plugin_check import probe_plugin

        return lambda core: probe_plugin(job.store.adapter)

    format = build_format(job.store.adapter, job.store.options, job.store.origin)
    if isinstance(job, jobs.WriteJob):
        source = Store.load(job.source, Raw())
        format, manifest = plan_manifest(job.store.adapter, format, source.manifest)
        location = create_location(job.store.path_or_url)
        # Remove the previous write now, while other processes are loading too.
        location.remove()

        def run_write(core: int | None) -> jobs.Response:
            source_feed = _TimedSource(source, progress)
            if location.path:
                # Whatever is pending from before would otherwise be charged to this write's sync.
                sync_filesystem(location.path.parent)
            else:
                # Connecting is no more part of a write than loading a library is.
                location.list()
            disk_start = resource_usage.get_disk_io_bytes("write") or 0
            start, cpu_start = perf_counter(), resource_usage.get_cpu_seconds()
            write_store(location, format, manifest, source_feed.iter_batches())
            seconds, cpu_seconds = perf_counter() - start, resource_usage.get_cpu_seconds() - cpu_start
            return jobs.WriteResponse(
                seconds=seconds - source_feed.seconds,
                cpu_seconds=cpu_seconds - source_feed.cpu_seconds,
                disk_bytes=(resource_usage.get_disk_io_bytes("write") or 0) - disk_start,
            )

        return run_write

    store = Store.load(job.store.path_or_url, format)
    if isinstance(job, jobs.VerifyJob):
        from formatbench.formats.size_breakdown import Ledger
        from formatbench.stores.checksums import add_checksums, compute_sample_checksums
        from formatbench.stores.size_breakdown import compute_size_breakdown
        from formatbench.stores.verify import verify_store

        def run_verify(core: int | None) -> jobs.Response:
            response = verify_and_itemize(source := Store.load(job.source, Raw()))
            # Added last, so that the store's size, breakdown and write time are those of its format.
            if job.adds_checksums:
                batches = _TimedSource(source, progress).iter_batches()
                checksums = (compute_sample_checksums(batch, store.schema, format) for batch in batches)
                add_checksums(store, checksums, lambda fraction: progress())
                if store.location.path:
                    sync_tree(store.location.path)
            return response

        def verify_and_itemize(source: Store) -> jobs.Response:
            borrowed = verify_store(store, source, job.batch_size, progress)
            response = jobs.VerifyResponse(borrowed_sequential=borrowed.scan, borrowed_by_index=borrowed.take)
            try:
                breakdown = Ledger({}) if job.is_corrupted else compute_size_breakdown(store, progress)
            except RemoteError:
                raise
            except Exception as error:
                # The size breakdown is optional, so an error in it does not fail a valid store.
                note = f"It has no size breakdown: {_to_failure_response(error).reason}."
                return replace(response, notes=(note,))
            response = replace(response, size_breakdown=breakdown.parts)
            return replace(response, uncompressed_breakdown=breakdown.before_compression)

        return run_verify

    from formatbench.benchmark.worker.trial import TrialRunner

    runner = TrialRunner(store, job, progress, Barrier(job.rank, exchange))
    if job.purpose == "pilot":
        return lambda core: jobs.PilotResponse(sample_count=runner.run_pilot())
    return runner.run_trial


class _TimedSource:
    """The prepared source's batches, and the time spent fetching them, which is no part of a write."""

    def __init__(self, source: Store, progress: Progress) -> None:
        self._source, self._progress = source, progress
        self.seconds = self.cpu_seconds = 0.0

    def iter_batches(self) -> Iterator[Batch]:
        batches = self._source.iter_batches()
        while True:
            start, thread_start, process_start = perf_counter(), thread_time(), process_time()
            batch = next(batches, None)
            self._progress()
            thread_seconds = thread_time() - thread_start
            # What the format's own threads did meanwhile is still part of its write.
            other_thread_seconds = max(0.0, process_time() - process_start - thread_seconds)
            self.seconds += max(0.0, perf_counter() - start - other_thread_seconds)
            self.cpu_seconds += thread_seconds
            if batch is None:
                return
            yield batch


def _to_failure_response(error: Exception) -> jobs.FailureResponse:
    if isinstance(error, UnsupportedError):
        return jobs.FailureResponse(cause="unsupported", reason=str(error))
    if isinstance(error, VerificationError):
        return jobs.FailureResponse(cause="wrong", reason=str(error))
    if isinstance(error, RemoteError):
        return jobs.FailureResponse(cause="remote", reason=str(error))
    if cause := find_disk_full_message(error):
        return jobs.FailureResponse(cause="full", reason=cause)
    if isinstance(error, FormatbenchError):
        return jobs.FailureResponse(cause="broken", reason=str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reason = f"it raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
    return jobs.FailureResponse(cause="broken", reason=redact_secrets(reason))


def main(descriptor: int) -> None:
    if sys.platform == "linux":
        # Even a hung adapter must not outlive a runner that was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Imported objects are permanent, so the garbage collector need not scan them.
    gc.freeze()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    lines = channel.makefile("rb")
    last_heartbeat_time, send_lock = 0.0, threading.Lock()

    def send_heartbeat() -> None:
        """Never blocks: the runner listens to one worker at a time, and a stopwatch may be running."""
        nonlocal last_heartbeat_time
        is_due = perf_counter() - last_heartbeat_time > _HEARTBEAT_INTERVAL_SECONDS
        if is_due and send_lock.acquire(blocking=False):
            with suppress(OSError):
                channel.send(jobs.encode_message(jobs.Heartbeat()), socket.MSG_DONTWAIT)
            last_heartbeat_time = perf_counter()
            send_lock.release()

    def send_line(line: bytes) -> None:
        with send_lock:
            channel.sendall(line)

    # A long download or upload is one call to its caller, so only its requests show progress.
    traffic.add_listener(send_heartbeat)

    def wait_at_barrier(arrival: jobs.BarrierArrival) -> jobs.BarrierRelease:
        send_line(jobs.encode_message(arrival))
        line = lines.readline() or sys.exit()
        return cast(jobs.BarrierRelease, jobs.decode_message(line, jobs.BarrierRelease))

    def handle_job(line: bytes) -> jobs.Response:
        try:
            job = jobs.decode_message(line, jobs.Job)
            task = prepare_task(job, send_heartbeat, wait_at_barrier)
            gc.collect()
            if jobs.is_loader_job(job):
                gc.unfreeze()
                wait_at_barrier(jobs.BarrierArrival())
                return task(None)
            gc.freeze()
            wait_at_barrier(jobs.BarrierArrival())
            local_rank = job.rank.local_rank if isinstance(job, jobs.ReadJob) else 0
            return task(resource_usage.pin_to_core(local_rank))
        except Exception as error:
            # An adapter can fail in any way, and that must cost only its own case.
            return _to_failure_response(error)

    for line in lines:
        message = jobs.encode_message(handle_job(line))
        resource_usage.release_memory()
        send_line(message)


if __name__ == "__main__":
    Library.blocks_optional_imports = sys.argv[2] == "tuned"
    main(int(sys.argv[1]))
    # Threads that an adapter left running must not hold the process up.
    os._exit(0)
