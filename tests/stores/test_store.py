import json

import pytest

from formatbench.errors import InputError
from formatbench.stores.store import Store
from runs import BAD_FORMAT_PREFIX
from samples import assert_batches_equal, make_batch, write_test_store


def test_a_moved_store_loads_from_its_manifest(tmp_path):
    batch, schema = make_batch("encoded")
    written = write_test_store(tmp_path / "a", "hdf5:compression=gzip", schema, [batch])
    store = Store.load((tmp_path / "a").rename(tmp_path / "moved"))
    assert (store.manifest, store.format) == (written.manifest, written.format)
    assert {"form": "encoded", "chunk": 1, "level": 4}.items() <= store.manifest.options.items()
    assert_batches_equal(list(store.iter_batches()), batch)


def test_a_store_of_a_file_format_loads_by_name_with_its_saved_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from formatbench.formats.hdf5 import Hdf5 as Mine")
    batch, schema = make_batch("encoded")
    written = write_test_store(tmp_path / "a", "mine.py:Mine:compression=gzip", schema, [batch])
    store = Store.load("a", "mine.py:Mine")
    assert store.format == written.format
    assert_batches_equal(list(store.iter_batches()), batch)
    for other in ("raw", "mine.py:Other"):
        with pytest.raises(InputError, match=f"Mine, not by {other}"):
            Store.load("a", other)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(RuntimeError):
        write_test_store(tmp_path / "a", BAD_FORMAT_PREFIX + "Raising", make_batch("pixels")[1], [])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"formatbench_store": 4, "schema": 1}, "version 4, newer"),
        ({"schema": 1}, "not a store's manifest"),
        ({"options": {"later": 1}}, "no option 'later'"),
        ({"options": {"reader": "later"}}, "cannot have reader=later here. Upgrade"),
        ({"format": "hdf5", "options": {"chunk": "8"}}, "cannot have chunk=8"),
        ({"format": "other.py:Class"}, "never trusted to name code"),
    ],
)
def test_an_unsupported_manifest_has_a_clear_error(tmp_path, change, message):
    batch, schema = make_batch("pixels")
    path = write_test_store(tmp_path / "a", "raw", schema, [batch]).location.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Store.load(path.parent)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("image", {"dtype": "flot"}),
        ("image", {"dtype": "O"}),
        ("image", {"dtype": "int8"}),
        ("image", {"kind": "ragged"}),
        ("image", {"total": -1}),
        ("image", {"name": "other"}),
        ("label", {"name": "id"}),
        ("boxes", {"name": "other"}),
        ("boxes", {"dtype": "int32"}),
        ("boxes", {"total": 10**30}),
        ("schema", {"samples": 20}),
        ("schema", {"form": "tensor"}),
        ("options", {"form": "encoded"}),
        ("tensor", {"height": 0}),
        ("tensor", {"mean": [1]}),
        ("tensor", {"std": [1, 0, 1]}),
        ("tensor", {"mean": [1, float("nan"), 1]}),
    ],
)
def test_an_inconsistent_manifest_is_corrupt(tmp_path, part, change):
    batch, schema = make_batch("pixels")
    path = write_test_store(tmp_path / "a", "raw", schema, [batch]).location.path / "manifest.json"
    content = json.loads(path.read_text())
    parts = content | content["schema"] | {field["name"]: field for field in content["schema"]["fields"]}
    parts[part].update(change)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="not a store's manifest"):
        Store.load(path.parent)
