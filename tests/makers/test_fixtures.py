"""We read what MosaicML Streaming, LitData and MXNet wrote, with every field equal. See `round_trip.py`."""

import shutil

import numpy as np
import pytest

from makers import truth
from source_files import import_source

pytest.importorskip("pyarrow")

INDICES = range(truth.COUNT)
WITH_EVERY_FIELD = [
    *(f"mds-{kind}" for kind in ("plain", "zstd", "pil", "br", "bz2", "snappy")),
    *(f"litdata-{kind}" for kind in ("plain", "arrow", "pil", "framed", "sample")),
]


def get_images(dataset):
    return [bytes(row) for row in dataset.batch["image"]]


def assert_boxes(dataset):
    for index in INDICES:
        assert np.allclose(
            dataset.batch["boxes"][index], np.reshape(truth.make_boxes(index), (-1, 4)), atol=1e-4
        )
        assert dataset.batch["classes"][index].tolist() == truth.make_classes(index)


@pytest.mark.parametrize("name", WITH_EVERY_FIELD)
def test_every_field_is_equal(name):
    dataset = import_source(truth.FIXTURES / name, strict=True)
    assert dataset.info.layout == name.partition("-")[0]
    expected = [truth.make_pixels(n).tobytes() if "pil" in name else truth.read_jpeg(n) for n in INDICES]
    assert get_images(dataset) == expected
    assert dataset.batch["label"].tolist() == [truth.make_fields(index)["label"] for index in INDICES]
    for key in ("caption", "score"):
        assert dataset.get_field(key) == [truth.make_fields(index)[key] for index in INDICES]
    assert_boxes(dataset)
    assert dataset.info.extras.keys() == {"caption", "score"} | (set() if "arrow" in name else {"embedding"})
    if "arrow" not in name:
        assert dataset.get_field("embedding") == [truth.make_embedding(index).tolist() for index in INDICES]
        assert dataset.info.extras["embedding"].dtype == "float32"


@pytest.mark.parametrize("name", [*WITH_EVERY_FIELD, "recordio-faces"])
def test_subset_is_a_random_selection_of_the_same_samples(name):
    all_images, subset = (
        get_images(import_source(truth.FIXTURES / name)),
        get_images(import_source(truth.FIXTURES / name, samples=2, seed=3)),
    )
    assert len(subset) == 2
    assert subset == [image for image in all_images if image in subset] != all_images[:2]


@pytest.mark.parametrize("name", ["litdata-tuple", "recordio-labels", "recordio-faces"])
def test_images_and_labels(name):
    dataset = import_source(truth.FIXTURES / name, strict=True)
    assert dataset.batch["label"].tolist() == [truth.make_fields(index)["label"] for index in INDICES]
    for index, data in zip(INDICES, get_images(dataset), strict=True):
        assert data == (truth.append_magic_number if name == "recordio-labels" else bytes)(
            truth.read_jpeg(index)
        )


def test_recordio_boxes_are_fractions_of_the_image():
    assert_boxes(import_source(truth.FIXTURES / "recordio-boxes", strict=True))


def test_recordio_needs_no_index(tmp_path):
    shutil.copy(truth.FIXTURES / "recordio-labels/train.rec", tmp_path)
    dataset = import_source(tmp_path / "train.rec")
    assert get_images(dataset) == get_images(import_source(truth.FIXTURES / "recordio-labels"))
    assert (dataset.get_field("source_id"), dataset.info.splits) == (list(INDICES), {"train": truth.COUNT})


def test_an_index_for_each_split_and_one_that_merges_them(tmp_path):
    for split in ("train", "val"):
        shutil.copytree(truth.FIXTURES / "mds-plain", tmp_path / split)
    assert import_source(tmp_path).info.splits == {"train": 5, "val": 5}
    (tmp_path / "index.json").write_text(
        (tmp_path / "val/index.json").read_text().replace("shard.0", "val/shard.0")
    )
    assert import_source(tmp_path, strict=True).info.splits == {"train": 5, "val": 5}
    assert len(import_source(tmp_path / "index.json").batch) == 5
