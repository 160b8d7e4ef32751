"""Commands, and `formatbench.open`, given URLs."""

import gc
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import formatbench
from fake_remote import FakeRemoteFileSystem, count_traffic, far, inject_failures, list_files  # noqa: F401
from formatbench.errors import InputError
from formatbench.stores.checksums import add_checksums, read_sample_checksums
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store, write_store
from saved_runs import run_in_process as run_command
from source_files import make_voc_xml, write_files

URL = "far://bucket/store"


@pytest.fixture
def command(tmp_path):
    return partial(run_command, cwd=tmp_path)


@pytest.fixture
def bucket(request):
    return request.getfixturevalue("far")


@pytest.fixture
def local(command, bucket, tmp_path):
    assert command("convert", "digits", "local", "--samples", 20, "-f", "tfrecord").returncode == 0
    return tmp_path / "local"


def test_remote_store_equals_local_store(command, local, bucket):
    process = command("convert", local, URL, "-f", "tfrecord")
    assert f"formatbench.open('{URL}')" in process.stdout
    assert list_files(bucket / "store") == list_files(local)
    with formatbench.open(URL) as remote_value, formatbench.open(local.as_uri()) as local_value:
        assert remote_value[7]["image"].tolist() == local_value[7]["image"].tolist()
    assert (
        command("inspect", f"{URL}/manifest.json", "--list").stdout
        == command("inspect", local, "--list").stdout
    )
    remote_value, local_value = (
        json.loads(command("explain", path_or_url, "--json").stdout) for path_or_url in (URL, local)
    )
    assert [key for key in local_value if local_value[key] != remote_value[key]] == ["allocated_bytes"]
    assert json.loads(command("explain", f"{URL}/*.tfrecord", "--json").stdout)["samples"] == 20


def test_only_a_store_is_replaced_and_only_when_asked(command, local, bucket):
    command("convert", local, URL, "-f", "jpeg")
    write_files(bucket, {"store-old/a": "x", "other/manifest.json": "{}"})
    before = list_files(bucket)
    for arguments, message in [
        ((local, URL), "--overwrite"),
        ((local, "far://bucket/other", "--overwrite"), "is not a store"),
        ((local, "far://bucket", "--overwrite"), "is not a store"),
        ((URL, URL, "--overwrite"), "overlaps the source"),
        ((URL, f"{URL}/inner"), "overlaps the source"),
    ]:
        process = command("convert", *arguments, "-f", "raw")
        assert (process.returncode, message in process.stderr, list_files(bucket)) == (2, True, before)
    assert command("convert", local, URL, "-f", "tfrecord", "--overwrite").returncode == 0
    assert (list_files(bucket / "store"), (bucket / "store-old/a").exists()) == (list_files(local), True)


def test_an_upload_that_fails_or_comes_back_changed_leaves_nothing(command, local, bucket, monkeypatch):
    with inject_failures(PermissionError(), ["put"], after=4):
        assert "denied" in command("convert", local, URL, "-f", "raw").stderr
    assert list_files(bucket) == []
    original_cat_file = FakeRemoteFileSystem.cat_file
    monkeypatch.setattr(
        FakeRemoteFileSystem, "cat_file", lambda *values, **named: original_cat_file(*values, **named)[::-1]
    )
    process = command("convert", local, URL, "-f", "raw")
    assert (process.returncode, "other bytes" in process.stderr, list_files(bucket)) == (1, True, [])


def test_a_format_that_needs_files_is_copied_first(command, bucket, tmp_path, monkeypatch):
    pytest.importorskip("lmdb")
    command("convert", "digits", "local", "--samples", 20, "-f", "lmdb")
    local_store, written = Store.load(tmp_path / "local"), []
    monkeypatch.setattr(
        FakeRemoteFileSystem, "fault", staticmethod(lambda call, path: call == "put" and written.append(path))
    )
    store = write_store(URL, local_store.format, local_store.manifest, local_store.iter_batches())
    assert (store.requires_download, local_store.requires_download, written[-1]) == (
        True,
        False,
        "bucket/store/manifest.json",
    )
    add_checksums(store, [read_sample_checksums(local_store.location, local_store.manifest)])
    store = Store.load(URL)
    with count_traffic() as traffic, store.open() as reader:
        assert sum(map(len, reader.scan(reader.parts, 8))) == 20
        assert list_files(tmp_path / "temporary")
    assert (
        traffic[1]
        == compute_size_breakdown(store).size_bytes
        == compute_size_breakdown(local_store).size_bytes
    )
    assert not list((tmp_path / "temporary").iterdir())
    with pytest.raises(InputError, match="already has files"):
        write_store(URL, local_store.format, local_store.manifest, local_store.iter_batches())


@pytest.mark.parametrize(
    ("source", "samples", "boxes"), [("set", 2, 1), ("set/*.jpg", 2, 0), ("set/b.jpg", 1, 0)]
)
def test_any_other_source_is_downloaded_and_not_kept(command, bucket, tmp_path, source, samples, boxes):
    write_files(bucket / "set", {"a.jpg": None, "a.xml": make_voc_xml(("cat", 10, 5, 30, 15)), "b.jpg": None})
    summary = json.loads(command("inspect", f"far://bucket/{source}", "--json").stdout)
    assert (summary["samples"], summary["boxes"]) == (samples, boxes)
    assert any("was downloaded" in note for note in summary["notes"])
    # The copy goes with its dataset, which a command of its own leaves to the end of the process.
    gc.collect()
    assert list_files(tmp_path / "cache") == []


def test_errors_name_the_url_and_not_the_copy(command, bucket):
    write_files(bucket / "set", {"notes.bin": "x"})
    assert "far://bucket/set" in command("inspect", "far://bucket/set").stderr
    assert "far://bucket/set/notes.bin" in command("explain", "far://bucket/set/notes.bin").stderr
    assert "matches no file" in command("inspect", "far://bucket/se").stderr


def test_a_web_server_without_ranges_gives_a_file_but_never_a_misread_store(command, local):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=local))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        url, (shard, *_) = f"http://127.0.0.1:{server.server_port}", sorted(local.glob("*.tfrecord"))
        remote_value, local_value = (
            command("inspect", path_or_url, "--list").stdout for path_or_url in (f"{url}/{shard.name}", shard)
        )
        assert remote_value == local_value != ""
        assert "HTTP status 404" in command("inspect", f"{url}/none.zip").stderr
        with pytest.raises(formatbench.FormatbenchError, match="does not serve ranges"):
            formatbench.open(url)[7]
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect", "URL"),
        ("inspect", "URL", "--record", 0),
        ("explain", "URL"),
        ("convert", "URL", "out", "-f", "raw"),
        ("convert", "digits", "URL", "-f", "raw"),
        ("formats", "--check", "raw", "--dir", "URL"),
    ],
)
def test_no_command_repeats_a_password(command, bucket, arguments):
    process = command(*("far://me:hush@bucket/a" if word == "URL" else word for word in arguments))
    assert (process.returncode, "password" in process.stderr, "hush" in process.stdout + process.stderr) == (
        2,
        True,
        False,
    )
