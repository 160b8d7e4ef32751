import io

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench.core.columns import Nested, Ragged
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.images import forms
from formatbench.images.codec import encode_jpeg
from formatbench.images.pipeline import ImagePipeline, PipelineLog
from formatbench.images.pixel_statistics import ChannelStatistics
from formatbench.images.spec import ImageSpec
from samples import TENSOR, make_batch


def get_frames(batch):
    return batch["image"].items if isinstance(batch["image"], Nested) else batch["image"]


@pytest.mark.parametrize("kind", ["encoded", "clips"])
def test_decoded_pixels_match_pillow(kind):
    batch, schema = make_batch(kind)
    for data, pixels in zip(
        get_frames(batch), get_frames(ImagePipeline.from_form(schema, "pixels")(batch)), strict=True
    ):
        assert np.array_equal(pixels, np.asarray(Image.open(io.BytesIO(data))).reshape(-1))


@pytest.mark.parametrize("kind", ["encoded", "clips", "pixels", "varying"])
def test_a_tensor_is_resized_and_normalized_with_its_boxes(kind):
    batch, schema = make_batch(kind)
    tensor = ImagePipeline.from_form(schema, "tensor")(batch)
    for pixels, actual in zip(forms.iter_images(batch, schema.form), get_frames(tensor), strict=True):
        resized = np.asarray(Image.fromarray(pixels).resize((10, 8), Image.Resampling.BILINEAR))
        levels = actual.reshape(8, 10, 3) * TENSOR.std + np.array(TENSOR.mean)
        assert np.allclose(levels, np.rint(levels), atol=1e-3)
        assert np.abs(np.rint(levels) - resized).max() <= 1
    for (height, width, _), before, after in zip(batch["size"], batch["boxes"], tensor["boxes"], strict=True):
        assert np.allclose(after, before * [10 / width, 8 / height, 10 / width, 8 / height])
    assert tensor["size"].tolist() == [[8, 10, 3]] * 21


@pytest.mark.parametrize(
    ("shape", "size"),
    [((28, 28, 1), (28, 28)), ((224, 100, 3), (224, 100)), ((225, 100, 3), (224, 224)), (None, (224, 224))],
)
def test_small_images_of_one_size_keep_it(shape, size):
    assert forms.get_default_tensor_size(shape) == size


def test_delivering_an_earlier_form_is_rejected():
    with pytest.raises(UnsupportedError, match="Cannot deliver 'pixels' from a store with form='tensor'"):
        ImagePipeline.from_form(make_batch("tensor")[1], "pixels")


def test_a_truncated_image_is_named():
    batch, schema = make_batch("encoded", 2)
    truncated = Ragged.from_bytes([batch["image"][0].tobytes(), batch["image"][1].tobytes()[:-60]])
    with pytest.raises(DamagedError, match="画像-1"):
        ImagePipeline.from_form(schema, "pixels")(batch.replace(image=truncated))


@pytest.mark.parametrize("has_c_module", [True, False])
def test_open_loader_and_a_tensor_store_give_identical_tensors(monkeypatch, tmp_path, has_c_module):
    if not has_c_module:
        monkeypatch.setattr("formatbench.images.normalization.native", None)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 301, 257, 3), np.uint8)
    formatbench.write(tmp_path / "source", [{"image": encode_jpeg(image)} for image in pixels]).close()
    formatbench.convert(tmp_path / "source", tmp_path / "tensors", "raw:form=tensor")
    (batch,) = formatbench.Loader(tmp_path / "source", 3, mean="store", std="store", workers=0)
    assert batch["image"].shape == (3, 3, 224, 224)
    for name in ("source", "tensors"):
        with formatbench.open(tmp_path / name, deliver="tensor") as samples:
            actual = next(samples.batches(3))["image"]
        np.testing.assert_array_equal(actual.transpose(0, 3, 1, 2), batch["image"], strict=True)


@pytest.mark.parametrize("form", ["encoded", "pixels"])
@pytest.mark.parametrize("corrupt_rows", [[1], [0, 1, 2]])
def test_a_skipped_sample_is_in_neither_the_output_nor_the_log(form, corrupt_rows):
    batch, schema = make_batch("encoded", 3)
    images = [
        row.tobytes()[: -60 if index in corrupt_rows else None] for index, row in enumerate(batch["image"])
    ]
    pipeline = ImagePipeline.from_spec(schema, ImageSpec(form, exact="6x4"))
    log = PipelineLog(ChannelStatistics())
    output = pipeline(batch.replace(image=Ragged.from_bytes(images)), log)
    valid = batch.take(np.delete(np.arange(3), corrupt_rows))
    assert (list(log.skipped_rows), output["id"].tolist()) == (corrupt_rows, valid["id"].tolist())
    assert output["original_size"].tolist() == valid["size"].tolist()
    assert (log.tally.samples, log.tally.resized) == (len(valid), len(valid))
    assert log.statistics.pixels == valid["size"][:, :2].prod(axis=1).sum()
