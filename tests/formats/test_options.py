"""Options that do not change a store's bytes, and the options that its manifest records."""

import pkgutil
import sys
from unittest import mock

import numpy as np
import psutil
import pytest

from formatbench.formats.registry import is_plugin, list_format_names
from samples import assert_batches_equal, make_batch, split_batch, write_test_store
from source_files import list_supported_kinds, require_format


def write_sample_store(directory, text):
    require_format(text)
    batch, schema = make_batch(list_supported_kinds(text)[0])
    return write_test_store(directory, text, schema, split_batch(batch, 7)), batch


@pytest.mark.parametrize(
    ("name", "chosen", "other", "code"),
    [
        ("hdf5", "stock_reader", "", "formats.hdf5.reader:_IndexedValues.gather"),
        ("hdf5", "reader=bypass", "", "formats.common.column_files:FileValues.take"),
        ("npy", "stock_reader", "", "formats.npy:_MappedValues.take"),
        ("arrow", "", "stock_reader", "formats.arrow:_RecordBatchValues.gather"),
        ("webdataset", "stock_reader", "", "formats.webdataset.readers:StreamReader.scan"),
    ],
)
def test_reader_option_selects_the_code_path(tmp_path, name, chosen, other, code):
    class_path, _, method = code.rpartition(".")
    for reader in (chosen, other):
        store, batch = write_sample_store(tmp_path / f"store-{reader}", f"{name}:{reader}")
        reader_class = pkgutil.resolve_name(f"formatbench.{class_path}")
        patcher = mock.patch.object(
            reader_class, method, autospec=True, side_effect=getattr(reader_class, method)
        )
        with store.open() as opened, patcher as spy:
            if store.format.abilities.random_access:
                assert_batches_equal(opened.take(np.array([9, 2])), batch.take(np.array([9, 2])))
            assert_batches_equal(list(opened.scan(opened.parts, 8)), batch)
        assert spy.called == (reader == chosen)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's maps")
@pytest.mark.parametrize("name", ["raw", "float32"])
@pytest.mark.parametrize("reader", ["pread", "mmap"])
def test_a_file_is_mapped_only_if_asked(tmp_path, name, reader):
    with write_sample_store(tmp_path / "store", f"{name}:reader={reader}")[0].open() as opened:
        opened.take(np.array([9, 2]))
        # A map that is only used to query the page cache has no resident pages.
        maps = [
            mapping for mapping in psutil.Process().memory_maps() if mapping.path.startswith(str(tmp_path))
        ]
        assert any(mapping.rss for mapping in maps) == (reader == "mmap")


@pytest.mark.parametrize(
    ("text", "reader"), [("zarr", "zarrs"), ("zarr:stock_reader", "zarr"), ("zarr:checksum=true", "zarr")]
)
def test_zarr_reads_through_the_pipeline_that_is_named(tmp_path, text, reader):
    store, _ = write_sample_store(tmp_path / "store", text)
    with store.open() as opened:
        pipeline = opened._bulk["image"]._values.array.async_array.codec_pipeline
    assert type(pipeline).__module__.partition(".")[0] == reader


@pytest.mark.parametrize("sync", [False, True])
def test_lmdb_applies_the_sync_option(tmp_path, monkeypatch, sync):
    real_open, flags = pytest.importorskip("lmdb").open, []

    def spy_open(*args, **kwargs):
        environment = real_open(*args, **kwargs)
        flags.append(environment.flags()["sync"])
        return environment

    monkeypatch.setattr(sys.modules["lmdb"], "open", spy_open)
    write_sample_store(tmp_path / "store", f"lmdb:sync={sync}")
    assert flags == [sync]


@pytest.mark.parametrize("name", [name for name in list_format_names() if not is_plugin(name)])
def test_manifest_records_every_resolved_option(tmp_path, name):
    options = write_sample_store(tmp_path / "store", name)[0].manifest.options
    # Only gzip has a level.
    assert [option for option, value in options.items() if value is None] == ["level"] * (name == "hdf5")
