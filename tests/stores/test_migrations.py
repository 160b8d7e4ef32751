import json

import pytest

from formatbench.errors import DamagedError
from formatbench.images.spec import Loss
from formatbench.stores.store import Store
from samples import assert_batches_equal, make_batch, write_test_store


def write_version_2(directory, text, options, **keys):
    """Write a store of format `text` whose manifest is version 2 and has `options` and `keys`."""
    batch, schema = make_batch("pixels")
    manifest = write_test_store(directory, text, schema, [batch]).manifest
    content = json.loads((directory / "manifest.json").read_text())
    content |= {"formatbench_store": 2, "options": manifest.options | options, **keys}
    (directory / "manifest.json").write_text(json.dumps(content))
    return batch, manifest.options


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("hdf5", {"reader": "h5py"}),
        ("hdf5:reader=bypass", {"reader": "bypass"}),
        ("tfrecord:index=false", {"reader": "tensorflow"}),
        ("tfrecord:reader=protobuf", {"reader": "protobuf"}),
        ("npy", {"preset": "stock", "reader": "numpy"}),
        ("arrow", {"preset": "stock", "reader": "pyarrow"}),
        ("zarr:stock_reader", {"reader": "zarr"}),
        ("zarr:preset=stock", {"reader": "zarr"}),
        ("webdataset:preset=stock,index=true", {"reader": "webdataset"}),
        ("mds", {"reader": "library"}),
        ("litdata", {"reader": "library"}),
    ],
)
def test_a_store_with_removed_options_opens(tmp_path, text, options):
    expected_batch, expected_options = write_version_2(tmp_path / "store", text, options)
    store = Store.load(tmp_path / "store")
    assert store.manifest.options == expected_options
    assert_batches_equal(list(store.iter_batches()), expected_batch)


def test_lossy_becomes_losses(tmp_path):
    write_version_2(tmp_path / "store", "raw", {}, lossy=["resized"])
    assert Store.load(tmp_path / "store").manifest.losses == (Loss("earlier", "resized"),)


def test_lossy_of_the_wrong_type_is_corruption(tmp_path):
    write_version_2(tmp_path / "store", "raw", {}, lossy=3)
    with pytest.raises(DamagedError, match="not a store's manifest"):
        Store.load(tmp_path / "store")
