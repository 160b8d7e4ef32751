"""Errors for missing or truncated store files, and detection of a full disk."""

import errno
import os

from formatbench.errors import DamagedError


def find_disk_full_message(error: Exception) -> str | None:
    """Return the disk-full `strerror` in `error`, if any. libhdf5 and others give the text but no errno."""
    messages = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((message for message in messages if message in str(error)), None)


def create_missing_file_error(path: str) -> DamagedError:
    return DamagedError(f"{path} is missing from its store. Copy the whole directory, or write it again.")


def create_size_mismatch_error(path_or_url: str, written_bytes: int) -> DamagedError:
    return DamagedError(f"{path_or_url} is no longer the {written_bytes:,} bytes that were written.")


def create_truncated_file_error(path_or_url: str, size_bytes: int, required_bytes: int) -> DamagedError:
    return DamagedError(
        f"{path_or_url} has {size_bytes:,} bytes, but its store refers to byte {required_bytes:,}. "
        "The file is truncated or its index is corrupt: write the store again."
    )
