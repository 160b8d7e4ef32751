"""Download, verify and cache public datasets, and make temporary copies of sources at a URL."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from formatbench.errors import InputError
from formatbench.storage.remote.web import DownloadProgress, create_downloader, describe_download_error
from formatbench.storage.scratch import create_scratch_directory
from formatbench.storage.usage import measure_disk_usage

CACHE_VARIABLE = "FORMATBENCH_CACHE"

_BCCD_COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"

progress_callback: ContextVar[DownloadProgress | None] = ContextVar("progress_callback", default=None)


@dataclass(frozen=True)
class Download:
    mirrors: tuple[str, ...]
    files: dict[str, str | None]
    """Each file's name and MD5."""
    fingerprint: str | None = None
    """The fingerprint of the samples, for an archive whose bytes are not stable."""


DOWNLOADS = {
    "mnist": Download(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        },
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/",), {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
    ),
    "bccd": Download(
        ("https://github.com/Shenggan/BCCD_Dataset/archive/",),
        {f"{_BCCD_COMMIT}.zip": None},
        "v1:260bbc2bf71d3663467a55677115a92262723ec20d434eada1e76895c1a4320d",
    ),
}


@contextmanager
def _silence_logger(logger: logging.Logger) -> Iterator[None]:
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def fetch_dataset(name: str, compute_fingerprint: Callable[[Path], str]) -> list[Path]:
    """Return the cached files of the dataset `name`, downloading those that are missing or corrupt."""
    import pooch

    download, directory = DOWNLOADS[name], _get_cache_directory() / name
    for file, md5 in download.files.items():
        is_cached, failures = (directory / file).exists(), []
        for mirror in download.mirrors:
            try:
                with create_downloader(file, _get_progress()) as get, _silence_logger(pooch.get_logger()):
                    pooch.retrieve(mirror + file, md5 and f"md5:{md5}", file, directory, downloader=get)
                break
            except (OSError, ValueError) as error:
                failures.append(f"{mirror + file} ({describe_download_error(error)})")
        else:
            state = "fails its checksum in the cache, and " if is_cached else ""
            raise InputError(
                f"{name}: {file} {state}could not be downloaded from {' or '.join(failures)}. "
                f"Fetch {' and '.join(download.files)} by hand, into {directory}"
            )
        if download.fingerprint:
            _verify_samples(directory / file, download.fingerprint, compute_fingerprint, is_cached)
    return [directory / file for file in download.files]


class TemporaryDownload:
    """A copy of `url` that is deleted with this object, since a cached copy could be stale."""

    def __init__(self, url: str) -> None:
        from formatbench.storage.remote.download import fetch_url, get_parent_url

        with ExitStack() as stack:
            self._directory = stack.enter_context(create_scratch_directory(_get_cache_directory())) / "copy"
            self._directory.mkdir()
            self.paths = fetch_url(url, self._directory, _get_progress())
            weakref.finalize(self, stack.pop_all().close)
        self.parent = get_parent_url(url)
        self.size_bytes = measure_disk_usage(self._directory).apparent_bytes

    def restore_source_paths(self, message: str) -> str:
        return message.replace(str(self._directory), self.parent)


def _get_cache_directory() -> Path:
    import pooch

    return Path(pooch.utils.cache_location(pooch.os_cache("formatbench"), CACHE_VARIABLE)).absolute()


def _get_progress() -> DownloadProgress:
    return progress_callback.get() or (lambda *_: None)


def _verify_samples(
    path: Path, expected: str, compute_fingerprint: Callable[[Path], str], is_cached: bool
) -> None:
    try:
        if compute_fingerprint(path) == expected:
            return
        cause = f"{path} holds other samples than the published ones."
    except InputError as error:
        cause = str(error)
    if is_cached:
        raise InputError(f"{cause} Delete it to download it again.")
    path.unlink()
    raise InputError(f"{cause} It was not kept.")
