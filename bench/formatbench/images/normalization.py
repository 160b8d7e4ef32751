"""The normalize stage of the image pipeline, and its settings."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from msgspec.structs import replace

from formatbench.core.columns import Array
from formatbench.core.compiled import native
from formatbench.core.schema import Schema, TensorSettings
from formatbench.errors import InputError, UnsupportedError

type Channels = float | Sequence[float]
"""One number for all channels, or one per channel."""

# NumPy processes this many values at a time, so that its three passes hit the CPU cache.
_CHUNK_VALUES = 1 << 18


def normalize(
    pixels: Array,
    tensor: TensorSettings | None,
    channels_first: bool = False,
    allocate: Callable[..., Array] = np.empty,
    stored: TensorSettings | None = None,
) -> Array:
    """Return a contiguous copy of the N × H × W × C `pixels`, as `(pixels - tensor.mean) / tensor.std`.

    With `tensor=None` the values and their type are kept. With `channels_first` the copy is N × C × H × W.
    `allocate` has the signature of `numpy.empty`. The C module and NumPy give identical values.
    If `pixels` are float32 values that were normalized by `stored`, that normalization is undone first.
    """
    images = pixels.transpose(0, 3, 1, 2) if channels_first else pixels
    output = allocate(images.shape, np.float32 if tensor else images.dtype)
    _, height, width, channels = pixels.shape
    if native and channels_first and channels == 3 and pixels.dtype == np.uint8 and pixels.flags.c_contiguous:
        coefficients = _get_coefficients(tensor, ()) if tensor else ()
        native.split(pixels, output, height * width, *(values.tolist() for values in coefficients))
    elif tensor is None:
        output[...] = images
    else:
        # NumPy broadcasts slowly along a last axis of three, so channels-last coefficients are tiled.
        tile_size = (1, 1) if channels_first else (height, width)
        scale, shift = _get_coefficients(tensor, tile_size, channels_first)
        step = max(1, _CHUNK_VALUES // (height * width * channels))
        for start in range(0, len(images), step):
            chunk = output[start : start + step]
            chunk[...] = images[start : start + step]
            if stored:
                stored_scale, stored_shift = _get_coefficients(stored, tile_size, channels_first)
                chunk += stored_shift
                chunk /= stored_scale
                np.rint(chunk, out=chunk)
            chunk *= scale
            chunk -= shift
    return output


@lru_cache(maxsize=4)
def _get_coefficients(
    tensor: TensorSettings, size: tuple[int, ...], channels_first: bool = False
) -> list[Array]:
    """Return the scale and the shift of `tensor`, each tiled over an image of `size`."""
    tiled = [np.tile(values, (*size, 1)) for values in tensor.compute_scale_and_shift()]
    return [values.transpose(2, 0, 1) for values in tiled] if channels_first else tiled


def denormalize(values: Array, tensor: TensorSettings | None) -> Array:
    """Return the exact uint8 pixels that the channels-last `values` were normalized from by `tensor`."""
    assert tensor is not None
    scale, shift = _get_coefficients(tensor, ())
    pixels: Array = np.rint((values + shift) / scale).clip(0, 255).astype(np.uint8)
    return pixels


def resolve_tensor_settings(
    defaults: TensorSettings | None,
    size: tuple[int, int] | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> TensorSettings:
    """Return the dataset's `defaults`, overridden by `size` (height, width), `mean` and `std` if given.

    `mean` and `std` apply to pixel / 255, as in torchvision. The result's apply to the pixel itself.
    """
    if defaults is None:
        raise UnsupportedError("the store has no channel statistics to normalize a tensor with")
    height, width = size or (defaults.height, defaults.width)
    if mean is None and std is None:
        return replace(defaults, height=height, width=width)
    if mean is None or std is None:
        raise InputError("Give both mean and std, or neither.")
    means, deviations = _scale_to_pixels("mean", mean, defaults), _scale_to_pixels("std", std, defaults)
    if min(deviations) <= 0:
        raise InputError(f"std must be above 0, not {std!r}.")
    return TensorSettings(height, width, means, deviations)


def check_training_statistics(tensor: TensorSettings | None) -> None:
    """Raise `InputError` if tensors would be normalized with the statistics of a held-out split."""
    if tensor and tensor.held_out:
        raise InputError(
            "Tensors would be normalized with the statistics of validation or test images, unlike those of "
            "the training split. Convert with the --mean and --std that the training store's conversion "
            "printed, or convert all splits into one store."
        )


def resolve_loader_settings(
    schema: Schema,
    size: tuple[int, int] | None = None,
    mean: Channels | Literal["store"] | None = None,
    std: Channels | Literal["store"] | None = None,
) -> TensorSettings:
    """Return the settings of a loader's output: by default pixel / 255. `"store"` selects `schema.tensor`."""
    defaults = schema.tensor
    if defaults is None and schema.image_shape:
        height, width, channels = schema.image_shape
        defaults = TensorSettings(height, width, (0.0,) * channels, (255.0,) * channels)
    if not (isinstance(mean, str) or isinstance(std, str)):
        is_default = mean is None and std is None
        return resolve_tensor_settings(defaults, size, 0 if is_default else mean, 1 if is_default else std)
    if (str(mean), str(std)) != ("store", "store"):
        raise InputError(f"mean and std must both be numbers or both be 'store', not {mean!r} and {std!r}.")
    if defaults and defaults.held_out:
        raise InputError(
            "mean='store' requires statistics of a training split, and this store has none. "
            "Pass the mean and std attributes of the training loader."
        )
    return resolve_tensor_settings(defaults, size)


def _scale_to_pixels(name: str, values: Channels, defaults: TensorSettings) -> tuple[float, ...]:
    """Return the argument `name` for each channel, scaled from [0, 1] to [0, 255]."""
    channels = len(defaults.mean)
    try:
        fractions = np.broadcast_to(np.asarray_chkfinite(values, np.float64).reshape(-1), channels)
    except ValueError, TypeError:
        raise InputError(
            f"{name} must be one number, or one for each channel (here {channels}), not {values!r}."
        ) from None
    if fractions.max() > 1:
        raise InputError(f"{name} applies to pixel / 255, so {values!r} is too large. Divide it by 255.")
    # Rounding restores the exact value of a statistic that was divided by 255 and printed.
    return tuple(np.round(fractions * 255, 6).tolist())
