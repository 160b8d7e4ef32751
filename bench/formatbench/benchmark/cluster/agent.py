"""Functions that run in a Dask worker. They manage the host's measuring processes, and time nothing."""

import asyncio
import hashlib
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from formatbench.benchmark.machine import describe_machine, get_library_versions
from formatbench.benchmark.runner.process import LocalProcessManager, ProcessKey
from formatbench.errors import FormatbenchError
from formatbench.storage.factory import create_location

# A killed runner cannot terminate its processes, so they expire after this long without a call.
_LEASE_SECONDS = 600.0

_PROCESSES_BY_TOKEN: dict[str, LocalProcessManager] = {}
_LEASES_BY_TOKEN: dict[str, asyncio.TimerHandle] = {}


def describe_host(name: str) -> dict[str, Any]:
    machine, boot_id = describe_machine(Path(), None), socket.gethostname()
    with suppress(OSError):
        # Containers have host names of their own, but share their kernel's cores and cache.
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return {
        "name": name,
        "machine": hashlib.sha256(boot_id.encode()).hexdigest()[:8],
        "processor": machine.processor,
        "cores": machine.cores,
        "memory_bytes": machine.memory_bytes,
    }


def get_versions() -> dict[str, str]:
    """Return the versions of all libraries on a timed path, and a digest of formatbench's source."""
    from formatbench.tfrecord import code_path

    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    versions = get_library_versions()
    versions.pop("scikit-image", None)
    return versions | {"formatbench's code": digest.hexdigest()[:12], "the TFRecord reader": code_path()}


def get_temporary_space() -> tuple[str, int]:
    return tempfile.gettempdir(), shutil.disk_usage(tempfile.gettempdir()).free


def read_clock() -> float:
    return perf_counter()


async def find_read_error(path_or_url: str, name: str) -> str | None:
    try:
        await asyncio.to_thread(lambda: create_location(path_or_url).fetch([(name, 0, 1)]))
    except (FormatbenchError, OSError) as error:
        return str(error).rstrip(".")
    return None


async def dispatch_call(
    token: str,
    allocator: dict[str, str],
    method: str,
    items_by_address: dict[str, dict[ProcessKey, Any]],
    *arguments: Any,
    dask_worker: Any,
) -> Any:
    """Call `method` with this worker's items, on the processes of the runner that `token` identifies."""
    processes = _PROCESSES_BY_TOKEN.setdefault(token, LocalProcessManager(allocator))
    items = items_by_address.get(dask_worker.address) or items_by_address[dask_worker.contact_address]
    if lease := _LEASES_BY_TOKEN.pop(token, None):
        lease.cancel()
    try:
        if method == "listen":
            return await asyncio.to_thread(processes.listen, list(items), *arguments)
        # A process dies with the thread that started it, so other calls run on the worker's own thread.
        return getattr(processes, method)(items)
    finally:
        if lease := _LEASES_BY_TOKEN.pop(token, None):
            lease.cancel()
        _LEASES_BY_TOKEN[token] = asyncio.get_running_loop().call_later(_LEASE_SECONDS, _expire_lease, token)


def _expire_lease(token: str) -> None:
    del _LEASES_BY_TOKEN[token]
    _PROCESSES_BY_TOKEN.pop(token).close_all()
