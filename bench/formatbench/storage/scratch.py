"""Scratch directories that last for one run. Nothing outside them is ever deleted."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from formatbench.errors import InputError, RemoteError
from formatbench.storage.factory import create_location
from formatbench.storage.location import Location
from formatbench.storage.remote.cleanup import remove_on_exit

_PREFIX = ".formatbench-"
# The marker shows that formatbench created the directory, and a lock on it that its run is alive.
_MARKER_NAME = "formatbench-scratch.lock"


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary directory under `parent` or TMPDIR. Also remove those that killed runs left there."""
    flag, parent = ("--dir", parent) if parent else ("TMPDIR", Path(tempfile.gettempdir()))
    try:
        parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_scratch(parent)
        directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
    except OSError as error:
        message = f"Cannot write in {parent}: {error.strerror}. Choose another directory with {flag}."
        raise InputError(message) from None
    owner_pid = os.getpid()
    try:
        with (directory / "locking").open("wb") as marker:
            # Locked before the rename, so that no other run can treat it as abandoned.
            with suppress(OSError):
                fcntl.flock(marker, fcntl.LOCK_EX)
            (directory / "locking").rename(directory / _MARKER_NAME)
            yield directory
    finally:
        # A forked child that exits this block must not remove its parent's directory.
        if os.getpid() == owner_pid:
            try:
                _remove_scratch(directory)
            except KeyboardInterrupt:
                _remove_scratch(directory)
                raise


@contextmanager
def create_remote_scratch(url: str) -> Iterator[Location]:
    """Yield a new, writable prefix under `url`, and remove it afterwards.

    Prefixes of killed runs are kept, since nothing can show that their run is over.
    """
    location = create_location(url).child(f"{_PREFIX.lstrip('.')}{os.urandom(8).hex()}")
    # Some servers create a bucket on the first write to it. A listing creates nothing, and fails.
    if location.sizes():
        raise RemoteError(f"{location} was to be a new prefix, but has files in it. Run this again.")
    location.write_file(_MARKER_NAME, b"formatbench made this prefix. Delete it once its run is over.\n")
    with remove_on_exit(location, location.remove, on_success=True):
        yield location


def remove_abandoned_scratch(parent: Path) -> None:
    """Remove the scratch directories of killed processes under `parent`."""
    for marker in parent.glob(f"{_PREFIX}*/{_MARKER_NAME}"):
        with suppress(OSError), marker.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not marker.parent.is_symlink():
                _remove_scratch(marker.parent)


def _remove_scratch(directory: Path) -> None:
    """Remove the marker last, so that the next run can finish an interrupted removal."""
    for child in directory.glob("*"):
        shutil.rmtree(child, ignore_errors=True)
    shutil.rmtree(directory, ignore_errors=True)
