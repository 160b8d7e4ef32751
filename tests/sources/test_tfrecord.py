import gzip
import json
import zlib

import numpy as np
import pytest

from formatbench.cli.app import app
from formatbench.images.masks import encode_mask
from formatbench.tfrecord import TFRecordWriter, serialize_example
from formatbench.tfrecord.framing import frame_payload
from source_files import get_import_error, import_source, make_image_bytes, make_random_pixels, write_files

JPEG = make_image_bytes()
BOX = (10, 5, 30, 10)
CORNERS = {
    f"image/object/bbox/{k}": [v] for k, v in {"xmin": 0.25, "ymin": 0.25, "xmax": 0.75, "ymax": 0.5}.items()
}
DETECTION = {
    "image/encoded": JPEG,
    "image/filename": "a.jpg",
    "image/height": 20,
    "image/width": 40,
} | CORNERS


def frame_examples(*examples):
    return b"".join(frame_payload(serialize_example(example)) for example in examples)


def write_records(root, *examples):
    return write_files(root, {"data": frame_examples(*examples)}) / "data"


@pytest.mark.parametrize(
    ("example", "label", "boxes"),
    [
        (
            DETECTION | {"image/object/class/label": [3], "image/object/class/text": ["cat"]},
            None,
            [("cat", *BOX)],
        ),
        (DETECTION | {"image/object/class/text": ["cat"]}, None, [("cat", *BOX)]),
        (
            DETECTION | {"image/class/label": 2, "image/class/text": "ox", "image/object/bbox/label": [2]},
            "ox",
            [(2, *BOX)],
        ),
        (
            {"image": JPEG, "label": 4, "objects/bbox": [0.25, 0.25, 0.5, 0.75], "objects/label": [1]},
            4,
            [(1, *BOX)],
        ),
        (
            {"image_raw": JPEG, "objects_number": 1, "bboxes": [*BOX, 0, 0, 0, 0], "labels": [5, 0]},
            None,
            [(5, *BOX)],
        ),
        (
            {"pic": JPEG, "x1": [10], "y1": [5], "x2": [30], "y2": [10], "class": ["cat"]},
            None,
            [("cat", *BOX)],
        ),
        ({"image_raw": JPEG, "height": 20, "width": 40, "depth": 3, "label": 7}, 7, []),
        ({"img": JPEG, "mask": make_image_bytes(codec="PNG"), "target": "dog"}, "dog", []),
    ],
    ids=["detection", "text only", "imagenet", "tfds", "padded", "home-made", "jpeg as raw", "mask"],
)
def test_layouts(tmp_path, example, label, boxes):
    actual = import_source(write_records(tmp_path, example))
    assert (actual.info.layout, actual.labels, list(actual.boxes.values())) == ("tfrecord", [label], [boxes])
    assert actual.batch["image"][0].tobytes() == JPEG


def test_a_one_hot_label_and_a_mask_called_label(tmp_path):
    assert import_source(write_records(tmp_path, {"image": JPEG, "label": [0.0, 0.0, 1.0]})).labels == [2]
    actual = import_source(write_records(tmp_path, {"image": JPEG, "label": make_image_bytes(codec="PNG")}))
    assert (actual.labels, actual.get_field("mask")) == ([None], [make_image_bytes(codec="PNG")])


@pytest.mark.parametrize(("label", "labels"), [([4, 2], [4, 2]), ([0, 1, 1, 0], [1, 2])])
def test_several_labels(tmp_path, label, labels):
    actual = import_source(write_records(tmp_path, {"image": JPEG, "label": label}), strict=True)
    assert (actual.labels, actual.get_field("labels")) == (labels[:1], [labels])


def test_extra_field_types_are_inferred_from_all_records(tmp_path):
    first = {"image": JPEG, "label": 0.5, "tags": [1], "note": "é", "raw": b"ok"}
    actual = import_source(
        write_records(tmp_path, first, {"image": JPEG, "label": 1.5, "tags": [2, 3], "raw": b"\0\xff"})
    )
    assert (actual.get_field("source_label"), actual.get_field("tags")) == ([0.5, 1.5], [[1], [2, 3]])
    assert (actual.get_field("note"), [row.tobytes() for row in actual.batch["raw"]]) == (
        ["é", None],
        [b"ok", b"\0\xff"],
    )
    assert "frames2" in get_import_error(
        write_records(tmp_path, {"image": JPEG, "frames2": [b"\0", b"\1"]}), strict=True
    )


def test_object_detection_api_keys(tmp_path):
    mask = np.zeros((20, 40), np.uint8)
    mask[1:3, 0] = 1
    extra_features = {
        "difficult": [1],
        "is_crowd": [0],
        "view": ["Left"],
        "mask": [encode_mask(mask)],
        "class/label": [1],
    }
    extra_features |= {"keypoint/x": [0.5, 0.25], "keypoint/y": [0.5, 1.0], "keypoint/visibility": [2, 1]}
    example = (
        DETECTION
        | {"image/source_id": "42"}
        | {f"image/object/{key}": extra_features[key] for key in extra_features}
    )
    actual = import_source(write_records(tmp_path, example), strict=True)
    assert {key: actual.get_field(key)[0] for key in actual.info.extras} == {
        "source_id": 42,
        "difficult": [True],
        "crowd": [False],
        "image/object/view": ["Left"],
        "rle": [{"size": [20, 40], "counts": [1, 2, 797]}],
        "keypoints": [[[20, 10, 2], [10, 20, 1]]],
    }


def test_a_png_tagged_jpeg_and_a_label_map(tmp_path):
    example = DETECTION | {
        "image/encoded": make_image_bytes(codec="PNG"),
        "image/format": "jpeg",
        "image/object/class/label": [2],
    }
    write_files(tmp_path, {"map.pbtxt": "item { id: 1 name: 'cat' }\nitem {\n name: \"dog\"\n id: 2\n}"})
    actual = import_source(write_records(tmp_path, example))
    assert actual.boxes == {"a.jpg": [("dog", *BOX)]}
    assert np.array_equal(actual.decoded_images[0], make_random_pixels())


def test_shards_under_any_name_and_compression(tmp_path):
    shards = [
        frame_examples(*({"image": JPEG, "label": 3 * shard + n} for n in range(3))) for shard in range(3)
    ]
    write_files(
        tmp_path,
        {"train-0": shards[0], "train-1.dat": gzip.compress(shards[1]), "val-0.z": zlib.compress(shards[2])},
    )
    assert import_source(tmp_path).labels == list(range(9))
    assert (
        import_source(tmp_path / "train-*").labels
        == import_source(tmp_path, split="train").labels
        == list(range(6))
    )
    chosen = sorted(np.random.default_rng(0).permutation(9)[:5])
    assert import_source(tmp_path, samples=5).labels == chosen


@pytest.mark.parametrize(
    ("values", "extra_features", "options"),
    [
        (make_random_pixels().tobytes(), {"height": 20, "width": 40, "depth": 3}, {}),
        (make_random_pixels().tobytes(), {"height": 20, "width": 40}, {}),
        (make_random_pixels().astype(np.int64), {"shape": [20, 40, 3]}, {}),
        (make_random_pixels() / np.float32(255), {}, {"shape": (20, 40, 3)}),
        (make_random_pixels().transpose(2, 0, 1).tobytes(), {}, {"shape": (3, 20, 40)}),
        (
            make_random_pixels().astype(">f4").tobytes(),
            {"height": 20, "width": 40},
            {"dtype": "float32", "byte_order": "big"},
        ),
    ],
    ids=["bytes", "no depth", "int list", "float list", "planes", "float bytes"],
)
def test_raw_pixels(tmp_path, values, extra_features, options):
    source = write_records(tmp_path, {"image_raw": values} | extra_features)
    assert np.array_equal(import_source(source, **options).batch["image"], [make_random_pixels()])
    if options:
        assert "--shape" in get_import_error(source)


def test_grayscale_square_needs_no_shape_unless_its_bytes_are_floats(tmp_path):
    digit = make_random_pixels(28, 28, channels=1)
    assert np.array_equal(
        import_source(write_records(tmp_path, {"image": digit.tobytes()})).decoded_images[0], digit
    )
    assert "--dtype" in get_import_error(
        write_records(tmp_path, {"image": (digit / np.float32(255)).tobytes()})
    )


def test_clips(tmp_path):
    actual = import_source(
        write_records(tmp_path, {"frames": [JPEG], "numframes": 1}, {"frames": [JPEG] * 3, "numframes": 3})
    )
    assert (actual.batch["image"].lengths.tolist(), actual.batch["size"].tolist()) == (
        [1, 3],
        [[20, 40, 3]] * 2,
    )


def test_ambiguity_error_names_the_flag(tmp_path):
    source = write_records(tmp_path, {"left": JPEG, "right": make_image_bytes(8, 8), "box": [10.0, 5, 20, 5]})
    assert "--image-key" in get_import_error(source)
    assert "--box-format" in get_import_error(source, image_key="left")
    assert import_source(source, image_key="left", box_format="xywh").boxes == {"data:0": [(0, *BOX)]}
    source = write_records(tmp_path, {"image": JPEG, "coarse_label": 1, "fine_label": 9})
    assert "--label-key" in get_import_error(source)
    assert import_source(source, label_key="fine_label").labels == [9]


def test_imageless_and_corrupt_records_raise_clear_errors(tmp_path):
    assert "no images among its keys (mass)" in get_import_error(write_records(tmp_path, {"mass": 4.5}))
    assert "not Examples" in get_import_error(write_files(tmp_path, {"data": frame_payload(b"\xff\xff")}))
    complete_data = frame_examples(*[{"image": JPEG}] * 12)
    assert "record 11" in get_import_error(write_files(tmp_path, {"data": complete_data[:-9]})).lower()
    assert "record 11" in get_import_error(
        write_files(tmp_path, {"data": complete_data[:-9] + b"!" + complete_data[-8:]})
    )


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
def test_a_file_of_no_records_is_described_as_that(tmp_path, compression, capsys):
    TFRecordWriter(path := tmp_path / "none.tfrecord", compression).close()
    assert "is a TFRecord file of no records" in get_import_error(path)
    app(["inspect", str(path), "--json"], standalone_mode=False)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["layout"], summary["samples"], summary["records"]["records"]) == ("tfrecord", 0, 0)
    app(["inspect", str(path)], standalone_mode=False)
    assert "0 records" in capsys.readouterr().out
    assert "is empty" in get_import_error(path.rename(tmp_path / "none.bin"))


def test_missing_shards_are_counted(tmp_path):
    shard = frame_examples({"image": JPEG})
    write_files(tmp_path, {"train-0-of-4.rec": shard, "train-1-of-4.rec": b"", "val-0-of-1.rec": shard})
    assert import_source(tmp_path).info.warnings == [
        "Shards that are missing or empty: 3 (train-*-of-4.rec). Copy or download them again."
    ]
    assert import_source(tmp_path / "train-0-of-4.rec").info.warnings == []


def test_a_renamed_key_replaces_no_other(tmp_path):
    actual = import_source(write_records(tmp_path, {"image": JPEG, "label": 0.5, "source_label": 2.5}))
    assert (actual.get_field("source_label_"), actual.get_field("source_label")) == ([0.5], [2.5])
