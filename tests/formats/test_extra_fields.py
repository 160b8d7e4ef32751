"""Every role through the formats' options and remote readers. The conformance kit covers their defaults."""

import gc
import io
import json
import secrets
import tarfile

import numpy as np
import pytest
from PIL import Image

from formatbench.collation.python_values import iter_sample_dicts
from formatbench.core.extra_fields import STANDARD_FIELDS
from formatbench.images import masks
from formatbench.storage.factory import create_location
from formatbench.storage.local.location import LocalLocation
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store
from formatbench.stores.verify import verify_store
from formatbench.testing.datasets import InMemoryFormat, make_dataset
from formatbench.tfrecord import FixedLenFeature, VarLenFeature, parse_example, read_records
from samples import parse_test_format, write_test_store

COLUMNAR = ["raw", "npy", "hdf5", "zarr", "arrow", "jpeg", "float32"]
OPTIONS = [
    "hdf5:stock_reader",
    "hdf5:reader=bypass",
    "hdf5:compression=gzip,chunk=2",
    "hdf5:layout=vlen",
    "npy:stock_reader",
    "jpeg:annotations=json",
    "webdataset:preset=stock",
    "webdataset:shard=2,stock_reader",
    "arrow:batch=2",
    "arrow:stock_reader",
    "tfrecord:keys=object-detection",
    "tfrecord:boxes=padded",
    pytest.param("tfrecord:stock_reader", marks=pytest.mark.needs("tensorflow")),
]


def write_generated_store(location, text, form="encoded", variant="every role", extras=None, sample_count=5):
    forms = parse_test_format(text)[1].abilities.forms
    form = form if form in forms else forms[0]
    dataset = make_dataset(
        form, "one size" if form == "tensor" else "varying sizes", sample_count, variant, extras
    )
    return write_test_store(location, text, dataset.schema, dataset.iter_batches()), dataset


def find_reachable_arrays(root):
    """Yield each array that `root` holds, directly or through containers and formatbench's own objects."""
    pending, seen = [root], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            yield item
        elif isinstance(item, dict | list | tuple) or type(item).__module__.startswith("formatbench."):
            pending += gc.get_referents(item)


def assert_verifies(store, dataset, tmp_path):
    verify_store(
        store,
        Store(LocalLocation(tmp_path), store.manifest, InMemoryFormat(all_samples=dataset.all_samples)),
        2,
    )


@pytest.mark.parametrize("text", OPTIONS)
def test_option_round_trips_every_role(tmp_path, text):
    store, dataset = write_generated_store(tmp_path / "store", text, "pixels")
    assert_verifies(store, dataset, tmp_path)
    assert compute_size_breakdown(store).parts["masks"] > 0


@pytest.mark.parametrize("text", [*COLUMNAR, "webdataset", "hdf5:reader=bypass", "jpeg:annotations=json"])
def test_every_role_is_read_from_remote_storage(tmp_path, text):
    location = create_location(f"memory://further/{secrets.token_hex(4)}")
    try:
        assert_verifies(*write_generated_store(location, text), tmp_path)
    finally:
        location.remove()


@pytest.mark.parametrize("text", [*COLUMNAR, "webdataset", "lance", "tfrecord"])
def test_bulk_fields_may_be_empty_throughout(tmp_path, text):
    extras = {name: STANDARD_FIELDS[name] for name in ("mask", "polygons")}
    assert_verifies(
        *write_generated_store(tmp_path / "store", text, variant="blank", extras=extras), tmp_path
    )


@pytest.mark.parametrize("text", [*COLUMNAR, "webdataset", "tfrecord", "lmdb"])
def test_masks_are_in_the_size_breakdown_and_not_loaded_into_memory(tmp_path, text):
    extras = {"mask": STANDARD_FIELDS["mask"]}
    store, dataset = write_generated_store(tmp_path / "store", text, "tensor", extras=extras, sample_count=40)
    assert compute_size_breakdown(store).parts["masks"] == dataset.schema["mask"].total
    with store.open() as reader:
        reader.take(np.array([0]))
        in_memory = {array.tobytes() for array in find_reachable_arrays(reader)}
    # The boxes show that a field in memory is found.
    assert (dataset.all_samples["boxes"].values.tobytes() in in_memory) == (
        text in COLUMNAR and text != "float32"
    )
    assert dataset.all_samples["mask"].values.tobytes() not in in_memory


def test_masks_are_separate_files_and_json_is_not_double_encoded(tmp_path):
    _, dataset = write_generated_store(tmp_path / "files", "jpeg")
    first, second, *_ = iter_sample_dicts(dataset.all_samples, dataset.schema, "encoded")
    assert (tmp_path / "files/mask/0000/00000000.png").read_bytes() == first["mask"]
    assert second["mask"] is None
    assert not (tmp_path / "files/mask/0000/00000001.png").exists()
    write_generated_store(tmp_path / "tars", "webdataset:preset=stock")
    with tarfile.open(tmp_path / "tars/shard-000000.tar") as tar:
        assert tar.extractfile("00000000.mask.png").read() == first["mask"]
        assert "00000001.mask.png" not in tar.getnames()
        assert json.load(tar.extractfile("00000000.json"))["details"] == first["details"]


def test_object_detection_keys_hold_the_extra_fields(tmp_path):
    _, dataset = write_generated_store(tmp_path / "store", "tfrecord:keys=object-detection")
    lists = {
        "is_crowd": "int64",
        "difficult": "int64",
        "area": "float32",
        "mask": "bytes",
        "keypoint/x": "float32",
        "keypoint/text": "bytes",
    }
    spec = {f"image/object/{key}": VarLenFeature(dtype) for key, dtype in lists.items()}
    spec |= {
        key: FixedLenFeature([], "bytes") for key in ("image/segmentation/class/encoded", "image/source_id")
    }
    records = read_records(next((tmp_path / "store").glob("*.tfrecord")))
    for record, sample in zip(
        records, iter_sample_dicts(dataset.all_samples, dataset.schema, "encoded"), strict=True
    ):
        features = parse_example([record], spec)
        objects = {key: features[f"image/object/{key}"].values for key in lists}
        height, width, _ = sample["size"].tolist()
        assert objects["is_crowd"].tolist() == sample["crowd"].tolist()
        assert objects["difficult"].tolist() == sample["difficult"].tolist()
        assert np.allclose(objects["area"], sample["area"], equal_nan=True)
        assert np.allclose(objects["keypoint/x"] * width, sample["keypoints"][..., 0].ravel())
        assert list(objects["keypoint/text"]) == [b"nose", b"left_eye", b"right_eye"] * len(sample["boxes"])
        for png, polygons, rle in zip(objects["mask"], sample["polygons"], sample["rle"], strict=True):
            assert np.array_equal(
                Image.open(io.BytesIO(png)), masks.rasterize_instance((height, width), polygons, rle)
            )
        assert features["image/segmentation/class/encoded"][0] == (sample["mask"] or b"")
        assert features["image/source_id"][0] == str(sample["source_id"]).encode()
