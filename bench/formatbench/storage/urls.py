"""Tell a URL from a path, and keep credentials out of whatever is printed or saved."""

import os
import re
from urllib.parse import unquote, urlsplit

from formatbench.errors import InputError

_URL_PATTERN = re.compile(r"(?:[a-z][\w+.-]*::)*[a-z][\w+.-]+://", re.IGNORECASE)
# A password may hold a slash, so only a host's port, or a slash before any colon, ends the search for `@`.
# A name alone is a token in a web address, but a container or an account elsewhere.
_LOGIN_PATTERN = re.compile(
    r"://(?!(?:[^/@:]*\.[^/@:]*|localhost):\d+/)[^/@:\s]*:\S*@|(?:(?<=http)|(?<=https))://[^/@\s]*@",
    re.IGNORECASE,
)
_QUERY_PATTERN = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")
_SIGNATURE_PATTERN = re.compile(
    r"(?i)\b(credential|signature|security-token|authorization)(['\"]?\s*[=:]\s*)[^,\n]+"
)
_SECRET_NAME_PATTERN = re.compile(r"SECRET|PASSWORD|TOKEN$|KEY$|KEY_ID$|CONNECTION_STRING$")
# Redacting shorter values would hit ordinary words.
_MIN_SECRET_LENGTH = 8
_REDACTED = "***"


def is_url(text: object) -> bool:
    """Return whether `text` is a string with a URL scheme. A `Path` never is."""
    return isinstance(text, str) and _URL_PATTERN.match(text) is not None


def is_web_url(url: str) -> bool:
    """Return whether `url` is HTTP(S), which can be read but neither listed nor written."""
    return url.lower().startswith(("http://", "https://"))


def is_under_prefix(url: str, prefix: str) -> bool:
    return f"{url}/".startswith(f"{prefix}/")


def to_local_path(path_or_url: str | os.PathLike[str]) -> str | None:
    """Return the path of a path or a `file://` URL, or None if `path_or_url` is remote."""
    text = os.fspath(path_or_url)
    if not is_url(text):
        return text
    if not text.lower().startswith(("file://", "local://")):
        return None
    parts = urlsplit(validate_url(text))
    if parts.netloc not in ("", "localhost"):
        raise InputError(f"{text} names a host. Write a plain path, or file:///path with three slashes.")
    return unquote(parts.path)


def validate_url(url: str) -> str:
    """Return `url` without a trailing slash. Reject one that may hold a credential, without echoing it."""
    scheme, _, rest = url.partition("://")
    if _LOGIN_PATTERN.search(url) or "?" in rest:
        raise InputError(
            f"The {scheme}:// URL has a password or a query in it, which would be saved with the results. "
            "Leave that out, and give credentials in the usual settings, such as AWS_PROFILE."
        )
    if "::" in scheme:
        raise InputError(f"{url} chains filesystems, whose caches would hide requests. Give a plain URL.")
    rest = rest.rstrip("/")
    if not rest or {"", ".", ".."} & set(rest.lstrip("/").split("/")):
        raise InputError(f"{url} has an empty, . or .. segment. Write it as {scheme}://bucket/prefix.")
    return f"{scheme.lower()}://{rest}"


def redact_secrets(text: str) -> str:
    """Return `text` without logins, queries, signatures, or secrets from environment variables."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME_PATTERN.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _REDACTED)
    text = _QUERY_PATTERN.sub(rf"\1?{_REDACTED}", _LOGIN_PATTERN.sub(f"://{_REDACTED}@", text))
    return _SIGNATURE_PATTERN.sub(rf"\1\2{_REDACTED}", text)
