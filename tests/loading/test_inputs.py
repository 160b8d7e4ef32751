"""The content of a batch. Each fit is tested by drawing an object and checking that its box encloses it."""

import io

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench import InputError, Loader
from formatbench.core import extra_fields
from formatbench.core.batch import Batch
from formatbench.core.sample import Sample
from formatbench.images import codec, normalization
from formatbench.images.fit import FITS, PADDING_LEVEL, RANDOM_FITS, Geometry
from formatbench.storage.buffer_pool import BufferPool
from loader_stores import TENSOR, assert_epochs_equal, create_store, make_numbered_samples
from samples import KINDS, make_batch, write_test_store
from saved_runs import run_in_process as command
from source_files import write_files as write_files

FIELD_SPECS = {
    **{name: extra_fields.STANDARD_FIELDS[name] for name in ("mask", "polygons", "crowd", "caption")},
    "keypoints": extra_fields.create_keypoint_spec(2, ["left_eye", "right_eye"]),
}


def draw_sample(index, is_encoded):
    """Return a white rectangle on black, left of center, with every kind of annotation."""
    height, width = ((160, 320), (300, 180), (200, 200))[index % 3]
    x0, y0, x1, y1 = box = width // 4, height // 3, width * 6 // 10, height * 6 // 10
    mask = np.zeros((height, width), np.uint8)
    mask[y0:y1, x0:x1] = 7
    pixels = np.repeat((mask[..., np.newaxis] > 0) * np.uint8(255), 3, axis=2)
    extras = {
        "mask": mask,
        "polygons": [[[x0, y0, x1, y0, x1, y1, x0, y1]]],
        "crowd": [True],
        "caption": f"object {index}",
        "keypoints": [[(width * 0.45, height / 2, 1), (width * 0.55, height / 2, 2)]],
    }
    image = codec.encode_jpeg(pixels) if is_encoded else pixels
    return Sample(f"{index}.jpg", image, pixels.shape, 0, [box], [4], extras)


@pytest.fixture(scope="module")
def object_stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    return {
        form: create_store(
            root / form, [draw_sample(n, form == "encoded") for n in range(12)], extras=FIELD_SPECS
        )
        for form in ("encoded", "pixels")
    }


def compute_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("form", "scaled"), [("encoded", False), ("encoded", True), ("pixels", False)])
@pytest.mark.parametrize("size", [(48, 32), (330, 400)])
def test_the_object_stays_inside_its_box(object_stores, fit, flip, form, scaled, size):
    (batch,) = Loader(object_stores[form], size=size, fit=fit, flip=flip, dtype="uint8", scaled_decode=scaled)
    assert (batch["image"].shape, batch["mask"].shape) == ((12, 3, *size[::-1]), (12, *size[::-1]))
    assert batch["size"].tolist() == [[size[1], size[0], 3]] * 12
    tolerance = 1 if size[0] < 100 else 3
    visible_rows = [row for row in range(12) if (batch["image"][row] > 150).any()]
    assert [len(boxes) for boxes in batch["boxes"]] == [int(row in visible_rows) for row in range(12)]
    assert len(visible_rows) >= 10
    for row in visible_rows:
        (box,) = batch["boxes"][row]
        assert compute_bounding_box(batch["image"][row, 0] > 150) == pytest.approx(box, abs=tolerance)
        assert compute_bounding_box(batch["mask"][row] == 7) == pytest.approx(box, abs=tolerance)
        ((outline,),) = batch["polygons"][row]
        assert [*outline.min(axis=0), *outline.max(axis=0)] == pytest.approx(box, abs=1e-3)
        for x, y, visible in batch["keypoints"][row][0]:
            assert not visible or batch["image"][row, 0, int(y), int(x)] > 150
    if fit not in RANDOM_FITS:
        # The left eye is the one marked 1, until a flip makes it the right one.
        assert {points[0, 0, 2] for points in batch["keypoints"]} == ({1, 2} if flip else {1})


def test_each_fit_gives_its_documented_geometry(object_stores):
    def load_first_batch(fit):
        return next(iter(Loader(object_stores["pixels"], 1, size=(80, 80), fit=fit, dtype="uint8")))

    assert load_first_batch("stretch")["boxes"][0].tolist() == [[20, 26.5, 48, 48]]
    assert load_first_batch("center-crop")["boxes"][0].tolist() == [[0, 26.5, 56, 48]]
    letterbox = load_first_batch("letterbox")
    assert letterbox["boxes"][0].tolist() == [[20, 33.25, 48, 44]]
    assert letterbox["image"][0, 1, :, 0].tolist() == [PADDING_LEVEL] * 20 + [0] * 40 + [PADDING_LEVEL] * 20


def test_crops_and_flips_are_uniform_and_depend_on_id_seed_and_epoch():
    def compute_crops(ids, side=100, seed=0, epoch=0):
        batch = Batch({"id": ids, "size": np.full((len(ids), 3), side)})
        return Geometry((10, 10), "random-crop", flip=True, seed=seed).compute_placement(batch, epoch)

    all_crops = compute_crops(np.arange(4000))
    sides = all_crops.window[:, 2:] - all_crops.window[:, :2]
    assert sides[:, 0] == pytest.approx(sides[:, 1])
    assert np.quantile(sides.prod(axis=1), [0, 0.5, 1]) == pytest.approx([2500, 6250, 10000], rel=0.03)
    assert (all_crops.window.min() >= 0, all_crops.window.max() <= 100) == (True, True)
    assert all_crops.flip.mean() == pytest.approx(0.5, abs=0.03)
    subset_ids = np.array([77, 5])
    assert compute_crops(subset_ids, side=50).window * 2 == pytest.approx(all_crops.window[subset_ids])
    for changes in {"epoch": 1}, {"seed": 1}:
        assert (compute_crops(subset_ids, **changes).window != all_crops.window[subset_ids]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_store_statistics_match_the_tensor_from_open(tmp_path, kind):
    source_batch, schema = make_batch(kind, 7)
    write_test_store(tmp_path / "store", "raw", schema, [source_batch])
    (batch,) = Loader(tmp_path / "store", mean="store", std="store")
    assert list(batch) == ["image", "id", "name", "size", "label", "boxes", "classes", "original_size"]
    assert np.array_equal(batch["original_size"], source_batch["size"])
    one_level = 1.001 / min(schema.tensor.std)
    for row, sample in enumerate(formatbench.open(tmp_path / "store", deliver="tensor")):
        image = batch["image"][row]
        assert (image.dtype, image.flags.c_contiguous, image.flags.writeable) == (np.float32, True, True)
        assert np.moveaxis(image, -3, -1) == pytest.approx(sample.pop("image"), abs=one_level)
        np.testing.assert_equal({key: batch[key][row] for key in sample}, sample)


@pytest.mark.parametrize(
    "keywords", [{}, {"dtype": "uint8"}, {"mean": 0.3, "std": 0.2}, {"size": 6, "flip": True}]
)
def test_a_store_of_tensors_gives_what_its_pixels_would(tmp_path, keywords):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 8, 10, 3), np.uint8)
    samples = [Sample(str(n), image, image.shape) for n, image in enumerate(pixels)]
    stores = create_store(tmp_path / "a", samples, form="tensor"), create_store(tmp_path / "b", samples)
    assert_epochs_equal(*(Loader(store, **keywords) for store in stores))


@pytest.mark.parametrize(
    ("kind", "size", "is_identical"), [("JPEG", 20, False), ("JPEG", 90, True), ("PNG", 20, True)]
)
def test_scaled_decoding_is_close_and_only_for_jpeg_of_twice_the_size(tmp_path, kind, size, is_identical):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    Image.fromarray(coarse).resize((203, 171), Image.Resampling.BICUBIC).save(file := io.BytesIO(), kind)
    store = create_store(tmp_path / "store", [Sample("a", file.getvalue(), (171, 203, 3))])
    full, scaled = (
        next(iter(Loader(store, size=size, dtype="uint8", scaled_decode=is_scaled)))["image"]
        for is_scaled in (False, True)
    )
    error = np.abs(full.astype(int) - scaled).mean()
    assert error == 0 if is_identical else 0 < error < 6


def test_fields_selects_extra_fields(object_stores):
    def list_extra_keys(fields):
        return list(next(iter(Loader(object_stores["encoded"], fields=fields))))[7:-1]

    assert (list_extra_keys(None), list_extra_keys([]), list_extra_keys(["boxes", "crowd"])) == (
        list(FIELD_SPECS),
        [],
        ["crowd"],
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer >= 1, not 0"),
        ({"workers": 1.5}, "workers must be an integer >= 0"),
        ({"size": "224x224"}, "size must be a width and a height"),
        ({"size": (224, 0)}, "height must be an integer >= 1"),
        ({"fit": "crop"}, "Choose from: stretch, letterbox, center-crop, random-crop"),
        ({"fit": None}, "Give a transform, and no size"),
        ({"fit": None, "transform": dict, "size": 8}, "Give a transform, and no size"),
        ({"scale": (0.5, 1)}, "scale has no effect with fit='stretch'. It needs: random-resized-crop"),
        ({"fit": "random-resized-crop", "ratio": (2, 1)}, r"ratio must be a minimum .* not \(2, 1\)"),
        ({"fit": "random-resized-crop", "scale": 0.5}, "scale must be a minimum and a maximum"),
        ({"fit": "center-crop", "crop_pct": 87.5}, "crop_pct must be above 0 and at most 1"),
        ({"interpolation": "cubic"}, "Choose from: bilinear, bicubic, lanczos"),
        ({"dtype": "float16"}, "Choose from: float32, uint8"),
        ({"dtype": np.uint8, "mean": 0, "std": 1}, "no effect with dtype='uint8'"),
        ({"mean": 3}, "both mean and std"),
        ({"mean": (0.1, 0.2), "std": 1}, r"one for each channel \(here 3\)"),
        ({"mean": float("nan"), "std": 1}, "mean must be one number"),
        ({"mean": 1, "std": 0}, "std must be above 0"),
        ({"buffer": 10}, "needs shuffle=True"),
        ({"split": "val"}, "no split called 'val'. It records no splits"),
        ({"fields": ["mask"]}, "no field called 'mask'"),
        ({"transform": "file.py:fn"}, "transform must be a function"),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": 1}, "needs a world_size"),
        ({"rank": 0, "world_size": 4}, "3 samples are too few"),
    ],
)
def test_an_invalid_argument_is_rejected_on_construction(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        Loader(create_store(tmp_path / "store", make_numbered_samples(3)), **keywords)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 11), (3, 32, 32), (0, 4, 4)])
@pytest.mark.parametrize("normalized", [False, True])
def test_the_c_module_matches_numpy_exactly(monkeypatch, shape, normalized):
    native = pytest.importorskip("formatbench.core._native")
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    arguments = pixels, TENSOR if normalized else None, True, BufferPool().allocate_array
    compiled = normalization.normalize(*arguments)
    monkeypatch.setattr(normalization, "native", None)
    np.testing.assert_array_equal(compiled, normalization.normalize(*arguments), strict=True)
    with pytest.raises(ValueError, match="not the same whole RGB images"):
        native.split(bytes(12), bytearray(11), 4)


def test_the_original_size_of_a_resized_store_is_the_sources(tmp_path):
    write_files(tmp_path / "set", {"a.jpg": None})
    assert command("convert", "set", "store", "-f", "raw:short=10", cwd=tmp_path).returncode == 0
    (batch,) = Loader(tmp_path / "store", size=(6, 4), fields=[])
    assert (batch["size"].tolist(), batch["original_size"].tolist()) == ([[4, 6, 3]], [[20, 40, 3]])
