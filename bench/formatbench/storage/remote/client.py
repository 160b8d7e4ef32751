"""Single requests to any fsspec filesystem: bounded, retried, counted, and with errors translated."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from formatbench.errors import FormatbenchError, RemoteError
from formatbench.storage import in_flight
from formatbench.storage.faults import create_missing_file_error
from formatbench.storage.remote import traffic
from formatbench.storage.remote.backoff import ConcurrencyLimiter, RetryState, TransientFailure, is_busy
from formatbench.storage.urls import is_web_url, redact_secrets

MAX_IN_FLIGHT = 64


class GetResponse(NamedTuple):
    chunks: Sequence[bytes]
    """Fewer bytes than were requested, or none, if the file ends first."""
    file_bytes: int | None
    """The size of the whole file, if the response gave it."""
    etag: str | None = None
    """The version of the file. Only S3 gives it."""


class Client:
    """Files are addressed by URL. Every coroutine runs on the loop of `event_loop`."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem
        self._limiter = ConcurrencyLimiter(MAX_IN_FLIGHT)
        self.max_attempts: int | None = None
        # A filesystem that is not asynchronous, such as FTP, may have only one connection.
        self._max_concurrency = MAX_IN_FLIGHT if filesystem.async_impl else 1
        self._executor = ThreadPoolExecutor(self._max_concurrency)
        self._in_flight_count = 0

    async def get(self, url: str, start: int = 0, size: int | None = None) -> GetResponse:
        """Fetch `size` bytes from `start`, or up to the end if `size` is None."""
        path, end = self._to_path(url), None if size is None else start + size
        data = await self._call_in_thread(url, self.filesystem.cat_file, path, start=start or None, end=end)
        traffic.add_counts(bytes=len(data))
        if size is not None and len(data) > size:
            raise create_range_error(url)
        reached_end = (size is None or len(data) < size) and (data or not start)
        # A web server without range support sends the file from its start, and fsspec does not notice.
        if reached_end and start and is_web_url(url) and start + len(data) != await self.get_size(url):
            raise create_range_error(url)
        return GetResponse([data], start + len(data) if reached_end else None)

    async def get_size(self, url: str) -> int:
        self.filesystem.invalidate_cache()
        return int(await self._call_in_thread(url, self.filesystem.size, self._to_path(url)))

    async def get_version(self, url: str) -> str:
        """Return a value that changes when the file at `url` is replaced."""
        return str(await self._call_in_thread(url, self.filesystem.ukey, self._to_path(url)))

    async def list_files(self, url: str, *, stop_at_first: bool = False) -> dict[str, int]:
        """Return each file's size under `url`, by relative name. `stop_at_first` allows a partial list."""
        if is_web_url(url):
            raise RemoteError(
                f"{url}: a web server cannot be listed or written to. Use object storage or a directory."
            )
        root = self._to_path(url).rstrip("/") + "/"

        def find_entries() -> dict[str, Any]:
            self.filesystem.invalidate_cache()
            with suppress(FileNotFoundError):
                return dict(self.filesystem.find(root, detail=True))
            return {}

        entries = (await self._call_in_thread(url, find_entries)).items()
        return {path[len(root) :]: int(info["size"]) for path, info in entries if path.startswith(root)}

    async def put(self, url: str, data: bytes) -> None:
        write_file = partial(self.filesystem.pipe_file, value=data)
        await self._call_in_thread(url, self._create_with_parents, url, write_file)

    async def start_upload(self, url: str) -> Upload:
        open_file = partial(self.filesystem.open, mode="wb")
        file = await self._call_in_thread(url, self._create_with_parents, url, open_file)
        return _StreamUpload(self, url, file)

    async def delete(self, url: str, names: Sequence[str], *, remove_prefix: bool) -> None:
        """Delete `names` under `url`. With `remove_prefix`, also remove the leftovers under it."""

        def delete_files() -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    self.filesystem.rm_file(self._to_path(f"{url}/{name}"))
            if remove_prefix:
                directories = [directory for directory, _, _ in self.filesystem.walk(self._to_path(url))]
                for directory in sorted(directories, reverse=True):
                    with suppress(OSError):
                        self.filesystem.rmdir(directory)

        await self._call_in_thread(url, delete_files)

    async def close(self) -> None:
        self._executor.shutdown(wait=False)

    async def _track_in_flight[T](self, request: Callable[[], Awaitable[T]]) -> T:
        self._in_flight_count += 1
        in_flight.record_depth(min(self._in_flight_count, self._max_concurrency))
        try:
            return await request()
        finally:
            self._in_flight_count -= 1

    async def _run_with_retries[T](
        self, url: str, request: Callable[[], Awaitable[T]], *, retry: bool = True
    ) -> T:
        retries = None
        while True:
            try:
                async with self._limiter.acquire_slot() as generation:
                    return await self._track_in_flight(request)
            except FormatbenchError:
                raise
            except Exception as error:
                if not (transient := self._to_transient_failure(error)):
                    failure = self._translate_error(url, error)
                    break
            if transient.is_busy:
                self._limiter.halve_limit(generation)
            retries = retries or RetryState(self.max_attempts if retry else 1)
            if (delay_seconds := retries.record_failure(transient)) is None:
                failure = RemoteError(retries.format_error(url, transient))
                break
            await asyncio.sleep(delay_seconds)
            traffic.add_counts(retries=1)
        # Raised outside `except`, so that the library's error, which may hold a signature, is not chained.
        raise failure

    def _to_transient_failure(self, error: BaseException) -> TransientFailure | None:
        """Return the failure if `error` is retryable, and otherwise None."""
        if isinstance(status := getattr(error, "status", None), int) and is_busy(status):
            return TransientFailure(f"kept failing with HTTP {status}", is_busy=True)
        if isinstance(error, TimeoutError):
            return TransientFailure("did not answer in time")
        if isinstance(error, ConnectionRefusedError):
            return TransientFailure("refused the connection")
        return TransientFailure("dropped the connection") if isinstance(error, ConnectionError) else None

    def _translate_error(self, url: str, error: Exception) -> FormatbenchError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return create_missing_file_error(url)
        if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
            return RemoteError(f"{url}: the request was denied. Check your credentials, and what they allow.")
        detail = f"{type(error).__name__}: {redact_secrets(str(error))}"
        return RemoteError(f"{url}: the request failed ({detail}).")

    async def _call_in_thread[T](
        self, url: str, function: Callable[..., T], *args: Any, retry: bool = True, **kwargs: Any
    ) -> T:
        def send_request() -> Awaitable[T]:
            traffic.add_counts(requests=1)
            call = partial(function, *args, **kwargs)
            return asyncio.get_running_loop().run_in_executor(self._executor, call)

        return await self._run_with_retries(url, send_request, retry=retry)

    def _to_path(self, url: str) -> str:
        from fsspec.core import strip_protocol

        return str(strip_protocol(url))

    def _create_with_parents[T](self, url: str, create: Callable[[str], T]) -> T:
        """Create directories only after `create` fails: on object storage that would create a bucket."""
        path = self._to_path(url)
        try:
            return create(path)
        except FileNotFoundError:
            if self.filesystem.async_impl:
                raise RemoteError(f"{url}: its bucket does not exist. Create it, or name another.") from None
        self.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return create(path)


class Upload(ABC):
    """A multipart upload. Parts are numbered from 0, and are started in order."""

    @abstractmethod
    async def send_part(self, part_index: int, data: bytes) -> None: ...

    @abstractmethod
    async def finish(self) -> None: ...


class _StreamUpload(Upload):
    """Appends the parts to a stream. Such writes are not idempotent, so they are never retried."""

    def __init__(self, client: Client, url: str, file: Any) -> None:
        self._call = partial(client._call_in_thread, url, retry=False)
        self._file = file
        self._lock = asyncio.Lock()

    async def send_part(self, part_index: int, data: bytes) -> None:
        async with self._lock:
            await self._call(self._file.write, data)

    async def finish(self) -> None:
        await self._call(self._file.close)


def create_range_error(url: str) -> RemoteError:
    return RemoteError(f"{url}: the server does not serve ranges. Copy the store to a local directory.")
