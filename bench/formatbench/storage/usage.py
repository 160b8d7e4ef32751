"""The disk usage of a directory."""

import os
import stat
from dataclasses import dataclass

from formatbench.errors import VerificationError
from formatbench.storage.factory import create_location
from formatbench.storage.location import Location

_BLOCK_BYTES = 512


@dataclass(frozen=True)
class DiskUsage:
    apparent_bytes: int
    allocated_bytes: int
    """The blocks of every file and directory, as `du` counts them. If remote, equal to `apparent_bytes`."""
    file_count: int


def measure_disk_usage(path_or_url: str | os.PathLike[str] | Location) -> DiskUsage:
    location = create_location(path_or_url)
    if (directory := location.path) is None:
        sizes = location.sizes().values()
        return DiskUsage(sum(sizes), sum(sizes), len(sizes))
    apparent_bytes = file_count = 0
    block_count = directory.stat().st_blocks
    for parent, directories, names in os.walk(directory):
        for name in directories + names:
            status = os.lstat(f"{parent}/{name}")
            block_count += status.st_blocks
            if stat.S_ISLNK(status.st_mode):
                raise VerificationError(f"{name} is a link, so the store's size would leave out its data")
            if stat.S_ISREG(status.st_mode):
                apparent_bytes += status.st_size
                file_count += 1
    return DiskUsage(apparent_bytes, block_count * _BLOCK_BYTES, file_count)
