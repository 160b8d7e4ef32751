"""Spatial fields stay aligned with their image, or the operation is refused."""

import io

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench import InputError, Loader
from formatbench.images import masks
from formatbench.images.geometry import Placement
from source_files import import_source

MASK = np.zeros((12, 16), np.uint8)
MASK[:8, :6] = 1
IMAGE = np.dstack([MASK * 255] * 3)
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
pytestmark = pytest.mark.filterwarnings("ignore:(Images|Boxes)")


def encode_image(pixels, orientation=1, format="PNG", **options):
    if orientation > 1:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_store(directory, samples, format="raw", **options):
    formatbench.write(directory, [{"image": IMAGE} | sample for sample in samples], format, **options).close()
    return directory


def load_batch(store, **keywords):
    return next(iter(Loader(store, workers=0, dtype="uint8", **keywords)))


def decode_map(value):
    return np.asarray(Image.open(io.BytesIO(value)) if isinstance(value, bytes) else value).squeeze()


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(MASK * 7, 255), (MASK * 255, 254), (MASK + 254, 65535), (MASK.astype(np.uint16) * 300, 65535)],
)
def test_padding_and_missing_masks_have_the_ignore_index(tmp_path, mask, expected):
    store = write_store(tmp_path / "store", [{"mask": mask}, {}])
    formatbench.convert(store, tmp_path / "padded", "raw:exact=16x16,fit=letterbox").close()
    for directory in store, tmp_path / "padded":
        assert Loader(directory).ignore_index == expected
        padded, missing = load_batch(directory, size=16, fit="letterbox")["mask"]
        assert np.array_equal(padded, np.pad(mask.astype(int), ((2, 2), (0, 0)), constant_values=expected))
        assert (missing == expected).all()


def test_a_store_without_a_fill_value_has_a_negative_ignore_index(tmp_path, monkeypatch):
    monkeypatch.setattr(
        masks.MaskSurvey, "infer_specs", lambda *_: {"mask": masks.FieldSpec("mask", dtype="uint8")}
    )
    store = write_store(tmp_path / "store", [{"mask": MASK * 255}, {}])
    padded, missing = load_batch(store, size=16, fit="letterbox")["mask"]
    assert (np.unique(padded).tolist(), np.unique(missing).tolist()) == ([-100, 0, 255], [-100])
    assert Loader(store).ignore_index == -100
    with pytest.raises(InputError, match="padding value for 'mask'"):
        formatbench.convert(store, tmp_path / "padded", "raw:exact=16x16,fit=letterbox")


@pytest.mark.parametrize("kind", ["array", "optional", "png", "ragged"])
def test_depth_maps_follow_their_image(tmp_path, kind):
    depth = encode_image(MASK.astype(np.uint16) * 900) if kind == "png" else MASK * np.float32(9.5)
    samples = [{"depth": depth}] * 7 + [{}] * (kind == "optional")
    if kind == "ragged":
        samples.append({"image": IMAGE.repeat(2, 0).repeat(2, 1), "depth": depth.repeat(2, 0).repeat(2, 1)})
    store = write_store(tmp_path / "store", samples)
    batch = load_batch(store, size=(4, 6), fit="center-crop", flip=True)
    pairs = list(zip(batch["image"][:, 0], batch["depth"], strict=True))
    assert len({image.tobytes() for image, _ in pairs[:7]}) == 2
    for format in "hdf5:exact=8x6", "parquet:short=6":
        with formatbench.convert(store, tmp_path / format[:4], format) as converted:
            pairs.append((converted[0]["image"][..., 0], converted[0]["depth"]))
    for image, value in pairs:
        assert value is None or np.array_equal(image > 127, decode_map(value) > 0)
    assert sum(value is None for _, value in pairs) == (kind == "optional")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("motion", np.ones((12, 16, 2), np.float32)),
        ("depth", np.ones((6, 8), np.float32)),
        ("target", encode_image(IMAGE)),
        ("landmarks", [[1.0, 2.0], [3.0, 4.0]]),
        ("faces", [{"bbox": [1, 2, 3, 4]}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_spatial_fields_are_refused(tmp_path, key, value):
    store = write_store(tmp_path / "store", [{key: value}])
    assert key in load_batch(store)
    assert key not in load_batch(store, size=8, fit="center-crop", fields=[])
    with pytest.raises(InputError, match=f"field '{key}'"):
        load_batch(store, size=8, fit="center-crop")
    with pytest.raises(InputError, match=f"field '{key}'"):
        formatbench.convert(store, tmp_path / "cropped", "raw:exact=8x8,fit=center-crop")


def test_voc_parts_follow_their_image(tmp_path):
    def make_part(*corners):
        return {"name": "hand", "bndbox": dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))}

    sample = {"boxes": [[0, 0, 16, 12]], "part": [[make_part(2, 2, 6, 4), make_part(0, 0, 2, 2)]]}
    store = write_store(tmp_path / "store", [sample] * 8, per_box=["part"])
    batch = load_batch(store, size=(4, 6), fit="center-crop", flip=True)
    for image, (parts,) in zip(batch["image"], batch["part"], strict=True):
        expected = make_part(0, 1, 1, 2) if image[0, 0, 0] > 127 else make_part(3, 1, 4, 2)
        assert parts == [expected, {"name": "hand", "bndbox": None}]


@pytest.mark.parametrize("names", [(), ("eye1", "eye2")])
def test_a_flip_requires_keypoint_pairs(tmp_path, names):
    sample = {"boxes": [[0, 0, 8, 8]], "keypoints": [[[1, 1, 2], [5, 1, 2]]]}
    store = write_store(tmp_path / "store", [sample], keypoint_names=names)
    assert "keypoints" not in load_batch(store, flip=True, fields=[])
    with pytest.raises(InputError, match="keypoints of 'keypoints'"):
        Loader(store, flip=True)


def test_empty_boxes_and_unflagged_crowd_boxes_are_dropped(tmp_path):
    boxes = [[3, 1, 3, 4], [1, 1, 5, 5], [2, 2, 9, 9], [4, 6, 8, 5]]
    polygons = [[[index, 0, 5, 0, 5, 5]] for index in range(4)]
    sample = {"boxes": boxes, "classes": [0, 1, 2, 3], "crowd": [0, 1, 0, 0], "polygons": polygons}
    store = write_store(tmp_path / "store", [sample])
    batch = load_batch(store)
    assert [batch[key][0].tolist() for key in ("boxes", "classes", "crowd")] == [boxes[1:3], [1, 2], [1, 0]]
    assert [outlines[0][0, 0] for outlines in batch["polygons"][0]] == [1, 2]
    assert load_batch(store, fields=[])["classes"][0].tolist() == [2]
    assert load_batch(store, as_tuple=("boxes", "classes"))[1][0].tolist() == [2]
    assert load_batch(store, as_tuple=("boxes", "crowd"))[1][0].tolist() == [1, 0]
    with formatbench.convert(store, tmp_path / "bare", "raw", fields="none") as samples:
        assert list(samples.schema.extras) == ["crowd"]


SIDEWAYS, UPSIDE_DOWN = encode_image(np.rot90(IMAGE), 6), encode_image(np.rot90(IMAGE, 2), 3)


@pytest.mark.parametrize(
    ("sample", "turn_count"),
    [
        ({"image": SIDEWAYS}, 0),
        ({"image": encode_image(np.rot90(IMAGE), format="JPEG", xmp=XMP.encode())}, 0),
        ({"image": SIDEWAYS, "mask": MASK}, 0),
        ({"image": SIDEWAYS, "mask": encode_image(np.rot90(MASK), 6)}, 0),
        ({"image": SIDEWAYS, "mask": np.rot90(MASK)}, 1),
        ({"image": SIDEWAYS, "boxes": [[0, 0, 4, 16]]}, 1),
        ({"image": SIDEWAYS, "boxes": [[0, 0, 4, 4]]}, 0),
        ({"image": UPSIDE_DOWN, "mask": np.rot90(MASK, 2)}, 0),
        ({"image": UPSIDE_DOWN, "mask": encode_image(np.rot90(MASK, 2), 3)}, 0),
        ({"image": encode_image(IMAGE), "mask": encode_image(np.rot90(MASK), 6)}, 0),
    ],
)
def test_images_and_masks_are_upright_unless_an_annotation_disagrees(tmp_path, sample, turn_count):
    with formatbench.open(write_store(tmp_path / "store", [sample]), deliver="pixels") as samples:
        actual, expected = samples[0], np.rot90(MASK, turn_count)
    assert np.array_equal(actual["image"][..., 0] > 127, expected)
    assert "mask" not in sample or np.array_equal(actual["mask"], expected)


def test_a_mask_column_with_leading_nulls_is_a_mask(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"image": [encode_image(IMAGE)] * 21, "segmentation": [None] * 20 + [encode_image(MASK)]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    with formatbench.convert(
        tmp_path / "data.parquet", tmp_path / "store", "raw:short=6,form=pixels"
    ) as samples:
        assert samples[0]["mask"] is None
        assert np.array_equal(samples[20]["mask"], MASK[1::2, 1::2])


def test_image_and_split_columns_with_leading_nulls_are_recognized(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"image": [None] * 20 + [encode_image(IMAGE)], "split": [None] * 20 + ["val"]}
    pq.write_table(pa.table(columns | {"mask": [encode_image(MASK)] * 21}), tmp_path / "data.parquet")
    source = import_source(tmp_path)
    assert source.info.splits == {"val": 1}
    assert np.array_equal(source.decoded_images, [IMAGE])


def test_resampled_rle_equals_the_rle_of_the_resampled_mask():
    random = np.random.default_rng(0)
    for _ in range(300):
        source, inner, padding = random.integers(1, 14, (3, 2))
        mask = random.random(source) < random.choice([0, 0.1, 0.5, 0.9, 1])
        window = (np.sort(random.random((2, 2)), axis=0) * source[::-1]).reshape(-1)
        padding = padding * random.integers(2)
        target = [*padding[::-1] // 2, *(padding // 2 + inner)[::-1]]
        placement = Placement.from_sizes(
            source[np.newaxis], inner + padding, window, target, random.integers(2)
        )
        expected = masks.encode_rle(placement.resample_mask(0, mask))
        assert masks.resample_rle(masks.encode_rle(mask), placement, 0) == expected
