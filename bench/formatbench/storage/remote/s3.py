"""Single requests to S3 through s3fs's session, so that each HTTP attempt can be bounded and counted."""

import asyncio
import io
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import botocore.exceptions as boto
import fsspec.config

from formatbench.errors import DamagedError, FormatbenchError, InputError, RemoteError
from formatbench.storage.remote import s3_errors, traffic
from formatbench.storage.remote.backoff import TransientFailure
from formatbench.storage.remote.client import MAX_IN_FLIGHT, Client, GetResponse, Upload, create_range_error
from formatbench.storage.remote.s3_ranges import FastRangeGet, RangeResponse
from formatbench.storage.remote.s3_route import Route, extract_route
from formatbench.storage.urls import redact_secrets

_TIMEOUTS_SECONDS = {"connect_timeout": 5, "read_timeout": 10}
_CHUNK_BYTES = 1 << 20
_DELETE_BATCH_SIZE = 1000

_last_request: ContextVar[Any] = ContextVar("last_sent")


class S3Client(Client):
    def __init__(self, filesystem_class: Any) -> None:
        user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = _TIMEOUTS_SECONDS | user_config | {"max_pool_connections": MAX_IN_FLIGHT}
        config["retries"] = {"total_max_attempts": 1, "mode": "standard"}
        # Per-region clients would bypass the request counters. botocore follows redirects itself.
        settings = {"asynchronous": True, "skip_instance_cache": True, "cache_regions": False}
        super().__init__(filesystem_class(**settings, config_kwargs=config))
        self._user_retry_config = user_config.get("retries", {})
        self.filesystem.retries = 1
        self._stall_timeout_seconds = config["read_timeout"]
        self._session: Any = None
        self._fast_getter: FastRangeGet | None = None
        self._route: Route | None = None
        self._started_uploads: set[tuple[str, str]] = set()
        self._session_lock = asyncio.Lock()

    async def get(self, url: str, start: int = 0, size: int | None = None) -> GetResponse:
        last_byte = "" if size is None else start + size - 1
        range_header = f"bytes={start}-{last_byte}" if start or size is not None else ""
        bucket, key = _to_object_parameters(url).values()

        async def send_request() -> GetResponse:
            try:
                if self._fast_getter:
                    chunks, content_range, etag = await self._fast_getter.get(key, range_header)
                else:
                    chunks, content_range, etag = await self._get_with_botocore(bucket, key, range_header)
            except (OSError, boto.ClientError) as error:
                if s3_errors.get_error_status(error)[0] == 416:
                    return GetResponse([], None)
                raise
            if content_range is None or (content_range and not content_range.startswith(f"bytes {start}-")):
                raise create_range_error(url)
            traffic.add_counts(bytes=(received_bytes := sum(map(len, chunks))))
            if not content_range:
                return GetResponse(chunks, received_bytes, etag)
            total_size = content_range.rpartition("/")[2]
            return GetResponse(chunks, int(total_size) if total_size.isdigit() else None, etag)

        return await self._run_with_retries(url, send_request)

    async def get_size(self, url: str) -> int:
        response = await self._call_s3(url, "head_object", **_to_object_parameters(url))
        return int(response["ContentLength"])

    async def get_version(self, url: str) -> str:
        return str((await self._call_s3(url, "head_object", **_to_object_parameters(url))).get("ETag"))

    async def list_files(self, url: str, *, stop_at_first: bool = False) -> dict[str, int]:
        parameters, sizes = _to_prefix_parameters(url), dict[str, int]()
        while True:
            response = await self._call_s3(url, "list_objects_v2", **parameters)
            for entry in response.get("Contents", ()):
                # A key that ends in a slash is how a console shows an empty directory.
                if not entry["Key"].endswith("/"):
                    sizes[entry["Key"][len(parameters["Prefix"]) :]] = entry["Size"]
            if not response.get("IsTruncated") or (stop_at_first and sizes):
                return sizes
            parameters["ContinuationToken"] = response["NextContinuationToken"]

    async def put(self, url: str, data: bytes) -> None:
        await self._call_s3(url, "put_object", **_to_object_parameters(url), Body=data)

    async def start_upload(self, url: str) -> Upload:
        parameters = _to_object_parameters(url)
        upload_id = (await self._call_s3(url, "create_multipart_upload", **parameters))["UploadId"]
        self._started_uploads.add(upload := (parameters["Key"], upload_id))
        call_s3 = partial(self._call_s3, url, **parameters, UploadId=upload_id)
        return _MultipartUpload(call_s3, partial(self._started_uploads.discard, upload))

    async def delete(self, url: str, names: Sequence[str], *, remove_prefix: bool) -> None:
        bucket, prefix = _to_prefix_parameters(url).values()
        call_s3 = partial(self._call_s3, url, Bucket=bucket)
        keys = [prefix + name for name in names]
        for start in range(0, len(keys), _DELETE_BATCH_SIZE):
            batch = keys[start : start + _DELETE_BATCH_SIZE]
            await self._run_with_retries(url, partial(self._delete_objects, url, bucket, batch))
        # The parts of an unfinished upload are in no listing, and are charged for until it is aborted.
        requested_keys = set(keys)
        for key, upload_id in await self._list_unfinished_uploads(url):
            if key in requested_keys or (remove_prefix and key.startswith(prefix)):
                with suppress(DamagedError):
                    await call_s3("abort_multipart_upload", Key=key, UploadId=upload_id)
                self._started_uploads.discard((key, upload_id))

    async def _delete_objects(self, url: str, bucket: str, keys: list[str]) -> None:
        """Delete `keys`. A response of 200 can report errors for some, which stay in `keys` for a retry."""
        request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        failures = (await self._send_request("delete_objects", Bucket=bucket, Delete=request)).get(
            "Errors", ()
        )
        for failure in failures:
            if failure["Code"] not in s3_errors.BUSY_CODES:
                raise RemoteError(f"{url}: the server would not delete {failure['Key']} ({failure['Code']}).")
        if failures:
            keys[:] = [failure["Key"] for failure in failures]
            raise boto.ClientError(
                {"Error": failures[0], "ResponseMetadata": {"HTTPStatusCode": 200}}, "DeleteObjects"
            )

    async def get_route(self, url: str) -> Route | None:
        """Return the route to the bucket. It costs a request, unless a file has been read."""

        async def send_request() -> Route | None:
            await self._send_request("list_objects_v2", **_to_prefix_parameters(url), MaxKeys=1)
            return await extract_route(self.filesystem, self._session, _last_request.get())

        self._route = self._route or await self._run_with_retries(url, send_request)
        return self._route

    async def close(self) -> None:
        for connections in filter(None, (self._fast_getter, self._session)):
            await connections.close()

    async def _get_with_botocore(self, bucket: str, key: str, range_header: str) -> RangeResponse:
        """As `FastRangeGet.get`, but through botocore, which follows redirects to the bucket's region."""
        range_parameter = {"Range": range_header} if range_header else {}
        response = await self._send_request("get_object", Bucket=bucket, Key=key, **range_parameter)
        self._route = route = await extract_route(self.filesystem, self._session, _last_request.get(), key)
        config = self._session.meta.config
        if route and not (self._fast_getter or route.proxy or config.client_cert):
            self._fast_getter = FastRangeGet(route, config)
        async with (body := response["Body"]):
            if range_header and response.get("ContentLength") != 0 and "ContentRange" not in response:
                return [], None, None
            chunks = [chunk async for chunk in body.iter_chunks(_CHUNK_BYTES)]
            return chunks, response.get("ContentRange", ""), response.get("ETag")

    async def _list_unfinished_uploads(self, url: str) -> set[tuple[str, str]]:
        """Return the key and upload ID of each unfinished multipart upload under `url`."""
        parameters, uploads = _to_prefix_parameters(url), set[tuple[str, str]]()
        while True:
            try:
                response = await self._call_s3(url, "list_multipart_uploads", **parameters)
            except s3_errors.DeniedError:
                # Many policies omit this permission. Then only this process's uploads are known.
                return set(self._started_uploads)
            uploads |= {(upload["Key"], upload["UploadId"]) for upload in response.get("Uploads", ())}
            if not response.get("IsTruncated"):
                return uploads
            parameters["KeyMarker"] = response.get("NextKeyMarker", "")
            parameters["UploadIdMarker"] = response["NextUploadIdMarker"]

    async def _call_s3(self, url: str, operation: str, **parameters: Any) -> Any:
        async def send_request() -> Any:
            if "Body" not in parameters:
                return await self._send_request(operation, **parameters)
            # The library's timeout starts only once a body is sent, so a stalled upload needs its own.
            async with asyncio.timeout(None) as timeout:
                body = _TimeoutResettingBody(parameters["Body"], timeout, self._stall_timeout_seconds)
                return await self._send_request(operation, **parameters | {"Body": body})

        return await self._run_with_retries(url, send_request)

    async def _send_request(self, operation: str, **parameters: Any) -> Any:
        if self._session is None:
            async with self._session_lock:
                if self._session is None:
                    session = await self.filesystem.set_session()
                    session.meta.events.register("before-send.s3", _record_request)
                    for upload in ("PutObject", "UploadPart"):
                        session.meta.events.register(f"before-sign.s3.{upload}", _set_binary_content_type)
                    self.max_attempts = _get_max_attempts(self._user_retry_config, self.filesystem.session)
                    self._session = session
        # In fsspec, an underscore marks the coroutine of a public method.
        return await self.filesystem._call_s3(operation, **parameters)

    def _to_transient_failure(self, error: BaseException) -> TransientFailure | None:
        failure = s3_errors.to_transient_failure(error)
        return failure and failure._replace(message=f"{self._describe_endpoint()} {failure.message}")

    def _translate_error(self, url: str, error: Exception) -> FormatbenchError:
        return s3_errors.translate_error(url, self._describe_endpoint(), error)

    def _describe_endpoint(self) -> str:
        return f"at {redact_secrets(self._session.meta.endpoint_url)}" if self._session else "of credentials"


class _MultipartUpload(Upload):
    def __init__(self, call_s3: Callable[..., Awaitable[Any]], on_finished: Callable[[], None]) -> None:
        self._call_s3, self._on_finished = call_s3, on_finished
        self._etags: dict[int, str] = {}

    async def send_part(self, part_index: int, data: bytes) -> None:
        response = await self._call_s3("upload_part", PartNumber=part_index + 1, Body=data)
        self._etags[part_index + 1] = response["ETag"]

    async def finish(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._etags.items())]
        await self._call_s3("complete_multipart_upload", MultipartUpload={"Parts": parts})
        self._on_finished()


class _TimeoutResettingBody(io.BytesIO):
    """A request body that resets `timeout` on every read."""

    def __init__(self, data: bytes, timeout: asyncio.Timeout, timeout_seconds: float) -> None:
        super().__init__(data)
        self._loop = asyncio.get_running_loop()
        self._timeout, self._timeout_seconds = timeout, timeout_seconds

    def read(self, size: int | None = -1, /) -> bytes:
        self._loop.call_soon_threadsafe(self._reset_timeout)
        return super().read(size)

    def _reset_timeout(self) -> None:
        # The request may be over by now.
        with suppress(RuntimeError):
            self._timeout.reschedule(self._loop.time() + self._timeout_seconds)


def _get_max_attempts(user_config: dict[str, Any], session: Any) -> int | None:
    """Read the user's setting as botocore does: a client's `max_attempts` excludes the first attempt."""
    if "total_max_attempts" in user_config or "max_attempts" in user_config:
        return int(user_config.get("total_max_attempts") or user_config["max_attempts"] + 1)
    with suppress(ValueError):
        attempts: int | None = session.get_config_variable("max_attempts")
        if attempts is None or attempts > 0:
            return attempts
    raise InputError("AWS_MAX_ATTEMPTS, or max_attempts in your AWS profile, must be a positive integer.")


def _set_binary_content_type(request: Any, **_: object) -> None:
    """Set S3's default content type, so that SeaweedFS does not gzip parts and inflate them on range reads.

    With `application/octet-stream`, SeaweedFS would still guess the type.
    """
    if "Content-Type" not in request.headers:
        request.headers["Content-Type"] = "binary/octet-stream"


def _record_request(request: Any, **_: object) -> None:
    traffic.add_counts(requests=1)
    _last_request.set(request)


def _to_object_parameters(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _to_prefix_parameters(url: str) -> dict[str, str]:
    """The prefix ends in a slash, so that `data` never matches `data-old`."""
    bucket, key = _to_object_parameters(url).values()
    return {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}
