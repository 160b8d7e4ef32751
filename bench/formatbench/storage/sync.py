"""Durable and atomic writes."""

import ctypes
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)


def sync_tree(directory: Path) -> None:
    """Return once every file under `directory`, and its name, is on the device."""
    # One call for any number of files. An fsync per file would penalize formats with many files.
    if hasattr(_libc, "syncfs"):
        sync_filesystem(directory)
        return
    for path in _walk_entries(directory):
        sync_file(path)
    _flush_drive(directory)


def sync_filesystem(directory: Path) -> None:
    """Write out everything that is pending on the filesystem that holds `directory`."""
    if not hasattr(_libc, "syncfs"):
        os.sync()
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if _libc.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(directory))
    finally:
        os.close(descriptor)


def sync_file(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_partial_path(path: Path) -> Path:
    """Return a unique hidden path next to `path`, to write to before renaming."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` atomically. If anything fails, the old file remains."""
    partial_path = create_partial_path(path)
    try:
        partial_path.write_bytes(data)
        sync_file(partial_path)
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial_path.unlink(missing_ok=True)


def _walk_entries(directory: str | Path) -> Iterator[str]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk_entries(entry.path)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path
    yield str(directory)


def _flush_drive(directory: Path) -> None:
    """On macOS `fsync` stops at the drive's cache. One full sync empties that for all files."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.fcntl(descriptor, command)
        finally:
            os.close(descriptor)
