import traceback
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import s3_server
from fake_remote import count_traffic
from formatbench.errors import InputError, RemoteError
from formatbench.storage.factory import create_location
from formatbench.storage.remote.client import MAX_IN_FLIGHT
from formatbench.storage.remote.files import PART_BYTES
from formatbench.storage.scratch import create_remote_scratch
from location_contract import DATA, RemoteLocationContract
from s3_server import connect_to_port


@pytest.fixture
def location(url):
    return create_location(url)


@pytest.fixture
def file(location, relay):
    """A file that was read once, so that later reads take the fast path."""
    location.write_file("a", DATA)
    location.fetch([("a", 0, 1)])
    relay.get_counts(reset=True)
    return location.ranges("a")


@contextmanager
def expect_remote_error(message):
    with pytest.raises(RemoteError, match=message) as raised:
        yield
    traceback_text = "".join(traceback.format_exception(raised.value))
    assert not any(secret in traceback_text for secret in (s3_server.KEY, s3_server.SECRET, "Signature="))


class TestS3Location(RemoteLocationContract):
    pass


def test_every_kind_of_request_is_counted(url, relay, keys_under):
    with count_traffic() as traffic_counts, create_remote_scratch(url) as scratch:
        scratch.write_file("large", bytes(2 * PART_BYTES + 1))
        scratch.write_files((f"small/{index}", b"x") for index in range(1005))
        assert len(scratch.child("small").sizes()) == 1005
        assert scratch.ranges("large").size_bytes == len(scratch.fetch([("large", 0, 2 * PART_BYTES + 1)]))
        scratch.open("unfinished", "wb").write(bytes(10))
    relay_counts = relay.get_counts()
    assert (traffic_counts, keys_under(url)) == ([relay_counts["requests"], relay_counts["bytes"], 0], [])


def test_batch_requests_are_concurrent_but_bounded_and_reveal_the_size(file, relay):
    relay.set_behavior(delay=0.5)
    file.rows(np.arange(0, 200, 2), 10)
    assert file.size_bytes == len(DATA)
    assert relay.get_counts() == {
        "requests": 100,
        "bytes": 1000,
        "uploaded": 0,
        "most_at_once": MAX_IN_FLIGHT,
    }


@pytest.mark.parametrize("fault", ["busy", "reset", "cut"])
@pytest.mark.parametrize("reads_whole_file", [False, True])
def test_transient_fault_is_retried_and_each_attempt_counted(location, file, relay, fault, reads_whole_file):
    relay.set_behavior(fault=fault, times=2)
    with count_traffic() as traffic_counts:
        assert (location.open("a").read() if reads_whole_file else file.read(0, len(DATA)).tobytes()) == DATA
    assert traffic_counts == [3, len(DATA), 2]
    assert relay.get_counts()["requests"] == 3


@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [
        ("busy", r"kept failing with SlowDown \(503\)", 4),
        ("reset", "dropped the connection", 4),
        ("silent", "did not answer in time", 4),
        ("vanish", "could not be reached", 4),
        ("deny", r"denied \w+ \(AccessDenied\)", 1),
    ],
)
def test_persistent_fault_raises_one_error_after_few_attempts(location, relay, fault, message, attempts):
    with connect_to_port(relay.port, timeout_seconds=0.1 if fault == "silent" else None):
        relay.set_behavior(fault=fault)
        for operation in (
            lambda: location.fetch([("a", 0, 5)]),
            location.list,
            lambda: location.write_file("b", DATA),
        ):
            with count_traffic() as traffic_counts, expect_remote_error(message):
                operation()
            assert traffic_counts == [attempts, 0, attempts - 1]


@pytest.mark.parametrize(("fault", "attempts"), [("busy", 7), ("vanish", 7), ("busy", 1)])
def test_aws_max_attempts_overrides_the_default(location, relay, fault, attempts):
    with (
        connect_to_port(relay.port, AWS_MAX_ATTEMPTS=str(attempts)),
        expect_remote_error(f"attempts: {attempts}"),
    ):
        relay.set_behavior(fault=fault)
        location.list()


@pytest.mark.parametrize("attempts", ["many", "0"])
def test_invalid_aws_max_attempts_is_rejected(location, relay, attempts):
    with (
        connect_to_port(relay.port, AWS_MAX_ATTEMPTS=attempts),
        pytest.raises(InputError, match="AWS_MAX_ATTEMPTS"),
    ):
        location.list()


def test_fewer_requests_are_in_flight_after_the_server_was_busy(file, relay):
    relay.set_behavior(fault="busy", times=2)
    file.read(0, 1)
    relay.set_behavior(delay=0.1)
    relay.get_counts(reset=True)
    file.rows(np.arange(0, 80, 2), 1)
    assert MAX_IN_FLIGHT // 4 <= relay.get_counts()["most_at_once"] <= MAX_IN_FLIGHT // 4 + 2


def test_ranged_read_takes_the_fast_path(file):
    with mock.patch("formatbench.storage.remote.s3.S3Client._get_with_botocore", side_effect=AssertionError):
        assert file.read(3, 5).tobytes() == DATA[3:8]


def test_fast_path_translates_access_denied(file, relay):
    relay.set_behavior(fault="deny")
    with expect_remote_error(r"denied GetObject \(AccessDenied\)"):
        file.read(0, 5)


def test_server_loss_stops_a_batch_and_names_the_leftover_prefix(url, relay, keys_under):
    def read_until_failure():
        with create_remote_scratch(url) as scratch:
            scratch.write_file("a", DATA)
            relay.set_behavior(fault="vanish", after=10)
            scratch.ranges("a").rows(np.arange(0, 3000, 2), 10)

    with (
        count_traffic() as traffic_counts,
        expect_remote_error(f"could not be reached.* under {url}/formatbench-.* could not be removed"),
    ):
        read_until_failure()
    assert traffic_counts[0] < 5 * MAX_IN_FLIGHT
    assert len(keys_under(url)) == 2


@pytest.mark.parametrize(
    ("key", "secret", "message"),
    [
        (None, None, "no credentials were found"),
        (s3_server.KEY, None, "no credentials were found"),
        (s3_server.KEY, "a-wrong-dummy-secret", r"denied these credentials \(SignatureDoesNotMatch\)"),
        (s3_server.READER_KEY, s3_server.READER_SECRET, "denied PutObject"),
    ],
)
def test_unusable_credentials_are_reported(url, relay, keys_under, key, secret, message):
    changed = connect_to_port(relay.port, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
    with changed, expect_remote_error(message), create_remote_scratch(url):
        pass
    assert keys_under(url) == []


def test_a_missing_bucket_is_named_and_never_made(plain_client):
    with expect_remote_error("has no bucket called absent"), create_remote_scratch("s3://absent/runs"):
        pass
    assert [bucket["Name"] for bucket in plain_client.list_buckets()["Buckets"]] == [s3_server.BUCKET]


@pytest.mark.parametrize("size", [1 << 20, PART_BYTES + (1 << 20)])
def test_the_server_keeps_what_looks_like_text_uncompressed(location, server_port, size):
    before = s3_server.measure_volume_bytes(server_port)
    location.write_file("pixels", b"a" * size)
    assert s3_server.measure_volume_bytes(server_port) - before >= size


def test_scratch_aborts_only_its_own_unfinished_uploads(url, plain_client, keys_under):
    with create_remote_scratch(url) as scratch:
        prefix = scratch.url.split("/", 3)[3]
        for key in (f"{prefix}/ours", f"{prefix}-theirs/a"):
            plain_client.create_multipart_upload(Bucket=s3_server.BUCKET, Key=key)
        plain_client.put_object(Bucket=s3_server.BUCKET, Key=f"{prefix}-theirs/b", Body=b"x")
    assert keys_under(scratch.url) == ["-theirs/b", "-theirs/a"]


def test_uploads_are_aborted_even_where_they_may_not_be_listed(location, relay, keys_under):
    file = location.open("unfinished", "wb")
    file.write(bytes(PART_BYTES))
    file._queue.drain_requests()
    assert keys_under(location.url) == ["/unfinished"]
    relay.set_behavior(fault="deny", after=1, times=1)
    location.remove()
    assert ("?uploads" in relay.get_log()[-2], keys_under(location.url)) == (True, [])
