"""The loader yields identical batches from a remote and a local store."""

import tempfile

import pytest

from fake_remote import far  # noqa: F401
from formatbench import Loader
from formatbench.storage.remote import traffic
from loader_stores import assert_epochs_equal, create_store, make_numbered_samples
from source_files import list_installed_formats


@pytest.mark.parametrize("format", [*list_installed_formats(), "tfrecord:compression=gzip,shards=3"])
def test_every_format_in_every_order(far, format):  # noqa: F811
    local = create_store(far / "store", make_numbered_samples(21), format)
    for keywords in {}, {"shuffle": True}, {"shuffle": True, "buffer": 6, "processes": True}:
        with Loader("far://bucket/store", 4, workers=2, rank=1, world_size=2, **keywords) as remote:
            assert_epochs_equal(remote, Loader(local, 4, workers=0, rank=1, world_size=2, **keywords))


def test_a_store_that_needs_local_files_is_copied_once(far, tmp_path, monkeypatch):  # noqa: F811
    pytest.importorskip("lmdb")
    create_store(far / "store", make_numbered_samples(21), "lmdb")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Loader("far://bucket/store", 4, shuffle=True, workers=2) as loader:
        first, requests = list(loader), traffic.get_counts().requests
        assert (len(first), len(list(loader)), traffic.get_counts().requests) == (6, 6, requests)
        assert len(list(tmp_path.rglob("data.mdb"))) == 2
    assert list(tmp_path.rglob("data.mdb")) == [far / "store/data.mdb"]
