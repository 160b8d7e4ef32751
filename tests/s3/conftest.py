"""These tests reach SeaweedFS only through a counting relay. Both are on loopback."""

import secrets

import pytest

import s3_server
from formatbench.storage.remote import traffic
from formatbench.storage.remote.event_loop import close_clients


@pytest.fixture(scope="session")
def plain_client(server_port):
    return s3_server.create_botocore_client(server_port)


@pytest.fixture(scope="module")
def connected_relay(server_port):
    with s3_server.Relay(server_port) as relay, s3_server.connect_to_port(relay.port):
        yield relay


@pytest.fixture(autouse=True)
def relay(connected_relay, monkeypatch):
    for delays_name in ("RETRY_DELAYS_SECONDS", "BUSY_DELAYS_SECONDS"):
        monkeypatch.setattr(f"formatbench.storage.remote.backoff.{delays_name}", (0.01, 0.01, 0.01))
    connected_relay.get_counts(reset=True)
    retries = traffic.get_counts().retries
    yield connected_relay
    connected_relay.set_behavior()
    # Or a client that has slowed down for a busy server would still be slow in the next test.
    if traffic.get_counts().retries > retries:
        close_clients()


@pytest.fixture
def url():
    """An empty prefix."""
    return f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def keys_under(plain_client):
    """The objects and unfinished uploads under a URL, as another client sees them."""

    def list_keys(url):
        prefix_parameters = {"Bucket": s3_server.BUCKET, "Prefix": url.split("/", 3)[3]}
        objects = plain_client.list_objects_v2(**prefix_parameters).get("Contents", [])
        uploads = plain_client.list_multipart_uploads(**prefix_parameters).get("Uploads", [])
        return [
            entry["Key"].removeprefix(prefix_parameters["Prefix"])
            for entry in objects + uploads
            if entry["Key"][-1] != "/"
        ]

    return list_keys
