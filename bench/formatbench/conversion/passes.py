"""The passes of a conversion. Each saves its state, so a resumed conversion repeats little.

1. Convert chunks: decode each image once, on all cores, and spool the result.
2. Infer the schema, which a format needs before it writes, and compute each sample's checksums.
3. Write the store, freeing each chunk once it is consumed, so the disk holds the samples about once.
4. Compute the checksums of its files.
5. Verify the store against its samples' checksums, and move it to its destination.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import closing, nullcontext
from copy import copy
from functools import partial
from importlib.metadata import version
from pathlib import Path
from time import time_ns

from msgspec.structs import replace

from formatbench.conversion import destination
from formatbench.conversion.checksums import ChecksumWriter, iter_sample_checksums, verify_by_checksums
from formatbench.conversion.pipeline import ConversionPipeline, JobPool, check_form_conversion, start_threads
from formatbench.conversion.progress import PassProgress
from formatbench.conversion.resume import (
    ResumeMode,
    SpooledSource,
    check_destination_available,
    check_nothing_skipped,
    open_spool,
    restore_state,
)
from formatbench.conversion.source_signature import compute_source_signature
from formatbench.conversion.spool import ConversionState
from formatbench.errors import InputError, UnsupportedError, VerificationError
from formatbench.formats.base import Format
from formatbench.formats.library import LibraryFormat
from formatbench.images.normalization import Channels, check_training_statistics
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec
from formatbench.sources.dataset import Dataset
from formatbench.sources.options import SourceOptions
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.sync import sync_tree
from formatbench.storage.urls import redact_secrets, to_local_path
from formatbench.stores.checksums import add_checksums
from formatbench.stores.store import Store, plan_manifest, resolve_image_spec, write_store


def convert_dataset(
    dataset: Dataset,
    path_or_url: Path | str,
    name: str,
    format: Format,
    *,
    images: ImageSpec = DEFAULT_IMAGE_SPEC,
    overwrite: bool = False,
    tensor_size: tuple[int, int] | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    jobs: int | JobPool | None = None,
    resume: ResumeMode = "auto",
    skip_invalid: bool = False,
    source: str = "",
    options: SourceOptions | None = None,
    opened_ns: int | None = None,
    progress: Callable[[str, float], None] = lambda stage, fraction: None,
    notify: Callable[[str], None] = lambda message: None,
) -> Store:
    """Write `dataset` as a verified store at `path_or_url`.

    `jobs` is a thread count, by default one per core. `source`, `options` and `opened_ns` record how and when
    the dataset was opened, so that a different one is never resumed. `progress` receives the name of the
    current stage and the completed fraction, and `notify` whether the conversion resumes or restarts.
    Without `skip_invalid`, raise `SkippedDataError` if a part of the source would be left out.
    """
    info, options = dataset.info, options or SourceOptions()
    try:
        spec = resolve_image_spec(format, info.form, images)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    destination.check_paths_disjoint(path_or_url, info.root)
    check_destination_available(path_or_url, overwrite)
    if not skip_invalid:
        check_nothing_skipped(info.name, info.skipped)
    source_path = to_local_path(source)
    request = {
        "the source": ascii(os.path.abspath(source_path) if source_path else redact_secrets(source)),
        "the format": f"{name} {format} {spec}",
        "--size, --mean or --std": f"{tensor_size} {mean} {std}",
        "a flag that describes the source": repr(options),
    }
    job_context = nullcontext(jobs) if isinstance(jobs, JobPool) else start_threads(jobs)
    try:
        with open_spool(path_or_url, resume) as spool, job_context as workers:
            # Fail before the source is read, which can take hours.
            check_form_conversion(info.form, spec)
            if isinstance(format, LibraryFormat):
                format.library.load()
            import_ns = range(opened_ns, time_ns()) if opened_ns else range(0)
            compute_signature = partial(
                compute_source_signature, copy(info), source, options.images, import_ns
            )
            versions = " ".join(map(version, ("formatbench", "pillow")))
            initial_state = ConversionState(version=versions, request=request, stamp=compute_signature())
            state = restore_state(spool, initial_state, resume, notify)
            if not skip_invalid:
                check_nothing_skipped(info.name, state.skipped)
            info.lossy = state.lossy or info.lossy
            tensor_size = tensor_size or spec.exact_size
            pipeline = ConversionPipeline(info, spec, workers, tensor_size, mean, std, state)
            pass_count = 5 + format.abilities.random_access + (to_local_path(path_or_url) is None)
            passes = PassProgress(pass_count, progress)
            spooled_source = SpooledSource(
                dataset, pipeline, spool, state, compute_signature, passes, skip_invalid
            )
            return _StoreWriter(spooled_source, name, format).run_passes(path_or_url, overwrite)
    except (UnsupportedError, VerificationError) as error:
        raise type(error)(f"{name}: {str(error).rstrip('.')}. Nothing was written.") from error


class _StoreWriter:
    """Writes `source` as a store in `format`, which is registered as `format_name`."""

    def __init__(self, source: SpooledSource, format_name: str, format: Format) -> None:
        self._source, self._format_name, self._format = source, format_name, format
        self._spool, self._state, self._progress = source.spool, source.state, source.progress

    def run_passes(self, path_or_url: Path | str, overwrite: bool) -> Store:
        """Run the unfinished passes, and move the store to `path_or_url`, over an old one if `overwrite`."""
        state, spool, info = self._state, self._spool, self._source.dataset.info
        source, verify_passes = self._source, 1 + self._format.abilities.random_access
        single_pass_steps = source.save_chunks, self._infer_schema, self._write_store, self._add_checksums
        steps = [*((step, 1) for step in single_pass_steps), (self._verify_store, verify_passes)]
        self._progress.skip_passes(sum(pass_count for _, pass_count in steps[: state.finished_steps]))
        for step, _ in steps[state.finished_steps :]:
            step()
            state.finished_steps += 1
            spool.save_state(state)
        info.warnings[:], info.splits = state.warnings, state.splits
        store = self._plan_store()
        if (path := to_local_path(path_or_url)) is not None:
            destination.check_destination(path_or_url, overwrite)
            destination.replace_directory(spool, directory := Path(path).resolve())
            return Store(LocalLocation(directory), store.manifest, store.format)
        self._progress.begin_pass("Uploading", store.schema.samples)
        location = destination.upload_store(spool, store.manifest, str(path_or_url), overwrite)
        return Store(location, store.manifest, store.format)

    def _infer_schema(self) -> None:
        self._progress.begin_pass("Taking checksums", self._state.summary.samples)
        with ChecksumWriter(self._spool.checksum_directory, self._format) as checksums:
            batches = self._source.read_batches()
            self._state.manifest = self._source.pipeline.build_manifest(batches, checksums.add)

    def _write_store(self) -> None:
        store, spool = self._plan_store(), self._spool
        if store.schema.form == "tensor":
            check_training_statistics(store.schema.tensor)
        self._progress.begin_pass("Writing", store.schema.samples)
        spool.clear_store()
        required_bytes = store.format.estimate_bytes(store.schema) - spool.count_chunk_bytes()
        if required_bytes > (free_bytes := shutil.disk_usage(spool.directory).free):
            raise InputError(
                f"The store needs about {required_bytes / 1e6:,.0f} MB more, but {spool.directory.parent} "
                f"has {free_bytes / 1e6:,.0f} MB free. Free some space, or use a directory on another disk."
            )
        with closing(self._source.read_batches(free_chunks=True)) as batches:
            write_store(spool.store_directory, store.format, store.manifest, batches)
        store.format.make_repeatable(store.location, store.schema)
        sync_tree(spool.store_directory)

    def _add_checksums(self) -> None:
        """Add the checksums in a separate pass, since all chunks are freed and a rewrite would be slow."""
        store = self._plan_store()
        self._progress.begin_pass("Checksumming files", count := store.schema.samples)
        checksums = iter_sample_checksums(store, self._spool.checksum_directory)
        manifest = add_checksums(store, checksums, lambda fraction: self._progress.advance(fraction * count))
        sync_tree(self._spool.store_directory)
        self._state.checksums = manifest.checksums

    def _verify_store(self) -> None:
        store = self._plan_store()
        pass_count = 1 + store.format.abilities.random_access
        self._progress.begin_pass("Verifying", store.schema.samples, pass_count=pass_count)
        verify_by_checksums(store, self._spool.checksum_directory, self._progress.advance)

    def _plan_store(self) -> Store:
        assert self._state.manifest
        format, manifest = plan_manifest(self._format_name, self._format, self._state.manifest)
        manifest = replace(manifest, skipped=self._state.skipped, checksums=self._state.checksums)
        return Store(LocalLocation(self._spool.store_directory), manifest, format)
