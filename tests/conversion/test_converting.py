import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formatbench.conversion import convert_dataset, find_resumable_spool
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import InputError, UnsupportedError, VerificationError
from formatbench.formats.library import Library
from formatbench.formats.lmdb import Lmdb
from formatbench.formats.raw import Raw
from formatbench.formats.registry import parse_format
from formatbench.sources.dataset import Dataset, DatasetInfo
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.stores.store import Store
from samples import make_batch
from source_files import (
    get_import_error,
    import_source,
    list_installed_formats,
    list_supported_kinds,
    write_files,
)

FORMATS = [*list_installed_formats(), "tfrecord:compression=gzip", "hdf5:compression=gzip"]


class InMemoryDataset(Dataset):
    def __init__(self, kind="encoded", count=9, seed=0):
        self.batch, schema = make_batch(kind, count, seed)
        self.info = DatasetInfo(
            "made", "test", schema.form, count, class_names=("a", "b", "c"), tensor=schema.tensor
        )

    def iter_batches(self):
        yield self.batch


def compute_fingerprint(dataset):
    builder = SchemaBuilder(dataset.info.form)
    list(builder.observe_batches(dataset.iter_batches()))
    return builder.compute_fingerprint()


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("first", FORMATS)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(1, 12), st.integers(0, 99))
def test_a_round_trip_keeps_the_fingerprint(first, data, count, seed):
    kind = data.draw(st.sampled_from(list_supported_kinds(first)))
    second = data.draw(
        st.sampled_from([format for format in FORMATS if kind in list_supported_kinds(format)])
    )
    dataset = InMemoryDataset(kind, count, seed)
    expected = compute_fingerprint(dataset)
    with tempfile.TemporaryDirectory() as directory:
        for step, format in enumerate((first, second, first)):
            store = convert_dataset(dataset, Path(directory, str(step)), *parse_format(format))
            dataset = open_dataset(f"{directory}/{step}", SourceOptions())
            assert store.manifest.fingerprint == compute_fingerprint(dataset) == expected
            assert dataset.info.class_names == ("a", "b", "c")


def test_a_lossy_step_is_recorded_in_derived_stores(tmp_path):
    convert_dataset(InMemoryDataset("pixels"), tmp_path / "a", *parse_format("jpeg"))
    store = convert_dataset(open_dataset(str(tmp_path / "a"), SourceOptions()), tmp_path / "b", "raw", Raw())
    assert "JPEG" in store.manifest.lossy[0]


@pytest.mark.parametrize("format", ["raw", "tfrecord:compression=gzip"])
def test_a_subset_of_a_store(tmp_path, format):
    convert_dataset(InMemoryDataset(), tmp_path / "a", *parse_format(format))
    full, subset = import_source(tmp_path / "a"), import_source(tmp_path / "a", samples=4)
    assert subset.rows == [full.rows[row] for row in (2, 4, 5, 6)]
    assert (subset.info.layout, subset.info.population) == ("store", 9)


def test_a_store_that_has_changed_is_refused_as_a_source(tmp_path):
    convert_dataset(InMemoryDataset("pixels"), tmp_path / "a", "raw", Raw())
    images = max((tmp_path / "a").iterdir(), key=lambda path: path.stat().st_size)
    images.write_bytes(bytes(8) + images.read_bytes()[8:])
    assert "fails its checksum" in get_import_error(tmp_path / "a")


def test_only_a_store_is_replaced_and_only_with_overwrite(tmp_path):
    (tmp_path / "a").mkdir()
    convert_dataset(InMemoryDataset(), tmp_path / "a", "raw", Raw())
    before = snapshot_directory(write_files(tmp_path, {"mine/manifest.json": "{}"}))
    with pytest.raises(InputError, match="--overwrite"):
        convert_dataset(InMemoryDataset(count=2), tmp_path / "a", "raw", Raw())
    with pytest.raises(InputError, match="is not a store"):
        convert_dataset(InMemoryDataset(), tmp_path / "mine", "raw", Raw(), overwrite=True)
    assert snapshot_directory(tmp_path) == before
    convert_dataset(InMemoryDataset(count=2), tmp_path / "a", *parse_format("hdf5"), overwrite=True)
    assert Store.load(tmp_path / "a").schema.samples == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "mine"]


@dataclass(frozen=True, kw_only=True)
class FaultyFormat(Raw):
    interrupt: bool = False

    def write(self, location, schema, batches):
        super().write(location, schema, (batch.replace(label=batch["label"] + 1) for batch in batches))
        if self.interrupt:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("interrupt", "error"), [(False, VerificationError), (True, KeyboardInterrupt)])
def test_a_failure_leaves_only_the_old_store_and_a_resumable_spool(tmp_path, interrupt, error):
    convert_dataset(InMemoryDataset(), tmp_path / "a", "raw", Raw())
    before = snapshot_directory(tmp_path)
    for name in ("a", "b"):
        with pytest.raises(error):
            convert_dataset(
                InMemoryDataset(),
                tmp_path / name,
                "faulty",
                FaultyFormat(interrupt=interrupt),
                overwrite=True,
            )
        spool_directory = find_resumable_spool(tmp_path / name)
        assert bool(spool_directory) == interrupt
        if spool_directory:
            shutil.rmtree(spool_directory)
    assert snapshot_directory(tmp_path) == before


def test_nothing_is_written_into_a_source(tmp_path):
    dataset = open_dataset(str(write_files(tmp_path, {"a.jpg": None})), SourceOptions())
    with pytest.raises(InputError, match="inside the source"):
        convert_dataset(dataset, tmp_path / "out", "raw", Raw())
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]


def test_a_mount_point_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path.resolve())
    with pytest.raises(InputError, match="Use a subdirectory"):
        convert_dataset(InMemoryDataset(), tmp_path, "raw", Raw())
    assert convert_dataset(InMemoryDataset(), tmp_path / "a", "raw", Raw()).schema.samples == 9


def test_a_missing_library_is_refused_before_the_source_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(Lmdb, "library", Library("the-package", "nowhere"))
    monkeypatch.setattr(InMemoryDataset, "iter_batches", lambda self: pytest.fail("The source was read."))
    with pytest.raises(UnsupportedError, match=r"pip install the-package\. Nothing was written"):
        convert_dataset(InMemoryDataset(), tmp_path / "store", "lmdb", Lmdb())
    assert not list(tmp_path.iterdir())


def test_resizing_a_tensor_source_is_rejected(tmp_path):
    np.save(tmp_path / "images.npy", np.random.default_rng(0).normal(size=(2, 9, 12, 3)))
    dataset = open_dataset(str(tmp_path / "images.npy"), SourceOptions())
    with pytest.raises(InputError, match="already holds tensors of 12×9"):
        convert_dataset(dataset, tmp_path / "other", *parse_format("raw"), tensor_size=(12, 9))
    store = convert_dataset(dataset, tmp_path / "same", *parse_format("raw"), tensor_size=(9, 12))
    assert store.schema.image_shape == (9, 12, 3)
