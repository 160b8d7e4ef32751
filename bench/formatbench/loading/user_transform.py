"""Run a user's `transform` on each sample of a resized batch, and collate the results."""

import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.core.schema import Field
from formatbench.errors import InputError
from formatbench.loading.library_transforms import adapt_transform

type Transform = Callable[..., Any]
"""A function from a sample's dict to a sample's dict, or a pipeline of `loading/library_transforms.py`."""
type _Values = dict[str, Any]

_SCALAR_TYPES = int, float, np.number, np.bool_


def apply_transform(
    transform: Transform,
    images: Sequence[Array],
    values: _Values,
    fields: Sequence[Field],
    allows_floats: bool = True,
) -> tuple[Array, Array | None, _Values]:
    """Return the images, frame counts and other `values` of a batch after `transform`.

    Each of `images` is one sample's, channels last. The result is uint8 or float32, channels first.
    """
    transform, has_clips = adapt_transform(transform, fields), images[0].ndim == 4
    columns: _Values = {"image": images}
    columns |= {key: value.tolist() if _is_scalar_column(value) else value for key, value in values.items()}
    samples: list[dict[str, Any]] = []
    for row in zip(*columns.values(), strict=True):
        first_output = samples[0] if samples else None
        samples.append(
            transform_sample(transform, dict(zip(columns, row, strict=True)), fields, first_output)
        )
    output_images = [sample.pop("image") for sample in samples]
    if output_images[0].dtype != np.uint8 and not allows_floats:
        raise InputError(
            "transform returned floats, which are delivered as they are. Drop mean, std and dtype='uint8', "
            "or return uint8."
        )
    stacked = (np.concatenate(output_images) if has_clips else np.stack(output_images)).transpose(0, 3, 1, 2)
    collated = {key: _collate_values(key, [sample[key] for sample in samples], values) for key in samples[0]}
    for key in (field.key for field in fields if field.role == "mask" and field.key in collated):
        if {np.shape(mask) for mask in collated[key]} != {stacked.shape[2:]} and isinstance(
            values[key], list
        ):
            raise InputError(f"transform resized the images but not '{key}'. Resize both, or pass fields=[].")
        collated[key] = np.asarray(collated[key])
    if "size" in collated:
        collated["size"] = np.tile(np.array(output_images[0].shape[-3:], np.int32), (len(output_images), 1))
    return stacked, np.array(list(map(len, output_images))) if has_clips else None, collated


def transform_sample(
    transform: Transform, sample: _Values, fields: Sequence[Field], first_output: _Values | None = None
) -> _Values:
    """Return the validated `sample` after `transform`. It must collate with `first_output`, if given."""
    name, shape = sample["name"], sample["image"].shape
    try:
        output = adapt_transform(transform, fields)(sample)
    except Exception as error:
        raise InputError(f"transform failed on {name}: {type(error).__name__}: {error}") from error
    try:
        validated = _validate_sample(output, fields, len(shape), shape[-1])
        _check_matches_first(validated, first_output or validated)
    except (ValueError, TypeError) as error:
        raise InputError(f"transform returned an invalid sample for {name}: {error}.") from None
    return validated


def _is_scalar_column(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1


def _validate_sample(sample: Any, fields: Sequence[Field], dimensions: int, channels: int) -> dict[str, Any]:
    """Validate `sample`, and return it with its image and numeric box fields as arrays."""
    if not isinstance(sample, Mapping) or "image" not in sample:
        raise TypeError(f"it must be a dict with an 'image', not {sample!r:.40}")
    image = _to_channels_last(sample["image"], dimensions, channels)
    validated = {**sample, "image": image}
    box_fields = [field for field in fields if field.meaning.per == "box" and field.key in validated]
    for field in box_fields:
        if field.meaning.content_type == "numbers" and field.role != "polygons":
            rows = np.array(validated[field.key], field.dtype)
            # Reshaping rows of the wrong length would assign their values to other boxes.
            if rows.size and rows.ndim > 1 and rows[0].size != math.prod(field.shape):
                raise ValueError(
                    f"its '{field.key}' have shape {rows.shape}, and each box's must have {field.shape}"
                )
            validated[field.key] = rows.reshape(-1, *field.shape)
    for field in box_fields if "boxes" in validated else ():
        if (value_count := len(validated[field.key])) != len(validated["boxes"]):
            raise ValueError(
                f"it has {len(validated['boxes'])} boxes and {value_count} of '{field.key}'. "
                "Keep them aligned, or exclude extra fields with fields="
            )
    return validated


def _to_channels_last(value: Any, dimensions: int, channels: int) -> Array:
    """Return an array, a tensor or a Pillow image as uint8 or float32, channels last."""
    image = np.asarray(value)
    if image.ndim == dimensions - 1:
        image = image[..., np.newaxis]
    elif image.ndim == dimensions:
        # Tensors are usually channels first, and arrays channels last. An unambiguous shape overrides that.
        is_first, is_last = image.shape[-3] == channels, image.shape[-1] == channels
        if hasattr(value, "permute") if is_first == is_last else is_first:
            image = np.moveaxis(image, -3, -1)
    if image.ndim == dimensions and image.dtype.kind == "f":
        return image.astype(np.float32, copy=False)
    if image.dtype != np.uint8 or image.ndim != dimensions or image.shape[-1] != channels:
        raise ValueError(
            f"its image is {image.dtype} of shape {image.shape}, and must be floats, or uint8 of height × "
            f"width × {channels}"
        )
    return image


def _check_matches_first(sample: dict[str, Any], first: dict[str, Any]) -> None:
    if sample.keys() != first.keys():
        raise ValueError(f"only some samples of its batch have {sorted(sample.keys() ^ first.keys())}")
    if (shape := sample["image"].shape[-3:]) != (first_shape := first["image"].shape[-3:]):
        raise ValueError(f"its image has shape {shape}, and another of its batch has {first_shape}")
    if (dtype := sample["image"].dtype) != first["image"].dtype:
        raise ValueError(f"its image is {dtype}, and another of its batch is {first['image'].dtype}")


def _collate_values(key: str, rows: list[Any], inputs: dict[str, Any]) -> Any:
    """Stack `rows` if `key` was an array in `inputs`, or is a new scalar key. Otherwise return them."""
    is_new_scalar = key not in inputs and all(isinstance(row, _SCALAR_TYPES) for row in rows)
    if not (is_new_scalar or isinstance(inputs.get(key), np.ndarray)):
        return rows
    try:
        stacked = np.stack(rows)
    except ValueError:
        raise InputError(
            f"transform returned '{key}' with different shapes in the batch of {inputs['name'][0]}."
        ) from None
    # Scalars were passed as Python numbers, which lose their dtype's width.
    kinds = inputs[key].dtype.kind.replace("u", "iu") if _is_scalar_column(inputs.get(key)) else ""
    return stacked.astype(inputs[key].dtype) if stacked.dtype.kind in kinds else stacked


def seed_generators(*entropy: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is loaded, PyTorch."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_generator_states() -> Iterator[None]:
    """Restore the global random generators on exit, since the training loop uses them too."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
