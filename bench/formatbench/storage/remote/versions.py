"""Detect a remote file that is replaced between two reads."""

from formatbench.errors import InputError
from formatbench.storage.remote.client import GetResponse
from formatbench.storage.remote.event_loop import get_client

# Bounds the memory for a store with a file for each sample.
_MAX_PINNED_FILES = 1 << 16


class VersionPins:
    """The ETag of each file at its first read. It is modified only on the event loop."""

    def __init__(self) -> None:
        self._etags: dict[str, str] = {}
        self.unpinned_read_count = 0

    def __reduce__(self) -> tuple[type[VersionPins], tuple[()]]:
        """Pickle without the ETags, which the event loop may be modifying."""
        return VersionPins, ()

    def check_version(self, url: str, etag: str | None) -> None:
        if not etag or url not in self._etags:
            self.unpinned_read_count += 1
            if etag and len(self._etags) < _MAX_PINNED_FILES:
                self._etags[url] = etag
        elif etag != self._etags[url]:
            raise InputError(f"{url} was replaced while its store was open. Open the store again.")


async def get_range(url: str, start: int, size: int | None, pins: VersionPins | None) -> GetResponse:
    """Fetch a range as `Client.get` does, and check its version against `pins`, if any."""
    response = await get_client(url).get(url, start, size)
    if pins:
        pins.check_version(url, response.etag)
    return response
