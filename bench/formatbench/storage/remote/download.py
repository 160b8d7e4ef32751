"""Download a URL: one file, a prefix, or the files that match a pattern."""

import re
from pathlib import Path

from formatbench.errors import DamagedError, InputError
from formatbench.storage.remote.location import RemoteLocation
from formatbench.storage.remote.web import DownloadProgress, create_downloader, describe_download_error
from formatbench.storage.urls import is_web_url, validate_url


def fetch_url(url: str, directory: Path, progress: DownloadProgress) -> list[Path]:
    """Return the local copy of the file, the prefix or each match. `directory` mirrors the URL's parent."""
    url = validate_url(url)
    if is_web_url(url):
        return [_fetch_from_web(url, directory, progress)]
    location, sizes, is_prefix = find_files(url)
    if not sizes:
        raise InputError(f"{url} matches no file. Check the prefix, which is case-sensitive.")
    name, done_bytes, total_bytes = location.url.rpartition("/")[2], 0, sum(sizes.values())
    directory = directory / name if is_prefix else directory

    def report_progress(size_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += size_bytes
        progress(url.rpartition("/")[2], done_bytes, total_bytes)

    try:
        location.download(directory, sizes, report_progress)
    finally:
        if 0 < done_bytes < total_bytes:
            # Report completion, so that a progress bar that has started also ends.
            progress(url.rpartition("/")[2], done_bytes, done_bytes)
    return [directory] if is_prefix else [directory / file for file in sizes]


def get_parent_url(url: str) -> str:
    """Return the prefix that the `directory` of `fetch_url` mirrors."""
    return validate_url(url).partition("*")[0].rpartition("/")[0]


def find_files(url: str) -> tuple[RemoteLocation, dict[str, int], bool]:
    """Return a prefix, the sizes of the matching files in it, and whether `url` is that prefix itself."""
    parent = get_parent_url(url)
    relative_name = url[len(parent) + 1 :]
    if "*" in url:
        location = RemoteLocation(parent)
        wildcards = {"**/": "(?:.*/)?", "*": "[^/]*"}
        tokens = re.split(r"(\*\*/|\*)", relative_name)
        pattern = re.compile("".join(wildcards.get(token, re.escape(token)) for token in tokens))
        sizes = {name: size for name, size in location.sizes().items() if pattern.fullmatch(name)}
        return location, sizes, False
    location = RemoteLocation(url)
    if (sizes := location.sizes()) or location.is_bucket:
        return location, sizes, True
    location = RemoteLocation(parent)
    try:
        return location, {relative_name: location.ranges(relative_name).size_bytes}, False
    except DamagedError:
        return location, {}, False


def _fetch_from_web(url: str, directory: Path, progress: DownloadProgress) -> Path:
    """Download `url` in one request, since a web server may not support ranges."""
    name = url.rpartition("/")[2]
    try:
        with create_downloader(name, progress) as download:
            download(url, directory / name, None)
    except OSError as error:
        raise InputError(f"{url} could not be downloaded ({describe_download_error(error)}).") from None
    return directory / name
