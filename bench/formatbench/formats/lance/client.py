"""Lance's own S3 client, with the settings, retry policy and traffic counting of formatbench's client."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote, urlsplit

from formatbench.errors import RemoteError, UnsupportedError
from formatbench.formats.library import translate_read_errors
from formatbench.storage.location import Location
from formatbench.storage.remote import traffic
from formatbench.storage.remote.backoff import RetryState, TransientFailure, is_busy
from formatbench.storage.remote.event_loop import get_client, run_coroutine

if TYPE_CHECKING:
    from formatbench.storage.remote.s3 import S3Client
    from formatbench.storage.remote.s3_route import Route


# Lance's metrics count a request once however often its HTTP layer retries it, so disable those retries.
_NO_HIDDEN_RETRIES = {"client_max_retries": "0", "download_retry_count": "0", "lance_aimd_max_retries": "0"}
_TIMEOUTS = {"connect_timeout": "5s", "timeout": "30s"}
_CA_BUNDLE_VARIABLE = "SSL_CERT_FILE"
_METRICS = {
    "lance_object_store_requests_total": "requests",
    "lance_object_store_request_bytes_total": "bytes",
    "lance_object_store_errors_total": "retries",
}
_STATUS_PATTERN = re.compile(r"status code: (\d{3})")
_CONNECTION_ERROR_PATTERN = re.compile(r"HTTP error|error sending request|timed out", re.IGNORECASE)

_environment_lock = threading.Lock()
_metrics_lock = threading.Lock()
_recorded_metrics = Counter[str]()


def can_read_in_place(lance: Any, location: Location) -> bool:
    """Return whether `lance` reads `location` in place: it is on S3, and its requests can be counted."""
    return location.url.startswith("s3://") and bool(lance.lance.register_lance_metrics_recorder())


class Connection:
    """A dataset on S3, which is reopened whenever botocore refreshes its credentials."""

    def __init__(self, lance: Any, url: str, settings: dict[str, int]) -> None:
        self._lance, self.url, self._settings = lance, url, settings
        self._open_lock = threading.Lock()
        self._options: dict[str, str] = {}
        self._dataset: Any = None

    def call_with_retries[T](self, function: Callable[[Any], T]) -> T:
        """Return `function(dataset)`, retrying with backoff. Lance itself makes 4 immediate attempts."""
        retries, url = RetryState(get_client(self.url).max_attempts), self.url
        while True:
            options = build_storage_options(url)
            with translate_read_errors(url):
                try:
                    return function(self._get_dataset(options))
                except (OSError, ValueError) as error:
                    match = _STATUS_PATTERN.search(str(error))
                    status = int(match[1]) if match else 0
                    if status in (404, 416):
                        # The server's message may contain the request's signature.
                        raise ValueError("a file is missing or cut short") from None
                    if not status and not _CONNECTION_ERROR_PATTERN.search(str(error)):
                        raise
                finally:
                    _record_traffic(self._lance)
            # Retry if the credentials expired during the call.
            if status and not is_busy(status) and build_storage_options(url) == options:
                raise RemoteError(
                    f"{url}: the server denied Lance's request (HTTP {status}). "
                    "Use credentials that are allowed to read there."
                )
            message = f"kept failing with HTTP {status}" if status else "could not be reached, or broke off"
            failure = TransientFailure(message, is_busy=is_busy(status))
            if (delay_seconds := retries.record_failure(failure)) is None:
                raise RemoteError(retries.format_error(url, failure))
            time.sleep(delay_seconds)

    def close(self) -> None:
        self._dataset = None

    def _get_dataset(self, options: dict[str, str]) -> Any:
        with self._open_lock:
            if options != self._options:
                with _use_ca_bundle(run_coroutine(_resolve_settings(self.url))[0].verify):
                    # Lance interprets `#` and `%` as URL syntax.
                    url = quote(self.url, safe=":/")
                    self._dataset = self._lance.dataset(url, storage_options=options, **self._settings)
                self._options = options
            return self._dataset


def build_storage_options(url: str) -> dict[str, str]:
    """Return Lance's options from the AWS settings that botocore resolved, so Lance resolves none itself."""
    route, credentials = run_coroutine(_resolve_settings(url))
    base, bucket_suffix = route.base_url.removesuffix("/"), f"/{url.split('/')[2]}"
    bucket_in_path = urlsplit(base).path.endswith(bucket_suffix)
    switches = {
        "aws_virtual_hosted_style_request": not bucket_in_path,
        "aws_request_payer": "x-amz-request-payer" in route.headers,
        "aws_skip_signature": credentials is None,
        "allow_http": base.startswith("http://"),
        "allow_invalid_certificates": not route.verify,
    }
    options = _NO_HIDDEN_RETRIES | _TIMEOUTS | {name: str(flag).lower() for name, flag in switches.items()}
    options |= {"aws_endpoint": base.removesuffix(bucket_suffix) if bucket_in_path else base}
    options |= {"aws_region": route.region} | ({"proxy_url": route.proxy} if route.proxy else {})
    if credentials is None:
        return options
    options |= {"aws_access_key_id": credentials.access_key, "aws_secret_access_key": credentials.secret_key}
    return options | ({"aws_session_token": credentials.token} if credentials.token else {})


async def _resolve_settings(url: str) -> tuple[Route, Any]:
    """Return the route to the bucket of `url`, and the current credentials."""
    route = await cast("S3Client", get_client(url)).get_route(url)
    if route is None:
        raise UnsupportedError(f"{url}: Lance cannot sign as this bucket needs. Copy the store to disk.")
    return route, route.credentials and await route.credentials.get_frozen_credentials()


@contextmanager
def _use_ca_bundle(ca_bundle: bool | str) -> Iterator[None]:
    """Set `SSL_CERT_FILE`, which Lance's TLS library reads as a client is created. Lance has no option."""
    if not isinstance(ca_bundle, str):
        yield
        return
    with _environment_lock:
        previous, os.environ[_CA_BUNDLE_VARIABLE] = os.environ.get(_CA_BUNDLE_VARIABLE), ca_bundle
        try:
            yield
        finally:
            del os.environ[_CA_BUNDLE_VARIABLE]
            os.environ.update({} if previous is None else {_CA_BUNDLE_VARIABLE: previous})


def _record_traffic(lance: Any) -> None:
    """Add the increase in Lance's metrics, which are process-wide totals, to the traffic counters."""
    with _metrics_lock:
        totals = Counter[str]()
        for point in lance.lance.snapshot_lance_metrics():
            if point.name in _METRICS and point.attributes.get("base", "").startswith("s3"):
                totals[_METRICS[point.name]] += int(point.value)
        traffic.add_counts(**(increments := totals - _recorded_metrics))
        _recorded_metrics.update(increments)
