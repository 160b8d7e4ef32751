"""The standard recipes and library pipelines, compared with the libraries that define them."""

import io

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench import InputError, Loader
from formatbench.core import extra_fields
from formatbench.core.batch import Batch
from formatbench.core.sample import Sample
from formatbench.images import codec
from formatbench.images.fit import Geometry
from loader_stores import create_store

SIZES = (75, 101), (130, 67), (90, 90), (64, 193)
FIELD_SPECS = {name: extra_fields.STANDARD_FIELDS[name] for name in ("mask", "polygons", "crowd")}


@pytest.fixture(scope="module")
def photos():
    coarse = np.random.default_rng(0).integers(40, 216, (len(SIZES), 20, 20, 3), np.uint8)
    images = [Image.fromarray(pixels).resize(size[::-1]) for pixels, size in zip(coarse, SIZES, strict=True)]
    return [codec.encode_jpeg(np.asarray(image)) for image in images]


@pytest.fixture(scope="module")
def photo_store(tmp_path_factory, photos):
    samples = [Sample(str(n), data, (*SIZES[n], 3), n) for n, data in enumerate(photos)]
    return create_store(tmp_path_factory.mktemp("photos") / "store", samples)


@pytest.fixture(scope="module")
def object_store(tmp_path_factory):
    """Each image has an object of class 3 in a corner, and a white one of class 5 in its middle."""
    samples = []
    for height, width in SIZES:
        x0, y0, x1, y1 = box = width // 3, height // 3, width // 2, height // 2
        mask = np.zeros((height, width), np.uint8)
        mask[y0:y1, x0:x1] = 1
        extras = {"mask": mask, "crowd": [False, True], "polygons": [[], [[x0, y0, x1, y0, x1, y1]]]}
        pixels = np.dstack([mask * 255] * 3)
        samples.append(Sample(str(height), pixels, pixels.shape, 0, [(0, 0, 1, 1), box], [3, 5], extras))
    return create_store(tmp_path_factory.mktemp("objects") / "store", samples, extras=FIELD_SPECS)


def load_batch(store, **keywords):
    (batch,) = Loader(store, workers=0, **keywords)
    return batch


def apply_to_photos(transform, photos):
    return np.stack([transform(Image.open(io.BytesIO(data))) for data in photos])


@pytest.mark.needs("timm")
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("height", "width", "crop_pct"), [(32, 32, 0.875), (45, 45, 1), (40, 27, 0.95)])
def test_crop_pct_matches_timm(photo_store, photos, interpolation, height, width, crop_pct):
    import timm

    recipe = {"crop_pct": crop_pct, "interpolation": interpolation}
    transform = timm.data.create_transform((3, height, width), normalize=False, **recipe)
    batch = load_batch(photo_store, size=(width, height), fit="center-crop", dtype="uint8", **recipe)
    errors = np.abs(batch["image"].astype(int) - apply_to_photos(transform, photos))
    assert (errors.max() <= 2, errors.mean() < 0.4) == (True, True)


@pytest.mark.needs("torchvision")
@pytest.mark.parametrize(
    ("width", "scale", "ratio"), [(500, (0.08, 1), (3 / 4, 4 / 3)), (900, (0.5, 0.9), (0.5, 1.5))]
)
def test_random_resized_crops_have_the_distribution_of_torchvision(width, scale, ratio):
    import torch
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    image, count = torch.empty(1, 375, width), 2000
    expected = np.array([RandomResizedCrop.get_params(image, scale, ratio) for _ in range(count)])
    batch = Batch({"id": np.arange(count), "size": np.tile([375, width, 3], (count, 1))})
    geometry = Geometry((8, 8), "random-resized-crop", scale=scale, ratio=ratio)
    x0, y0, x1, y1 = geometry.compute_placement(batch).window.T
    actual = np.column_stack([y0, x0, y1 - y0, x1 - x0])
    # The standard errors are up to 3 pixels.
    for statistic in np.mean, np.std, np.median:
        assert statistic(actual, axis=0) == pytest.approx(statistic(expected, axis=0), abs=8)


def test_without_a_fit_the_transform_gets_the_whole_flipped_image(object_store):
    def crop_corner(sample):
        x0, y0, x1, y1 = sample["boxes"][1].astype(int)
        assert sample["image"][y0:y1, x0:x1].all()
        assert sample["image"].shape[:2] == sample["mask"].shape == SIZES[sample["id"]]
        return sample | {"image": sample["image"][:9, :7], "mask": sample["mask"][:9, :7]}

    batch = load_batch(object_store, fit=None, flip=True, transform=crop_corner)
    assert (batch["image"].shape, batch["mask"].shape) == ((4, 3, 9, 7), (4, 9, 7))
    assert {boxes[0, 0] == 0 for boxes in batch["boxes"]} == {True, False}
    with pytest.raises(InputError, match="resized the images but not 'mask'"):
        load_batch(
            object_store, fit=None, transform=lambda sample: sample | {"image": sample["image"][:9, :7]}
        )


def test_floats_from_a_transform_are_not_normalized(photo_store):
    def scale_image(sample):
        return sample | {"image": sample["image"] / 255}

    images = load_batch(photo_store, transform=scale_image)["image"]
    assert images.dtype == np.float32
    assert images == pytest.approx(load_batch(photo_store, dtype="uint8")["image"] / 255)
    for keywords in {"dtype": "uint8"}, {"mean": 0.5, "std": 0.2}:
        with pytest.raises(InputError, match="transform returned floats"):
            load_batch(photo_store, transform=scale_image, **keywords)


@pytest.mark.needs("timm")
def test_a_library_pipeline_gives_what_it_gives_on_the_file(photo_store, photos):
    import timm
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    to_floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
    for transform in (
        timm.data.create_transform(32),
        v1.Compose([v1.CenterCrop(3), v1.ToTensor()]),
        v1.Compose([v1.Resize((9, 7)), v1.Grayscale(), v1.ToTensor()]),
        v2.Compose([v2.CenterCrop(30), v2.ToImage(), *to_floats]),
    ):
        expected = apply_to_photos(transform, photos)
        assert np.array_equal(load_batch(photo_store, transform=transform)["image"], expected)
    for_tensors = v2.Compose([v2.CenterCrop(30), *to_floats])
    assert np.array_equal(load_batch(photo_store, transform=for_tensors)["image"], expected)
    assert load_batch(photo_store, size=12, transform=v1.ColorJitter(0.5))["image"].shape == (4, 3, 12, 12)


def assert_only_middle_object_remains(batch):
    assert [(list(batch["classes"][row]), list(batch["crowd"][row])) for row in range(4)] == [([5], [1])] * 4
    assert "polygons" not in batch
    for image, mask, (box,) in zip(batch["image"], batch["mask"], batch["boxes"], strict=True):
        rows, columns = np.nonzero(mask)
        assert np.array_equal(image[0] > 0, mask > 0)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.01)


@pytest.mark.needs("torchvision")
def test_torchvision_v2_transforms_annotations_and_v1_removes_them(object_store):
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    transform = v2.Compose([v2.CenterCrop(58), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])
    assert_only_middle_object_remains(load_batch(object_store, transform=transform, dtype="uint8"))
    batch = load_batch(object_store, transform=v1.CenterCrop(58))
    assert list(batch) == ["image", "id", "name", "size", "label", "original_size"]


@pytest.mark.needs("albumentations")
def test_albumentations_transforms_annotations_and_is_seeded(object_store, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    steps = [albumentations.CenterCrop(58, 58), albumentations.D4()]
    transform = albumentations.Compose(steps, albumentations.BboxParams("pascal_voc", ["class_labels"]))
    batches = [load_batch(object_store, transform=transform, dtype="uint8", seed=seed) for seed in (0, 0, 1)]
    assert_only_middle_object_remains(batches[0])
    assert [np.array_equal(batches[0]["image"], batch["image"]) for batch in batches] == [True, True, False]


@pytest.mark.needs("torchvision")
def test_a_library_pipeline_removes_maps_and_keeps_vectors(tmp_path):
    from torchvision.transforms import v2

    sample = {"image": np.zeros((6, 8, 3), np.uint8), "depth": np.ones((6, 8)), "embedding": np.ones(5)}
    formatbench.write(tmp_path / "store", [sample], "raw")
    batch = load_batch(tmp_path / "store", transform=v2.RandomHorizontalFlip())
    assert batch.keys() & sample.keys() == {"image", "embedding"}
