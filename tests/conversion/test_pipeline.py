"""`run` and `tune` measure the store that `convert` writes."""

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench.conversion import convert_dataset
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.formats.registry import parse_storage
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.stores.store import resolve_image_spec
from runs import TinyDataset
from source_files import make_image_bytes, write_files

FORMATS = [
    "raw",
    "raw:form=pixels",
    "raw:form=tensor",
    "raw:form=tensor,short=6",
    "raw:form=pixels,short=6",
    # Prepared from the pixels of the previous spec, if that resizes every image.
    "raw:short=6,quality=70",
    "raw:short=30",
    "raw:codec=png",
    "raw:exact=12x10,fit=center-crop,form=pixels",
    "raw:exact=12x10,fit=center-crop,codec=webp",
]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("formatbench.core.sample.STREAM_PIXELS", 2 * 64 * 48)


def write_rotated_images(directory):
    """The last tags do not change the size, so `apply_exif` is only set after the first chunks."""
    directory.mkdir()
    for index, orientation in enumerate([1, 6, 8, 1, 6, 1, 3, 2]):
        exif = Image.Exif()
        exif[0x0112] = orientation
        shape = (48, 64, 3) if index % 3 else (24, 28, 3)
        pixels = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.jpg", exif=exif)
    return directory


def write_corrupt_images(directory):
    """Only decoding shows that 2.jpg and 3.jpg, which make up a chunk, are truncated."""
    files = {f"{index}.jpg": make_image_bytes(64, 48, seed=index) for index in range(8)}
    files |= {"2.jpg": files["2.jpg"][:-200], "3.jpg": files["3.jpg"][:-200], "5.jpg": b""}
    return write_files(directory, files)


def write_lossy_store(directory):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": rng.integers(0, 256, (40 + index, 64, 3), np.uint8),
            "mask": rng.integers(0, 3, (40 + index, 64), np.uint8),
            "boxes": [[0, 0, 3, 3], [20, 10, 40, 30]],
            "split": "train" if index % 2 else "val",
        }
        for index in range(6)
    ]
    formatbench.write(directory, samples, "raw:long=48,quality=80").close()
    return directory


def assert_same_stores(open_source, directory, tensor_size=None):
    dataset = open_source()
    prepared = PreparedSource(dataset, directory, tensor_size)
    for index, text in enumerate(FORMATS):
        name, format, images = parse_storage(text)
        if images.exact and not tensor_size:
            continue
        measured = prepared.get_store(resolve_image_spec(format, dataset.info.form, images)).manifest
        source = open_source()
        written = convert_dataset(
            source,
            directory / str(index),
            name,
            format,
            images=images,
            tensor_size=tensor_size,
            skip_invalid=True,
        ).manifest
        assert written.fingerprint == measured.fingerprint, text
        assert (written.schema, written.losses) == (measured.schema, measured.losses), text
        assert source.info.warnings == dataset.info.warnings, text
    return prepared


@pytest.mark.parametrize("tensor_size", [None, (10, 12)])
@pytest.mark.parametrize("write_source", [write_rotated_images, write_corrupt_images, write_lossy_store])
@pytest.mark.slow
def test_prepared_and_converted_files_are_equal(tmp_path, write_source, tensor_size):
    path = str(write_source(tmp_path / "source"))
    options = SourceOptions(exif="apply") if write_source is write_rotated_images else SourceOptions()
    prepared = assert_same_stores(lambda: open_dataset(path, options), tmp_path, tensor_size)
    assert prepared.source_store.schema.apply_exif == (write_source is write_rotated_images)


@pytest.mark.parametrize("kind", ["pixels", "grey", "varying", "clips"])
def test_prepared_and_converted_arrays_and_clips_are_equal(tmp_path, kind):
    assert_same_stores(lambda: TinyDataset(kind, 20), tmp_path, (10, 12))


def test_the_baseline_skips_the_samples_that_preparing_skipped(tmp_path):
    dataset = open_dataset(str(write_corrupt_images(tmp_path / "source")), SourceOptions())
    warnings = []
    for name in "ab":
        (tmp_path / name).mkdir()
        prepared = PreparedSource(dataset, tmp_path / name)
        warnings.append(list(dataset.info.warnings))
    expected = ["0.jpg", "1.jpg", "4.jpg", "6.jpg", "7.jpg"]
    assert (
        next(prepared.source_store.iter_batches())["name"].to_text()
        == list(dataset.get_baseline().files)
        == expected
    )
    assert warnings[0] == warnings[1]


def test_resuming_converts_a_freed_chunk_without_readable_samples_again(tmp_path):
    path = str(write_corrupt_images(tmp_path / "source"))
    name, format, images = parse_storage("raw:short=6")
    phases = []

    def interrupt_writing(phase, _):
        phases.append(phase)
        if phases.count("Writing") == 4:
            raise KeyboardInterrupt

    def convert_source(output_name, **keywords):
        dataset = open_dataset(path, SourceOptions())
        return convert_dataset(
            dataset, tmp_path / output_name, name, format, images=images, skip_invalid=True, **keywords
        ).manifest

    with pytest.raises(KeyboardInterrupt):
        convert_source("resumed", progress=interrupt_writing)
    assert convert_source("resumed", resume="required") == convert_source("uninterrupted")
