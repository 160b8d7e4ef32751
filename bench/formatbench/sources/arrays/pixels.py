"""Interpret raw arrays as images: their axis order, and the form that holds their values without loss."""

import math
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.core.schema import Form
from formatbench.errors import InputError
from formatbench.images import codec
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions
from formatbench.sources.pixel_format import infer_white_level

CHANNEL_COUNTS = (1, 3, 4)
RAW_REMEDY = "If one holds raw pixels, name it with --image-key and give --shape."
# Smaller arrays are more likely boxes, points or features than images.
MIN_IMAGE_SIDE = 8
# How far float32 arithmetic can move k / 255 * 255 from k.
_ROUNDING_TOLERANCE = 1e-4
# Floats read in the wrong byte order have exponents from all over the range.
_MAX_MAGNITUDE = 1e15
_MIN_MAGNITUDE = 1e-37


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def parse_raw_dtype(options: SourceOptions) -> np.dtype[np.generic]:
    try:
        dtype = np.dtype(options.dtype or "uint8")
    except TypeError, ValueError, SyntaxError:
        dtype = np.dtype(object)
    if dtype.kind not in "uif":
        raise InputError(f"--dtype is {options.dtype!r}. Name a number type, such as uint8 or float32.")
    return dtype.newbyteorder(">" if options.byte_order == "big" or dtype.byteorder == ">" else "<")


def find_square_side(value_count: int) -> int | None:
    side = math.isqrt(value_count)
    return side if side * side == value_count and side >= MIN_IMAGE_SIDE else None


def infer_row_shape(value_count: int, context: str, log: ImportLog) -> tuple[int, ...]:
    """Return the shape of a flattened image of `value_count` values. Only a grayscale square is inferred."""
    if side := find_square_side(value_count):
        log.add_note(
            f"Rows of {value_count:,} values are read as {side}x{side} gray; --shape overrides that."
        )
        return side, side
    side = find_square_side(value_count // 3) if value_count % 3 == 0 else None
    suggestion = f"{side}x{side}x3, or 3x{side}x{side} if channels come first" if side else "HxW or HxWxC"
    raise InputError(
        f"{context} has {value_count:,} values per image but no shape. Pass --shape {suggestion}."
    )


def check_shape(shape: tuple[int, ...], context: str) -> None:
    """Raise `InputError` if `shape` is not a valid image shape, before any memory is allocated for it."""
    if len(shape) == 3 and shape[0] not in CHANNEL_COUNTS and shape[2] not in CHANNEL_COUNTS:
        raise InputError(f"{context}: {format_shape(shape)} has no first or last axis of 1, 3 or 4 channels.")
    if min(shape) < 1:
        raise InputError(f"{context}: an image of {format_shape(shape)} has no pixels.")
    channels = 1 if len(shape) == 2 else shape[2] if shape[2] in CHANNEL_COUNTS else shape[0]
    if math.prod(shape) // channels > codec.MAX_PIXELS:
        raise InputError(
            f"{context}: {format_shape(shape)} is over the limit of {codec.MAX_PIXELS:,} pixels."
        )


def to_channels_last(image: Array) -> Array:
    if image.ndim == 2:
        return image[..., np.newaxis]
    first, _, last = image.shape
    is_channels_last = last in (1, 3) or first not in CHANNEL_COUNTS or first == last
    return image if is_channels_last else image.transpose(1, 2, 0)


@dataclass(frozen=True)
class PixelConversion:
    """One conversion for all the arrays of a dataset."""

    form: Form
    channels: int
    same_size: bool
    scale: float
    """The factor from a source value to a pixel value."""
    white_level: float = 0
    """The value that decodes to 255, if the arrays are stored as 16-bit PNG."""

    @classmethod
    def from_listing(cls, listing: Listing, indices: Indices, source: str, log: ImportLog) -> PixelConversion:
        """Choose the form `pixels` if all images fit uint8, `encoded` if they are uint16, or else `tensor`.

        Only `same_size` depends on which `indices` are selected.
        """
        selected = zip(listing.iter_probe_images(indices), repeat(True))
        others = zip(listing.iter_other_images(indices), repeat(False))
        sizes, dtypes, scales, max_value, channels = set(), set(), [1, 255], 0.0, 1
        for image, is_selected in chain(selected, others):
            assert isinstance(image, np.ndarray)
            if is_selected:
                sizes.add(image.shape[:2])
            dtypes.add(image.dtype.type)
            image = image[..., :3]
            channels = max(channels, image.shape[2])
            scales = [scale for scale in scales if _fits_uint8(image, scale)]
            if not scales:
                max_value = max(max_value, _check_floats(image, source))
        same_size = len(sizes) == 1
        types = " and ".join(sorted(dtype.__name__ for dtype in dtypes))
        if scales:
            if dtypes != {np.uint8}:
                description = "whole numbers up to 255" if scales[0] == 1 else "multiples of 1/255"
                log.add_note(f"The {types} values are all {description}, so they are read as 8-bit pixels.")
            return cls("pixels", channels, same_size, scales[0])
        if dtypes == {np.uint16}:
            white = infer_white_level(max_value)
            log.add_note(f"The 16-bit values are kept as PNG, and decoded with {white:,} as white.")
            return cls("encoded", channels, False, 1, white)
        if not same_size:
            raise InputError(
                f"{source} has {types} images that are not 8-bit pixels, so they are tensors, but tensors "
                "must share one size. Resize them, or save them as uint8."
            )
        log.add_note(f"The {types} values are not 8-bit pixels, so they are kept as a float32 tensor.")
        return cls("tensor", channels, same_size, 1)

    def convert(self, image: Array) -> bytes | Array:
        if image.shape[2] != self.channels:
            image = image[..., :3] if image.shape[2] == 4 else image.repeat(3, axis=2)
        if self.form == "encoded":
            from imagecodecs import png_encode

            return bytes(png_encode(np.ascontiguousarray(image, np.uint16), level=1))
        if self.form == "tensor":
            return np.ascontiguousarray(image, np.float32)
        if image.dtype != np.uint8:
            image = np.rint(image.astype(np.float32) * self.scale)
        return np.ascontiguousarray(image, np.uint8)


def has_fourth_band(image: Array) -> bool:
    """Return whether `image` has a fourth channel that varies. An array does not say whether it is alpha."""
    return image.shape[2] == 4 and bool((image[..., 3] != image[0, 0, 3]).any())


def _fits_uint8(image: Array, scale: int) -> bool:
    if image.dtype.kind != "f":
        return scale == 1 and (image.dtype == np.uint8 or bool(image.min() >= 0 and image.max() <= 255))
    if not (image.min() >= 0 and image.max() <= 255 / scale):
        return False
    scaled = image.astype(np.float64) * scale
    rounded = np.rint(scaled)
    return bool((np.abs(scaled - rounded) <= _ROUNDING_TOLERANCE * (rounded > 0)).all())


def _check_floats(image: Array, source: str) -> float:
    """Return the largest magnitude in `image`. Raise `InputError` if it is implausible for a pixel."""
    with np.errstate(invalid="ignore"):
        max_value = np.abs(image.astype(np.float64)).max()
    if not max_value < _MAX_MAGNITUDE or 0 < max_value < _MIN_MAGNITUDE:
        raise InputError(
            f"{source} has an image whose largest value is {max_value:.3g}, which is no pixel. "
            "For raw bytes, check --dtype and --byte-order."
        )
    return float(max_value)
