"""The image pipeline: decode, transform (resize, crop, pad and flip), and then encode or normalize.

`run`, `open`, `Loader` and conversions all use it, so the code that is timed is the code that training runs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, repeat
from time import perf_counter

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Ragged,
    build_column,
    get_column_arrays,
    lengths_to_offsets,
)
from formatbench.core.field_roles import FieldSpec
from formatbench.core.schema import FORMS, Form, Schema, TensorSettings
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.images import codec, forms, jpeg
from formatbench.images.annotations import transform_annotations
from formatbench.images.encoding import EncodedImage, LossStatistics, choose_codec, encode_image
from formatbench.images.fit import Geometry, Region, list_regions, render_region
from formatbench.images.geometry import Placement
from formatbench.images.normalization import denormalize, normalize, resolve_tensor_settings
from formatbench.images.pixel_statistics import ChannelStatistics, list_priorities
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec

ORIGINAL_SIZE = "original_size"
# For a smaller image, preparing a partial decode takes longer than the rows and copies that it saves.
_MIN_PARTIAL_DECODE_PIXELS = 40_000


def get_added_fields(spec: ImageSpec) -> dict[str, FieldSpec]:
    """A resized store keeps each sample's `size` in the source, so that predictions can be mapped back."""
    return {ORIGINAL_SIZE: FieldSpec("number", dtype="int32", shape=(3,))} if spec.resizes else {}


@dataclass
class PipelineLog:
    """What a pipeline did to the batches that were passed with this log."""

    statistics: ChannelStatistics | None = None
    """If given, every image is decoded and added to it, and samples that cannot be decoded are skipped."""
    skipped_rows: dict[int, str] = field(default_factory=dict)
    """The decoding error of each skipped row of the last batch."""
    tally: LossStatistics = field(default_factory=LossStatistics)
    decoding_seconds: float = 0.0


@dataclass(frozen=True)
class ImagePipeline:
    """Converts batches of `schema`, decoding each image at most once. Threads may share one.

    The output form is `encoded` with `encoding`, `tensor` with `normalization`, and otherwise `pixels`.
    """

    schema: Schema
    geometry: Geometry = field(default_factory=Geometry)
    encoding: ImageSpec | None = None
    """The codec, quality and chroma of the output."""
    normalization: TensorSettings | None = None
    """The mean and standard deviation of the output."""
    scaled_decode: bool = False
    """Whether a JPEG may be decoded at 1/2, 1/4 or 1/8 scale, if that still covers the output size."""
    adds_original_size: bool = False

    @classmethod
    def from_form(cls, schema: Schema, form: Form) -> ImagePipeline:
        """Return the pipeline that delivers a store of `schema` in `form`."""
        if FORMS.index(form) < FORMS.index(schema.form):
            raise UnsupportedError(
                f"Cannot deliver {form!r} from a store with form={schema.form!r}. "
                f"Use deliver={schema.form!r}."
            )
        if form != "tensor":
            return cls(schema, encoding=DEFAULT_IMAGE_SPEC if form == "encoded" else None)
        if schema.form == "tensor":
            return cls(schema, normalization=schema.tensor)
        tensor = resolve_tensor_settings(schema.tensor)
        return cls(schema, Geometry((tensor.height, tensor.width)), normalization=tensor)

    @classmethod
    def from_spec(cls, schema: Schema, spec: ImageSpec) -> ImagePipeline:
        """Return the pipeline that stores images as `spec` says. For the tensor form, it stops at pixels."""
        geometry = Geometry(spec.exact_size, spec.fit or "stretch", max_size=spec if spec.resizes else None)
        encoding = spec if spec.form == "encoded" else None
        return cls(schema, geometry, encoding, adds_original_size=spec.resizes)

    @cached_property
    def is_identity(self) -> bool:
        """Whether the output equals the input for every batch."""
        schema = self.schema
        if self.adds_original_size or not self.geometry.preserves(schema.image_shape):
            return False
        if schema.form == "encoded":
            return self.encoding == DEFAULT_IMAGE_SPEC
        stored_normalization = schema.tensor if schema.form == "tensor" else None
        return not self.encoding and self.normalization == stored_normalization

    def __call__(self, batch: Batch, log: PipelineLog | None = None) -> Batch:
        """Run every stage on `batch`, and record that in `log`. Tensors are height × width × channels."""
        if log is None and self.is_identity:
            return batch
        batch = self.transform(batch, log=log)
        if not (tensor := self.normalization):
            return batch
        values, *offsets = get_column_arrays(batch["image"])
        pixels = values.reshape(-1, tensor.height, tensor.width, len(tensor.mean))
        return batch.replace(image=build_column(normalize(pixels, tensor).reshape(values.shape), *offsets))

    def transform(self, batch: Batch, epoch: int = 0, log: PipelineLog | None = None) -> Batch:
        """Run every stage but normalization on `batch`. `epoch` seeds random crops and flips."""
        image, form = batch["image"], self.schema.form
        input_shape = image.shape[1:] if isinstance(image, np.ndarray) else self.schema.image_shape
        placement = None
        if not self.geometry.preserves(input_shape):
            placement = self.geometry.compute_placement(batch, epoch)
        is_changed = np.zeros(len(batch), bool)
        if placement is not None and (log or self.encoding):
            is_changed = ~placement.is_unchanged
            placement = placement if is_changed.any() else None

        if placement is None and isinstance(image, np.ndarray) and not self.encoding:
            if form == "tensor":
                batch = batch.replace(image=denormalize(image, self.schema.tensor))
        else:
            batch = batch.replace(image=self._process_images(batch, placement, is_changed, log))
        if log and log.skipped_rows:
            rows = np.delete(np.arange(len(batch)), list(log.skipped_rows))
            batch, is_changed = batch.take(rows), is_changed[rows]
            placement = placement.take(rows) if placement is not None and len(rows) else None

        output, start = batch, perf_counter()
        if placement is not None or self._has_masks:
            output_form: Form = "encoded" if self.encoding else "pixels"
            output = transform_annotations(batch, self.schema, placement, output_form)
        if self.adds_original_size and ORIGINAL_SIZE not in batch.columns:
            output = output.replace(**{ORIGINAL_SIZE: batch["size"].copy()})
        if log:
            log.tally.samples += len(batch)
            if placement is not None:
                log.tally.resized += int(is_changed.sum())
                log.tally.lost_boxes += len(batch["boxes"].values) - len(output["boxes"].values)
            elif form == "encoded":
                # Without a placement, `transform_annotations` only decodes masks.
                log.decoding_seconds += perf_counter() - start
        return output

    @cached_property
    def _has_clips(self) -> bool:
        return self.schema.clips

    @cached_property
    def _has_masks(self) -> bool:
        return any(field.role == "mask" for field in self.schema.fields)

    def _process_images(
        self, batch: Batch, placement: Placement | None, is_changed: Array, log: PipelineLog | None
    ) -> Column:
        """Return the output image column. A row that `log` skips has arbitrary content."""
        start, rows = perf_counter(), forms.get_item_rows(batch)
        input_sizes = output_sizes = batch["size"][rows] if self._has_clips else batch["size"]
        regions: Iterable[Region | None] = repeat(None)
        buffer = None
        if placement is not None:
            placement = placement.take(rows) if self._has_clips else placement
            regions = list_regions(placement, self.scaled_decode, self.geometry.interpolation)
            output_sizes = np.column_stack([placement.size, input_sizes[:, 2]])
            if self.schema.form == "encoded":
                max_pixel_count = input_sizes[:, :2].prod(axis=1, dtype=np.int64).max(initial=0)
                buffer = np.empty(4 * max_pixel_count, np.uint8)
        column, outputs = self._allocate_outputs(batch, output_sizes)

        spec, statistics = self.encoding, log.statistics if log else None
        items = list(forms.get_image_items(batch))
        encoded = [EncodedImage(item, is_original=True) for item in items] if spec else []
        row_statistics: list[tuple[int, ChannelStatistics]] = []
        skipped_rows: dict[int, str] = {}
        transform_seconds, must_render = 0.0, True
        images = zip(items, input_sizes.tolist(), regions, outputs, strict=False)
        for index, (item, size, region, output) in enumerate(images):
            try:
                if spec:
                    is_resized = is_changed[rows[index]]
                    codec_name, may_keep = choose_codec(item, size, is_resized, self.schema, spec)
                    must_render = not may_keep or bool(spec.quality or spec.chroma)
                    if not (must_render or statistics):
                        continue
                # Statistics cover the whole image.
                pixels, scale_divisor = self._decode(
                    item, size, None if statistics else region, output, buffer
                )
                if statistics:
                    row_statistics.append((rows.item(index), ChannelStatistics.from_pixels(pixels)))
                if must_render and pixels is not output:
                    transform_start = perf_counter()
                    render_region(pixels, region, output, scale_divisor)
                    transform_seconds += perf_counter() - transform_start
                if spec and must_render:
                    candidate = encode_image(output, codec_name, spec)
                    # A lossy encoding that saves no bytes is worse than the original.
                    if not may_keep or len(candidate.data) < len(item):
                        encoded[index] = candidate
            except (InputError, UnsupportedError) as error:
                if not (statistics and isinstance(error, DamagedError)):
                    raise forms.add_sample_name(error, batch, rows.item(index)) from error
                skipped_rows[rows.item(index)] = str(error)

        if spec and spec.restarts:
            encoded = [image._replace(data=jpeg.add_restart_markers(image.data)) for image in encoded]
        if log:
            log.skipped_rows = skipped_rows
            priorities = list_priorities(batch) if statistics else []
            for row, image_statistics in row_statistics:
                if statistics and row not in skipped_rows:
                    image_statistics.priority = priorities[row]
                    statistics.merge(image_statistics)
            if spec:
                log.tally.add_images(compress(encoded, (row not in skipped_rows for row in rows.tolist())))
            elif self.schema.form == "encoded":
                log.decoding_seconds += perf_counter() - start - transform_seconds
        if column is None:
            encoded_items = Ragged.from_rows([image.data for image in encoded], np.uint8)
            return forms.group_image_items(batch, encoded_items)
        return column

    def _allocate_outputs(self, batch: Batch, sizes: Array) -> tuple[Column | None, Iterable[Array]]:
        """Return a pixel column for images of `sizes`, and a view of each image.

        Pixels that will be encoded need no column: each image is allocated when its turn comes.
        """
        schema = self.schema
        if self.encoding:
            return None, (np.empty(size, np.uint8) for size in sizes.tolist())
        if not self._has_clips and (self.geometry.size or schema.image_shape):
            shape = sizes[0].tolist() if len(sizes) else self._get_output_shape()
            images = np.empty((len(sizes), *shape), np.uint8)
            return images, images
        offsets = lengths_to_offsets(sizes.prod(axis=1, dtype=np.int64))
        items = Ragged(np.empty(offsets[-1], np.uint8), offsets)
        views = map(np.ndarray.reshape, items, sizes.tolist(), strict=True)
        return forms.group_image_items(batch, items), views

    def _get_output_shape(self) -> tuple[int, ...]:
        """Return the shape that all output images share, for a batch without any."""
        shape = self.schema.image_shape or (0, 0, len(self.schema.tensor.mean) if self.schema.tensor else 3)
        return *(self.geometry.size or shape[:2]), shape[2]

    def _decode(
        self, item: Array, size: list[int], region: Region | None, output: Array, buffer: Array | None
    ) -> tuple[Array, int]:
        """Return the uint8 pixels of `item`, and the divisor by which they are smaller than `size`.

        Encoded bytes are decoded into `buffer`, or without one straight into `output`. With a `region`, the
        pixels may be RGBX, and valid only in its `source_rows`.
        """
        schema = self.schema
        if schema.form != "encoded":
            pixels = item.reshape(size)
            return denormalize(pixels, schema.tensor) if schema.form == "tensor" else pixels, 1
        divisor = region.scale_divisor if region else 1
        if region and buffer is not None and (divisor > 1 or size[0] * size[1] >= _MIN_PARTIAL_DECODE_PIXELS):
            decoded = codec.decode_rows(item, size, buffer, region.source_rows, divisor, schema.apply_exif)
            if decoded is not None:
                return decoded, divisor
        pixels = output if buffer is None else np.ndarray(size, np.uint8, buffer)
        codec.decode_into(item, pixels, schema.apply_exif, schema.pixel_ranges)
        return pixels, 1
