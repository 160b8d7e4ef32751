"""Start, suspend and stop measuring processes, and report their crashes and hangs."""

import os
import signal
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from formatbench.benchmark import jobs
from formatbench.process.child import ChildExitedError, ChildProcess
from formatbench.storage.scratch import remove_abandoned_scratch
from formatbench.storage.urls import redact_secrets

# One worker is one core, so thread pools that libraries size by the machine are held to one thread.
_SINGLE_THREAD_ENV = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# glibc releases freed memory at thresholds that depend on a process's history, and the resulting page faults
# can cost more than the read. High fixed ones give every format a long-running loader's steady state.
_ALLOCATOR_ENV = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
_HEARTBEAT_LINE = jobs.encode_message(jobs.Heartbeat())
_FAILURE_PREFIX = jobs.encode_message(jobs.FailureResponse(cause="hung", reason="")).partition(b",")[0]


class ProcessKey(NamedTuple):
    """Identifies one measuring process."""

    store: str
    host: int
    worker: int
    driver: str = ""
    """Set only for a process that times a loader, which gets the user's environment unchanged."""


class HostLostError(Exception):
    """The processes of a host can no longer be reached, so whatever they were measuring is void."""


class ProcessManager(ABC):
    """Manages measuring processes, local or remote. Messages are encoded as lines."""

    @abstractmethod
    def assign_ranks(self, worker_count: int, host_count: int) -> list[jobs.WorkerRank]:
        """Return the rank of each process of a job, host by host."""

    def estimate_broadcast_seconds(self, process_count: int) -> float:
        """Return an upper estimate of the time to send a line to `process_count` processes."""
        return 0.001 + 0.0002 * process_count

    @abstractmethod
    def send(self, lines: Mapping[ProcessKey, bytes]) -> None:
        """Send each process its line, starting or resuming it first."""

    @abstractmethod
    def listen(self, keys: Sequence[ProcessKey], timeout_seconds: float) -> dict[ProcessKey, bytes]:
        """Return each process's next report. After a failure report, the rest may be omitted."""

    @abstractmethod
    def suspend(self, keys: Sequence[ProcessKey]) -> None:
        """Suspend the processes and their descendants, so that no background thread disturbs a trial."""

    @abstractmethod
    def close(self, keys: Sequence[ProcessKey]) -> None: ...


class LocalProcessManager(ProcessManager):
    def __init__(self, allocator: Mapping[str, str] | None = None) -> None:
        self._allocator = allocator or get_allocator_env()
        self._processes: dict[ProcessKey, ChildProcess] = {}

    def assign_ranks(self, worker_count: int, host_count: int) -> list[jobs.WorkerRank]:
        return [
            jobs.WorkerRank(worker=i, worker_count=worker_count, owns_page_cache=i == 0, local_rank=i)
            for i in range(worker_count)
        ]

    def send(self, lines: Mapping[ProcessKey, bytes]) -> None:
        for key, line in lines.items():
            if key not in self._processes:
                extra_env = {} if key.driver else {**self._allocator, **_SINGLE_THREAD_ENV}
                self._processes[key] = _start_process(extra_env)
            self._processes[key].send(line)

    def listen(self, keys: Sequence[ProcessKey], timeout_seconds: float) -> dict[ProcessKey, bytes]:
        lines = {}
        for key in keys:
            lines[key] = _receive_report(self._processes[key], timeout_seconds)
            if lines[key].startswith(_FAILURE_PREFIX):
                break
        return lines

    def suspend(self, keys: Sequence[ProcessKey]) -> None:
        for key in keys:
            self._processes[key].tree.send_signal(signal.SIGSTOP)

    def close(self, keys: Sequence[ProcessKey]) -> None:
        children = [self._processes.pop(key) for key in keys if key in self._processes]
        for process in children:
            process.tree.send_signal(signal.SIGKILL)
        for process in children:
            process.close()
        # One that was killed while it held a copy of a remote store could not delete it.
        remove_abandoned_scratch(Path(tempfile.gettempdir()))

    def close_all(self) -> None:
        self.close(list(self._processes))


def get_allocator_env() -> dict[str, str]:
    """Return the allocator's environment variables. Values that the user has set take precedence."""
    return {name: os.environ.get(name, value) for name, value in _ALLOCATOR_ENV.items()}


def _start_process(extra_env: Mapping[str, str]) -> ChildProcess:
    # -P keeps the working directory, which may have a `datasets` or `formats` in it, off sys.path.
    command = [sys.executable, "-P", "-m", "formatbench.benchmark.worker.main"]
    mode = "tuned" if extra_env else "ordinary"
    return ChildProcess(command, mode, env={**os.environ, **extra_env}, start_new_session=True)


def _receive_report(child: ChildProcess, timeout_seconds: float) -> bytes:
    """Return the next line that is not a heartbeat, or a failure report if `child` hangs or exits."""
    try:
        while (line := child.read_line(timeout_seconds)) == _HEARTBEAT_LINE:
            pass
    except TimeoutError:
        reason = f"it made no progress for {timeout_seconds:g} s; if it is only slow, raise --timeout"
        return jobs.encode_message(jobs.FailureResponse(cause="hung", reason=reason))
    except ChildExitedError as error:
        was_killed = error.exit_code == -signal.SIGKILL
        hint = ", perhaps for lack of memory; lower --batch-size" if was_killed else ""
        reason = redact_secrets(error.cause + hint + error.output_suffix)
        return jobs.encode_message(jobs.FailureResponse(cause="crashed", reason=reason))
    return line
