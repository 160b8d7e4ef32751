"""Convert a stored batch to model input: the image pipeline, with the user's `transform` inside it."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from formatbench.collation.python_values import collate_field, get_field_values
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Nested, Ragged, get_column_arrays
from formatbench.core.extra_fields import STANDARD_FIELDS
from formatbench.core.schema import CORE_FIELDS, Field, Schema, TensorSettings
from formatbench.errors import InputError
from formatbench.images.annotations import check_keypoint_pairs, drop_invalid_boxes
from formatbench.images.fit import Geometry
from formatbench.images.normalization import normalize
from formatbench.images.pipeline import ORIGINAL_SIZE, ImagePipeline
from formatbench.loading.user_transform import Transform, apply_transform
from formatbench.storage.buffer_pool import BufferPool


class TransformedBatch(NamedTuple):
    """A batch before normalization."""

    images: Array
    """Images or frames × channels × height × width, in any memory order."""
    frame_counts: Array | None
    """The number of frames in each clip."""
    values: dict[str, Any]
    """The value of every key but `image`."""


@dataclasses.dataclass(frozen=True)
class BatchPreprocessor:
    """Converts batches of a store with `schema` to the dicts that `Loader` yields. It is thread-safe."""

    schema: Schema
    tensor: TensorSettings
    """The input's size, and its mean and standard deviation on a scale of 0 to 255."""
    geometry: Geometry
    dtype: str = "float32"
    seed: int = 0
    scaled_decode: bool = False
    fields: Sequence[str] | None = None
    """The keys of the extra fields to deliver. None for all."""
    transform: Transform | None = None
    pool: BufferPool = dataclasses.field(default_factory=BufferPool)
    allows_floats: bool = True
    """Whether `transform` may return floats, which `dtype`, `mean` and `std` do not apply to."""
    tuple_keys: Sequence[str] = ()
    """The keys of `as_tuple`, if it is set."""

    def __post_init__(self) -> None:
        if self.geometry.flip:
            check_keypoint_pairs(self._fields.values())
        if self.schema.form != "tensor" or self.schema.tensor:
            return
        is_normalized = any(self.tensor.mean) or set(self.tensor.std) != {255}
        if is_normalized or not self._keeps_floats:
            raise InputError(
                "The store holds float arrays that are not pixels, and are delivered only unchanged. Omit "
                "size, fit, flip, dtype, mean, std and transform, or convert the arrays to uint8."
            )

    def __call__(self, batch: Batch, epoch: int = 0) -> dict[str, Any]:
        return self.normalize_batch(self.transform_batch(batch, epoch))

    def transform_batch(self, batch: Batch, epoch: int) -> TransformedBatch:
        """Run all per-image work on `batch`. This is the step that a worker process runs."""
        if self.fields is not None:
            names = "image", *(field.name for field in self._fields.values()), *["crowd"] * self._drops_crowd
            batch = Batch({name: batch[name] for name in names})
        frame_counts = batch["image"].lengths if isinstance(batch["image"], Nested) else None
        original_size = batch[ORIGINAL_SIZE] if ORIGINAL_SIZE in batch.columns else batch["size"].copy()
        if not self._keeps_floats:
            batch = self._pipeline.transform(batch, epoch)
        batch = drop_invalid_boxes(batch, self.schema, self._drops_crowd)
        ragged_keys = self._ragged_keys
        values = {
            key: batch[field.name] if key in ragged_keys else collate_field(batch, field)
            for key, field in self._fields.items()
        }
        values.setdefault(ORIGINAL_SIZE, original_size)
        if self.transform:
            fields = list(self._fields.values())
            pixels = get_field_values(batch, self.schema["image"], "pixels")
            images, frame_counts, values = apply_transform(
                self.transform, pixels, values, fields, self.allows_floats
            )
            for key in ragged_keys & values.keys():
                values[key] = Ragged.from_rows(values[key], self._fields[key].dtype, self._fields[key].shape)
        else:
            shape = self.tensor.height, self.tensor.width, len(self.tensor.mean)
            images = get_column_arrays(batch["image"])[0].reshape(-1, *shape).transpose(0, 3, 1, 2)
        return TransformedBatch(images, frame_counts, values)

    def normalize_batch(self, batch: TransformedBatch) -> dict[str, Any]:
        stored = self.schema.tensor if self._keeps_floats and self.schema.tensor != self.tensor else None
        tensor = None if batch.images.dtype == self.dtype and not stored else self.tensor
        pixels = batch.images.transpose(0, 2, 3, 1)
        images = normalize(pixels, tensor, True, self.pool.allocate_array, stored)
        clips = None if batch.frame_counts is None else np.split(images, batch.frame_counts.cumsum()[:-1])
        return {"image": images if clips is None else clips, **batch.values}

    @cached_property
    def _keeps_floats(self) -> bool:
        """Whether stored tensors need no conversion to uint8 pixels."""
        is_float = self.schema.form == "tensor" and self.dtype == "float32" and not self.transform
        return is_float and self._pipeline.geometry.preserves(self.schema.image_shape)

    @cached_property
    def _drops_crowd(self) -> bool:
        """Whether `fields` or `tuple_keys` omits the `crowd` flag, which marks boxes of many objects."""
        keys = self.tuple_keys if "boxes" in self.tuple_keys else self._fields
        return self.schema.extras.get("crowd") == STANDARD_FIELDS["crowd"] and "crowd" not in keys

    @cached_property
    def _fields(self) -> dict[str, Field]:
        requested, fields = self.fields, self.schema.annotations
        keys = None if requested is None else {*CORE_FIELDS, ORIGINAL_SIZE, *requested}
        return {field.key: field for field in fields if keys is None or field.key in keys}

    @cached_property
    def _ragged_keys(self) -> set[str]:
        """The keys that stay `Ragged`. An array per sample would cost more than a small image does."""
        specs = {key: field.meaning for key, field in self._fields.items() if field.role != "polygons"}
        numeric_keys = {key for key, spec in specs.items() if spec.content_type == "numbers"}
        return {key for key in numeric_keys if specs[key].per in ("box", "list")}

    @cached_property
    def _pipeline(self) -> ImagePipeline:
        return ImagePipeline(
            self.schema, self.geometry, normalization=self.tensor, scaled_decode=self.scaled_decode
        )
