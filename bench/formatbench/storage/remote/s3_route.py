"""The endpoint, region and credentials of a successful botocore request, for other clients to reuse."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from aiobotocore.credentials import AioCredentials
from botocore.utils import get_environ_proxies

_SCOPE_PATTERN = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/,]*)/s3/aws4_request")
_KEPT_HEADERS = ("x-amz-request-payer", "x-amz-expected-bucket-owner", "x-amz-server-side-", "user-agent")


class Route(NamedTuple):
    base_url: str
    """The bucket's address, after any redirect to its region. A key follows it."""
    region: str
    headers: dict[str, str]
    credentials: Any
    """botocore's refreshable credentials. None if requests are not signed."""
    verify: bool | str
    """Whether the server's certificate is verified, or the CA bundle to verify it with."""
    proxy: str | None


async def extract_route(filesystem: Any, client: Any, request: Any, key: str = "") -> Route | None:
    """Extract the route of a `request` for `key`. Return None if it has a signature other than SigV4."""
    headers = {
        name.lower(): value.decode() if isinstance(value, bytes) else value
        for name, value in request.headers.items()
    }
    url, quoted_key = request.url.partition("?")[0], quote(key, safe="/~")
    scope = _SCOPE_PATTERN.match(headers.get("authorization", ""))
    if not url.endswith(quoted_key) or ("authorization" in headers and not scope):
        return None
    verify = filesystem.client_kwargs.get("verify")
    if verify is None:
        verify = filesystem.session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE", True)
    proxies = client.meta.config.proxies
    return Route(
        base_url=url.removesuffix(quoted_key).removesuffix("/") + "/",
        region=scope[1] if scope else client.meta.region_name or "us-east-1",
        headers={name: value for name, value in headers.items() if name.startswith(_KEPT_HEADERS)},
        credentials=await _get_credentials(filesystem) if scope else None,
        verify=verify,
        proxy=(get_environ_proxies(url) if proxies is None else proxies).get(urlsplit(url).scheme),
    )


async def _get_credentials(filesystem: Any) -> Any:
    """Keys in fsspec's settings take precedence over those that botocore finds."""
    client_kwargs = filesystem.client_kwargs
    key = filesystem.key or client_kwargs.get("aws_access_key_id")
    secret = filesystem.secret or client_kwargs.get("aws_secret_access_key")
    if key and secret:
        return AioCredentials(key, secret, filesystem.token or client_kwargs.get("aws_session_token"))
    return await filesystem.session.get_credentials()
