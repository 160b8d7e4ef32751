import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import formatbench
from forks import use_fork_server
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.errors import InputError
from formatbench.formats.registry import list_format_names, parse_format, parse_storage
from formatbench.images.spec import ImageSpec
from formatbench.sources.open_source import SourceOptions, open_dataset
from runs import run_benchmark
from saved_runs import run_in_process as command

# Name, width and height. Each image has a white square on a noisy background, with a bounding box.
FILES = [("wide.jpg", 160, 80), ("tall.png", 60, 120), ("small.jpg", 24, 20)]


def get_square_box(width, height):
    return [width // 2, height // 4, width * 3 // 4, height // 2]


@pytest.fixture
def source(tmp_path):
    (directory := tmp_path / "source").mkdir()
    images, boxes = [], []
    for index, (name, width, height) in enumerate(FILES):
        pixels = np.random.default_rng(index).integers(0, 80, (height, width, 3), np.uint8)
        left, top, right, bottom = get_square_box(width, height)
        pixels[top:bottom, left:right] = 255
        Image.fromarray(pixels).save(directory / name, quality=85)
        images.append({"id": index, "file_name": name, "width": width, "height": height})
        box = [left, top, right - left, bottom - top]
        boxes.append({"id": index, "image_id": index, "category_id": 1, "bbox": box})
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "square"}]}
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


def run_convert(source, format, *flags):
    result = command("convert", source, "store", "-f", format, "--overwrite", *flags, cwd=source.parent)
    assert result.returncode == 0, result.stderr
    return result


def read_samples(source, form):
    with formatbench.open(source.parent / "store", deliver=form) as store:
        return {sample["name"]: sample for sample in (store[index] for index in range(len(store)))}


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ("short=40", [(40, 80), (80, 40), (20, 24)]),
        ("long=40,form=pixels", [(20, 40), (40, 20), (20, 24)]),
        ("short=40,long=60,codec=webp", [(30, 60), (60, 30), (20, 24)]),
        ("exact=48x32,codec=png", [(32, 48)] * 3),
        ("exact=48x48,fit=letterbox,form=pixels", [(48, 48)] * 3),
        ("exact=48,fit=center-crop,codec=avif", [(48, 48)] * 3),
    ],
)
def test_boxes_are_resized_and_the_original_size_is_kept(source, options, shapes):
    run_convert(source, f"raw:{options}")
    stored = read_samples(source, "pixels")
    for (name, width, height), shape in zip(FILES, shapes, strict=True):
        sample = stored[name]
        assert sample["image"].shape == (*shape, 3)
        assert list(sample["original_size"]) == [height, width, 3]
        rows, columns = np.nonzero(sample["image"].min(axis=2) > 170)
        actual_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert np.allclose(sample["boxes"][0], actual_box, atol=1.01)


@pytest.mark.parametrize("name", list_format_names())
def test_every_format_takes_an_image_spec(source, name):
    result = command("convert", source, "store", "-f", f"{name}:exact=16x12", cwd=source.parent)
    if "pip install" in result.stderr:
        pytest.skip(result.stderr)
    assert "fitted to 16×12 by stretch" in result.stdout, result.stderr
    assert {sample["image"].shape for sample in read_samples(source, "tensor").values()} == {(12, 16, 3)}


@pytest.mark.parametrize("options", ["short=40", "short=40,codec=jpeg", "short=40,quality=99"])
def test_an_image_that_needs_no_change_keeps_its_bytes(source, options):
    result = run_convert(source, f"raw:{options}")
    assert bytes(read_samples(source, "stored")["small.jpg"]["image"]) == (source / "small.jpg").read_bytes()
    assert "short side of 40 (2 of 3 samples)" in result.stdout


def test_a_resized_image_stays_in_its_codec_unless_another_is_named(source):
    def list_stored_codecs(options):
        run_convert(source, f"jpeg:{options}")
        stored = read_samples(source, "stored")
        return [Image.open(io.BytesIO(stored[name]["image"])).format for name, _, _ in FILES]

    assert list_stored_codecs("short=16") == ["JPEG", "PNG", "JPEG"]
    assert list_stored_codecs("quality=40") == ["JPEG"] * 3
    assert list_stored_codecs("codec=avif") == ["AVIF"] * 3
    assert json.loads((source.parent / "store/manifest.json").read_text())["formatbench_store"] == 3


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ("quality=30", "quality=80"),
        ("chroma=420", "chroma=444"),
        ("codec=webp,quality=30", "codec=webp"),
        ("codec=avif,quality=30", "codec=avif"),
    ],
)
def test_higher_quality_and_chroma_increase_size_and_psnr(source, tmp_path, worse, better):
    prepared = PreparedSource(open_dataset(str(source), SourceOptions()), tmp_path)
    low, high = (
        prepared.get_store(parse_storage(f"raw:exact=64,{options}")[2]) for options in (worse, better)
    )
    assert low.schema["image"].total < high.schema["image"].total
    assert low.manifest.losses[-1].psnr_decibels < high.manifest.losses[-1].psnr_decibels


def test_converting_from_cached_pixels_gives_the_same_store(source, tmp_path_factory):
    spec = ImageSpec("encoded", short=16, codec="jpeg", quality=70)
    direct, cached = (
        PreparedSource(open_dataset(str(source), SourceOptions()), tmp_path_factory.mktemp("p")) for _ in "ab"
    )
    cached.get_store(spec.to_pixel_spec())
    actual, expected = cached.get_store(spec).manifest, direct.get_store(spec).manifest
    assert (actual.fingerprint, actual.losses, actual.schema.extras_fingerprint) == (
        expected.fingerprint,
        expected.losses,
        expected.schema.extras_fingerprint,
    )
    pixels = spec.to_pixel_spec()
    assert (
        SizeEstimate.from_prepared(direct).estimate_schema(pixels)["image"].total
        == direct.get_store(pixels).schema["image"].total
    )


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_orientation_is_applied_before_resizing(tmp_path, orientation):
    (source := tmp_path / "source").mkdir()
    for name, side in (("large.jpg", 64), ("small.jpg", 16)):
        pixels, exif = np.zeros((side, 2 * side, 3), np.uint8), Image.Exif()
        pixels[: side // 2, :side], exif[0x0112] = 255, orientation
        Image.fromarray(pixels).save(source / name, exif=exif)
    run_convert(source, "raw:short=32", "--exif", "apply")
    for name, sample in read_samples(source, "pixels").items():
        upright = ImageOps.exif_transpose(Image.open(source / name))
        expected = np.asarray(upright.resize(sample["image"].shape[1::-1], Image.Resampling.BILINEAR))
        assert (upright.width > upright.height) == (expected.shape[1] > expected.shape[0])
        assert np.abs(sample["image"].astype(int) - expected).mean() < 2


def test_all_frames_of_a_clip_are_resized(tmp_path):
    assert (
        command("convert", "clips", "store", "--samples", 1, "-f", "raw:long=24", cwd=tmp_path).returncode
        == 0
    )
    [clip] = read_samples(tmp_path / "source", "pixels").values()
    assert clip["image"].ndim == 4
    assert max(clip["image"].shape[1:3]) == 24 < max(clip["original_size"][:2])


def test_size_without_exact_warns_that_it_resizes_nothing(source):
    assert "add exact=32x16 to -f" in run_convert(source, "raw", "--size", "32x16").stderr
    assert "exact" not in run_convert(source, "raw:exact=32x16", "--size", "32x16").stderr
    assert "exact" not in run_convert(source, "float32", "--size", "32x16").stderr


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("raw:short=0", "short must be a number of pixels >= 1, not 0"),
        ("raw:short=big", "whole number"),
        ("raw:exact=12x", "width x height"),
        ("raw:exact=99999x99999", "within 160,000,000 pixels"),
        ("raw:exact=8x8,long=4", "Leave out short and long"),
        ("raw:exact=8x8,fit=random-crop", "cannot be 'random-crop'"),
        ("raw:fit=letterbox", "Add exact="),
        ("raw:codec=jpg", "Did you mean 'jpeg'"),
        ("raw:quality=101", "from 1 to 100"),
        ("raw:codec=png,quality=9", "lossless"),
        ("raw:codec=webp,chroma=444", "cannot have chroma=444"),
        ("raw:form=pixels,quality=9", "pixels form has no codec"),
        ("float32:codec=jpeg", "tensor form has no codec"),
    ],
)
def test_a_bad_image_spec_is_refused_before_any_work(tmp_path, format, message):
    result = command("convert", "thumbs", "store", "-f", format, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


def test_a_run_does_not_stretch_images_that_are_to_be_letterboxed(tmp_path):
    flags = "run", "thumbs", "--through", "loader", "--fit", "letterbox", "--dry-run", "-f"
    assert "Add fit=letterbox" in command(*flags, "raw:exact=16", cwd=tmp_path).stderr
    assert command(*flags, "raw:exact=16,fit=letterbox", cwd=tmp_path).returncode == 0


def test_a_plugin_option_overrides_an_image_option_of_the_same_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom formatbench.formats.raw import Raw\n"
        "@dataclass(frozen=True, kw_only=True)\nclass Mine(Raw):\n    codec: str = 'none'\n"
    )
    _, format, images = parse_storage(f"{tmp_path}/mine.py:Mine:codec=zstd,short=8")
    assert (format.codec, images.codec, images.short) == ("zstd", None, 8)
    with pytest.raises(InputError, match="not resized or encoded here"):
        parse_format("raw:short=8")


@use_fork_server()
def test_a_run_sweeps_a_spec_and_gives_equal_specs_the_same_bytes(source, tmp_path):
    (directory := tmp_path / "run").mkdir()
    formats = ("raw:short=16,32", "hdf5:short=16")
    result = run_benchmark(
        directory,
        open_dataset(str(source), SourceOptions()),
        formats=formats,
        deliver=("stored",),
        access=("sequential",),
    )
    trials = {read.format: read.trials[0] for read in result.reads if read.has_store}
    bytes_per_sample = {name: trial.stored_bytes / trial.samples for name, trial in trials.items()}
    assert (
        bytes_per_sample["raw:short=16"]
        == bytes_per_sample["hdf5:short=16"]
        < bytes_per_sample["raw:short=32"]
    )
    assert all(store.verified and store.losses[0].step == "resize" for store in result.stores)
    assert {read.spec.short for read in result.reads if read.is_limit} == {16, 32}
