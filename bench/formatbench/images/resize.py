"""The vectorized resize, shared by the loader and by conversions.

It matches Pillow's antialiased filters, the bilinear one to within one intensity level.
"""

import math
import threading

import numpy as np
from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from formatbench.core.choices import Interpolation
from formatbench.core.columns import Array

_PIXEL_TYPES = {1: PixelType.U8, 2: PixelType.U8x2, 3: PixelType.U8x3, 4: PixelType.U8x4}
_FILTERS = {
    "bilinear": FilterType.bilinear,
    "bicubic": FilterType.catmull_rom,
    "lanczos": FilterType.lanczos3,
}
# How far each filter reads, in output pixels.
_FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


class _ThreadState(threading.local):
    """A resizer reuses its working memory between images, and allows one thread at a time."""

    def __init__(self) -> None:
        self.resizer = Resizer()
        self.uncropped_options = {
            name: ResizeOptions(ResizeAlg.convolution(kind), use_alpha=False)
            for name, kind in _FILTERS.items()
        }
        self.source: ImageData | None = None


_thread_state = _ThreadState()


def resize_image(
    pixels: Array,
    height: int,
    width: int,
    window: tuple[float, float, float, float] | None = None,
    interpolation: Interpolation = "bilinear",
) -> Array:
    """Resize the uint8 `pixels` of height × width × channels, or a `window` of them, to `height` × `width`.

    `window` is xmin, ymin, xmax, ymax in pixels, and may be fractional. The result may be read-only, or
    `pixels` itself.
    """
    rows, columns, channels = pixels.shape
    if window == (0, 0, columns, rows):
        window = None
    if window is None and (rows, columns) == (height, width):
        return pixels
    if channels not in _PIXEL_TYPES:
        planes = [
            resize_image(plane, height, width, window, interpolation)
            for plane in np.split(pixels, channels, axis=2)
        ]
        return np.concatenate(planes, axis=2)
    options, pixel_type = _thread_state.uncropped_options[interpolation], _PIXEL_TYPES[channels]
    is_mapped = channels == 4 and pixels.flags.c_contiguous
    if window is not None:
        left, top, right, bottom = window
        extents = _clamp_extent(left, right, columns), _clamp_extent(top, bottom, rows)
        if not is_mapped:
            row_span = get_filter_span(top, bottom, height, interpolation)
            column_span = get_filter_span(left, right, width, interpolation)
            pixels, left, top = pixels[row_span, column_span], left - column_span.start, top - row_span.start
        options = options.copy()
        options.crop_box = CropBox(left, top, *extents)
    if is_mapped:
        output = np.empty((height, width, 4), np.uint8)
        _thread_state.resizer.resize_pil(_map_to_pillow(pixels), _map_to_pillow(output), options)
        return output
    resized = ImageData(width, height, pixel_type)
    # The library copies each image. Keeping that copy until the next one exists stops malloc from unmapping
    # the buffers of every image, whose page faults would double the time to decode and resize it.
    _thread_state.source = ImageData(pixels.shape[1], len(pixels), pixel_type, pixels.tobytes())
    _thread_state.resizer.resize(_thread_state.source, resized, options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(height, width, channels)


def get_filter_span(start: float, stop: float, output_side: int, interpolation: Interpolation) -> slice:
    """Return the source pixels that are read to resize the range `start` to `stop` to `output_side`."""
    margin = _FILTER_RADII[interpolation] * max(1, (stop - start) / output_side)
    return slice(max(0, math.floor(start - margin)), math.ceil(stop + margin))


def _map_to_pillow(pixels: Array) -> Image.Image:
    """Return an image that shares the memory of `pixels`, which the library resizes without a copy.

    CMYK is the one mode of four independent channels that both Pillow maps and the library accepts.
    """
    return Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK", 0, 1)


def _clamp_extent(start: float, stop: float, side: int) -> float:
    """Return `stop - start`, limited to `side`. The library rejects a window that exceeds it by rounding."""
    extent = min(stop, side) - start
    return extent if start + extent <= side else extent - 1e-9
