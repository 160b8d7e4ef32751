"""The per-process event loop thread for remote requests, and its clients."""

import asyncio
import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from formatbench.errors import InputError, RemoteError
from formatbench.storage.remote.client import MAX_IN_FLIGHT, Client
from formatbench.storage.urls import redact_secrets

# With `MAX_IN_FLIGHT`, this bounds the memory that prefetching or write-behind may hold.
WINDOW_BYTES = 64 << 20
_CLOSE_TIMEOUT_SECONDS = 2


class _LoopState:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.clients: dict[tuple[str, str], Client] = {}
        self.thread = threading.Thread(target=self.loop.run_forever, name="formatbench-remote", daemon=True)
        self.thread.start()


_current_state: _LoopState | None = None
_lock = threading.RLock()
# A forked child keeps its parent's connections and never touches them: closing one would break it for both.
_inherited_states: list[_LoopState | None] = []


def _get_loop_state() -> _LoopState:
    global _current_state
    with _lock:
        _current_state = _current_state or _LoopState()
        return _current_state


def get_filesystem_class(url: str) -> Any:
    protocol = url.partition("://")[0]
    try:
        import fsspec

        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        needs_s3fs = protocol in ("s3", "s3a", "http", "https") or error.name == "fsspec"
        # Without the minimum version, pip can pick an s3fs of 2020 to match an installed botocore.
        remedy = "pip install 's3fs>=2025.3'" if needs_s3fs else str(error).rstrip(".")
        raise InputError(f"{url} needs a package that is not installed: {remedy}.") from None
    except ValueError:
        message = f"{url}: fsspec knows no protocol called {protocol}. Try s3://, or a path."
        raise InputError(message) from None


def get_client(url: str) -> Client:
    """Return the shared client of the server of `url`. It keeps connections open, and caches no data."""
    protocol, _, rest = url.partition("://")
    key = (protocol, rest.partition("/")[0])
    with _lock:
        clients = _get_loop_state().clients
        if key not in clients:
            clients[key] = _create_client(url)
        return clients[key]


def _create_client(url: str) -> Client:
    filesystem_type = get_filesystem_class(url)
    try:
        if filesystem_type.__name__ == "S3FileSystem":
            from formatbench.storage.remote.s3 import S3Client

            return S3Client(filesystem_type)
        from fsspec.core import url_to_fs

        # fsspec would take `::` in a name for a chain of filesystems.
        server = url.partition("::")[0]
        return Client(url_to_fs(server, skip_instance_cache=True, use_listings_cache=False)[0])
    except Exception as error:
        # Each filesystem fails to connect in its own way.
        detail = f"{type(error).__name__}: {redact_secrets(str(error))}"
    raise RemoteError(f"{url}: could not connect ({detail}). Check the URL and its fsspec settings.")


def submit_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _get_loop_state().loop)


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    future = submit_coroutine(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


async def run_concurrently[T](function: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Await `function` on every item concurrently. The first failure cancels the rest."""
    pending = deque(items)

    async def process_items() -> None:
        while pending:
            await function(pending.popleft())

    if len(pending) < 2:
        return await process_items()
    workers = [asyncio.ensure_future(process_items()) for _ in range(min(MAX_IN_FLIGHT, len(pending)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


class InFlightQueue[T]:
    """A FIFO of pending requests. Only its caller adds to it, so timing never changes what is requested."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Future[T], int]] = deque()
        self._loop_state = _get_loop_state()
        self.size_bytes = 0

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_IN_FLIGHT or self.size_bytes >= WINDOW_BYTES

    def submit_request(self, coroutine: Coroutine[Any, Any, T], size_bytes: int) -> None:
        self._pending.append((submit_coroutine(coroutine), size_bytes))
        self.size_bytes += size_bytes

    def pop_result(self) -> T:
        if self._loop_state is not _current_state:
            raise InputError("A remote read cannot continue across a fork. Start it in the child process.")
        result = self._pending[0][0].result()
        self.size_bytes -= self._pending.popleft()[1]
        return result

    def drain_requests(self) -> None:
        """Wait for all requests, ignoring errors, so that they are counted and none completes later."""
        # The garbage collector may call this in a forked child, at exit, or on the event loop's thread.
        is_loop_running = self._loop_state is _current_state and not sys.is_finalizing()
        if is_loop_running and threading.current_thread() is not self._loop_state.thread:
            wait([future for future, _ in self._pending])
        self._pending.clear()
        self.size_bytes = 0

    def cancel_requests(self) -> None:
        if self._loop_state is _current_state:
            for future, _ in self._pending:
                future.cancel()
        self._pending.clear()
        self.size_bytes = 0


@atexit.register
def close_clients() -> None:
    """Close every connection. The next request reads the settings again."""
    if _current_state is not None:
        while _current_state.clients:
            with suppress(Exception):
                submit_coroutine(_current_state.clients.popitem()[1].close()).result(_CLOSE_TIMEOUT_SECONDS)


def _reset_after_fork() -> None:
    global _current_state, _lock
    _inherited_states.append(_current_state)
    _current_state, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)
