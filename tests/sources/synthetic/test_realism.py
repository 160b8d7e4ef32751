"""Generated data must compress like real data. Run with -s to see the figures."""

import lzma
import zlib
from functools import cache

import numpy as np
import pytest

from formatbench.core.batch import Batch
from formatbench.images.codec import decode_image, encode_jpeg
from formatbench.sources.builtin import open_builtin

pytestmark = pytest.mark.slow

PHOTOS = "photos"


@cache
def generate_batch(name):
    samples = {"digits": 2048, "thumbs": 1024, "scenes": 200, "photos": 120, "clips": 100}[name]
    return Batch.join(list(open_builtin(name, samples).iter_batches()))


def get_jpegs(name):
    images = generate_batch(name)["image"]
    return [frames[0] for frames in images] if name == "clips" else list(images)


def compute_zlib_ratio(pixels):
    return len(zlib.compress(pixels.tobytes())) / pixels.size


def test_digits_compress_like_mnist():
    images = generate_batch("digits")["image"]
    zeros, ratio = (images == 0).mean(), compute_zlib_ratio(images)
    print(f"\ndigits: {zeros:.1%} zeros, zlib {ratio:.3f}")
    assert zeros == pytest.approx(0.81, abs=0.015)
    assert ratio == pytest.approx(0.21, abs=0.015)


def test_thumbs_compress_like_cifar():
    images = generate_batch("thumbs")["image"]
    ratio, jpeg_bytes = compute_zlib_ratio(images), np.median([len(encode_jpeg(image)) for image in images])
    print(f"\nthumbs: zlib {ratio:.3f}, JPEG {jpeg_bytes:.0f} bytes")
    assert ratio == pytest.approx(0.917, abs=0.02)
    assert jpeg_bytes == pytest.approx(1100, rel=0.05)


@pytest.mark.parametrize("name", ["scenes", "clips", PHOTOS])
def test_images_compress_like_photographs(name):
    files = get_jpegs(name)
    sizes = np.array([len(file) for file in files])
    low, median, high = np.percentile(
        sizes * 8 / generate_batch(name)["size"][:, :2].prod(axis=1), [5, 50, 95]
    )
    ratio = np.median([compute_zlib_ratio(decode_image(file)) for file in files[:100]])
    print(f"\n{name}: {median:.2f} bpp ({low:.2f} to {high:.2f}), zlib {ratio:.2f}, {sizes.mean():.0f} bytes")
    assert median == pytest.approx(2.5, abs=0.3)
    assert high > 1.8 * low
    assert ratio == pytest.approx(0.75, abs=0.05)
    if name != "clips":
        assert sizes.mean() == pytest.approx(50_000, rel=0.2)


def compute_long_window_gain(rows):
    """Return the fraction of bytes saved by compressing all `rows` together, rather than in eight parts."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 24}]

    def compute_compressed_size(part):
        return len(lzma.compress(b"".join(row.tobytes() for row in part), lzma.FORMAT_RAW, filters=filters))

    step = -(-len(rows) // 8)
    return 1 - compute_compressed_size(rows) / sum(
        compute_compressed_size(rows[start : start + step]) for start in range(0, len(rows), step)
    )


@pytest.mark.parametrize("name", ["digits", "thumbs"])
def test_small_images_do_not_repeat(name):
    images = generate_batch(name)["image"]
    assert len({image.tobytes() for image in images}) == len(images)
    assert compute_long_window_gain(images[:512]) < 0.05
    assert compute_long_window_gain([*images[:64]] * 2) > 0.4


@pytest.mark.parametrize("name", ["scenes", "clips", PHOTOS])
def test_images_and_frames_do_not_repeat(name):
    batch = generate_batch(name)
    if name == "scenes":
        files = get_jpegs(name)[:8]
    elif name == "clips":
        # The worst case for clips is the frames of one, and for photos the crops of one.
        files = list(max(batch["image"], key=len))[:8]
    else:
        files = list(batch["image"].take(np.flatnonzero(batch["label"] == 0)[:8]))
    assert compute_long_window_gain(files) < 0.04
    assert compute_long_window_gain([decode_image(file) for file in files[:4]]) < 0.05


def test_digit_label_is_predictable_from_pixels():
    batch = generate_batch("digits")
    pixels, labels = batch["image"].reshape(len(batch), -1).astype(np.float32), batch["label"]
    train_pixels, test_pixels = pixels[:1500], pixels[1500:]
    nearest = (np.square(train_pixels).sum(axis=1) - 2 * test_pixels @ train_pixels.T).argmin(axis=1)
    assert (labels[nearest] == labels[1500:]).mean() > 0.9
    assert np.bincount(labels).min() > 150
    assert len(batch["boxes"].values) == 0


def test_box_counts_have_zeros_and_a_long_tail():
    assert set(generate_batch("thumbs")["boxes"].lengths) == set(range(9))
    counts = generate_batch("scenes")["boxes"].lengths
    assert 0 < (counts == 0).mean() < 0.12
    assert counts.max() > 5 * np.median(counts)
    assert len(set(generate_batch("clips")["image"].lengths)) > 8
