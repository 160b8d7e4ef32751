"""Translate the errors of botocore and s3fs."""

import aiohttp
import botocore.exceptions as boto
from botocore.parsers import ResponseParserError

from formatbench.errors import FormatbenchError, RemoteError
from formatbench.storage.faults import create_missing_file_error
from formatbench.storage.remote.backoff import TransientFailure, is_busy
from formatbench.storage.urls import redact_secrets

BUSY_CODES = (
    "SlowDown",
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "InternalError",
    "ServiceUnavailable",
)
_BAD_CREDENTIAL_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_DISCONNECT_ERRORS = (
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
)
_CREDENTIALS_HINT = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


class DeniedError(RemoteError):
    """The credentials are valid, but the request is forbidden or the server does not implement it."""


def to_transient_failure(error: BaseException) -> TransientFailure | None:
    """Return the failure if `error` is retryable, and otherwise None."""
    status, code = get_error_status(error)
    if is_busy(status) or code in BUSY_CODES:
        return TransientFailure(f"kept failing with {code or 'HTTP'} ({status})", is_busy=True)
    cause = _unwrap_error(error)
    if status or isinstance(cause, boto.SSLError | aiohttp.ClientSSLError):
        return None
    if isinstance(cause, boto.ReadTimeoutError | boto.ConnectTimeoutError | TimeoutError):
        return TransientFailure("did not answer in time")
    if isinstance(cause, boto.ConnectionError | aiohttp.ClientConnectorError):
        return TransientFailure("could not be reached")
    if isinstance(cause, _DISCONNECT_ERRORS):
        return TransientFailure("dropped the connection")
    return None


def translate_error(url: str, address: str, error: Exception) -> FormatbenchError:
    (status, code), cause = get_error_status(error), _unwrap_error(error)
    if isinstance(cause, boto.NoCredentialsError | boto.PartialCredentialsError):
        return RemoteError(f"{url}: no credentials were found. {_CREDENTIALS_HINT}")
    if code == "NoSuchBucket":
        return RemoteError(
            f"{url}: the server {address} has no bucket called {url.split('/')[2]}. "
            "Create it, or name another."
        )
    if code in _BAD_CREDENTIAL_CODES:
        return RemoteError(f"{url}: the server denied these credentials ({code}). {_CREDENTIALS_HINT}")
    if status in (401, 403, 501):
        return DeniedError(
            f"{url}: the server denied {getattr(cause, 'operation_name', 'the request')} ({code}). "
            "Use credentials that are allowed to do that there."
        )
    if status == 404:
        return create_missing_file_error(url)
    # A server's message may quote the access key, so only its code is reported.
    detail = f"{code}, HTTP {status}" if status else " ".join(redact_secrets(str(cause)).split())
    return RemoteError(f"{url}: the request failed ({detail}). Check the URL and your AWS settings.")


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the botocore error that s3fs converted into a built-in one."""
    return error.__cause__ if isinstance(error.__cause__, boto.ClientError) else error


def get_error_status(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the S3 error code, or (0, "") if the server did not respond."""
    if not isinstance(cause := _unwrap_error(error), boto.ClientError):
        return 0, ""
    status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, cause.response.get("Error", {}).get("Code", "")
