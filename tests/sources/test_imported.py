import io
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, features

import formatbench
from formatbench.conversion import convert_dataset
from formatbench.formats.raw import Raw
from formatbench.sources import subset
from formatbench.sources.open_source import SourceOptions, open_dataset
from source_files import (
    LFS_POINTER,
    get_import_error,
    import_source,
    make_image_bytes,
    make_random_pixels,
    make_voc_xml,
    write_files,
)


def encode_image(pil_image, codec, **options):
    pil_image.save(out := io.BytesIO(), codec, **options)
    return out.getvalue()


def test_every_kind_of_image_is_converted_one_way_and_keeps_its_bytes(tmp_path):
    color_image = Image.fromarray(make_random_pixels())
    files = {
        "cmyk.jpg": make_image_bytes(mode="CMYK"),
        "grey.jpeg": make_image_bytes(mode="L"),
        "mpo.jpg": encode_image(color_image, "MPO", save_all=True, append_images=[color_image]),
        "one-bit.png": make_image_bytes(codec="PNG", mode="1"),
        "palette.png": make_image_bytes(codec="PNG", mode="P"),
        "png.jpg": make_image_bytes(codec="PNG", mode="RGBA"),
        "progressive.JPG": encode_image(color_image, "JPEG", progressive=True),
        "webp.jpg": make_image_bytes(codec="WEBP"),
    }
    actual = import_source(write_files(tmp_path, files))
    assert [data.tobytes() for data in actual.batch["image"]] == list(files.values())
    for decoded_image, data in zip(actual.decoded_images, files.values(), strict=True):
        assert np.array_equal(decoded_image, Image.open(io.BytesIO(data)).convert("RGB"))
    assert actual.has_warning("identified by their bytes: 2 (png.jpg, webp.jpg)")


def test_16_bit_images_are_scaled_and_grayscale_is_preserved(tmp_path):
    wide = encode_image(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)), "PNG")
    assert import_source(write_files(tmp_path, {"a.png": wide})).decoded_images[0].tolist() == [
        [[0], [100], [255]]
    ]
    assert import_source(write_files(tmp_path, {"b.jpg": None})).decoded_images[0].tolist() == [
        [[0] * 3, [100] * 3, [255] * 3]
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (make_image_bytes(200, 200)[:3000], "truncated"),
        (make_image_bytes(200, 200, "PNG")[:3000], "truncated"),
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        ("<!DOCTYPE html><title>404</title>", "HTML page"),
    ],
    ids=["jpeg", "png", "empty", "lfs", "html"],
)
def test_an_unreadable_image_is_skipped_on_every_pass_or_refused(tmp_path, data, cause):
    assert cause in get_import_error(write_files(tmp_path, {"b.jpg": data}))
    write_files(tmp_path, {"a.jpg": None, "c.jpg": None})
    dataset = open_dataset(str(tmp_path), SourceOptions())
    for _ in range(2):
        assert [batch["name"].to_text() for batch in dataset.iter_batches()] == [["a.jpg", "c.jpg"]]
        (warning,) = dataset.info.warnings
        assert cause in warning
        assert "skipped: 1 (b.jpg)." in warning
    assert "b.jpg" in get_import_error(tmp_path, strict=True)


@pytest.mark.parametrize("codec", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(40, 20), (20, 20)])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_is_applied_by_default(tmp_path, orientation, size, codec):
    data = make_image_bytes(*size, codec, orientation=orientation)
    stored = Image.open(io.BytesIO(data))
    unrotated = import_source(write_files(tmp_path, {"a": data}), exif="ignore")
    assert np.array_equal(unrotated.decoded_images[0], stored)
    assert unrotated.has_warning("EXIF") == (orientation != 1)
    rotated = import_source(tmp_path)
    assert np.array_equal(rotated.decoded_images[0], ImageOps.exif_transpose(stored))
    assert rotated.batch["image"][0].tobytes() == data
    assert rotated.has_warning("another program") == (2 <= orientation <= 8)


def test_180_degree_rotation_survives_reconversion_without_reencoding(tmp_path):
    files = {"a.jpg": make_image_bytes(), "b.jpg": make_image_bytes(orientation=3)}
    source = write_files(tmp_path / "source", files)

    def convert_source(source, name, **options):
        return convert_dataset(
            open_dataset(str(source), SourceOptions(**options)), tmp_path / name, "raw", Raw()
        )

    unrotated, rotated = convert_source(source, "kept", exif="ignore"), convert_source(source, "turned")
    again = convert_source(tmp_path / "turned", "again")
    assert again.manifest.fingerprint == rotated.manifest.fingerprint != unrotated.manifest.fingerprint
    assert [sample["image"] for sample in formatbench.open(tmp_path / "again")] == list(files.values())
    for deliver in ("pixels", "tensor"):
        before, after = (formatbench.open(tmp_path / name, deliver)[:]["image"] for name in ("kept", "again"))
        assert np.array_equal(after[0], before[0])
        assert np.array_equal(after[1], before[1][::-1, ::-1])
        assert not np.array_equal(after[1], before[1])


def test_exif_is_applied_where_the_annotated_size_needs_it(tmp_path):
    data, box = make_image_bytes(orientation=6), ("cat", 1, 2, 15, 35)
    write_files(
        tmp_path,
        {"a.jpg": data, "a.xml": make_voc_xml(box, size=(20, 40)), "b.jpg": data, "b.xml": make_voc_xml()},
    )
    actual = import_source(tmp_path)
    assert (actual.batch["size"].tolist(), actual.boxes["a.jpg"]) == ([[40, 20, 3], [20, 40, 3]], [box])
    assert np.array_equal(actual.decoded_images[0], ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert actual.batch["image"][0].tobytes() == data
    assert import_source(tmp_path, exif="ignore").batch["size"].tolist() == [[20, 40, 3]] * 2


def test_a_subset_is_seeded_and_opens_no_other_image(tmp_path, monkeypatch):
    write_files(tmp_path, {f"{number:02}.jpg": None for number in range(30)})
    opened, real = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.add(path.name) or real(path, *a, **k))
    actual = import_source(tmp_path, samples=5)
    assert sorted(opened) == actual.names == ["02.jpg", "10.jpg", "11.jpg", "21.jpg", "26.jpg"]
    assert (actual.info.samples, actual.info.population) == (5, 30)
    assert (
        actual.names
        == import_source(tmp_path, samples=5).names
        != import_source(tmp_path, samples=5, seed=1).names
    )
    assert set(actual.names) < set(import_source(tmp_path, samples=9).names)
    full_info = import_source(tmp_path, samples=99).info
    assert (full_info.population, full_info.notes) == (
        None,
        ["The whole source is used: it has only 30 samples."],
    )


@pytest.mark.parametrize(
    ("limit", "value"), [("RUN_SAMPLES", 70), ("RUN_PIXELS", 70 * 800), ("RUN_TENSOR_BYTES", 70 * 800 * 12)]
)
def test_a_run_samples_a_large_dataset_and_says_so(tmp_path, monkeypatch, limit, value):
    write_files(tmp_path, {f"{number}.jpg": None for number in range(80)})
    assert import_source(tmp_path, auto_sample=True).info.population is None
    monkeypatch.setattr(subset, limit, value)
    actual = import_source(tmp_path, auto_sample=True)
    assert (len(actual.rows), actual.info.population) == (70, 80)
    assert "70 of the 80" in actual.info.notes[0]
    assert (
        len(import_source(tmp_path).rows)
        == len(import_source(tmp_path, auto_sample=True, samples=80).rows)
        == 80
    )


@pytest.mark.parametrize(("size", "rotated"), [((20, 40), True), ((40, 20), False)])
def test_90_degree_images_determine_the_exif_convention(tmp_path, size, rotated):
    data = make_image_bytes(orientation=3)
    write_files(tmp_path, {"train/a.jpg": data, "train/a.xml": make_voc_xml()})
    write_files(
        tmp_path, {"val/b.jpg": make_image_bytes(orientation=6), "val/b.xml": make_voc_xml(size=size)}
    )
    stored = np.asarray(Image.open(io.BytesIO(data)))
    for split in (None, "train"):
        assert np.array_equal(
            import_source(tmp_path, split=split).decoded_images[0], stored[::-1, ::-1] if rotated else stored
        )


@pytest.mark.parametrize(
    ("values", "dtype", "codec", "loss"),
    [
        ([0, 0.2, 0.4], np.float32, "TIFF", "0 to 1 "),
        ([0, 819, 1638], np.uint16, "PNG", "0 to 4095 "),
        ([-100, 0, 100], np.int32, "TIFF", "-100 to 400 "),
    ],
)
def test_high_bit_depth_images_use_one_recorded_scale(tmp_path, values, dtype, codec, loss):
    top = values[0] + 5 * (values[1] - values[0])
    dark, bright = (
        encode_image(Image.fromarray(np.array([row], dtype)), codec) for row in (values, [top] * 3)
    )
    actual = import_source(write_files(tmp_path, {"a": dark, "b": bright}))
    assert [decoded_image.ravel().tolist() for decoded_image in actual.decoded_images] == [
        [0, 51, 102],
        [255] * 3,
    ]
    assert [loss in step for step in actual.info.lossy] == [True]


def test_twelve_bit_arrays_are_not_nearly_black(tmp_path):
    np.save(tmp_path / "images.npy", np.full((2, 8, 8), 4095, np.uint16))
    actual = import_source(tmp_path)
    assert (np.min(actual.decoded_images), actual.info.lossy) == (
        255,
        ("values from 0 to 4095 scaled to 8 bits when decoded",),
    )


@pytest.mark.parametrize(("name", "codec"), [("a.jp2", "JPEG2000"), ("a.avif", "AVIF")])
def test_newer_codecs(tmp_path, name, codec):
    if not features.check({"JPEG2000": "jpg_2000", "AVIF": "avif"}[codec]):
        pytest.skip(f"this Pillow has no {codec}")
    data = make_image_bytes(codec=codec)
    actual = import_source(write_files(tmp_path, {name: data}))
    assert (actual.info.warnings, np.array_equal(actual.decoded_images[0], Image.open(io.BytesIO(data)))) == (
        [],
        True,
    )


def test_float_and_integer_images_have_separate_ranges(tmp_path):
    for name, white in ("a.tif", np.float32(1)), ("b.png", np.uint16(4095)):
        Image.fromarray(np.full((4, 4), white)).save(tmp_path / name)
    assert [decoded_image.max() for decoded_image in import_source(tmp_path).decoded_images] == [255, 255]


def test_dataset_has_no_reference_cycles(tmp_path):
    dataset = open_dataset(str(write_files(tmp_path, {"a.jpg": None})), SourceOptions())
    list(dataset.iter_batches())
    alive = weakref.ref(dataset)
    del dataset
    assert alive() is None
