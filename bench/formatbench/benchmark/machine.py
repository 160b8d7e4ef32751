"""Facts about the machine and the software, for the result file."""

import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from itertools import filterfalse
from pathlib import Path

import psutil

from formatbench.errors import UnsupportedError
from formatbench.formats.registry import ENTRY_POINT_GROUP, is_plugin, list_format_names, load_format_class
from formatbench.process.limits import count_usable_cores, get_usable_memory_bytes
from formatbench.results.schema import Machine
from formatbench.storage.local.page_cache import HIDDEN_CACHE_REASON

# What any timed path may run on. Formats declare their own libraries.
_SHARED_LIBRARIES = (
    *("formatbench", "numpy", "pillow", "simplejpeg", "scikit-image"),
    *("fsspec", "s3fs", "aiobotocore"),
)


def describe_machine(scratch: Path, eviction_error: str | None) -> Machine:
    scratch = scratch.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if scratch.is_relative_to(mount.mountpoint)]
    # The last of the deepest mounts, since a later mount hides an earlier one at the same path.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return Machine(
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        processor=_get_processor_name(),
        cores=count_usable_cores(),
        memory_bytes=get_usable_memory_bytes(),
        filesystem=mount.fstype if mount else "unknown",
        device=mount.device if mount else "unknown",
        cache_eviction_error=eviction_error,
        hidden_cache=eviction_error == HIDDEN_CACHE_REASON,
    )


def get_library_versions(extra_names: Iterable[str] = ()) -> dict[str, str]:
    """Return the versions of the shared libraries, those of built-in formats, plug-ins, and `extra_names`."""
    declared: list[str] = []
    for name in filterfalse(is_plugin, list_format_names()):
        with suppress(UnsupportedError):
            declared += load_format_class(name).libraries
    plugins = [entry.dist.name for entry in metadata.entry_points(group=ENTRY_POINT_GROUP) if entry.dist]
    versions = {"python": platform.python_version()}
    for name in (*_SHARED_LIBRARIES, *declared, *plugins, *extra_names):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def get_git_commit() -> str | None:
    try:
        process = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10)
    except OSError, subprocess.TimeoutExpired:
        return None
    return process.stdout.strip() if process.returncode == 0 else None


def _get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()
