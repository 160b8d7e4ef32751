from pathlib import Path

import pytest

from formatbench.errors import InputError
from formatbench.storage.urls import is_url, redact_secrets, to_local_path, validate_url


def test_paths_are_distinguished_from_urls():
    assert [is_url(text) for text in ("s3://b/p", "data/s3://x", "a:b", Path("s3://b"))] == [
        True,
        *[False] * 3,
    ]
    assert [to_local_path(text) for text in ("a b", "file:///a%20b", "s3://b")] == ["a b", "/a b", None]
    with pytest.raises(InputError, match="three slashes"):
        to_local_path("file://data/set")


@pytest.mark.parametrize(
    "url",
    [
        "far://KEY:hush@bucket/a",
        "far://KEY:hu/sh+hush@bucket/a",
        "far://KEY:12/hush@bucket/a",
        "https://hush@127.0.0.1/a",
        "far://bucket/a?X-Amz-Signature=hush",
        "simplecache::far://KEY:hush@bucket",
    ],
)
def test_url_with_a_credential_is_rejected_and_not_echoed(url):
    with pytest.raises(InputError, match="password or a query") as raised:
        validate_url(url)
    assert "hush" not in str(raised.value) + redact_secrets(f"could not open {url} today")


@pytest.mark.parametrize(
    "url", ["far://", "far://bucket/a/../b", "far://bucket//a", "simplecache::far://bucket"]
)
def test_ambiguous_url_is_rejected(url):
    with pytest.raises(InputError, match=r"segment|plain URL"):
        validate_url(url)


@pytest.mark.parametrize(
    "url", ["abfs://container@account/a", "http://127.0.0.1:80/a@b", "far://bucket/12:30@home"]
)
def test_an_at_sign_alone_is_no_credential(url):
    assert validate_url(url + "/") == url


def test_keys_and_signatures_are_redacted(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    message = "bad dummy-token, Credential=KEY/2026/s3, Signature=abc"
    assert redact_secrets(message) == "bad ***, Credential=***, Signature=***"
