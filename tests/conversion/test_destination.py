"""`overwrite` deletes only the old store's own files."""

import contextlib
from unittest import mock

import pytest

import formatbench
from fake_remote import far, list_files  # noqa: F401
from formatbench.conversion import destination
from formatbench.errors import InputError, RemoteError
from formatbench.storage.remote.location import RemoteLocation
from source_files import write_files

USER_FILES = {"NOTES.md": "1", "checkpoints/best.pt": "2", "images/mine.txt": "3", "label.npy": "4"}


@pytest.fixture(params=["local", "remote"])
def store(request, tmp_path, monkeypatch):
    """The path or URL of a `jpeg` store, and the directory that holds its files."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    directory = tmp_path / "store" if request.param == "local" else request.getfixturevalue("far") / "store"
    path_or_url = directory if request.param == "local" else "far://bucket/store"
    convert_digits(path_or_url, "jpeg")
    return path_or_url, write_files(directory, USER_FILES)


def convert_digits(path_or_url, format, samples=3):
    formatbench.convert("digits", path_or_url, format, samples=samples, overwrite=True).close()


def assert_user_files_kept(directory):
    assert {name: (directory / name).read_text() for name in USER_FILES} == USER_FILES


@pytest.mark.parametrize("corrupt_name", [None, "manifest.checksums", "manifest.json"])
def test_user_files_are_kept_and_the_old_store_is_deleted(store, tmp_path, corrupt_name):
    path_or_url, directory = store
    if corrupt_name:
        (directory / corrupt_name).write_text('{"formatbench_store":')
    convert_digits(path_or_url, "tfrecord")
    assert_user_files_kept(directory)
    convert_digits(tmp_path / "expected", "tfrecord")
    assert list_files(directory) == list_files(write_files(tmp_path / "expected", USER_FILES))


def test_a_user_file_under_a_name_of_the_new_store_is_never_replaced(store):
    path_or_url, directory = store
    before = list_files(directory)
    with pytest.raises(InputError, match=r"label\.npy"):
        convert_digits(path_or_url, "npy")
    assert list_files(directory) == before


def test_an_interrupted_replacement_is_finished_by_another_conversion(store):
    path_or_url, directory = store
    with (
        mock.patch.object(destination, "finish_replacement"),
        mock.patch.object(RemoteLocation, "upload", side_effect=RemoteError("gone")),
        contextlib.suppress(RemoteError),
    ):
        convert_digits(path_or_url, "raw")
    convert_digits(path_or_url, "tfrecord", samples=5)
    assert_user_files_kept(directory)
    assert (len(formatbench.open(path_or_url)), list(directory.parent.glob(".store*"))) == (5, [])
