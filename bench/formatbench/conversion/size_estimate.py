"""Estimate a dataset's schema under an image spec, to plan a run's disk usage before preparing it."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from formatbench.conversion.pipeline import check_form_conversion, check_tensor_size, create_no_samples_error
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.core.columns import Array, Indices, Nested
from formatbench.core.schema import Field, Kind, Schema, TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.images.forms import get_default_tensor_size
from formatbench.images.spec import CODECS, ImageSpec
from formatbench.sources.dataset import Dataset

# A conservative ratio for photographs at quality 90, plus the tables in every JPEG.
_JPEG_COMPRESSION_RATIO = 0.3
_JPEG_HEADER_BYTES = 630


@dataclass(frozen=True)
class SizeEstimate:
    source_schema: Schema
    sizes: Array
    frame_counts: Indices
    """The sizes and frame counts of some or all of the samples."""

    @classmethod
    def from_first_batch(cls, dataset: Dataset, tensor_size: tuple[int, int] | None) -> SizeEstimate:
        """Extrapolate from the first few megabytes of `dataset`, assuming that they are representative."""
        info, builder = dataset.info, SchemaBuilder(dataset.info.form, dataset.info.extras)
        batch = next((batch for batch in dataset.iter_batches() if len(batch)), None)
        if batch is None:
            raise create_no_samples_error(info)
        check_tensor_size(info, batch, tensor_size)
        builder.add(batch)
        batch_schema, scale = builder.build_schema(), info.samples / len(batch)
        fields = tuple(
            replace(field, total=round(field.total * scale), items=round(field.items * scale))
            for field in batch_schema.fields
        )
        channels = int(batch["size"][0, 2])
        size = tensor_size or get_default_tensor_size(batch_schema.image_shape)
        tensor = TensorSettings(*size, (0.0,) * channels, (1.0,) * channels)
        frame_counts = batch["image"].lengths if isinstance(batch["image"], Nested) else 1
        source_schema = replace(batch_schema, samples=info.samples, fields=fields, tensor=tensor)
        return cls(source_schema, batch["size"].copy(), np.full(len(batch), frame_counts))

    @classmethod
    def from_prepared(cls, prepared: PreparedSource) -> SizeEstimate:
        return cls(prepared.source_store.schema, prepared.sizes, prepared.frame_counts)

    @property
    def pixel_values(self) -> int:
        """The number of values in all images and frames, once decoded."""
        return self._estimate_value_count(self.sizes)

    def _estimate_value_count(self, sizes: Array) -> int:
        value_counts = sizes[:, :2].prod(axis=1, dtype=np.int64) * self.sizes[:, 2] * self.frame_counts
        return round(int(value_counts.sum()) * self.source_schema.samples / len(value_counts))

    def estimate_schema(self, spec: ImageSpec) -> Schema:
        source, form = self.source_schema, spec.form
        if spec == ImageSpec(source.form):
            return source
        check_form_conversion(source.form, spec)
        frame_count = source["image"].items
        sizes = spec.compute_stored_sizes(self.sizes)
        image_count = frame_count or source.samples
        shape, dtype, value_count = None, "uint8", self._estimate_value_count(sizes)
        if spec.exact or source.image_shape:
            shape = int(sizes[0, 0]), int(sizes[0, 1]), int(self.sizes[0, 2])
        if form == "encoded":
            ratio = _JPEG_COMPRESSION_RATIO if CODECS[spec.codec or "jpeg"].default_quality else 1
            value_count = round(value_count * ratio) + image_count * _JPEG_HEADER_BYTES
        elif form == "tensor" and source.tensor:
            shape = source.tensor.height, source.tensor.width, len(source.tensor.mean)
            dtype, value_count = "float32", image_count * math.prod(shape)
        if shape and form != "encoded" and not source.clips:
            image = Field("image", "fixed", dtype, shape, source.samples, 1)
        else:
            kind: Kind = "nested" if source.clips else "ragged"
            image = Field("image", kind, dtype, (), value_count, -(-value_count // image_count), frame_count)
        area = math.prod(shape[:2]) if shape else float(sizes[:, :2].prod(axis=1, dtype=np.int64).mean())

        def convert_field(field: Field) -> Field:
            if field.role != "mask" or form == "encoded":
                return field
            mask_value_count = round(area * source.samples)
            return replace(field, dtype=field.meaning.dtype, total=mask_value_count, longest=math.ceil(area))

        fields = tuple(image if field.name == "image" else convert_field(field) for field in source.fields)
        return replace(source, form=form, fields=fields, image_shape=shape)
