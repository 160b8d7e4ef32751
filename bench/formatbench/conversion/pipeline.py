"""The pipeline from a source's batches to a store's batches and manifest, shared by all writers."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from formatbench.conversion.chunks import (
    Chunk,
    ChunkSettings,
    ChunkSummary,
    UnreadableSample,
    convert_chunk,
    create_finalizer,
)
from formatbench.core.batch import Batch
from formatbench.core.schema import Form, TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.common.prefetch import prefetch_items
from formatbench.images import forms
from formatbench.images.normalization import Channels, resolve_tensor_settings
from formatbench.images.pipeline import get_added_fields
from formatbench.images.spec import ImageSpec, Loss
from formatbench.process.limits import count_usable_cores
from formatbench.sources.dataset import Dataset, DatasetInfo
from formatbench.stores.manifest import Manifest

# Each job has one chunk in progress and one queued, which bounds the memory.
_CHUNKS_PER_JOB = 2


@dataclass(frozen=True)
class JobPool:
    """Runs chunk conversions. `submit` is an executor's, or any function whose futures have `result`."""

    job_count: int
    submit: Callable[..., Any]

    def prefetch_chunks[T](self, submissions: Iterable[T]) -> Iterator[T]:
        """Yield `submissions` in order, consuming them far enough ahead to keep every job busy."""
        return prefetch_items(submissions, _CHUNKS_PER_JOB * self.job_count)


@contextmanager
def start_threads(thread_count: int | None = None) -> Iterator[JobPool]:
    """Yield jobs on `thread_count` threads, by default one per core. Queued chunks are cancelled on exit."""
    pool = ThreadPoolExecutor(count := thread_count or count_usable_cores(), "formatbench-convert")
    try:
        yield JobPool(count, pool.submit)
    finally:
        pool.shutdown(cancel_futures=True)


class PipelineState(msgspec.Struct, kw_only=True):
    """A pipeline's read position. Another pipeline can resume from a saved copy."""

    chunk_count: int = 0
    bookmark: str = ""
    settings: ChunkSettings | None = None
    summary: ChunkSummary = msgspec.field(default_factory=ChunkSummary)
    unreadable: dict[int, list[UnreadableSample]] = {}
    """The skipped samples, by chunk index."""


@dataclass
class ConversionPipeline:
    """Converts batches of the source that `info` describes to `spec`.

    `tensor_size` (height, width), `mean` and `std` replace the source's own tensor settings.
    """

    info: DatasetInfo
    spec: ImageSpec
    jobs: JobPool
    tensor_size: tuple[int, int] | None = None
    mean: Channels | None = None
    std: Channels | None = None
    state: PipelineState = field(default_factory=PipelineState)

    def read_chunks(self, dataset: Dataset) -> Iterator[Chunk]:
        """Convert `dataset` from `state.bookmark` on, and add each chunk to `state` before yielding it."""
        state = self.state

        def skip_samples(samples: Iterable[UnreadableSample]) -> None:
            for sample in samples:
                dataset.skip_sample(sample.sample_id, sample.name, sample.cause, sample.box_count)

        for samples in state.unreadable.values():
            skip_samples(samples)
        batches = dataset.iter_unchecked_batches(state.bookmark)
        submissions = ((self.submit_batch(batch, is_first_read=True), cursor) for batch, cursor in batches)
        for future, bookmark in self.jobs.prefetch_chunks(submissions):
            chunk = future.result()
            skip_samples(chunk.unreadable)
            if chunk.unreadable:
                state.unreadable[state.chunk_count] = chunk.unreadable
            state.summary.merge(chunk.summary)
            state.chunk_count, state.bookmark = state.chunk_count + 1, bookmark
            yield chunk

    def convert_batches(self, batches: Iterable[Batch], source_summary: ChunkSummary) -> Iterator[Chunk]:
        """Convert `batches` of a source that was read before, with the statistics in `source_summary`."""
        self.state.summary.merge(
            ChunkSummary(statistics=source_summary.statistics, source_shapes=source_summary.source_shapes)
        )
        for future in self.jobs.prefetch_chunks(map(self.submit_batch, batches)):
            self.state.summary.merge((chunk := future.result()).summary)
            yield chunk

    def submit_batch(self, batch: Batch, is_first_read: bool = False) -> Future[Chunk]:
        info, state = self.info, self.state
        check_tensor_size(info, batch, self.tensor_size)
        settings = state.settings or self._create_settings(batch)
        if info.apply_exif:
            settings = settings._replace(source=replace(settings.source, apply_exif=True))
        if info.pixel_ranges:
            ranges = tuple(sorted({*settings.source.pixel_ranges, *info.pixel_ranges}))
            settings = settings._replace(source=replace(settings.source, stored_ranges=ranges))
        state.settings = settings
        future: Future[Chunk] = self.jobs.submit(convert_chunk, settings, batch, is_first_read)
        return future

    def finalize_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the chunks' `batches` as they are stored: numbered from 0, and normalized if need be."""
        finalize, sample_count = None, 0
        for batch in filter(len, batches):
            assert self.state.settings
            finalize = finalize or create_finalizer(self.state.settings, self.state.summary, self._tensor)
            yield finalize(batch.replace(id=np.arange(len(batch), dtype=np.int64) + sample_count))
            sample_count += len(batch)

    def build_manifest(
        self,
        batches: Iterable[Batch],
        on_batch: Callable[[Batch, SchemaBuilder], None],
        input_losses: tuple[Loss, ...] = (),
    ) -> Manifest:
        """Infer the `raw` manifest of the finalized `batches`, from which any format's can be planned.

        `on_batch` gets each batch, and the builder that has seen it. `input_losses` are those between the
        source and this pipeline's input.
        """
        info, spec, state = self.info, self.spec, self.state
        builder = SchemaBuilder(spec.form, {**get_added_fields(spec), **info.extras})
        for batch in builder.observe_batches(batches):
            on_batch(batch, builder)
        self.check_has_samples()
        assert state.settings
        # An image that kept its bytes kept its EXIF tag too.
        apply_exif = state.settings.source.apply_exif and state.summary.tally.kept_images > 0
        ranges = state.settings.source.pixel_ranges if state.summary.tally.kept_images else ()
        schema = builder.build_schema(self._tensor, info.label_names, info.class_names)
        earlier_losses = (Loss("earlier", step) for step in info.lossy)
        new_losses = state.summary.list_losses(state.settings, schema.tensor)
        return Manifest(
            format="raw",
            options={},
            dataset=info.name,
            fingerprint=builder.compute_fingerprint(apply_exif, ranges),
            losses=(*earlier_losses, *input_losses, *new_losses),
            image_spec=None if spec == ImageSpec(spec.form) else spec,
            schema=replace(schema, apply_exif=apply_exif, stored_ranges=ranges or msgspec.UNSET),
        )

    def check_has_samples(self) -> None:
        if not self.state.summary.samples:
            raise create_no_samples_error(self.info)

    def _create_settings(self, first_batch: Batch) -> ChunkSettings:
        """Derive every chunk's settings from `first_batch`, and reject an invalid `mean` or `std`."""
        info = self.info
        if self.mean is not None or self.std is not None:
            if info.form == "tensor":
                raise InputError(f"{info.name} already holds normalized tensors. Omit --mean and --std.")
            ones = (1.0,) * first_batch["size"].item(0, 2)
            resolve_tensor_settings(TensorSettings(1, 1, ones, ones), None, self.mean, self.std)
        for key, spec in info.extras.items():
            if self.spec.fit == "letterbox" and spec.role == "mask" and spec.ignore_index < 0:
                raise InputError(
                    f"fit=letterbox requires a padding value for {key!r}, which {info.name} does not record. "
                    "Convert its original source, or pass fit='letterbox' to Loader."
                )
        builder = SchemaBuilder(info.form, info.extras)
        builder.add(first_batch.slice(0, 0))
        # Small images keep their size if they all share it, so their resize is left to the finalizer.
        is_large = first_batch["size"][:, :2].max() > forms.DEFAULT_TENSOR_SIDE
        size = self.tensor_size or (forms.get_default_tensor_size(None) if is_large else None)
        creates_tensors = self.spec.form == "tensor" != info.form
        return ChunkSettings(builder.build_schema(), self.spec, size if creates_tensors else None)

    @property
    def _tensor(self) -> TensorSettings | None:
        if self.info.form == "tensor":
            return self.info.tensor
        size = self.tensor_size or forms.get_default_tensor_size(self.state.summary.source_shape)
        defaults = self.state.summary.statistics.to_tensor_settings(*size)
        if defaults and (inherited := self.info.tensor) and len(inherited.mean) == len(defaults.mean):
            defaults = inherited
        return resolve_tensor_settings(defaults, size, self.mean, self.std)


def create_no_samples_error(info: DatasetInfo) -> InputError:
    return InputError(" ".join([f"{info.name} has no readable samples.", *info.warnings]))


def check_tensor_size(info: DatasetInfo, batch: Batch, requested: tuple[int, int] | None) -> None:
    """Raise `InputError` if `batch` holds tensors whose height and width are not `requested`."""
    if requested and info.form == "tensor" and (batch["size"][:, :2] != requested).any():
        height, width, _ = batch["size"][0].tolist()
        raise InputError(
            f"{info.name} already holds tensors of {width}×{height}, which are never resized. Omit --size."
        )


def check_form_conversion(source_form: Form, spec: ImageSpec) -> None:
    """Raise `UnsupportedError` if images in `source_form` cannot be converted to `spec`."""
    if source_form == "tensor" and spec != ImageSpec("tensor"):
        reason = "are never resized" if spec.form == "tensor" else f"the {spec.form} form cannot hold"
        raise UnsupportedError(f"the source holds normalized floats, which {reason}")
