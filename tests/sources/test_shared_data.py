"""Public datasets against the counts of independent readers. They are not part of the repository."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from formatbench.sources import downloads, open_source
from skips import PUBLIC_DATA_DIRECTORY
from source_files import get_import_error, import_source

pytestmark = pytest.mark.public_data


def load_ground_truth(layout):
    return [
        pytest.param(file.parent / name, truth, id=f"{file.parent.name}/{name}")
        for file in sorted(PUBLIC_DATA_DIRECTORY.glob("*/truth.json"))
        for name, truth in json.loads(file.read_text()).get(layout, {}).items()
    ]


def count_classes(actual):
    return Counter(name for row in actual.rows for name in row["classes"])


def sum_boxes(actual):
    return actual.batch["boxes"].values.sum(axis=0, dtype=np.float64)


def count_boxes(actual):
    return {Path(name).stem: len(boxes) for name, boxes in actual.boxes.items() if boxes}


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("voc"))
def test_voc(source, truth):
    if "no_image_with_same_stem" in truth["oddities"]:
        assert "none of the annotated images" in get_import_error(source)
        return
    actual = import_source(source)
    assert count_boxes(actual) == truth["boxes_per_image"]
    assert (count_classes(actual), sum_boxes(actual).tolist()) == (
        truth["classes"],
        truth["sum_xyxy_as_written"],
    )


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("coco"))
def test_coco(source, truth):
    actual = import_source(source)
    x, y, right, bottom = sum_boxes(actual)
    assert (len(actual.rows), count_classes(actual)) == (truth["images"], truth["classes"])
    assert [x, y, right - x, bottom - y] == pytest.approx(truth["sum_xywh"])


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("yolo"))
def test_yolo(source, truth):
    actual = import_source(source)
    assert count_boxes(actual) == truth["boxes_per_image"]
    assert Counter(map(str, actual.batch["classes"].values)) == truth["classes"]


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("csv"))
def test_csv(source, truth):
    if source.name == "_classes.csv":
        assert import_source(source).labels == ["label_0", "label_1"][: truth["rows"]]
        return
    actual = import_source(source, box_format="xyxy" if "bbox" in truth["columns"] else None)
    assert (len(actual.rows), count_classes(actual).total()) == (truth["images"], truth["rows"])
    assert truth["classes"] in (None, count_classes(actual))


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("tfrecord"))
def test_records(source, truth):
    if not any("images" in feature or key == "image_floats" for key, feature in truth["features"].items()):
        assert "no images" in get_import_error(source)
        return
    actual = import_source(source)
    assert (len(actual.rows), count_classes(actual).total()) == (truth["records"], truth["boxes"])
    sizes = actual.batch["size"][:, [1, 0, 1, 0]].repeat(actual.batch["boxes"].lengths, axis=0)
    expected = [
        truth["box_sums"].get(f"image/object/bbox/{side}", 0) for side in ("xmin", "ymin", "xmax", "ymax")
    ]
    assert (actual.batch["boxes"].values / sizes).sum(axis=0) == pytest.approx(expected)
    for key, expected in truth["classes"].items():
        numbers = actual.batch["classes"].values if "object" in key else actual.batch["label"]
        assert (count_classes(actual) if key.endswith("text") else Counter(map(str, numbers))) == expected


@pytest.mark.parametrize(("source", "truth"), load_ground_truth("idx"))
def test_idx(source, truth):
    actual = import_source(str(source).replace("labels-idx1", "images-idx3"))
    assert actual.batch["label" if "labels" in source.name else "image"].sum() == truth["sum"]


def test_complete_datasets():
    expected = {"voc-bccd": 364, "yolo-kayisi-roboflow": 14, "img-awkward": 16, "img-exif": 9}
    for name, samples in (expected | {"layouts-datumaro/nyu_depth_v2_dataset": 2}).items():
        assert len(import_source(PUBLIC_DATA_DIRECTORY / name, auto_sample=True, strict=True).rows) == samples


def test_chess_is_the_same_from_coco_and_from_records():
    pair = [
        import_source(PUBLIC_DATA_DIRECTORY / name, split="test")
        for name in ("coco-chess-roboflow", "tfr-chess-roboflow")
    ]
    # The two exports have different sizes, and different hashes in their file names.
    coco, records = (sorted(actual.rows, key=lambda row: row["name"]) for actual in pair)
    assert (len(coco), sum(len(row["boxes"]) for row in coco)) == (29, 376)
    for coco_row, record_row in zip(coco, records, strict=True):
        assert (coco_row["name"].partition(".")[0], coco_row["classes"]) == (
            record_row["name"].partition(".")[0],
            record_row["classes"],
        )
        fractions = [
            np.reshape(row["boxes"], (-1, 2)) / (row["width"], row["height"])
            for row in (coco_row, record_row)
        ]
        assert np.allclose(*fractions, atol=0.005)


def test_the_download_of_bccd_is_checked_against_these_samples():
    assert (
        open_source._compute_fingerprint(PUBLIC_DATA_DIRECTORY / "voc-bccd")
        == downloads.DOWNLOADS["bccd"].fingerprint
    )
