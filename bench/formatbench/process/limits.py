"""The cores and memory available to this process, which a container or a job scheduler may limit.

Linux applies such limits through control groups (cgroups). Groups nest, and the lowest limit applies.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")
# Version 2 reclaims the page cache above `memory.high`, and version 1 has only the last of these files.
_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def count_usable_cores() -> int:
    """Return the lesser of the CPU affinity's core count and the cgroup CPU quota, rounded up."""
    core_limits = [os.process_cpu_count() or 1]
    for group in _iter_cgroup_directories("cpu"):
        v1_quota = _read_tokens(group / "cpu.cfs_quota_us") + _read_tokens(group / "cpu.cfs_period_us")
        quota = _read_tokens(group / "cpu.max") or v1_quota
        # No quota is written as `max` or as -1.
        if len(quota) == 2 and quota[0].isdigit():
            core_limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(core_limits)


def get_usable_memory_bytes() -> int:
    """Return the lesser of physical memory and the cgroup memory limit, which includes the page cache."""
    limits = [str(psutil.virtual_memory().total)]
    for group in _iter_cgroup_directories("memory"):
        limits += [token for name in _MEMORY_FILES for token in _read_tokens(group / name)]
        # Version 1 also reports the limit of ancestor groups, which are not visible in a container.
        stat_tokens = _read_tokens(group / "memory.stat")
        if "hierarchical_memory_limit" in stat_tokens:
            limits.append(stat_tokens[stat_tokens.index("hierarchical_memory_limit") + 1])
    return min(int(limit) for limit in limits if limit.isdigit())


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, for cgroups v1 and v2."""
    cgroup_paths: dict[str, PurePosixPath] = {}
    for line in _read_text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(_PROC / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        fs_type, *_, options = filesystem.split(" ")
        if fs_type in cgroup_paths and (fs_type == "cgroup2" or controller in options.split(",")):
            # A container mounts only the subtree under `root`.
            root, mount_point = mount.split(" ")[3:5]
            cgroup = cgroup_paths[fs_type]
            relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))


def _read_tokens(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
