"""A repeated command finishes a conversion whose server failed, and deletes no other files."""

from contextlib import nullcontext
from unittest import mock

import pytest

import formatbench as library
from formatbench.conversion import find_resumable_spool, passes
from formatbench.conversion.spool import Spool
from formatbench.errors import RemoteError
from formatbench.storage.remote.location import RemoteLocation
from formatbench.storage.remote.s3 import S3Client
from row_files import make_tar
from saved_runs import run_in_process
from source_files import make_image_bytes

RAISE_REMOTE_ERROR = mock.Mock(side_effect=RemoteError("It is gone."))


@pytest.fixture
def convert(url, tmp_path):
    with mock.patch("tempfile.tempdir", str(tmp_path)):
        yield lambda *flags: run_in_process(
            "convert", "thumbs", url, "--samples", 40, "-f", "raw", *flags, cwd=tmp_path
        )


@pytest.fixture
def interrupted_upload(convert, url, keys_under):
    """The files are uploaded, and then every request fails, including the one to delete them."""
    with mock.patch.multiple(
        RemoteLocation, verify_upload=RAISE_REMOTE_ERROR, delete_files=RAISE_REMOTE_ERROR
    ):
        failed = convert()
    assert (failed.returncode, "Rerun to continue" in failed.stderr) == (2, True)
    assert "image.bin" in str(keys_under(url))


@pytest.fixture
def other_store(tmp_path):
    library.convert("thumbs", tmp_path / "other", "raw", samples=7)
    return tmp_path / "other"


def test_resume_repeats_only_the_failed_upload(interrupted_upload, convert, url):
    process = convert()
    assert (process.returncode, "Writing" in process.stderr, find_resumable_spool(url)) == (0, False, None), (
        process
    )
    assert len(library.open(url)) == 40


def test_completed_upload_resumes_without_overwrite(convert, url):
    with mock.patch.object(Spool, "remove", side_effect=KeyboardInterrupt):
        assert convert().returncode == 130
    assert (convert("--resume").returncode, len(library.open(url))) == (0, 40)


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_file_added_before_resume_is_kept(interrupted_upload, convert, url, keys_under, flags):
    RemoteLocation(url).write_file("mine.txt", b"mine")
    process = convert("--resume", *flags)
    assert (process.returncode, "mine.txt" in str(keys_under(url)), len(library.open(url))) == (0, True, 40)


def test_store_added_before_resume_is_replaced_only_with_overwrite(
    interrupted_upload, convert, url, other_store
):
    RemoteLocation(url).upload(other_store)
    assert ("Pass --overwrite" in convert("--resume").stderr, len(library.open(url))) == (True, 7)
    assert (convert("--resume", "--overwrite").returncode, len(library.open(url))) == (0, 40)


def test_an_old_store_that_was_half_deleted_is_still_replaced(convert, url, other_store):
    RemoteLocation(url).upload(other_store)
    with mock.patch.object(RemoteLocation, "delete_files", RAISE_REMOTE_ERROR):
        assert convert("--overwrite").returncode == 2
    RemoteLocation(url).delete_files(["manifest.json"])
    assert (convert("--resume", "--overwrite").returncode, len(library.open(url))) == (0, 40)


@pytest.mark.parametrize("code", ["InternalError", "SlowDown", "AccessDenied"])
def test_a_transient_error_for_one_key_of_a_deletion_is_retried(url, code):
    (location := RemoteLocation(url)).write_files([("a", b"1"), ("b", b"2")])
    send_request, requested_keys = S3Client._send_request, []

    async def fail_first_key_once(client, operation, **parameters):
        if operation == "delete_objects":
            requested_keys.append(len(objects := parameters["Delete"]["Objects"]))
            if len(requested_keys) == 1:
                await send_request(client, operation, **parameters | {"Delete": {"Objects": objects[1:]}})
                return {"Errors": [objects[0] | {"Code": code}]}
        return await send_request(client, operation, **parameters)

    is_transient = code != "AccessDenied"
    expectation = nullcontext() if is_transient else pytest.raises(RemoteError, match="would not delete")
    with mock.patch.object(S3Client, "_send_request", fail_first_key_once), expectation:
        location.delete_files(["a", "b"])
    assert (requested_keys, location.list()) == (([2, 1], []) if is_transient else ([2], ["a"]))


def test_a_remote_source_that_is_replaced_at_the_same_size_is_not_resumed(url, tmp_path):
    def upload_shard(label):
        RemoteLocation(url).write_file("0.tar", make_tar({"a.jpg": make_image_bytes(), "a.cls": label}))

    upload_shard("1")
    with mock.patch.object(passes, "write_store", RAISE_REMOTE_ERROR), pytest.raises(RemoteError):
        library.convert(url, tmp_path / "store", "raw")
    with mock.patch.object(passes, "write_store", RAISE_REMOTE_ERROR), pytest.raises(RemoteError):
        library.convert(url, tmp_path / "store", "raw", resume=True)
    upload_shard("2")
    assert library.convert(url, tmp_path / "store", "raw")[0]["label"] == 2
