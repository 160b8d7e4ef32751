import numpy as np
import pytest

import formatbench
from formatbench import InputError, Loader
from formatbench.images import codec

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 10, 3), np.uint8)


def write_store(directory, images=PIXELS, splits=(None,) * 4, format="raw"):
    samples = [{"image": image, "split": split} for image, split in zip(images, splits, strict=True)]
    formatbench.write(directory, samples, format).close()
    return directory


def load_images(store, **keywords):
    return next(iter(Loader(store, workers=0, **keywords)))["image"].transpose(0, 2, 3, 1)


@pytest.mark.parametrize("format", ["raw", "float32"])
def test_mean_and_std_apply_to_pixel_over_255(tmp_path, format):
    store = write_store(tmp_path / "store", format=format)
    assert np.array_equal(load_images(store), PIXELS * np.float32(1 / 255))
    assert load_images(store, mean=0.5, std=1) == pytest.approx(PIXELS / 255 - 0.5, abs=1e-6)
    standardized = load_images(store, mean="store", std="store")
    assert standardized == pytest.approx((PIXELS - PIXELS.mean((0, 1, 2))) / PIXELS.std((0, 1, 2)), abs=1e-4)
    loader = Loader(store, mean="store", std="store")
    assert np.array_equal(load_images(store, mean=loader.mean, std=loader.std), standardized)
    with pytest.raises(InputError, match=r"std applies to pixel / 255, so 255 is too large"):
        Loader(store, mean=0, std=255)
    with pytest.raises(InputError, match="both be 'store'"):
        Loader(store, mean="store")


@pytest.mark.parametrize("is_encoded", [False, True])
def test_statistics_come_from_the_training_split_and_are_inherited(tmp_path, is_encoded):
    images = [np.full((8, 8, 3), level, np.uint8) for level in (200, 10, 30, 250)]
    images = list(map(codec.encode_jpeg, images)) if is_encoded else images
    store = write_store(tmp_path / "store", images, ["val,trainval", "train,trainval", "train", "test"])
    with formatbench.convert(store, tmp_path / "val", "raw:short=4", split="val") as samples:
        assert (samples.schema.tensor.mean, samples.schema.tensor.std) == ((20,) * 3, (10,) * 3)
    assert load_images(tmp_path / "val", mean="store", std="store") == pytest.approx(18)


def test_statistics_of_a_held_out_split_are_refused(tmp_path):
    store = write_store(tmp_path / "store", splits=["val"] * 4)
    with pytest.raises(InputError, match="training split"):
        Loader(store, mean="store", std="store")
    with pytest.raises(InputError, match="--mean and --std"):
        formatbench.open(store, deliver="tensor")
    with pytest.raises(InputError, match="--mean and --std"):
        formatbench.convert(store, tmp_path / "tensors", "float32")
    with formatbench.convert(store, tmp_path / "tensors", "float32", mean=0.5, std=0.25) as samples:
        assert samples.schema.tensor.mean == (127.5,) * 3


def test_float_arrays_are_delivered_unchanged(tmp_path):
    images = np.random.default_rng(0).standard_normal((4, 8, 10, 3), np.float32)
    with pytest.warns(UserWarning, match="kept as a float32 tensor"):
        store = write_store(tmp_path / "store", images)
    assert np.array_equal(load_images(store), images)
    for keywords in {"size": 4}, {"flip": True}, {"dtype": "uint8"}, {"mean": 0.5, "std": 0.5}:
        with pytest.raises(InputError, match="float arrays"):
            Loader(store, **keywords)
