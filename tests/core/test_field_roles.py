"""Extra fields are converted to columns, transformed by a placement, and converted back to values."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from formatbench.collation.batch_builder import build_batch
from formatbench.collation.python_values import collate_field, iter_sample_dicts
from formatbench.core import extra_fields
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import Sample
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import InputError
from formatbench.images import codec, masks
from formatbench.images.annotations import transform_annotations
from formatbench.images.geometry import Placement

FIELD_SPECS = {
    **{
        name: extra_fields.STANDARD_FIELDS[name]
        for name in ("split", "mask", "polygons", "rle", "crowd", "area", "captions")
    },
    "mask": extra_fields.get_standard_spec("mask", fill=255),
    "keypoints": extra_fields.create_keypoint_spec(3, ["nose", "left_eye", "right_eye"]),
    "pose": FieldSpec("text", "box"),
    "Price (€)": FieldSpec("number", "optional", "float64"),
}


def make_box_mask(box, value=1):
    mask = np.zeros((20, 40), np.uint8)
    mask[box[1] : box[3], box[0] : box[2]] = value
    return mask


def make_annotated_batch(form="encoded", declared=FIELD_SPECS, **changes):
    """Return a batch and its builder: a 40×20 sample with two objects, then one without annotations."""
    boxes, pixels = [(2, 2, 10, 10), (20, 4, 36, 16)], np.zeros((20, 40, 3), np.uint8)
    image = codec.encode_jpeg(pixels) if form == "encoded" else pixels
    extras = {
        "split": "train,trainval",
        "mask": make_box_mask(boxes[0], 7) + make_box_mask(boxes[1], 200),
        "polygons": [[[2, 2, 10, 2, 10, 10]], [[20, 4, 36, 4, 36, 16, 20, 16], [21, 5, 22, 5, 22, 6]]],
        "rle": [None, masks.encode_rle(make_box_mask(boxes[1]) > 0)],
        "crowd": [False, True],
        "area": [32, 192],
        "captions": ["two things", "zwei Dinge ☃"],
        "keypoints": [[3, 3, 2, 0, 0, 0, 5, 5, 1], [24, 8, 2, 26, 6, 2, 34, 6, 1]],
        "pose": ["Left", "Frontal"],
        "Price (€)": 2.5,
    }
    samples = [
        Sample("a.jpg", image, (20, 40, 3), 0, boxes, [0, 1], extras | changes),
        Sample("b.jpg", image, (20, 40, 3)),
    ]
    batch, builder = build_batch(samples, extras=declared), SchemaBuilder(form, declared)
    builder.add(batch)
    return batch, builder


def transform_first_sample(form="encoded", **placement):
    batch, builder = make_annotated_batch(form)
    schema = builder.build_schema()
    transformed = transform_annotations(
        batch, schema, Placement.from_sizes(batch["size"], **placement), "pixels"
    )
    del transformed.columns["image"]
    return next(iter_sample_dicts(transformed, schema, "pixels"))


def test_values_round_trip_and_missing_ones_are_empty():
    batch, builder = make_annotated_batch("pixels")
    full, empty = iter_sample_dicts(batch, builder.build_schema(), "pixels")
    assert full["captions"] == ["two things", "zwei Dinge ☃"]
    assert (full["Price (€)"], full["pose"], full["crowd"].tolist()) == (2.5, ["Left", "Frontal"], [0, 1])
    assert [len(outlines) for outlines in full["polygons"]] == [1, 2]
    assert [empty[key] for key in ("mask", "Price (€)", "split", "captions", "rle")] == [
        None,
        None,
        "",
        [],
        [],
    ]
    assert empty["keypoints"].shape == (0, 3, 3)
    stacked = collate_field(batch, builder.build_schema()["mask"])
    assert np.array_equal(stacked[0], full["mask"])
    assert (stacked[1] == 255).all()


def test_extra_fields_have_a_separate_fingerprint():
    without_extras, full, other = (
        make_annotated_batch(declared={})[1],
        make_annotated_batch()[1],
        make_annotated_batch(crowd=[True, True])[1],
    )
    assert without_extras.compute_fingerprint() == full.compute_fingerprint() == other.compute_fingerprint()
    assert without_extras.build_schema().extras_fingerprint is None
    assert full.build_schema().extras_fingerprint != other.build_schema().extras_fingerprint
    assert {name: rows.tolist() for name, rows in full.build_schema().splits.items()} == {
        "train": [0],
        "trainval": [0],
    }


@pytest.mark.parametrize("form", ["encoded", "pixels"])
def test_every_role_is_transformed_by_a_letterbox_and_a_flip(form):
    sample = transform_first_sample(form, size=(80, 80), target=(0, 20, 80, 60), flip=True)
    assert sample["size"].tolist() == [80, 80, 3]
    assert sample["boxes"].tolist() == [[60, 24, 76, 40], [8, 28, 40, 52]]
    expected = np.pad(np.zeros((40, 80), np.uint8), ((20, 20), (0, 0)), constant_values=255)
    expected[24:40, 60:76], expected[28:52, 8:40] = 7, 200
    assert np.array_equal(sample["mask"], expected)
    assert np.array_equal(masks.decode_rle(sample["rle"][1]), expected == 200)
    assert sample["polygons"][0][0].tolist() == [[76, 24], [60, 24], [60, 40]]
    assert sample["keypoints"][0].tolist() == [[74, 26, 2], [70, 30, 1], [0, 0, 0]]
    assert sample["area"].tolist() == [128, 768]


def test_a_crop_removes_a_box_from_every_field_and_clips_the_rest():
    sample = transform_first_sample(size=(20, 16), window=(12, 0, 28, 20))
    assert sample["boxes"].tolist() == [[8, 4, 16, 16]]
    assert (sample["classes"].tolist(), sample["crowd"].tolist(), sample["pose"]) == ([1], [1], ["Frontal"])
    assert sample["area"].tolist() == [96]
    assert sample["keypoints"].tolist() == [[[12, 8, 2], [14, 6, 2], [0, 0, 0]]]
    [[square, triangle]] = sample["polygons"]
    assert square.tolist() == [[8, 4], [16, 4], [16, 16], [8, 16]]
    assert triangle.tolist() == [[9, 5], [10, 5], [10, 6]]
    assert np.array_equal(masks.decode_rle(sample["rle"][0]), sample["mask"] == 200)


def test_masks_are_resampled_as_pillow_does_by_nearest_neighbour():
    mask = np.random.default_rng(0).integers(0, 256, (21, 37), np.uint8)
    placement = Placement.from_sizes(np.array([mask.shape]), (16, 64))
    assert np.array_equal(
        placement.resample_mask(0, mask), Image.fromarray(mask).resize((64, 16), Image.NEAREST)
    )


def test_clipped_outlines_match_the_cropped_rasterization():
    star = [(20, 0), (25, 8), (39, 10), (25, 12), (20, 19), (15, 12), (1, 10), (15, 8)]
    batch, builder = make_annotated_batch(polygons=[[], [star]])
    transformed = transform_annotations(
        batch,
        builder.build_schema(),
        Placement.from_sizes(batch["size"], (200, 240), (18, 5, 30, 15)),
        "pixels",
    )
    actual, uncropped = Image.new("1", (240, 200)), Image.new("1", (800, 400))
    ImageDraw.Draw(actual).polygon(transformed["polygons"][0][:, :2].ravel().tolist(), 1)
    ImageDraw.Draw(uncropped).polygon([(x * 20, y * 20) for x, y in star], 1)
    assert (np.asarray(actual) != np.asarray(uncropped.crop((360, 100, 600, 300)))).mean() < 0.01


@pytest.mark.parametrize(("dtype", "max_value"), [("uint8", 255), ("uint16", 65535), ("int32", 1 << 23)])
def test_mask_values_round_trip(dtype, max_value):
    mask = np.array([[0, 1], [2, max_value]], dtype)
    survey = masks.MaskSurvey()
    survey.add_mask("mask", masks.encode_mask(mask))
    assert survey.infer_specs()["mask"].dtype == dtype
    assert np.array_equal(masks.decode_mask(masks.encode_mask(mask), dtype), mask)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": np.zeros((5, 6), np.uint8)}, "'mask' of a.jpg: the mask is 6×5, but the image is 40×20"),
        ({"mask": np.full((20, 40), 300)}, "not integers from 0 to 255"),
        ({"keypoints": [[0] * 9, [0] * 8]}, "one value has 8 numbers, where 3 × 3 are expected"),
        ({"crowd": [True]}, "it has 1 values for 2 boxes"),
        ({"crowd": [0, 2]}, "does not fit its type, bool"),
        ({"polygons": [[[1, 2, 3]], []]}, "an outline has 3 numbers"),
        ({"split": 3}, "3 is not the text"),
    ],
)
def test_an_invalid_value_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        make_annotated_batch(**changes)


@pytest.mark.parametrize(
    ("values", "field_spec"),
    [
        (["a", ""], FieldSpec("text")),
        (["a", None], FieldSpec("text", "optional")),
        ([1, 2], FieldSpec("number")),
        ([1, None], FieldSpec("number", "optional")),
        ([1, 2.5], FieldSpec("number", dtype="float64")),
        ([2**60 + 1, 2.5], FieldSpec("json")),
        ([2**70], FieldSpec("json")),
        ([[1, 2], [], [3]], FieldSpec("number", "list")),
        ([np.ones((2, 2), np.float32)], FieldSpec("number", dtype="float32", shape=(2, 2))),
        ([1, "a"], FieldSpec("json")),
        ([b"x", None], FieldSpec("blob")),
    ],
)
def test_the_simplest_lossless_spec_is_inferred(values, field_spec):
    assert extra_fields.infer_field_spec(values) == field_spec
