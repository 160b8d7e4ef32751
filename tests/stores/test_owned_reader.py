from dataclasses import replace

import numpy as np
import pytest

import samples
from bad_formats import Lazy, Reusing
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from formatbench.loading.batch_reading import take_batches
from formatbench.stores.buffer_ownership import is_file_mapped
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.owned_reader import OwnedBatchReader
from source_files import list_installed_formats, list_supported_kinds

INSTALLED_FORMATS = list_installed_formats()
VARIANTS = [
    "raw:reader=mmap",
    "raw:reader=pread",
    "float32:reader=mmap",
    "tfrecord:compression=gzip",
    "tfrecord:reader=protobuf",
    "hdf5:compression=gzip,chunk=4",
    "hdf5:stock_reader",
    "hdf5:reader=bypass",
    "parquet:preset=stock",
    "zarr:preset=stock",
    "npy:stock_reader",
]


def assert_batches_owned(store, expected):
    """Assert that batches outlive later reads and the reader, and that modifying one affects no other."""
    reader = OwnedBatchReader(store, writable=True)
    passes = [lambda: reader.scan(reader.parts, 4)]
    if store.format.abilities.random_access:
        passes += [lambda size=size: take_batches(reader, np.arange(len(expected)), size) for size in (1, 4)]
    for read in passes:
        batches = list(read())
        samples.assert_batches_equal(Batch.join(batches), expected)
        for column in (column for batch in batches for column in batch.columns.values()):
            assert not is_file_mapped(column)
            for array in get_column_arrays(column):
                array[...] = 7
    batches = list(passes[0]())
    reader.close()
    samples.assert_batches_equal(Batch.join(batches), expected)


@pytest.mark.parametrize(
    "format",
    [
        *INSTALLED_FORMATS,
        *(variant for variant in VARIANTS if variant.partition(":")[0] in INSTALLED_FORMATS),
    ],
)
def test_no_builtin_format_reuses_returned_memory(tmp_path, format):
    for kind in list_supported_kinds(format):
        expected, schema = samples.make_batch(kind, 9)
        assert_batches_owned(samples.write_test_store(tmp_path / kind, format, schema, [expected]), expected)


@pytest.mark.parametrize("plugin", [Lazy, Reusing])
def test_borrowed_memory_of_a_plugin_is_copied(tmp_path, plugin):
    expected, schema = samples.make_batch("pixels", 9)
    assert_batches_owned(
        replace(samples.write_test_store(tmp_path / "a", "raw", schema, [expected]), format=plugin()),
        expected,
    )


@pytest.mark.parametrize("kind", ["encoded", "pixels"])
def test_images_that_are_not_borrowed_are_not_copied(tmp_path, monkeypatch, kind):
    expected, schema = samples.make_batch(kind, 9)
    store = samples.write_test_store(tmp_path / "a", "raw:reader=pread", schema, [expected])
    with store.open() as inner_reader:
        inner_batch = inner_reader.take(np.array([3, 1]))
        monkeypatch.setattr(type(inner_reader), "take", lambda self, indices: inner_batch)
    with OwnedBatchReader(GuardedStore.from_store(store), writable=kind == "pixels") as reader:
        assert (
            get_column_arrays(reader.take(np.array([3, 1]))["image"])[0]
            is get_column_arrays(inner_batch["image"])[0]
        )
