import io

import numpy as np
import pytest
from PIL import Image

from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.core.batch import Batch
from formatbench.core.columns import compute_row_bytes
from formatbench.core.schema import FORMS
from formatbench.errors import InputError
from formatbench.images.spec import ImageSpec
from runs import TinyDataset
from samples import assert_batches_equal


def read_all_samples(store):
    return Batch.join(list(store.iter_batches()))


def test_the_source_is_read_once_and_kept_exactly(tmp_path, monkeypatch):
    dataset = TinyDataset("encoded")
    prepared = PreparedSource(dataset, tmp_path)
    monkeypatch.setattr(dataset, "iter_batches", None)
    assert prepared.get_store(ImageSpec("pixels")) is prepared.get_store(ImageSpec("pixels"))
    assert_batches_equal(read_all_samples(prepared.get_store(ImageSpec("encoded"))), dataset.batch)


@pytest.mark.parametrize("kind", ["pixels", "grey"])
def test_tensors_are_normalized_by_the_dataset_statistics(tmp_path, kind):
    dataset = TinyDataset(kind)
    dataset.batch["image"][..., 0] //= 3
    store = PreparedSource(dataset, tmp_path).get_store(ImageSpec("tensor"))
    image = read_all_samples(store)["image"].astype(np.float64)
    assert np.allclose(image.mean(axis=(0, 1, 2)), 0, atol=1e-4)
    assert np.allclose(image.std(axis=(0, 1, 2)), 1, atol=1e-4)
    assert store.manifest.lossy == ()


def test_a_constant_channel_is_not_divided_by_zero(tmp_path):
    dataset = TinyDataset("grey")
    dataset.batch["image"][...] = 9
    assert not read_all_samples(PreparedSource(dataset, tmp_path).get_store(ImageSpec("tensor")))[
        "image"
    ].any()


def test_lossy_steps_are_recorded(tmp_path):
    dataset = TinyDataset("pixels")
    prepared = PreparedSource(dataset, tmp_path, tensor_size=(4, 6))
    decoded = np.stack(
        [
            Image.open(io.BytesIO(data))
            for data in read_all_samples(prepared.get_store(ImageSpec("encoded")))["image"]
        ]
    )
    psnr = 10 * np.log10(255**2 / np.mean((decoded.astype(float) - dataset.batch["image"]) ** 2))
    assert prepared.get_store(ImageSpec("encoded")).manifest.lossy == (
        f"encoded as JPEG at quality 90, PSNR {psnr:.1f} dB",
    )
    assert prepared.get_store(ImageSpec("tensor")).manifest.lossy == ("resized to 6×4",)


@pytest.mark.parametrize("kind", ["pixels", "varying", "clips"])
@pytest.mark.parametrize("form", FORMS)
def test_sample_bytes_and_estimates_match_the_store(tmp_path, kind, form):
    prepared = PreparedSource(TinyDataset(kind, 9), tmp_path, tensor_size=(4, 6))
    store = prepared.get_store(ImageSpec(form))
    assert list(prepared.compute_sample_bytes(ImageSpec(form))) == list(
        sum(map(compute_row_bytes, read_all_samples(store).columns.values()))
    )
    estimated, actual = (
        SizeEstimate.from_prepared(prepared).estimate_schema(ImageSpec(form))["image"],
        store.schema["image"],
    )
    assert (estimated.kind, estimated.dtype, estimated.shape) == (actual.kind, actual.dtype, actual.shape)
    assert estimated.total == pytest.approx(actual.total, rel=0.2 if form == "encoded" else 0)


def test_no_samples_is_an_error_and_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="no readable samples"):
        PreparedSource(TinyDataset("pixels", 0), tmp_path)
    assert not list(tmp_path.iterdir())
