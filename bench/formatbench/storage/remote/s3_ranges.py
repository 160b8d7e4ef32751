"""S3 range reads that bypass botocore's request pipeline, which dominates a small request's time.

botocore still resolves the endpoint, region and credentials, and signs. These requests only repeat one that
it has made, with another key and range.
"""

import re
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import aiohttp
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.httpsession import get_cert_path
from yarl import URL

from formatbench.storage.remote import traffic
from formatbench.storage.remote.s3_route import Route

_ERROR_CODE_PATTERN = re.compile(rb"<Code>(\w+)</Code>")
# S3 closes a connection that has been idle for 20 seconds.
_KEEPALIVE_SECONDS = 12

type RangeResponse = tuple[Sequence[bytes], str | None, str | None]
"""The chunks, their `Content-Range`, which is None if the server ignored the range, and the `ETag`."""


class FastRangeGet:
    def __init__(self, route: Route, config: Any) -> None:
        """`config` is the botocore client's."""
        self._route = route
        tls: ssl.SSLContext | bool = False
        if route.verify and route.base_url.startswith("https:"):
            tls = ssl.create_default_context(cafile=get_cert_path(route.verify))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=config.connect_timeout, sock_read=config.read_timeout),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_send_without_retry],
        )

    async def get(self, key: str, range_header: str) -> RangeResponse:
        route = self._route
        url = route.base_url + quote(key, safe="/~")
        request = AWSRequest("GET", url, route.headers | ({"Range": range_header} if range_header else {}))
        if route.credentials is not None:
            credentials = await route.credentials.get_frozen_credentials()
            S3SigV4Auth(credentials, "s3", route.region).add_auth(request)
        traffic.add_counts(requests=1)
        async with self._session.get(
            URL(url, encoded=True), headers=request.headers.items(), allow_redirects=False
        ) as response:
            if response.status not in (200, 206):
                code = _ERROR_CODE_PATTERN.search(await response.content.read(1 << 12))
                error = {"Code": code[1].decode() if code else ""}
                metadata = {"HTTPStatusCode": response.status}
                raise ClientError({"Error": error, "ResponseMetadata": metadata}, "GetObject")
            content_range = response.headers.get("Content-Range", "")
            if range_header and not content_range:
                return [], "" if response.content_length == 0 else None, None
            chunks = [chunk async for chunk in response.content.iter_any()]
            return chunks, content_range, response.headers.get("ETag")

    async def close(self) -> None:
        await self._session.close()


async def _send_without_retry(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Rewrap the errors that aiohttp would retry by itself, since that request would not be counted."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except aiohttp.ClientOSError, aiohttp.ServerDisconnectedError:
        raise aiohttp.ClientConnectionError from None
