"""The encode stage of the image pipeline, and statistics of the loss from resizing and encoding."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from formatbench.core.columns import Array
from formatbench.core.schema import Schema
from formatbench.errors import UnsupportedError
from formatbench.images import codec
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.pixel_statistics import compute_psnr_decibels, compute_squared_error
from formatbench.images.spec import CODECS, CodecName, ImageSpec, Loss

_CODEC_OF_SUFFIX = {codec_info.suffix: name for name, codec_info in CODECS.items()}


class EncodedImage(NamedTuple):
    data: Array
    lossy_codec: CodecName | None = None
    squared_error: float = 0.0
    value_count: int = 0
    """The number of values that `squared_error` is summed over."""
    is_original: bool = False


def choose_codec(
    item: Array, size: Sequence[int], is_changed: bool, schema: Schema, spec: ImageSpec
) -> tuple[CodecName, bool]:
    """Return the codec that `spec` implies for the image `item`, and whether its bytes may be stored as is.

    `size` is its decoded shape, and `is_changed` says whether the transform stage changes its pixels.
    """
    if schema.form != "encoded":
        return spec.codec or "jpeg", False
    source_codec = _CODEC_OF_SUFFIX.get(detect_image_suffix(item[:SIGNATURE_BYTES].tobytes()) or "")
    may_keep = not is_changed and spec.codec in (None, source_codec)
    if may_keep and spec.codec:
        # Naming a codec is how a user gets bytes that are right for readers that ignore EXIF and ranges.
        may_keep = not codec.is_exif_rotated(item, tuple(size[:2]), schema.apply_exif)
        may_keep = may_keep and not codec.is_rescaled(item, schema.pixel_ranges)
    return spec.codec or source_codec or "png", may_keep


def encode_image(pixels: Array, codec_name: CodecName, spec: ImageSpec) -> EncodedImage:
    """Encode `pixels` at the quality and chroma of `spec`, and measure the error of a lossy `codec_name`."""
    encoder = CODECS[codec_name]
    try:
        data = encoder.encode(pixels, spec.quality or encoder.default_quality or 0, spec.chroma or "420")
    except (ValueError, OSError, RuntimeError) as error:
        raise UnsupportedError(f"{encoder.title} cannot hold it ({error}); set long= or codec=") from error
    if encoder.default_quality is None:
        return EncodedImage(np.frombuffer(data, np.uint8))
    codec.decode_into(data, decoded := np.empty(pixels.shape, np.uint8))
    squared_error = compute_squared_error(pixels, decoded)
    return EncodedImage(np.frombuffer(data, np.uint8), codec_name, squared_error, pixels.size)


class LossStatistics(msgspec.Struct):
    """Counts of what resizing and encoding changed. The statistics of batches are additive."""

    samples: int = 0
    resized: int = 0
    lost_boxes: int = 0
    images: int = 0
    kept_images: int = 0
    """The number of images that still have the source's bytes."""
    squared_error: float = 0.0
    values: int = 0
    codecs: frozenset[CodecName] = frozenset()

    def add_images(self, images: Iterable[EncodedImage]) -> None:
        for image in images:
            self.images += 1
            self.kept_images += image.is_original
            if image.lossy_codec:
                self.codecs |= {image.lossy_codec}
                self.squared_error += image.squared_error
                self.values += image.value_count

    def merge(self, other: LossStatistics) -> None:
        for name in self.__struct_fields__:
            value, other_value = getattr(self, name), getattr(other, name)
            setattr(self, name, value | other_value if name == "codecs" else value + other_value)

    def list_losses(self, spec: ImageSpec) -> tuple[Loss, ...]:
        losses = []
        if self.resized:
            if spec.exact:
                description = f"fitted to {spec.exact.replace('x', '×')} by {spec.fit or 'stretch'}"
            else:
                sides = (("short", spec.short), ("long", spec.long))
                limits = [f"a {name} side of {max_side}" for name, max_side in sides if max_side]
                description = "scaled down to " + " and ".join(limits)
            description += _format_partial_count(self.resized, self.samples, "samples")
            if self.lost_boxes:
                description += f", which cuts off {self.lost_boxes:,} of the boxes"
            losses.append(Loss("resize", description))
        if self.codecs:
            psnr = compute_psnr_decibels(self.squared_error, self.values)
            chroma = f" with {':'.join(spec.chroma)} chroma" if spec.chroma else ""
            codecs = [CODECS[name] for name in sorted(self.codecs)]
            names = [f"{info.title} at quality {spec.quality or info.default_quality}" for info in codecs]
            encodings = " or ".join(names)
            count_suffix = _format_partial_count(self.images - self.kept_images, self.images, "images")
            description = f"encoded as {encodings}{chroma}{count_suffix}, PSNR {psnr:.1f} dB"
            losses.append(Loss("encode", description, round(psnr, 2) if math.isfinite(psnr) else None))
        return tuple(losses)


def _format_partial_count(count: int, total_count: int, noun: str) -> str:
    return "" if count == total_count else f" ({count:,} of {total_count:,} {noun})"
