"""The fit modes, which resize an image of any size to a model's fixed input size.

| Fit                   | The output shows                                                                 |
|-----------------------|----------------------------------------------------------------------------------|
| `stretch`             | the whole image, distorted if its aspect ratio differs                           |
| `letterbox`           | the whole image at its aspect ratio, centered between gray bars                  |
| `center-crop`         | the largest centered window of the output's shape, or timm's for `crop_pct`      |
| `random-crop`         | a random window of the output's shape, with 25 to 100% of the largest one's area |
| `random-resized-crop` | a random window within `scale` and `ratio`, as in torchvision                    |

Crops and flips depend only on the seed, the epoch and the sample's id. A crop is relative to its image's
size, so a resized copy of a dataset gets the same crops.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.choices import DEFAULT_RATIO, DEFAULT_SCALE, Interpolation
from formatbench.core.choices import Fit as Fit
from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError
from formatbench.images.geometry import Placement
from formatbench.images.resize import get_filter_span, resize_image
from formatbench.images.spec import ImageSpec
from formatbench.type_hints import get_type_arguments

FITS: tuple[Fit, ...] = get_type_arguments(Fit)
RANDOM_FITS: tuple[Fit, ...] = ("random-crop", "random-resized-crop")

# The gray level that YOLO models use for letterbox padding.
PADDING_LEVEL = 114
_MIN_CROP_AREA = 0.25
# torchvision draws this many windows before it falls back to a centered one.
_CROP_ATTEMPTS = 10
_JPEG_DIVISORS = np.array([1, 2, 4, 8])
_APPLICABLE_FITS: dict[str, tuple[Fit, ...]] = {
    "scale": ("random-resized-crop",),
    "ratio": ("random-resized-crop",),
    "crop_pct": ("center-crop",),
    "interpolation": FITS,
}


@dataclass(frozen=True)
class Geometry:
    """The settings of the pipeline's transform stage. The default leaves images unchanged."""

    size: tuple[int, int] | None = None
    """The height and width of every output, which `fit` applies to."""
    fit: Fit | None = "stretch"
    flip: bool = False
    seed: int = 0
    max_size: ImageSpec | None = None
    """Without `size`, the spec whose `short` and `long` limit the size of each image."""
    scale: tuple[float, float] = DEFAULT_SCALE
    ratio: tuple[float, float] = DEFAULT_RATIO
    crop_pct: float | None = None
    interpolation: Interpolation = "bilinear"

    def validate(self) -> Geometry:
        """Return a user's settings in canonical form. Raises `InputError` for an invalid or unused one."""
        if self.fit is not None and self.fit not in FITS:
            raise InputError(f"fit is {self.fit!r}. Choose from: {', '.join(FITS)}.")
        if self.interpolation not in (filters := get_type_arguments(Interpolation)):
            raise InputError(f"interpolation is {self.interpolation!r}. Choose from: {', '.join(filters)}.")
        if not (self.crop_pct is None or (isinstance(self.crop_pct, Real) and 0 < self.crop_pct <= 1)):
            raise InputError(f"crop_pct must be above 0 and at most 1, such as 0.875, not {self.crop_pct!r}.")
        geometry = replace(
            self,
            size=self.size if self.fit else None,
            scale=_validate_range("scale", self.scale),
            ratio=_validate_range("ratio", self.ratio),
        )
        for name, fits in _APPLICABLE_FITS.items():
            if self.fit not in fits and getattr(geometry, name) != getattr(Geometry, name):
                raise InputError(f"{name} has no effect with fit={self.fit!r}. It needs: {', '.join(fits)}.")
        return geometry

    def preserves(self, image_shape: tuple[int, ...] | None) -> bool:
        """Return whether no image of `image_shape` can change. None stands for any shape."""
        if self.flip or self.fit in RANDOM_FITS or self.crop_pct:
            return False
        return self.max_size is None if self.size is None else (image_shape or ())[:2] == self.size

    def compute_placement(self, batch: Batch, epoch: int = 0) -> Placement:
        """Return the placement of each sample of `batch`. Only random choices require its `id` column."""
        sizes, flips = batch["size"], np.zeros(1, bool)
        if self.flip or self.fit in RANDOM_FITS:
            count = 4 + 2 * _CROP_ATTEMPTS * (self.fit == "random-resized-crop")
            random_values = _generate_uniform(batch["id"], self.seed, epoch, count)
            flips = self.flip & (random_values[:, 0] < 0.5)
        if self.size is None:
            output_sizes = self.max_size.compute_stored_sizes(sizes) if self.max_size else sizes[:, :2]
            return Placement.from_sizes(sizes, output_sizes, flip=flips)
        source, output = sizes[:, 1::-1].astype(np.float64), np.array(self.size[::-1])
        window = target = None
        if self.fit == "letterbox":
            inner_size = np.maximum(np.rint(source * (output / source).min(axis=1, keepdims=True)), 1)
            start = (output - inner_size) // 2
            target = np.hstack([start, start + inner_size])
        elif self.fit == "random-resized-crop":
            window = _draw_resized_crops(source, self.scale, self.ratio, random_values[:, 2:])
        elif self.crop_pct:
            window = _compute_timm_crops(source, output, self.crop_pct)
        elif self.fit != "stretch":
            # Multiply before dividing, so that an uncropped side is exact.
            sides = np.minimum(source, source[:, ::-1] * output / output[::-1])
            if self.fit == "random-crop":
                area = 1 - random_values[:, 1:2] * (1 - _MIN_CROP_AREA)
                window = _position_windows(source, sides * np.sqrt(area), random_values[:, 2:])
            else:
                window = _position_windows(source, sides, 0.5)
        return Placement.from_sizes(sizes, self.size, window, target, flips)


def _validate_range(name: str, value: Any) -> tuple[float, float]:
    match tuple(value) if np.iterable(value) else value:
        case Real() as low, Real() as high if 0 < float(low) <= float(high) < np.inf:
            return float(low), float(high)
    raise InputError(f"{name} must be a minimum and a maximum, with 0 < minimum <= maximum, not {value!r}.")


def _position_windows(source: Array, sides: Array, corner: Array | float) -> Array:
    """Return windows of `sides` in images of `source`. `corner` is the fraction of the margin before each."""
    margin = source - sides
    return np.hstack([margin * corner, source - margin * (1 - corner)])


def _draw_resized_crops(
    source: Array, scale: tuple[float, float], ratio: tuple[float, float], random_values: Array
) -> Array:
    """Draw windows from the distribution of torchvision's `RandomResizedCrop`, without rounding to pixels."""
    corner, area_values, ratio_values = np.split(random_values, [2, 2 + _CROP_ATTEMPTS], axis=1)
    areas = source.prod(axis=1, keepdims=True) * (scale[0] + area_values * (scale[1] - scale[0]))
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** ratio_values
    attempts = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2))
    is_inside = (attempts <= source[:, np.newaxis]).all(axis=2)
    has_attempt = is_inside.any(axis=1, keepdims=True)
    fallback = np.minimum(source, source[:, ::-1] * [ratio[1], 1 / ratio[0]])
    sides = np.where(has_attempt, attempts[np.arange(len(source)), is_inside.argmax(axis=1)], fallback)
    return _position_windows(source, sides, np.where(has_attempt, corner, 0.5))


def _compute_timm_crops(source: Array, output: Array, crop_pct: float) -> Array:
    """Return the windows of timm's resize to `output / crop_pct` and center crop, with its rounding."""
    min_size = np.floor(output / crop_pct)
    if min_size[0] == min_size[1]:
        resized = np.floor(min_size * source / source.min(axis=1, keepdims=True))
    else:
        resized = np.rint(source / (source / min_size).min(axis=1, keepdims=True))
    start = np.rint((resized - output) / 2)
    window: Array = np.hstack([start, start + output]) * np.tile(source, 2) / np.tile(resized, 2)
    return window


def _generate_uniform(ids: Indices, seed: int, epoch: int, count: int) -> Array:
    """Return `count` uniform numbers in [0, 1) for each of `ids`, from the seekable SplitMix64 generator."""
    start = np.random.SeedSequence([seed, epoch]).generate_state(1, np.uint64)
    steps = (ids[:, np.newaxis] * count + np.arange(count)).astype(np.uint64)
    bits = start + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    values: Array = (bits >> np.uint64(11)) / 2.0**53
    return values


class Region(NamedTuple):
    """One row of a `Placement` as Python values, which are faster to read in the loop over images."""

    window: list[float]
    target: list[int]
    flip: bool
    scale_divisor: int
    """The image may be decoded at 1 / `scale_divisor` of its size."""
    interpolation: Interpolation

    @property
    def source_rows(self) -> slice:
        """The rows that rendering reads, of the image at 1 / `scale_divisor` of its size."""
        top, bottom = self.window[1] / self.scale_divisor, self.window[3] / self.scale_divisor
        return get_filter_span(top, bottom, self.target[3] - self.target[1], self.interpolation)


def list_regions(placement: Placement, scaled_decode: bool, interpolation: Interpolation) -> list[Region]:
    """Return the rows of `placement`. Each `scale_divisor` is 1 unless `scaled_decode` is true."""
    divisors = [1] * len(placement)
    if scaled_decode:
        # The smallest scale that still has a source pixel for each output pixel.
        max_divisors = 1 / placement.scale.max(axis=1) + 1e-9
        indices = np.maximum(_JPEG_DIVISORS.searchsorted(max_divisors, "right") - 1, 0)
        divisors = _JPEG_DIVISORS[indices].tolist()
    columns = placement.window.tolist(), placement.target.tolist(), placement.flip.tolist(), divisors
    return list(map(Region._make, zip(*columns, [interpolation] * len(placement), strict=True)))


def render_region(pixels: Array, region: Region | None, output: Array, scale_divisor: int = 1) -> None:
    """Resize the `region` of `pixels` into `output`, or copy all of them if `region` is None.

    Both arrays are uint8 of height × width × channels. `pixels` is 1 / `scale_divisor` of the source's size,
    and may be RGBX where `output` is RGB.
    """
    if region is None:
        output[...] = pixels
        return
    (x0, y0, x1, y1), (left, top, right, bottom), flip, _, interpolation = region
    window = x0 / scale_divisor, y0 / scale_divisor, x1 / scale_divisor, y1 / scale_divisor
    resized = resize_image(pixels, bottom - top, right - left, window, interpolation)
    if resized.shape[:2] != output.shape[:2]:
        output[...] = PADDING_LEVEL
    if flip or resized.shape[2] != output.shape[2]:
        # NumPy is several times slower at moving a pixel's few channels than at moving a channel's row.
        target = (output[:, ::-1] if flip else output)[top:bottom, left:right]
        for channel in range(output.shape[2]):
            target[..., channel] = resized[..., channel]
    else:
        output[top:bottom, left:right] = resized
