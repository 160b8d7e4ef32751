"""The layout of a batch's `image` column in each form.

| Form      | Images of one size | Sizes that vary     | Clips                 |
|-----------|--------------------|---------------------|-----------------------|
| `encoded` | ragged uint8       | ragged uint8        | nested uint8          |
| `pixels`  | fixed uint8 HWC    | ragged uint8, flat  | nested uint8, flat    |
| `tensor`  | fixed float32 HWC  | fixed float32 HWC   | nested float32, flat  |

A flat image takes its shape from the sample's `size`. The frames of a clip share one size.
"""

from collections.abc import Iterator

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Nested, Ragged
from formatbench.core.schema import Form, PixelRanges, TensorSettings
from formatbench.errors import FormatbenchError, InputError
from formatbench.images import codec
from formatbench.images.spec import Loss

DEFAULT_TENSOR_SIDE = 224


def get_default_tensor_size(image_shape: tuple[int, int, int] | None) -> tuple[int, int]:
    """Return the height and width of `image_shape` if it is small, and otherwise 224 × 224."""
    if image_shape and max(image_shape[:2]) <= DEFAULT_TENSOR_SIDE:
        return image_shape[:2]
    return DEFAULT_TENSOR_SIDE, DEFAULT_TENSOR_SIDE


def create_resize_loss(tensor: TensorSettings) -> Loss:
    return Loss("resize", f"resized to {tensor.width}×{tensor.height}")


def iter_images(
    batch: Batch, form: Form, apply_exif: bool = False, ranges: PixelRanges = ()
) -> Iterator[Array]:
    """Yield each image or frame of `batch` as height × width × channels, decoding one at a time."""
    for row, item in zip(get_item_rows(batch).tolist(), get_image_items(batch), strict=True):
        if form != "encoded":
            yield item.reshape(batch["size"][row])
            continue
        try:
            codec.decode_into(item, pixels := np.empty(batch["size"][row], np.uint8), apply_exif, ranges)
        except InputError as error:
            raise add_sample_name(error, batch, row) from error
        yield pixels


def add_sample_name(error: FormatbenchError, batch: Batch, row: int) -> FormatbenchError:
    """Return a copy of `error` whose message starts with the name of the sample at `row` of `batch`."""
    return type(error)(f"{batch['name'].to_text()[row]}: {error}")


def get_image_items(batch: Batch) -> Array | Ragged:
    """Return each image of `batch`, or each frame of every clip."""
    image: Column = batch["image"]
    return image.items if isinstance(image, Nested) else image


def get_item_rows(batch: Batch) -> Indices:
    """Return the row of `batch` that each of `get_image_items(batch)` belongs to."""
    rows = np.arange(len(batch))
    return rows.repeat(batch["image"].lengths) if isinstance(batch["image"], Nested) else rows


def group_image_items(batch: Batch, items: Ragged) -> Column:
    """Group `items` into the rows of `batch`: the inverse of `get_image_items`."""
    return Nested(items, batch["image"].offsets) if isinstance(batch["image"], Nested) else items
