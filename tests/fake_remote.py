"""`far://`: a fake remote filesystem in a temporary directory. It needs no server."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

fsspec = pytest.importorskip("fsspec")

from formatbench.storage.remote import backoff, event_loop, traffic  # noqa: E402


class FakeRemoteFileSystem(fsspec.AbstractFileSystem):
    protocol = "far"
    root = None
    fault = staticmethod(lambda call, path: None)
    """Called before each request, and may raise."""

    def _resolve_path(self, call, path):
        self.fault(call, path)
        return Path(self.root, self._strip_protocol(path))

    def ls(self, path, detail=True, **_):
        local_path = self._resolve_path("list", path)
        return [
            {
                "name": str(entry.relative_to(self.root)),
                "size": entry.stat().st_size,
                "type": "directory" if entry.is_dir() else "file",
            }
            for entry in ([local_path] if local_path.is_file() else local_path.iterdir())
        ]

    def cat_file(self, path, start=None, end=None, **_):
        with self._resolve_path("get", path).open("rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))

    def _open(self, path, mode="rb", **_):
        return self._resolve_path("put", path).open(mode)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(self._resolve_path("put", path), exist_ok=exist_ok)

    def rm_file(self, path):
        self._resolve_path("delete", path).unlink()

    def rmdir(self, path):
        self._resolve_path("delete", path).rmdir()


fsspec.register_implementation("far", FakeRemoteFileSystem, clobber=True)


@pytest.fixture
def far(tmp_path, monkeypatch):
    """The directory behind `far://bucket`."""
    (tmp_path / "far/bucket").mkdir(parents=True)
    monkeypatch.setattr(FakeRemoteFileSystem, "root", tmp_path / "far")
    for delays_name in ("RETRY_DELAYS_SECONDS", "BUSY_DELAYS_SECONDS"):
        monkeypatch.setattr(backoff, delays_name, (0, 0, 0))
    monkeypatch.setenv("FORMATBENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    yield tmp_path / "far/bucket"
    event_loop.close_clients()


def inject_failures(error, calls=("get", "put", "list", "delete"), after=0, times=10**9):
    """Return a context manager in which `calls` raise `error`, `times` times after the first `after`."""
    paths = []

    def raise_fault(call, path):
        if call in calls:
            paths.append(path)
            if after < len(paths) <= after + times:
                raise error

    return mock.patch.object(FakeRemoteFileSystem, "fault", staticmethod(raise_fault))


@contextmanager
def count_traffic():
    """Yield a list that receives the block's requests, bytes and retries when it ends."""
    before, traffic_counts = traffic.get_counts(), []
    try:
        yield traffic_counts
    finally:
        traffic_counts += [
            end_value - start_value
            for end_value, start_value in zip(traffic.get_counts(), before, strict=True)
        ]


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())
