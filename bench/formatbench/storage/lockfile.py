"""Keep two runs from writing one result file, with a lock on a hidden file next to it."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SUFFIX = ".formatbench-lock"


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether `path` was locked. Its directory must exist. Stale files of killed runs are removed."""
    for lock_path in path.parent.glob(f".*{_SUFFIX}"):
        with suppress(OSError), _hold_lock(lock_path):
            pass
    with _hold_lock(path.with_name(f".{path.name}{_SUFFIX}")) as is_acquired:
        yield is_acquired


@contextmanager
def _hold_lock(lock_path: Path) -> Iterator[bool]:
    while True:
        with lock_path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            except OSError:
                # The filesystem has no locks, but a result must still be writable there.
                pass
            if not os.fstat(file.fileno()).st_nlink:
                # The previous holder unlinked it between open and flock.
                continue
            try:
                for partial_path in lock_path.parent.glob(f"{glob.escape(lock_path.stem)}.????????.partial"):
                    partial_path.unlink(missing_ok=True)
                yield True
            finally:
                lock_path.unlink(missing_ok=True)
            return
    yield False
