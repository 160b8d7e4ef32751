"""Large annotations are mapped, so that workers share them. Here every array counts as large."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from formatbench.core.columns import get_column_arrays
from formatbench.errors import DamagedError
from formatbench.storage.local import shared
from samples import assert_batches_equal, make_batch, split_batch, write_test_store

FILE_OF_BOXES = {"raw": "boxes.bin", "jpeg": "boxes.bin", "npy": "boxes.npy", "hdf5": "data.h5"}


@pytest.fixture(autouse=True)
def minimal_sharing_threshold(monkeypatch):
    monkeypatch.setattr(shared, "MIN_SHARED_BYTES", 1)


def write_and_open(directory, format):
    batch, schema = make_batch("encoded")
    store = write_test_store(directory, format, schema, split_batch(batch, 8))
    return batch, store.format.open(store.location, store.schema)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.parametrize("format", FILE_OF_BOXES)
def test_close_unmaps_the_file_and_batches_stay_valid(tmp_path, format):
    batch, reader = write_and_open(tmp_path / "store", format)
    indices = np.array([20, 3, 3, 7])
    with closing(reader):
        sequential, by_index = reader.read(2, 19), reader.take(indices)
        assert is_mapped(tmp_path / "store" / FILE_OF_BOXES[format])
    assert not is_mapped(tmp_path / "store")
    assert_batches_equal(sequential, batch.slice(2, 19))
    assert_batches_equal(by_index, batch.take(indices))
    assert all(array.flags.writeable for array in get_column_arrays(sequential["boxes"]))


@pytest.mark.parametrize("format", FILE_OF_BOXES)
def test_truncating_a_mapped_file_raises_damaged_error(tmp_path, format):
    with closing(write_and_open(tmp_path / "store", format)[1]) as reader:
        os.truncate(tmp_path / "store" / FILE_OF_BOXES[format], 0)
        for read in (lambda: reader.read(0, 21), lambda: reader.take(np.arange(21))):
            with pytest.raises(DamagedError, match=FILE_OF_BOXES[format]):
                read()


@pytest.mark.parametrize("format", FILE_OF_BOXES)
def test_falls_back_to_copies_without_mmap(tmp_path, monkeypatch, format):
    def raise_os_error(*_, **__):
        raise OSError("No such device")

    monkeypatch.setattr(shared.mmap, "mmap", raise_os_error)
    batch, reader = write_and_open(tmp_path / "store", format)
    with closing(reader):
        assert_batches_equal(reader.read(0, 21), batch)
