"""A local staging directory for a remote location, for libraries that need a path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.storage.scratch import create_scratch_directory

STAGING_DIRECTORY_NAME = "stand-in-for-remote"


@contextmanager
def stage_upload(location: Location) -> Iterator[LocalLocation]:
    """Yield `location` if it is local, or else a temporary directory that is uploaded afterwards."""
    if location.path:
        yield LocalLocation(location.path)
        return
    with create_staging_directory() as directory:
        yield LocalLocation(directory)
        location.upload(directory)


@contextmanager
def stage_download(location: Location) -> Iterator[LocalLocation]:
    """Yield a temporary local copy of `location`."""
    with create_staging_directory() as directory:
        location.download(directory)
        yield LocalLocation(directory)


@contextmanager
def create_staging_directory() -> Iterator[Path]:
    """Yield a directory in a scratch directory, so that the next run removes it if this one is killed."""
    with create_scratch_directory() as scratch:
        (scratch / STAGING_DIRECTORY_NAME).mkdir()
        yield scratch / STAGING_DIRECTORY_NAME
