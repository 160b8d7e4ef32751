"""Convert a dataset to `raw` once per image spec, so that every format receives identical bytes.

This is the pipeline of `convert`, without checksums or resume state.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from formatbench.conversion.chunks import Chunk
from formatbench.conversion.pipeline import ConversionPipeline, check_form_conversion, start_threads
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, Nested, compute_row_bytes
from formatbench.core.schema import Form
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.common.column_files import ColumnWriter
from formatbench.formats.raw import Raw
from formatbench.images import forms
from formatbench.images.spec import ImageSpec, Loss
from formatbench.process.limits import count_usable_cores
from formatbench.sources.dataset import Dataset
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.sync import sync_tree
from formatbench.stores.manifest import write_manifest
from formatbench.stores.store import (
    Store,
    compute_stream_batch_size,
    create_directory_atomically,
    plan_manifest,
)

_FLOAT32_BYTES = 4
_MIN_THREADED_IMAGE_VALUES = 96 * 96 * 3
# A small subset is split into at least this many chunks per thread, so that the threads finish together.
_MIN_CHUNKS_PER_THREAD = 4


class _SampleExtents(NamedTuple):
    """Each array has one row per sample."""

    sizes: Array
    frame_counts: Indices
    image_bytes: Indices
    other_bytes: Indices

    @classmethod
    def from_batch(cls, batch: Batch) -> _SampleExtents:
        image = batch["image"]
        frame_counts = image.lengths if isinstance(image, Nested) else np.ones(len(batch), np.int64)
        other_bytes = [compute_row_bytes(batch[name]) for name in batch.columns if name != "image"]
        return cls(batch["size"].copy(), frame_counts, compute_row_bytes(image), np.sum(other_bytes, axis=0))


def _choose_thread_count(sizes: Array) -> int:
    """Return 1 for small images, whose time is spent in Python, where threads contend for the GIL."""
    mean_values = sizes.prod(axis=1, dtype=np.int64).mean()
    return 1 if mean_values < _MIN_THREADED_IMAGE_VALUES else count_usable_cores()


class PreparedSource:
    """A dataset as `raw` stores in `directory`: in its source form at once, and in other specs on demand.

    `progress` receives the sample count of each batch that is written.
    """

    def __init__(
        self,
        dataset: Dataset,
        directory: Path,
        tensor_size: tuple[int, int] | None = None,
        progress: Callable[[int], None] = lambda sample_count: None,
    ) -> None:
        self.info = dataset.info
        self._directory = directory
        self._progress = progress
        self._extents: dict[ImageSpec, _SampleExtents] = {}
        self.source_spec, start = ImageSpec(self.info.form), perf_counter()
        with start_threads() as jobs:
            pipeline = ConversionPipeline(self.info, self.source_spec, jobs, tensor_size)
            self.source_store = self._write_store(pipeline, pipeline.read_chunks(dataset))
        self._source_summary = pipeline.state.summary
        self._stores = {self.source_spec: self.source_store}
        self._conversion_seconds = {self.source_spec: perf_counter() - start}

    def get_store(self, spec: ImageSpec) -> Store:
        """Return the store for `spec`, converting it on first use.

        Raises `UnsupportedError` if impossible.
        """
        if spec not in self._stores:
            check_form_conversion(self.info.form, spec)
            start, base = perf_counter(), self._choose_base_spec(spec)
            self._stores[spec] = self._convert_store(self._stores[base], spec)
            self._conversion_seconds[spec] = self._conversion_seconds[base] + perf_counter() - start
        return self._stores[spec]

    def get_conversion_seconds(self, spec: ImageSpec) -> float:
        """Return the approximate time to convert the source to `spec`, with every step on all cores."""
        return self._conversion_seconds[spec]

    @staticmethod
    def format_spec_name(spec: ImageSpec) -> str:
        """Return `spec` as a string that is safe in a file name."""
        return "-".join(re.findall(r"\w+", str(spec).removeprefix("form=")))

    def compute_sample_bytes(self, spec: ImageSpec, delivered_form: Form | None = None) -> Indices:
        """Return each sample's bytes in all fields, without offsets: as stored, or in `delivered_form`."""
        self.get_store(spec)
        form, extents = delivered_form or spec.form, self._extents[spec]
        tensor = self.source_store.schema.tensor
        if form == spec.form:
            image_bytes = extents.image_bytes
        elif form == "tensor" and tensor:
            frame_bytes = tensor.height * tensor.width * len(tensor.mean) * _FLOAT32_BYTES
            image_bytes = extents.frame_counts * frame_bytes
        else:
            image_bytes = extents.frame_counts * extents.sizes.prod(axis=1, dtype=np.int64)
        return image_bytes + extents.other_bytes

    @property
    def sizes(self) -> Array:
        """Each sample's height, width and channels in the source."""
        return self._extents[self.source_spec].sizes

    @property
    def frame_counts(self) -> Indices:
        return self._extents[self.source_spec].frame_counts

    def list_delivery_losses(self, spec: ImageSpec) -> tuple[Loss, ...]:
        """Return the lossy steps between images stored as `spec` and the delivered tensors."""
        tensor = self.source_store.schema.tensor
        sizes = spec.compute_stored_sizes(self.sizes)
        if self.info.form == "tensor" or not tensor or (sizes == (tensor.height, tensor.width)).all():
            return ()
        return (forms.create_resize_loss(tensor),)

    def _choose_base_spec(self, spec: ImageSpec) -> ImageSpec:
        """Return the spec to convert `spec` from. Existing pixels of its size give the same bytes faster."""
        pixel_spec = spec.to_pixel_spec()
        resizes_all = (spec.compute_stored_sizes(self.sizes) != self.sizes[:, :2]).any(axis=1).all()
        return pixel_spec if spec.codec and resizes_all and pixel_spec in self._stores else self.source_spec

    def _convert_store(self, base: Store, spec: ImageSpec) -> Store:
        """Convert the prepared store `base` to `spec`, reusing the source's statistics."""
        schema, tensor, thread_count = base.schema, base.schema.tensor, _choose_thread_count(self.sizes)
        assert tensor
        info = dataclasses.replace(
            self.info,
            form=schema.form,
            apply_exif=schema.apply_exif,
            pixel_ranges=schema.pixel_ranges,
            extras=schema.extras,
        )
        bytes_per_channel = spec.compute_stored_sizes(self.sizes).prod(axis=1)
        if spec.form == "tensor":
            bytes_per_channel = np.maximum(bytes_per_channel, tensor.height * tensor.width * _FLOAT32_BYTES)
        output_bytes = int((bytes_per_channel * self.frame_counts * self.sizes[:, 2]).sum())
        batch_size = min(
            compute_stream_batch_size(max(schema.payload_bytes, output_bytes), schema.samples),
            math.ceil(schema.samples / (_MIN_CHUNKS_PER_THREAD * thread_count)),
        )
        # A reader may reorder the columns, and reuse a batch's memory while a thread still converts it.
        batches = (
            Batch({field.name: batch[field.name].copy() for field in schema.fields})
            for batch in base.iter_batches(batch_size)
        )
        with start_threads(thread_count) as jobs:
            pipeline = ConversionPipeline(info, spec, jobs, (tensor.height, tensor.width))
            chunks = pipeline.convert_batches(batches, self._source_summary)
            return self._write_store(pipeline, chunks, base.manifest.losses[len(info.lossy) :])

    def _write_store(
        self, pipeline: ConversionPipeline, chunks: Iterable[Chunk], input_losses: tuple[Loss, ...] = ()
    ) -> Store:
        """Write the `chunks` of `pipeline` as a `raw` store. `input_losses` were incurred by its input."""
        directory, extents = self._directory / self.format_spec_name(pipeline.spec), list[_SampleExtents]()

        def write_batch(batch: Batch, _: SchemaBuilder) -> None:
            writer.append(batch.columns)
            extents.append(_SampleExtents.from_batch(batch))
            self._progress(len(batch))

        with create_directory_atomically(directory) as temporary_directory:
            with ColumnWriter(LocalLocation(temporary_directory)) as writer:
                batches = pipeline.finalize_batches(chunk.batch for chunk in chunks)
                manifest = pipeline.build_manifest(batches, write_batch, input_losses)
            format, manifest = plan_manifest("raw", Raw(), manifest)
            write_manifest(LocalLocation(temporary_directory), manifest)
            sync_tree(temporary_directory)
        self._extents[pipeline.spec] = _SampleExtents(*map(np.concatenate, zip(*extents, strict=True)))
        return Store(LocalLocation(directory), manifest, format)
