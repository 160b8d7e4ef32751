"""Download from a web server with Pooch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DownloadProgress = Callable[[str, int, int], None]
"""Receives a file's name, the downloaded bytes and the total bytes (0 if the server does not say)."""

_TIMEOUT_SECONDS = 30


@contextmanager
def create_downloader(file: str, progress: DownloadProgress) -> Iterator[Any]:
    import pooch

    bar = _ProgressAdapter(file, progress)
    try:
        yield pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16, timeout=_TIMEOUT_SECONDS)
    finally:
        bar.finish()


def describe_download_error(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    if isinstance(error, OSError):
        return error.strerror or "no connection, or it broke off"
    return "the download fails its checksum: it is truncated, or an error page"


class _ProgressAdapter:
    """The part of tqdm's interface that Pooch drives."""

    def __init__(self, file: str, progress: DownloadProgress) -> None:
        self._file, self._progress = file, progress
        self._done_bytes = self.total = 0

    def update(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if self._done_bytes != self.total:
            max_bytes = max(self.total - 1, 0) or self._done_bytes
            self._progress(self._file, min(self._done_bytes, max_bytes), self.total)

    def finish(self) -> None:
        if self._done_bytes:
            size_bytes = min(self._done_bytes, self.total or self._done_bytes)
            self._progress(self._file, size_bytes, size_bytes)

    def reset(self) -> None:
        """Pooch resets, fills and closes a bar only on success, so `finish` does that instead."""

    def close(self) -> None:
        pass
