"""Measure the CPU time and memory of a process and its descendants, and signal them."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_PROCESS_ACCESS_ERRORS = (psutil.Error, ProcessLookupError, PermissionError)
_STOP_POLL_INTERVAL_SECONDS = 0.0002


class ProcessTree:
    """A process group leader and its descendants. Those that left the group are signalled individually."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._members = [self._root]
        self._last_pid: str | None = None
        self.peak_memory_bytes = 0
        self.max_process_count = self.max_thread_count = 1

    def _refresh_members(self) -> None:
        # Listing children takes milliseconds, so skip it unless the system has allocated a new PID.
        last_pid = _read_last_pid()
        if last_pid is None or last_pid != self._last_pid:
            self._last_pid = last_pid
            with suppress(*_PROCESS_ACCESS_ERRORS):
                self._members = [self._root, *self._root.children(recursive=True)]

    def sample_usage(self) -> None:
        self._refresh_members()
        self.max_process_count = max(self.max_process_count, len(self._members))
        with suppress(*_PROCESS_ACCESS_ERRORS):
            self.max_thread_count = max(self.max_thread_count, self._root.num_threads())
        memory_bytes = sum(_measure_memory_bytes(member, len(self._members) == 1) for member in self._members)
        self.peak_memory_bytes = max(self.peak_memory_bytes, memory_bytes)

    def get_cpu_seconds(self) -> float:
        return _sum_cpu_seconds(self._members)

    def get_descendant_usage(self) -> tuple[float, int]:
        """Return the running descendants' CPU seconds, and the bytes that they read from block devices."""
        self._refresh_members()
        disk_bytes = 0
        for member in self._members[1:]:
            with suppress(*_PROCESS_ACCESS_ERRORS, AttributeError):
                disk_bytes += member.io_counters().read_bytes
        return _sum_cpu_seconds(self._members[1:]), disk_bytes

    def wait_until_suspended(self, deadline: float) -> None:
        """Wait until the root has stopped or `deadline` has passed, then stop every descendant.

        The probe stops its own group, so that its workers cannot run between its last timestamp and the stop.
        """
        with suppress(*_PROCESS_ACCESS_ERRORS):
            stopped_statuses = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
            while self._root.status() not in stopped_statuses and time.monotonic() < deadline:
                time.sleep(_STOP_POLL_INTERVAL_SECONDS)
        self.send_signal(signal.SIGSTOP)
        self.sample_usage()
        self.send_signal(signal.SIGSTOP)

    def send_signal(self, signal_number: signal.Signals) -> None:
        for member in self._members[1:]:
            with suppress(*_PROCESS_ACCESS_ERRORS):
                if os.getpgid(member.pid) != self._root.pid:
                    member.send_signal(signal_number)
        with suppress(*_PROCESS_ACCESS_ERRORS):
            os.killpg(self._root.pid, signal_number)


def _sum_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the total CPU time of `processes`, including the children that they have reaped."""
    total = 0.0
    for process in processes:
        with suppress(*_PROCESS_ACCESS_ERRORS):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _read_last_pid() -> str | None:
    try:
        last_pid = Path("/proc/loadavg").read_text().split()[4]
    except OSError, IndexError:
        return None
    # Sandboxes that emulate /proc report zero.
    return None if last_pid == "0" else last_pid


def _measure_memory_bytes(process: psutil.Process, is_only_process: bool) -> int:
    """Return the PSS of anonymous and shared memory, so that pages inherited by forked workers count once.

    If `is_only_process` is true, RSS is used: it is then equal, and much faster to read.
    """
    file = "status" if is_only_process else "smaps_rollup"
    keys = (b"RssAnon:", b"RssShmem:") if is_only_process else (b"Pss_Anon:", b"Pss_Shmem:")
    try:
        text = Path(f"/proc/{process.pid}/{file}").read_bytes()
        return 1024 * sum(int(text.partition(key)[2].split()[0]) for key in keys)
    except OSError, IndexError:
        with suppress(*_PROCESS_ACCESS_ERRORS):
            return int(process.memory_info().rss)
        return 0
