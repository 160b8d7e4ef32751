"""Images with more than 8 bits per channel: their stored values, and the scaling of those to uint8."""

from typing import TYPE_CHECKING

import numpy as np

from formatbench.core.columns import Array

if TYPE_CHECKING:
    from PIL import Image

FULL_UINT16_RANGE = (0.0, 65535.0)
_BITS_PER_SAMPLE_TAG = 258
_PLANAR_CONFIGURATION_TAG = 284
_DTYPE_BY_MODE = {"I": "int32", "F": "float32"} | dict.fromkeys(("I;16", "I;16L", "I;16B", "I;16N"), "uint16")


def get_value_dtype(image: Image.Image) -> str:
    """Return the dtype of the values that the unloaded `image` stores, which its Pillow mode may truncate."""
    if image.mode in ("RGB", "RGBA") and image.format == "TIFF":
        return "uint16" if np.max(image.getexif().get(_BITS_PER_SAMPLE_TAG, 8)) == 16 else "uint8"
    if image.mode in ("RGB", "RGBA") and image.format == "PNG":
        return "uint16" if ";16" in str(getattr(image, "tile", "")) else "uint8"
    return _DTYPE_BY_MODE.get(image.mode, "uint8")


def decode_color_values(image: Image.Image, data: bytes) -> Array:
    """Return the uint16 RGB values of the PNG or TIFF `data`, of which Pillow keeps only the high bytes."""
    import imagecodecs

    values: Array = imagecodecs.tiff_decode(data) if image.format == "TIFF" else imagecodecs.png_decode(data)
    if image.format == "TIFF" and image.getexif().get(_PLANAR_CONFIGURATION_TAG) == 2:
        values = values.transpose(1, 2, 0)
    return values[..., :3] if values.shape[2] >= 3 else values[..., :1]


def scale_to_uint8(values: Array, value_range: tuple[float, float] | None) -> Array:
    """Map `value_range` to 0..255. Without one, integers are 16-bit, and floats are 0..1 or 0..255."""
    if value_range is None and values.dtype.kind == "f":
        value_range = 0, 1 if 0 <= values.min() <= values.max() <= 1 else 255
    low, high = value_range or FULL_UINT16_RANGE
    scaled = (np.nan_to_num(values.astype(np.float64), copy=False, nan=low) - low) * (255 / (high - low))
    pixels: Array = np.rint(scaled.clip(0, 255)).astype(np.uint8)
    return pixels
