"""Create the `Location` for a path or a URL."""

import os

from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.storage.urls import to_local_path


def create_location(path_or_url: str | os.PathLike[str] | Location) -> Location:
    """Return the location of a path, a `file://` URL or any fsspec URL. No request is made."""
    if isinstance(path_or_url, Location):
        return path_or_url
    if (path := to_local_path(path_or_url)) is not None:
        return LocalLocation(path)
    from formatbench.storage.remote.location import RemoteLocation

    return RemoteLocation(os.fspath(path_or_url))
