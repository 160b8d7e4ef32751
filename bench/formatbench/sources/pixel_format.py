"""The channel count and value ranges of a source's encoded images, and the channels that decoding drops.

Both are inferred from the whole source, so that an image has the same pixels in every split and subset.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError
from formatbench.images import codec
from formatbench.images.bit_depth import FULL_UINT16_RANGE
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.listing import Listing


class DroppedChannelsError(InputError):
    """Decoding would drop a band, a page or an alpha channel, and `--drop-channels` is not set."""


class PixelFormat:
    """Infers each property on first use, and records it in `info`. `indices` are the selected items."""

    def __init__(self, listing: Listing, indices: Indices, info: DatasetInfo, drop_channels: bool) -> None:
        self._listing, self._indices, self._info = listing, indices, info
        self._drop_channels, self._scanned_dtypes = drop_channels, {"uint8"}

    @cached_property
    def channel_count(self) -> int:
        return 1 if all(header.is_gray for _, header in self._iter_encoded_images()) else 3

    def add_image(self, name: str, data: bytes, header: codec.ImageHeader) -> None:
        """Record what decoding `data` needs and loses. Raises `DroppedChannelsError` without the flag."""
        if header.dropped_content:
            self.drop_content(name, header.dropped_content)
        elif header.has_alpha and is_drawn_in_alpha(_decode_rgba(data)):
            self.drop_content(name, "an alpha channel that holds the image's content")
        if header.dtype not in self._scanned_dtypes:
            self._scanned_dtypes.add(header.dtype)
            self.set_range(header.dtype, self._compute_range(header.dtype))

    def drop_content(self, name: str, content: str) -> None:
        """Record that decoding the image `name` drops `content`, if `--drop-channels` allows that."""
        if not self._drop_channels:
            raise DroppedChannelsError(
                f"{self._info.name}, {name}: decoding would drop {content}. Save the image as one page of "
                "gray or RGB. Pass --drop-channels to accept that loss."
            )
        self._info.add_loss(f"decoding drops {content}")

    def set_range(self, dtype: str, value_range: tuple[float, float]) -> None:
        low, high = map(float, value_range)
        self._info.add_loss(f"values from {low:g} to {high:g} scaled to 8 bits when decoded")
        # The decoder's default needs no entry, so the fingerprint of such a source is that of its bytes.
        if dtype == "float32" or value_range != FULL_UINT16_RANGE:
            self._info.pixel_ranges += ((dtype, (low, high)),)

    def _iter_encoded_images(self) -> Iterator[tuple[bytes, codec.ImageHeader]]:
        # The selected items come first, so that a scan that stops early opens no other file.
        for iter_images in self._listing.iter_probe_images, self._listing.iter_other_images:
            for image in iter_images(self._indices):
                for data in image if isinstance(image, list) else [image]:
                    with suppress(InputError):
                        if isinstance(data, bytes):
                            yield data, codec.read_header(data)

    def _compute_range(self, dtype: str) -> tuple[float, float]:
        """Return the black and white levels of all images of `dtype`."""
        low, high = 0.0, 0.0
        for data, header in self._iter_encoded_images():
            with suppress(InputError):
                if header.dtype == dtype:
                    values = codec.decode_values(data)
                    finite = values[np.isfinite(values)]
                    low, high = (
                        min(low, float(finite.min(initial=0))),
                        max(high, float(finite.max(initial=0))),
                    )
            if dtype == "uint16" and infer_white_level(high) == 0xFFFF:
                break
        if low < 0:
            return low, high
        return 0, 1 if dtype == "float32" and high <= 1 else infer_white_level(high)


def infer_white_level(max_value: float) -> float:
    """Return the maximum of the narrowest common bit depth, from 8 to 16, that holds `max_value`."""
    return next((level for level in (0xFF, 0x3FF, 0xFFF, 0x3FFF, 0xFFFF) if max_value <= level), max_value)


def is_drawn_in_alpha(rgba: Array) -> bool:
    """Return whether most visible pixels of `rgba` have the color of its most transparent pixel."""
    pixels = rgba.reshape(-1, 4)
    background = pixels[pixels[:, 3].argmin()]
    visible = pixels[pixels[:, 3] > background[3], :3]
    return 2 * int((visible == background[:3]).all(axis=1).sum()) > len(visible)


def _decode_rgba(data: bytes) -> Array:
    from PIL import Image

    with Image.open(io.BytesIO(data)) as image, codec.translate_decoding_errors(image):
        return np.asarray(image.convert("RGBA"))
