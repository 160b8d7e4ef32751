"""Run one loader in a new process, which is suspended between its turns."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formatbench.errors import InputError
from formatbench.process.child import ChildExitedError, ChildProcess
from formatbench.regression.gate import probe
from formatbench.results.loader_gate import LoaderRecord, LoaderTrial


@dataclass(frozen=True)
class LoaderSpec:
    """A loader factory, its arguments, and the environment to run it in."""

    target: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    count: str | None = None
    python: str = sys.executable
    working_directory: Path | None = None
    redirect: tuple[str, str] | None = None
    """A working tree, and the checkout to import from instead."""
    commit: str | None = None

    def to_record(self) -> LoaderRecord:
        return LoaderRecord(
            target=self.target,
            arguments=dict(self.arguments),
            python=self.python,
            commit=self.commit,
            checked_out=bool(self.redirect),
        )


class LoaderError(InputError):
    """A loader could not be found, raised an error, crashed or hung."""

    def __init__(self, loader: LoaderSpec, cause: str, unusable: bool = False) -> None:
        super().__init__(f"{loader.target}: {cause}")
        self.loader, self.unusable = loader, unusable


@contextmanager
def start_loader(loader: LoaderSpec, timeout_seconds: float) -> Iterator[LoaderProcess]:
    """Start `loader` and suspend it after its first batch.

    Its process tree is killed when the block exits.
    """
    request = {key: getattr(loader, key) for key in ("target", "arguments", "count", "redirect")}
    launch_time, environment = probe.get_time(), {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    # With a new process group in this session, the stopped child gets SIGHUP if this process is killed.
    child = ChildProcess(
        [loader.python, probe.__file__],
        json.dumps(request),
        cwd=loader.working_directory,
        env=environment,
        process_group=0,
    )
    try:
        yield LoaderProcess(loader, child, timeout_seconds, launch_time)
    finally:
        child.tree.sample_usage()
        child.close()


class LoaderProcess:
    def __init__(
        self, loader: LoaderSpec, child: ChildProcess, timeout_seconds: float, launch_time: float
    ) -> None:
        self._loader, self._child, self._timeout_seconds = loader, child, timeout_seconds
        startup_response = self._read_response()
        self._startup_seconds = startup_response["ready_at"] - launch_time
        self._first_batch_seconds = startup_response["first_at"] - startup_response["ready_at"]
        self._turns: list[dict[str, Any]] = []
        self._cpu_seconds = 0.0
        self.record = self._loader.to_record()
        self.record.counted_by = startup_response["counted_by"]
        self.record.batch_samples = startup_response["samples"]
        self.samples_read: int = startup_response["samples"]
        """The number of samples read so far, timed or not."""
        self.imported_files: list[str] = []

    def run_turn(
        self, samples: int = 0, seconds: float = 0, *, timed: bool = True, to_end: bool = False
    ) -> None:
        """Read until the total reaches `samples`, and for at least `seconds`."""
        cpu_before = self._child.tree.get_cpu_seconds()
        self._send_command(at=probe.get_time(), samples=samples, seconds=seconds, to_end=to_end, timed=timed)
        response = self._read_response(extra_seconds=seconds)
        self.samples_read, self.record.epoch_samples = response["read"], response["epoch_samples"]
        if timed:
            self._turns.append(response)
            self._cpu_seconds += max(0.0, self._child.tree.get_cpu_seconds() - cpu_before)

    def sum_turns(self, key: str) -> Any:
        return sum(turn[key] for turn in self._turns)

    def finish(self, describe: bool = False) -> LoaderTrial:
        """End the process and return its trial.

        If `describe` is true, first record its imports and `len()`.
        """
        self._send_command(describe=describe)
        final_response = self._read_response(suspends=False)
        self._child.wait_for_exit()
        if describe:
            self.record.versions, self.imported_files = final_response["versions"], final_response["files"]
            self.record.declared_batches = final_response["declared_batches"]
        if not self.sum_turns("samples"):
            cause = "no samples come after an epoch's first batch. Give it more data, or smaller batches."
            raise LoaderError(self._loader, cause, unusable=True)
        return LoaderTrial(
            startup_seconds=self._startup_seconds,
            first_batch_seconds=self._first_batch_seconds,
            samples=self.sum_turns("samples"),
            batches=self.sum_turns("batches"),
            seconds=self.sum_turns("seconds"),
            stall_p50_seconds=_compute_wait_quantile(final_response["waits"], 0.5),
            stall_p99_seconds=_compute_wait_quantile(final_response["waits"], 0.99),
            cpu_share=self._cpu_seconds / self.sum_turns("wall_seconds"),
            peak_memory_bytes=self._child.tree.peak_memory_bytes,
            processes=self._child.tree.max_process_count,
        )

    def _send_command(self, **command: Any) -> None:
        self._child.send(json.dumps(command).encode() + b"\n")

    def _read_response(self, extra_seconds: float = 0, suspends: bool = True) -> dict[str, Any]:
        child, limit_seconds = self._child, self._timeout_seconds + extra_seconds
        deadline = time.monotonic() + limit_seconds
        try:
            response: dict[str, Any] = json.loads(child.read_line(limit_seconds, child.tree.sample_usage))
        except TimeoutError:
            cause = f"it exceeded its time limit of {self._timeout_seconds:g} s."
            raise LoaderError(self._loader, f"{cause} If it is only slow, raise --timeout.") from None
        except ChildExitedError as exit_error:
            remedy = f"Run it by itself with {self._loader.python} to see why."
            raise LoaderError(self._loader, f"{str(exit_error).rstrip('.')}. {remedy}") from None
        if "error" in response:
            child.wait_for_exit()
            raise LoaderError(self._loader, response["error"], response.get("unusable", False))
        if suspends:
            child.tree.wait_until_suspended(deadline)
        return response


def _compute_wait_quantile(waits: list[tuple[int, int]], quantile: float) -> float:
    remaining = quantile * sum(count for _, count in waits)
    for bin_index, count in sorted(waits):  # noqa: B007
        remaining -= count
        if remaining <= 0:
            break
    return math.exp(bin_index / probe.BINS_PER_E)
