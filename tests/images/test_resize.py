import numpy as np
import pytest
from PIL import Image

from formatbench.images.resize import resize_image


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def resize_with_pillow(pixels, height, width, window=None):
    planes = [Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1)]
    return np.stack([plane.resize((width, height), Image.Resampling.BILINEAR, window) for plane in planes], 2)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("size", [(20, 31), (130, 100), (60, 17), (1, 1)])
@pytest.mark.parametrize("window", [None, (10, 5, 70, 45), (0.3, 7.25, 80, 59.5)])
def test_resize_matches_pillow_bilinear_within_one_level(channels, size, window):
    pixels = make_noise(60, 80, channels)
    actual = resize_image(pixels, *size, window)
    assert actual.shape == (*size, channels)
    assert np.abs(actual.astype(int) - resize_with_pillow(pixels, *size, window)).max() <= 1


def test_an_integer_window_at_its_own_size_keeps_its_pixels():
    pixels = make_noise(60, 80, 3)
    assert resize_image(pixels, 60, 80) is pixels
    assert np.array_equal(resize_image(pixels, 20, 30, (5, 6, 35, 26)), pixels[6:26, 5:35])


def test_a_window_that_exceeds_the_edge_by_rounding_is_accepted():
    pixels = make_noise(60, 80, 3)
    assert np.array_equal(
        resize_image(pixels, 9, 9, (7, 0, 80 + 1e-12, 60)), resize_image(pixels, 9, 9, (7, 0, 80, 60))
    )
