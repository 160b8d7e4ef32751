import numpy as np
import pytest

from formatbench.images import pixel_statistics
from formatbench.images.pixel_statistics import ChannelStatistics, compute_squared_error


@pytest.fixture(params=["c", "numpy"])
def implementation(request, monkeypatch):
    if request.param == "c":
        pytest.importorskip("formatbench.core._native")
    else:
        monkeypatch.setattr(pixel_statistics, "native", None)


def compute_reference_statistics(pixels):
    values = pixels.reshape(-1, pixels.shape[-1]).astype(np.int64)
    return ChannelStatistics(len(values), tuple(values.sum(0).tolist()), tuple((values**2).sum(0).tolist()))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 3), (5, 7, 1), (4, 4, 3), (301, 17, 3), (2, 9, 11, 3)])
def test_sums_are_exact(implementation, shape):
    pixels, other = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    for view in (np.s_[:], np.s_[..., ::-2, :]):
        assert ChannelStatistics.from_pixels(pixels[view]) == compute_reference_statistics(pixels[view])
        assert (
            compute_squared_error(pixels[view], other[view])
            == ((pixels - other.astype(int))[view] ** 2).sum()
        )


def test_a_large_white_image_does_not_overflow(implementation):
    white = np.full((1500, 1500, 3), 255, np.uint8)
    assert ChannelStatistics.from_pixels(white) == compute_reference_statistics(white)
    assert compute_squared_error(np.zeros_like(white), white) == 255**2 * white.size


def test_no_pixel_value_overflows_a_narrow_accumulator(implementation):
    for level in range(256):
        constant = np.full((100, 100, 3), level, np.uint8)
        assert ChannelStatistics.from_pixels(constant) == compute_reference_statistics(constant)


def test_arrays_of_two_sizes_are_refused(implementation):
    with pytest.raises(ValueError, match=r"differ in size|broadcast"):
        compute_squared_error(np.zeros(5, np.uint8), np.zeros(4, np.uint8))
