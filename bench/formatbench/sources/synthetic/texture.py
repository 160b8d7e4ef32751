"""Render a flat drawing to pixels with a photograph's statistics: light, tint and texture at every scale.

Noise is never reused between images, so a compressor finds no shared content. The arithmetic is in integers,
which is fast and identical on every processor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formatbench.core.columns import Array
from formatbench.sources.synthetic.stable_random import StableRandom

# Noise is kept in sixteenths of a gray level.
_FRACTION_BITS = 4


class NoiseSpectrum(NamedTuple):
    """The peak noise in gray levels at each scale: 1 pixel, 2, 4 and so on."""

    light: Sequence[float]
    tint: Sequence[float]
    texture: Sequence[float]
    """Reached where the canvas is roughest."""


def render_texture(rng: StableRandom, bands: Array, surface: NoiseSpectrum) -> Array:
    """Render `bands` of 4 × images × height × width to pixels of images × height × width × 3."""
    shape = bands.shape[1:]
    luma = _generate_fractal_noise(rng, shape, surface.texture) >> 3
    luma *= bands[3] >> 3
    luma >>= 2
    luma += _generate_fractal_noise(rng, shape, surface.light)
    red = _generate_fractal_noise(rng, shape, surface.tint)
    blue = _generate_fractal_noise(rng, shape, surface.tint)
    pixels = np.empty((*shape, 3), np.uint8)
    # Color noise leaves brightness alone, and is rounded apart from it, as in a decoded JPEG.
    luma >>= _FRACTION_BITS
    tints = (red >> _FRACTION_BITS, -(2 * red + blue) >> _FRACTION_BITS + 2, blue >> _FRACTION_BITS)
    for channel, plane in enumerate(tints):
        plane += luma
        plane += bands[channel]
        pixels[..., channel] = plane.clip(np.int16(0), np.int16(255), out=plane)
    return pixels


def add_grain(rng: StableRandom, pixels: Array) -> Array:
    """Return `pixels` with sensor noise of ±2 gray levels, so that no two frames share pixels."""
    grain = (rng.draw_noise(*pixels.shape).astype(np.int16) * 5 + 128) >> 8
    grain += pixels
    return np.asarray(grain.clip(np.int16(0), np.int16(255)), np.uint8)


def _generate_fractal_noise(rng: StableRandom, shape: tuple[int, ...], peaks: Sequence[float]) -> Array:
    """Return int16 noise summed over the scales of `peaks`, from the coarsest to the finest."""
    count, height, width = shape
    if len(peaks) == 1:
        field = np.zeros(shape, np.int16)
    else:
        coarse = _generate_fractal_noise(rng, (count, height // 2 + 2, width // 2 + 2), peaks[1:])
        field = _upsample_2x(coarse)[:, :height, :width]
    if not peaks[0]:
        return field
    noise = rng.draw_noise(*shape).astype(np.int16)
    noise *= min(255, round(peaks[0] * 2))
    noise >>= 8 - _FRACTION_BITS
    noise += field
    return noise


def _upsample_2x(field: Array) -> Array:
    """Interpolate `field` linearly to twice its size, less the border."""
    count, height, width = field.shape
    wide = np.empty((count, height, width - 1, 2), np.int16)
    step = (field[:, :, 1:] - field[:, :, :-1]) >> 2
    np.add(field[:, :, :-1], step, out=wide[..., 0])
    np.subtract(field[:, :, 1:], step, out=wide[..., 1])
    rows = wide.reshape(count, height, -1)
    tall = np.empty((count, height - 1, 2, rows.shape[2]), np.int16)
    step = (rows[:, 1:] - rows[:, :-1]) >> 2
    np.add(rows[:, :-1], step, out=tall[:, :, 0])
    np.subtract(rows[:, 1:], step, out=tall[:, :, 1])
    return tall.reshape(count, -1, rows.shape[2])
