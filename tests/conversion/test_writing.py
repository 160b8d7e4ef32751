"""`formatbench.write` stores any iterable of dicts."""

import io

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench import InputError

PIXELS = np.arange(8 * 12 * 3, dtype=np.uint8).reshape(8, 12, 3)
BOX = {"boxes": [[0, 0, 4, 4]]}


def encode_png(pixels=PIXELS):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def to_builtins(value):
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    return [to_builtins(item) for item in value] if isinstance(value, list | np.ndarray) else value


def generate_annotated_samples():
    yield {
        "image": encode_png(),
        "name": "first",
        "label": "dog",
        "boxes": [[0, 0, 4, 4], [6, 2, 12, 8]],
        "classes": ["wheel", "door"],
        "mask": np.eye(8, 12, dtype=np.int64) * 300,
        "keypoints": [[[1, 1, 2], [3, 1, 2]], [[7, 3, 1], [0, 0, 0]]],
        "polygons": [[[0, 0, 4, 0, 4, 4]], []],
        "crowd": np.array([0, 1]),
        "track": [41, 2**40],
        "split": "train",
        "price in €": 3,
        "embedding": np.ones(4, np.float32),
        "meta": {"camera": ["a", None]},
    }
    yield {"image": encode_png(), "label": "cat", "split": "val", "price in €": 2.5, "audio": b"\0\xff"}


@pytest.mark.parametrize("format", ["raw", "tfrecord", "hdf5:form=pixels"])
def test_every_key_round_trips(tmp_path, format):
    names = ["left_ear", "right_ear"]
    formatbench.write(
        tmp_path / "s", generate_annotated_samples(), format, keypoint_names=names, per_box=["track"]
    )
    samples = formatbench.open(tmp_path / "s", "pixels")
    first, second = map(to_builtins, samples)
    assert (samples.schema.label_names, samples.schema.class_names) == (("cat", "dog"), ("door", "wheel"))
    assert samples.schema["keypoints"].meaning.flips == ((1, 0),)
    input_sample = to_builtins(next(generate_annotated_samples()))
    changed = {
        "image": PIXELS.tolist(),
        "label": 1,
        "classes": [1, 0],
        "polygons": [[[[0, 0], [4, 0], [4, 4]]], []],
    }
    assert first == input_sample | changed | {"id": 0, "size": [8, 12, 3], "audio": None}
    assert [second[key] for key in ("price in €", "audio", "mask", "embedding")] == [
        2.5,
        b"\0\xff",
        None,
        None,
    ]
    assert len(formatbench.open(tmp_path / "s", split="val")) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_a_store_that_is_written_again_is_the_same(tmp_path):
    first = formatbench.write(tmp_path / "a", generate_annotated_samples(), per_box=["track"])
    second = formatbench.write(tmp_path / "b", first, "npy")
    assert list(map(to_builtins, first)) == list(map(to_builtins, second))
    assert first.schema.extras == second.schema.extras


def test_images_may_be_paths_pillow_images_or_arrays(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png())
    (sample,) = formatbench.write(tmp_path / "paths", [{"image": tmp_path / "a.png"}])
    assert (sample["name"], sample["image"]) == ("a.png", encode_png())
    palette = Image.fromarray(PIXELS).quantize(8)
    images = [Image.fromarray(PIXELS), PIXELS, PIXELS.transpose(2, 0, 1), palette]
    actual = list(
        formatbench.write(tmp_path / "arrays", ({"image": image, "mask": palette} for image in images))
    )
    assert [np.array_equal(sample["image"], PIXELS) for sample in actual[:3]] == [True] * 3
    assert np.array_equal(actual[3]["image"], palette.convert("RGB"))
    assert np.array_equal(actual[3]["mask"], palette)


def test_a_pycocotools_rle_is_accepted(tmp_path):
    sample = BOX | {"image": PIXELS, "rle": [{"size": [8, 12], "counts": b"P3"}]}
    assert formatbench.write(tmp_path / "s", [sample])[0]["rle"] == [{"size": [8, 12], "counts": "P3"}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": None}, "Sample 1: it must be a dict with an 'image'"),
        ({"image": b"not an image"}, "not an image in a known codec"),
        ({"image": PIXELS}, "Sample 1 has another kind of image"),
        ({"id": 77}, "'id' conflicts with the reserved key"),
        ({"size": "XL"}, "'size' conflicts with the reserved key"),
        ({"size": [1.5, 2, 3]}, "'size' conflicts with the reserved key"),
        ({"size": [30, 20, 15]}, "'size' conflicts with the reserved key"),
        ({"size": [8, 12, 3], "id": "abc"}, "'id' conflicts with the reserved key"),
        ({"original_size": [640, 480]}, "'original_size' conflicts with the reserved key"),
        ({"labels": "cat"}, "'labels' is 'cat', and must be a list"),
        ({"area": 5}, "'area' is 5, and must be a list"),
        (BOX | {"keypoints": [[[1, 2], [3, 4], [5, 6]]]}, "each point must be x, y and visibility"),
        (BOX | {"polygons": [[[1, 1], [4, 1], [4, 4]]]}, "a list of outlines for each box"),
        (BOX | {"polygons": np.array([[0, 0, 0, 1, 0, 4]])}, "a list of outlines for each box"),
        (BOX | {"rle": ["P3"]}, "a dict of 'size' and 'counts'"),
        (BOX | {"rle": [{"size": [8, 12], "counts": [3, 4]}]}, "do not add up to its size of 12×8"),
        ({"mask": np.zeros((3, 3), np.uint8)}, "is 3×3, not 12×8"),
        ({"boxes": [1, 2, 3]}, "each must be xmin, ymin, xmax, ymax"),
        ({"boxes": [[0, 0, 1, 1]], "classes": [1, 2]}, "1 boxes but 2 classes"),
        ({"boxes": [[0, 0, 1, 1]] * 2, "keypoints": [[1, 1, 2] * 2, [1, 1, 2]]}, "3 numbers, where 2 × 3"),
        ({"crowd": [True]}, "'crowd' has 1 values for 0 boxes"),
        ({"label": [1, 2]}, "For several labels, use 'labels'"),
        ({"label": "cat"}, "as names and some as numbers"),
        ({"thing": {1, 2}}, "'thing' of 00000001"),
    ],
)
def test_an_invalid_sample_is_named_and_nothing_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message) as caught:
        formatbench.write(
            tmp_path / "s", [{"image": encode_png(), "label": 0}, {"image": encode_png()} | changes]
        )
    assert "--" not in str(caught.value)
    assert not list(tmp_path.iterdir())
