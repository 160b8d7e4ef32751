"""Check the free disk space before a run starts."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from formatbench.benchmark.cluster.hosts import Cluster
from formatbench.benchmark.plan import Plan
from formatbench.errors import InputError
from formatbench.results.schema import Host


def estimate_copy_bytes(plan: Plan, hosts: Sequence[Host], machine: str, min_copy_count: int = 0) -> int:
    """Return the TMPDIR bytes of copy-first formats on `machine`: a whole store for each of its workers."""
    is_on_machine = [host.machine == machine for host in hosts] or [True]
    store_bytes = {store.record.id: store.estimated_bytes for store in plan.stores}
    peak_bytes = 0
    for case in plan.reads:
        if case.copy_first and case.status == "ok":
            copy_count = max(min_copy_count, case.workers * sum(is_on_machine[: case.hosts]))
            peak_bytes = max(peak_bytes, copy_count * store_bytes[case.store])
    return peak_bytes


def check_local_space(scratch: Path, required_bytes: int, copies_bytes: int, *, is_remote: bool) -> None:
    free_bytes, tmpdir = shutil.disk_usage(scratch).free, Path(tempfile.gettempdir())
    if required_bytes > free_bytes:
        remedy = "run this on another disk" if is_remote else "choose another disk with --dir"
        raise InputError(
            f"The run needs about {required_bytes / 1e6:,.0f} MB in {scratch.parent}, which has "
            f"{free_bytes / 1e6:,.0f} MB free. Lower --samples, or {remedy}."
        )
    shared_bytes = required_bytes * (tmpdir.stat().st_dev == scratch.stat().st_dev)
    _check_copy_space(copies_bytes, str(tmpdir), shutil.disk_usage(tmpdir).free - shared_bytes)


def check_host_space(cluster: Cluster, plans: Sequence[Plan]) -> None:
    """Raise if a host lacks space for store copies. Hosts only read, so they need no other space."""
    for host, directory, free_bytes in cluster.list_temporary_space():
        required_bytes = max(estimate_copy_bytes(plan, cluster.hosts, host.machine) for plan in plans)
        _check_copy_space(required_bytes, f"{directory} of the host {host.name}", free_bytes)


def _check_copy_space(required_bytes: int, error_context: str, free_bytes: int) -> None:
    if required_bytes > free_bytes:
        raise InputError(
            f"Each worker copies the store of a copy-first format, which takes about "
            f"{required_bytes / 1e6:,.0f} MB in {error_context}, and {free_bytes / 1e6:,.0f} MB would be "
            "free. Lower --samples or --workers, or set TMPDIR to a directory on another disk."
        )
