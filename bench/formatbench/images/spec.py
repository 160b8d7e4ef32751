"""Image specs (how images are stored), the available codecs, and lossy steps."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import Struct, structs

from formatbench.core.columns import Array
from formatbench.core.schema import Form
from formatbench.errors import InputError, UnsupportedError
from formatbench.images.codec import JPEG_QUALITY, MAX_PIXELS, encode_jpeg

type CodecName = Literal["jpeg", "png", "webp", "avif"]
type Chroma = Literal["420", "444"]


@dataclass(frozen=True)
class Codec:
    title: str
    suffix: str
    """The suffix that `detect_image_suffix` returns for its files."""
    encode: Callable[[Array, int, Chroma], bytes]
    """Encodes height × width × (1 or 3) pixels with a quality and a chroma."""
    default_quality: int | None = None
    """None if the codec is lossless."""
    chromas: tuple[Chroma, ...] = ()
    quality_levels: tuple[tuple[int, Chroma | None], ...] = ()
    """The qualities and chromas that `tune` tries, lowest fidelity first."""


def _encode_with_pillow(pixels: Array, pillow_format: str, **options: Any) -> bytes:
    from PIL import Image

    output = io.BytesIO()
    try:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(output, pillow_format, **options)
    except KeyError:
        raise UnsupportedError(
            f"this Pillow cannot write {pillow_format}; pip install --upgrade pillow"
        ) from None
    return output.getvalue()


def _encode_avif(pixels: Array, quality: int, chroma: Chroma) -> bytes:
    # Images are already encoded in parallel. Speed 8 is several times faster than Pillow's default.
    return _encode_with_pillow(
        pixels, "AVIF", quality=quality, subsampling=":".join(chroma), speed=8, max_threads=1
    )


CODECS: dict[CodecName, Codec] = {
    "jpeg": Codec(
        "JPEG",
        "jpg",
        encode_jpeg,
        JPEG_QUALITY,
        ("420", "444"),
        ((60, None), (75, None), (85, None), (90, None), (95, None), (90, "444"), (95, "444"), (98, "444")),
    ),
    "png": Codec("PNG", "png", lambda pixels, quality, chroma: _encode_with_pillow(pixels, "PNG")),
    "webp": Codec(
        "WebP",
        "webp",
        lambda pixels, quality, chroma: _encode_with_pillow(pixels, "WEBP", quality=quality),
        80,
        ("420",),
        ((65, None), (80, None), (90, None), (97, None)),
    ),
    "avif": Codec(
        "AVIF", "avif", _encode_avif, 75, ("420", "444"), ((50, None), (70, None), (80, "444"), (90, "444"))
    ),
}


class ImageSpec(Struct, frozen=True, omit_defaults=True):
    """How images are stored. Formats with equal specs receive identical bytes.

    Each field is an option that every format takes.
    """

    form: Form
    short: int | None = None
    long: int | None = None
    """The maximum short and long side. An image keeps its aspect ratio, and is never enlarged."""
    exact: str | None = None
    """`WIDTHxHEIGHT`, which every image is fitted to."""
    fit: Literal["stretch", "letterbox", "center-crop"] | None = None
    """How an image is resized to `exact`. None means `stretch`."""
    codec: CodecName | None = None
    quality: int | None = None
    chroma: Chroma | None = None
    restarts: bool | None = None
    """Whether each JPEG is losslessly given restart markers, so that a crop decodes only its own rows."""

    def __str__(self) -> str:
        """Return the `-f` options that select this spec. A codec implies the form."""
        options = structs.asdict(self) | ({"form": None} if self.codec else {})
        return ",".join(f"{key}={value}".lower() for key, value in options.items() if value is not None)

    @property
    def resizes(self) -> bool:
        return any(size is not None for size in (self.short, self.long, self.exact))

    @property
    def exact_size(self) -> tuple[int, int] | None:
        """`exact` as (height, width)."""
        match = re.fullmatch(r"([0-9]{1,9})(?:[xX×]([0-9]{1,9}))?", self.exact or "")
        return match and (int(match[2] or match[1]), int(match[1]))

    def to_pixel_spec(self) -> ImageSpec:
        """Return a spec with the same sizes in the `pixels` form."""
        return structs.replace(self, form="pixels", codec=None, quality=None, chroma=None, restarts=None)

    def compute_stored_sizes(self, sizes: Array) -> Array:
        """Return the stored heights and widths of images whose source sizes are `sizes[:, :2]`."""
        source_sizes = sizes[:, :2].astype(np.int64)
        if size := self.exact_size:
            return np.full_like(source_sizes, size)
        scale = np.ones(len(source_sizes))
        for max_side, sides in (self.short, source_sizes.min(axis=1)), (self.long, source_sizes.max(axis=1)):
            if max_side:
                scale = np.minimum(scale, min(max_side, MAX_PIXELS) / sides)
        stored_sizes: Array = np.maximum(1, np.rint(source_sizes * scale[:, np.newaxis])).astype(np.int64)
        return stored_sizes

    def to_canonical(self) -> ImageSpec:
        """Return this spec in canonical form. Raises `InputError` for invalid or conflicting options."""
        for option in ("short", "long"):
            if (side := getattr(self, option)) is not None and side < 1:
                raise InputError(f"{option} must be a number of pixels >= 1, not {side}.")
        height, width = self.exact_size or (0, 0)
        if self.exact is not None and not 0 < height * width <= MAX_PIXELS:
            raise InputError(
                f"exact is width x height, like 224x224, within {MAX_PIXELS:,} pixels, not {self.exact!r}."
            )
        if self.exact and (self.short or self.long):
            raise InputError("exact fixes both sides. Leave out short and long.")
        if self.fit and not self.exact:
            raise InputError("fit says how an image reaches an exact size. Add exact=, or leave it out.")
        codec_name = self.codec or (None if self.quality is None and not self.chroma else "jpeg")
        if codec_name and self.quality is not None and not CODECS[codec_name].default_quality:
            raise InputError(f"{codec_name} is lossless, and has no quality. Leave that out.")
        if codec_name and self.chroma and self.chroma not in CODECS[codec_name].chromas:
            raise InputError(f"{codec_name} cannot have chroma={self.chroma}. Leave that out.")
        if self.restarts and codec_name not in (None, "jpeg"):
            raise InputError(f"restarts applies only to JPEG, not to codec={codec_name}. Leave it out.")
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise InputError(f"quality is a number from 1 to 100, not {self.quality}.")
        exact, fit = self.exact and f"{width}x{height}", None if self.fit == "stretch" else self.fit
        return structs.replace(self, exact=exact, fit=fit, codec=codec_name, restarts=self.restarts or None)


DEFAULT_IMAGE_SPEC = ImageSpec("encoded")
"""The spec of a `-f` argument without image options, which leaves images unchanged."""


class Loss(Struct, frozen=True, omit_defaults=True):
    """One lossy step between a source and a store. An `earlier` step precedes the source itself."""

    step: Literal["earlier", "resize", "encode", "round", "drop"]
    description: str
    psnr_decibels: float | None = None
    """The PSNR of an encoding, relative to its input pixels."""
