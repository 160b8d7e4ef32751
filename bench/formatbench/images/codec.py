"""The one image decoder that every format shares, and the JPEG encoder."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import simplejpeg

from formatbench.core.columns import Array
from formatbench.core.schema import PixelRanges
from formatbench.errors import DamagedError, InputError
from formatbench.images import bit_depth, jpeg

if TYPE_CHECKING:
    from PIL import Image

# Above today's largest camera sensors, and below Pillow's decompression bomb limit.
MAX_PIXELS = 160_000_000
JPEG_QUALITY = 90
# Huffman coding needs at least one bit per block of 64 pixels. With less data, libjpeg pads the image.
_MAX_JPEG_PIXELS_PER_BYTE = 64 * 8
# Arithmetic coding can need less, so images that take little memory are exempt from that check.
_MAX_UNCHECKED_PIXELS = 4_000_000

_CODECS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_GRAY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError)
_ORIENTATION_TAG = 0x0112
_SUBFILE_TYPE_TAG = 254
_SAMPLES_PER_PIXEL_TAG = 277
_EXTRA_SAMPLES_TAG = 338
# The subfile types of a TIFF page that is a smaller copy or a transparency mask of another page.
_DERIVED_PAGE_FLAGS = 0b101
# JFIF, a color profile, a comment, both kinds of table, a baseline or progressive frame, and restarts.
_BASIC_SEGMENT_MARKERS = {bytes((0xFF, code)) for code in (0xE0, 0xE2, 0xFE, 0xDB, 0xC4, 0xC0, 0xC2, 0xDD)}
_JPEG_MODES = {"Gray": "L", "YCbCr": "RGB"}


class ImageHeader(NamedTuple):
    height: int
    width: int
    is_gray: bool
    mode: str = "RGB"
    """The Pillow mode of the stored pixels."""
    orientation: int = 1
    """The EXIF orientation from 1 (upright) to 8, or 0 if the tag is invalid."""
    dtype: str = "uint8"
    """The type of the stored values."""
    has_alpha: bool = False
    dropped_content: str = ""
    """A description of the pages or bands that decoding drops, if any."""

    @property
    def is_transposed(self) -> bool:
        """Whether applying the EXIF orientation changes the image's size."""
        return self.orientation >= 5 and self.height != self.width

    @property
    def upright_size(self) -> tuple[int, int]:
        """The height and width after applying the EXIF orientation."""
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


def read_header(data: bytes | Array) -> ImageHeader:
    """Return the header of the encoded image `data`, without decoding it."""
    if header := _read_basic_jpeg_header(data):
        return header
    with _open_image(data) as image:
        header = ImageHeader(
            image.height,
            image.width,
            image.mode in _GRAY_MODES,
            image.mode,
            _read_orientation(image),
            bit_depth.get_value_dtype(image),
            image.mode.endswith("A") or (image.mode == "P" and "transparency" in image.info),
        )
        with translate_decoding_errors(image):
            return header._replace(dropped_content=_describe_dropped_content(image))


def is_exif_rotated(data: Array, size: tuple[int, ...], apply_exif: bool) -> bool:
    """Return whether `decode_into` applies the EXIF orientation, for a sample of `size` (height, width)."""
    with suppress(ValueError):
        # This may run during a timed write, and simplejpeg parses a header much faster than Pillow.
        if not apply_exif and simplejpeg.decode_jpeg_header(data)[:2] == size:
            return False
    header = read_header(data)
    return _is_rotated_to_size(header, size) and (apply_exif or header[:2] != size)


def _is_rotated_to_size(header: ImageHeader, size: tuple[int, ...]) -> bool:
    return header.orientation > 1 and header.upright_size == size


def is_rescaled(data: Array, ranges: PixelRanges) -> bool:
    """Return whether `decode_into` scales `data` by one of `ranges`, which other decoders do not know."""
    return bool(ranges) and read_header(data).dtype in dict(ranges)


def validate_image(data: bytes) -> ImageHeader:
    """Return the header of `data`. Raises `DamagedError` if the image is truncated or corrupt."""
    header = read_header(data)
    try:
        # The smallest scale still reads every coefficient, at a fraction of the cost.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError:
        _decode_with_pillow(data, 1 if header.is_gray else 3)
    return header


def decode_into(data: bytes | Array, out: Array, apply_exif: bool = False, ranges: PixelRanges = ()) -> None:
    """Decode `data` into the contiguous uint8 array `out` of height × width × (1 or 3).

    The EXIF orientation is applied if `apply_exif` is true, or if only the rotated image fits `out`.
    Values of more than 8 bits are scaled by `ranges`.
    """
    must_rotate = apply_exif and _is_rotated_to_size(read_header(data), out.shape[:2])
    try:
        actual_size = None if must_rotate else _decode_jpeg_into(data, out)
    except ValueError:
        # Not a JPEG, or a malformed one. Pillow tolerates minor errors.
        actual_size = None
    if actual_size is None or (actual_size != out.shape[:2] and actual_size == out.shape[1::-1]):
        decode = _decode_unrotated if must_rotate or actual_size else _decode_with_pillow
        pixels = decode(data, out.shape[2], ranges)
        if must_rotate or pixels.shape[:2] != out.shape[:2]:
            pixels = apply_orientation(pixels, read_header(data).orientation)
        actual_size = pixels.shape[:2]
        if actual_size == out.shape[:2]:
            out[...] = pixels
    if actual_size != out.shape[:2]:
        height, width = actual_size
        raise DamagedError(
            f"the image is {width}×{height}, but its sample says {out.shape[1]}×{out.shape[0]}"
        )


def decode_rows(
    data: Array, size: list[int], buffer: Array, rows: slice, scale_divisor: int, apply_exif: bool
) -> Array | None:
    """Decode a JPEG of `size` into `buffer` at 1 / `scale_divisor` scale, as gray or RGBX.

    Only `rows` of the result are valid. Return None unless `data` is a well-formed, upright, grayscale or
    YCbCr JPEG of that size.
    """
    height, width, channels = size
    with suppress(ValueError, IndexError):
        *actual_size, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        is_supported = colorspace == "Gray" or (colorspace == "YCbCr" and channels == 3)
        is_rotated = apply_exif and read_header(data).orientation > 1
        if actual_size == [height, width] and is_supported and not is_rotated:
            shape = -(-height // scale_divisor), -(-width // scale_divisor), 1 if channels == 1 else 4
            jpeg.decode_rows(data, height, pixels := np.ndarray(shape, np.uint8, buffer), rows, scale_divisor)
            return pixels
    return None


def decode_image(data: bytes | Array, channels: int = 3) -> Array:
    header = read_header(data)
    out = np.empty((header.height, header.width, channels), np.uint8)
    decode_into(data, out)
    return out


def decode_values(data: bytes) -> Array:
    """Return the unscaled height × width × (1 or 3) values of an image with more than 8 bits per channel."""
    with _open_image(data) as image, translate_decoding_errors(image):
        if image.mode in _GRAY_MODES:
            return np.asarray(image)[..., np.newaxis]
        orientation = image.getexif().get(_ORIENTATION_TAG, 1) if image.format == "TIFF" else 1
        return apply_orientation(bit_depth.decode_color_values(image, data), orientation)


@contextmanager
def translate_decoding_errors(image: Image.Image) -> Iterator[None]:
    """Raise the errors of Pillow and imagecodecs in decoding `image` as `InputError`."""
    try:
        yield
    except (*_PILLOW_ERRORS, RuntimeError, LookupError, TypeError, struct.error) as error:
        raise DamagedError("the image's data is truncated or corrupt") from error
    except MemoryError:
        raise InputError(f"the image's {image.width}×{image.height} pixels do not fit in memory") from None


def encode_jpeg(pixels: Array, quality: int = JPEG_QUALITY, chroma: str = "420") -> bytes:
    """Encode height × width × (1 or 3) pixels, by default with the 4:2:0 chroma that most tools use."""
    is_gray = pixels.shape[2] == 1
    encoded: bytes = simplejpeg.encode_jpeg(
        np.ascontiguousarray(pixels),
        quality=quality,
        colorspace="GRAY" if is_gray else "RGB",
        colorsubsampling="Gray" if is_gray else chroma,
        fastdct=False,
    )
    return encoded


def _read_basic_jpeg_header(data: bytes | Array) -> ImageHeader | None:
    """Parse a JPEG header 5 times faster than Pillow. None for an unusual JPEG, or one that may have EXIF."""
    view, offset = data if isinstance(data, bytes) else data.data, 2
    with suppress(ValueError):
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        while (marker := bytes(view[offset : offset + 2])) in _BASIC_SEGMENT_MARKERS:
            offset += 2 + int.from_bytes(view[offset + 2 : offset + 4])
        if (
            marker == jpeg.START_OF_SCAN
            and colorspace in _JPEG_MODES
            and height * width <= _MAX_UNCHECKED_PIXELS
        ):
            return ImageHeader(height, width, colorspace == "Gray", _JPEG_MODES[colorspace])
    return None


def _read_orientation(image: Image.Image) -> int:
    from PIL import Image

    # Pillow rotates a TIFF itself.
    if image.info.keys().isdisjoint(("exif", "xmp", "XML:com.adobe.xmp")) or image.format == "TIFF":
        return 1
    try:
        # The base method reads EXIF and then XMP. PNG's override would decode the image to search for more.
        value = Image.Image.getexif(image).get(_ORIENTATION_TAG, 1)
    except (*_PILLOW_ERRORS, struct.error):
        return 0
    return value if isinstance(value, int) and 1 <= value <= 8 else 0


def _describe_dropped_content(image: Image.Image) -> str:
    if image.format != "TIFF":
        # The other frames of an MPO are previews or stereo views of the first.
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        return "every frame after the first" if is_animated else ""
    tags, color_count = image.getexif(), len(image.getbands()) - image.mode.endswith("A")
    has_alpha = tags.get(_EXTRA_SAMPLES_TAG, 0) not in (0, (0,)) and image.mode.endswith("A")
    if tags.get(_SAMPLES_PER_PIXEL_TAG, 1) > color_count + has_alpha:
        return f"every band after the first {color_count}"
    for page in range(1, getattr(image, "n_frames", 1)):
        image.seek(page)
        if not image.getexif().get(_SUBFILE_TYPE_TAG, 0) & _DERIVED_PAGE_FLAGS:
            return "every page or band after the first"
    return ""


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return a view of `pixels` that is rotated and mirrored by the EXIF `orientation`."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _decode_jpeg_into(data: bytes | Array, out: Array) -> tuple[int, ...] | None:
    height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    if (height, width) != out.shape[:2]:
        return height, width
    is_gray = out.shape[2] == 1
    if colorspace != "Gray" and (is_gray or colorspace != "YCbCr"):
        return None
    jpeg.decode_pixels(data, out)
    return height, width


def _decode_unrotated(data: bytes | Array, channels: int, ranges: PixelRanges) -> Array:
    """Decode `data` without its EXIF orientation, using the same decoder as for an upright image."""
    with suppress(ValueError):
        height, width, _, _ = simplejpeg.decode_jpeg_header(data)
        if height * width <= MAX_PIXELS:
            pixels = np.empty((height, width, channels), np.uint8)
            if _decode_jpeg_into(data, pixels):
                return pixels
    return _decode_with_pillow(data, channels, ranges)


def _decode_with_pillow(data: bytes | Array, channels: int, ranges: PixelRanges = ()) -> Array:
    data = bytes(data)
    with _open_image(data) as image, translate_decoding_errors(image):
        if image.format in ("JPEG", "MPO"):
            # Pillow fills a JPEG that ends early with gray, if it has an end marker.
            jpeg.check_scan_data(data)
        value_range = dict(ranges).get(bit_depth.get_value_dtype(image)) if ranges else None
        if value_range or image.mode.startswith(("I", "F")):
            return bit_depth.scale_to_uint8(decode_values(data), value_range)
        converted = image.convert("RGBA") if "transparency" in image.info and image.mode == "P" else image
        pixels = np.asarray(converted.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(*pixels.shape[:2], channels)


def _open_image(data: bytes | Array) -> Image.Image:
    from PIL import Image

    size_error = InputError(f"the image has more than {MAX_PIXELS:,} pixels, which is the limit")
    try:
        image = Image.open(io.BytesIO(data if isinstance(data, bytes) else data.tobytes()), formats=_CODECS)
    except Image.DecompressionBombError:
        raise size_error from None
    except _PILLOW_ERRORS as error:
        raise DamagedError(f"the bytes are not an image in a known codec ({', '.join(_CODECS)})") from error
    if image.height * image.width > MAX_PIXELS:
        raise size_error
    max_pixels = max(_MAX_UNCHECKED_PIXELS, len(data) * _MAX_JPEG_PIXELS_PER_BYTE)
    if image.format in ("JPEG", "MPO") and image.height * image.width > max_pixels:
        raise DamagedError(f"the image claims {image.width}×{image.height} pixels, and its bytes hold fewer")
    return image
