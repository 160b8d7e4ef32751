"""The expensive step of a conversion: decode, validate, measure and re-encode the images of one batch.

`convert_chunk` depends only on the batch, so it can run on any thread or host. Steps that depend on the whole
dataset, such as normalizing by its mean, are left to `create_finalizer`.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.columns import Ragged
from formatbench.core.schema import Schema, TensorSettings
from formatbench.images import forms
from formatbench.images.encoding import LossStatistics
from formatbench.images.fit import Geometry
from formatbench.images.pipeline import ImagePipeline, PipelineLog
from formatbench.images.pixel_statistics import ChannelStatistics
from formatbench.images.spec import ImageSpec, Loss

Shape = tuple[int, int, int]


class ChunkSettings(NamedTuple):
    source: Schema
    """The source's form, fields, `apply_exif` and `pixel_ranges`. Its extents are not known yet."""
    spec: ImageSpec
    tensor_size: tuple[int, int] | None
    """The height and width of the store's tensors, if it holds tensors and their size is already known."""

    @property
    def recodes(self) -> bool:
        return self.spec != ImageSpec(self.source.form)


class UnreadableSample(NamedTuple):
    row: int
    sample_id: int
    name: str
    cause: str
    box_count: int


class ChunkSummary(msgspec.Struct):
    samples: int = 0
    statistics: ChannelStatistics = msgspec.field(default_factory=ChannelStatistics)
    tally: LossStatistics = msgspec.field(default_factory=LossStatistics)
    source_shapes: frozenset[Shape] = frozenset()
    """The shape that all source images share, or two of their shapes if they differ."""
    shapes: frozenset[Shape] = frozenset()
    """Like `source_shapes`, after resizing to the spec."""

    def merge(self, other: ChunkSummary) -> None:
        self.samples += other.samples
        self.statistics.merge(other.statistics)
        self.tally.merge(other.tally)
        self.source_shapes = frozenset(sorted(self.source_shapes | other.source_shapes)[:2])
        self.shapes = frozenset(sorted(self.shapes | other.shapes)[:2])

    @property
    def source_shape(self) -> Shape | None:
        return min(self.source_shapes) if len(self.source_shapes) == 1 else None

    def list_losses(self, settings: ChunkSettings, tensor: TensorSettings | None) -> tuple[Loss, ...]:
        """Return the lossy steps of `settings.spec`, including the resize to `tensor` in the tensor form."""
        losses = self.tally.list_losses(settings.spec)
        if settings.recodes and settings.spec.form == "tensor" and tensor:
            keeps_size = {shape[:2] for shape in self.shapes} == {(tensor.height, tensor.width)}
            return losses if keeps_size else (*losses, forms.create_resize_loss(tensor))
        return losses


class Chunk(NamedTuple):
    batch: Batch
    summary: ChunkSummary
    unreadable: list[UnreadableSample]


def convert_chunk(settings: ChunkSettings, source: Batch, is_first_read: bool) -> Chunk:
    """Convert the `source` batch to `settings.spec`, except for normalization.

    If `is_first_read`, decode every image, gather channel statistics and skip undecodable samples.
    Otherwise decode only the images that change, and raise `DamagedError` for an undecodable one.
    """
    batch, form, spec, summary = source, settings.source.form, settings.spec, ChunkSummary()
    causes: dict[int, str] = {}
    if is_first_read and form == "pixels":
        summary.statistics.add_batch(batch, form)
    if form == "encoded" or spec.form == "encoded" or spec.resizes:
        log = PipelineLog(summary.statistics if is_first_read and form == "encoded" else None)
        batch = ImagePipeline.from_spec(settings.source, spec)(batch, log)
        summary.tally, causes = log.tally, log.skipped_rows
    summary.samples = len(batch)
    summary.source_shapes = _get_distinct_shapes(np.delete(source["size"], list(causes), axis=0))
    summary.shapes = _get_distinct_shapes(batch["size"])
    if settings.tensor_size and len(batch):
        pixel_schema = replace(settings.source, form="pixels", image_shape=None)
        batch = ImagePipeline(pixel_schema, Geometry(settings.tensor_size))(batch)
    names = source["name"].to_text() if causes else []
    unreadable = [
        UnreadableSample(row, int(source["id"][row]), names[row], cause, len(source["boxes"][row]))
        for row, cause in causes.items()
    ]
    return Chunk(batch, summary, unreadable)


def create_finalizer(
    settings: ChunkSettings, summary: ChunkSummary, tensor: TensorSettings | None
) -> Callable[[Batch], Batch]:
    """Return the cheap last step, from a chunk's batch to the stored batch.

    `summary` and `tensor` must describe the whole source, unless `settings.spec` leaves images unchanged.
    """
    if settings.recodes and settings.spec.form == "tensor" and tensor:
        shape = (*settings.tensor_size, len(tensor.mean)) if settings.tensor_size else None
        pixel_schema = replace(settings.source, form="pixels", tensor=tensor, image_shape=shape)
        return ImagePipeline.from_form(pixel_schema, "tensor")
    if settings.recodes and settings.spec.form == "pixels" and summary.source_shape:
        return _stack_images
    return lambda batch: batch


def _stack_images(batch: Batch) -> Batch:
    """Convert the ragged `image` column of `batch`, whose images share one size, to a fixed column."""
    if isinstance(image := batch["image"], Ragged):
        return batch.replace(image=image.values.reshape(len(batch), *batch["size"][0]))
    return batch


def _get_distinct_shapes(sizes: np.ndarray) -> frozenset[Shape]:
    if not len(sizes):
        return frozenset()
    differing_row = (sizes != sizes[0]).any(axis=1).argmax()
    return frozenset(map(tuple, sizes[[0, differing_row]].tolist()))
