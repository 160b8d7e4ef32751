"""Resource usage and CPU affinity of the current process."""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

_PROC = Path("/proc/self")
# Linux clock IDs for this process's tick-sampled CPU time.
_TOTAL_TIME_CLOCK_ID = -8
_USER_TIME_CLOCK_ID = -7


def pin_to_core(worker_index: int = 0) -> int | None:
    """Pin all present and future threads to one core. Return the core, or None if that is unsupported."""
    if not hasattr(os, "sched_setaffinity"):
        return None
    core = _list_cores()[worker_index % len(_list_cores())]
    for thread in os.listdir(_PROC / "task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})
    return core


@cache
def _list_cores() -> list[int]:
    """Return the cores in the process's initial affinity mask, in the order that workers are assigned to
    them.

    The order is descending, because core 0 handles most interrupts. SMT siblings come after all physical
    cores.
    """
    cores, sibling_sets, sibling_ranks = sorted(os.sched_getaffinity(0), reverse=True), list[str](), {}
    for core in cores:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        sibling_sets.append(siblings.read_text() if siblings.exists() else str(core))
        sibling_ranks[core] = sibling_sets.count(sibling_sets[-1])
    return sorted(cores, key=sibling_ranks.__getitem__)


def release_memory() -> None:
    """Return freed memory to the OS, so that one trial's peak is not counted in the next."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def get_cpu_seconds() -> float:
    """Return the CPU time of all threads and of terminated child processes."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def get_user_and_system_seconds() -> tuple[float, float]:
    """Return the user and system CPU time, as sampled at each timer tick.

    On Linux `getrusage` smooths these, which would leak the system time of cache eviction into the next pass.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            user = time.clock_gettime(_USER_TIME_CLOCK_ID)
            return user, time.clock_gettime(_TOTAL_TIME_CLOCK_ID) - user
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime, usage.ru_stime


def get_disk_io_bytes(direction: Literal["read", "write"] = "read") -> int | None:
    """Return the bytes that this process read from block devices, read-ahead included, or wrote to them."""
    try:
        with open("/proc/self/io", "rb", buffering=0) as file:
            return int(file.read(1024).partition(f"\n{direction}_bytes:".encode())[2].split()[0])
    except OSError:
        return None
