"""Keep a pipeline's chunks in a spool, so that an interrupted conversion can continue with any writer."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Literal

import numpy as np

from formatbench.conversion import destination
from formatbench.conversion.chunks import Chunk
from formatbench.conversion.pipeline import ConversionPipeline
from formatbench.conversion.progress import PassProgress
from formatbench.conversion.spool import ConversionState, Spool, get_spool_directory
from formatbench.core.batch import Batch
from formatbench.errors import InputError, UnsupportedError, VerificationError
from formatbench.sources.dataset import Dataset, SourceChangedError
from formatbench.sources.import_log import format_skipped
from formatbench.stores.manifest import Skipped

type ResumeMode = Literal["auto", "required", "never"]
"""`auto` resumes an unfinished conversion if it matches, and otherwise restarts. `required` fails instead."""

# Saving the state syncs a file, so it is not done for every chunk.
_SAVE_INTERVAL_SECONDS = 0.25
# An input error usually requires another command or a fixed source, so less work than this is discarded.
_MIN_RETAINED_WORK_SECONDS = 60


class SkippedDataError(InputError):
    """A part of the source would be left out, and `--skip-invalid` is not set."""


def check_nothing_skipped(name: str, skipped: Sequence[Skipped]) -> None:
    if skipped:
        lines = " ".join(map(format_skipped, skipped))
        raise SkippedDataError(
            f"The store would lack a part of {name}. Found so far: {lines} "
            "Fix the source, or pass --skip-invalid to convert the rest."
        )


def check_destination_available(path_or_url: Path | str, overwrite: bool) -> None:
    """Raise `InputError` if `path_or_url` is occupied, except by an interrupted upload."""
    if not Spool(get_spool_directory(path_or_url)).load_claimed_names():
        destination.check_destination(path_or_url, overwrite)


def find_resumable_spool(path_or_url: Path | str) -> Path | None:
    """Return the spool directory of an interrupted conversion to `path_or_url`, or None."""
    spool = Spool(get_spool_directory(path_or_url))
    return spool.directory if spool.has_state else None


@contextmanager
def open_spool(path_or_url: Path | str, resume: ResumeMode) -> Iterator[Spool]:
    """Lock the spool of the destination `path_or_url`. On exit, remove it unless it is worth resuming."""
    start = perf_counter()
    with Spool.acquire(get_spool_directory(path_or_url)) as spool:
        is_new = not spool.has_state
        try:
            destination.finish_replacement(path_or_url, spool)
            yield spool
        except BaseException as error:
            if isinstance(error, SourceChangedError):
                is_useless = resume != "required"
            elif isinstance(error, InputError | UnsupportedError) and not isinstance(error, SkippedDataError):
                is_useless = is_new and perf_counter() - start < _MIN_RETAINED_WORK_SECONDS
            else:
                is_useless = isinstance(error, VerificationError)
            if is_useless or resume == "never" or not spool.has_state:
                spool.clear() if spool.load_claimed_names() else spool.remove()
            raise
        spool.remove()


def restore_state(
    spool: Spool, initial: ConversionState, resume: ResumeMode, notify: Callable[[str], None]
) -> ConversionState:
    """Return the state saved in `spool` if it matches `initial`. Else clear `spool` and return `initial`.

    If `resume` is "required", a mismatch raises `InputError`. `notify` receives the decision as a sentence.
    """
    if resume != "never" and spool.has_state:
        saved = spool.load_state()
        if not (mismatch := _describe_mismatch(saved, initial)):
            assert saved
            notify(f"Resuming the unfinished conversion in {spool.directory}.")
            return saved
        if resume == "required":
            raise InputError(
                f"The unfinished conversion cannot be resumed: {mismatch}. Omit --resume to restart."
            )
        notify(f"Restarting, because the unfinished conversion cannot be resumed: {mismatch}.")
    spool.clear()
    return initial


def _describe_mismatch(saved: ConversionState | None, initial: ConversionState) -> str | None:
    if saved is None or saved.version != initial.version:
        return "another version of formatbench began it, or its state is corrupt"
    for setting, value in initial.request.items():
        if saved.request.get(setting) != value:
            return f"it differs from this one in {setting}, for which it had {saved.request.get(setting)}"
    return "the source has changed since this conversion began" if saved.stamp != initial.stamp else None


@dataclass
class SpooledSource:
    """A dataset's converted chunks: written to `spool` once, and read back as often as a writer needs."""

    dataset: Dataset
    pipeline: ConversionPipeline
    spool: Spool
    state: ConversionState
    compute_signature: Callable[[], str]
    progress: PassProgress
    skip_invalid: bool = False

    def save_chunks(self) -> None:
        """Convert and spool the chunks that `state` does not count yet, saving `state` periodically.

        Without `skip_invalid`, stop at the first loss, from which a retry with `skip_invalid` continues.
        """
        state, info, last_save_time = self.state, self.dataset.info, perf_counter()
        self.progress.begin_pass("Reading", info.samples, resume_at=state.summary.samples, is_io_only=False)
        for chunk in self.pipeline.read_chunks(self.dataset):
            start = perf_counter()
            self.spool.save_chunk(state.chunk_count - 1, chunk.batch)
            self.progress.record_io(len(chunk.batch), perf_counter() - start)
            state.lossy = info.lossy
            if info.skipped and not self.skip_invalid:
                break
            if start - last_save_time > _SAVE_INTERVAL_SECONDS:
                self.spool.save_state(state)
                last_save_time = perf_counter()
            self.progress.advance(len(chunk.batch) + len(chunk.unreadable))
        # A skipped image must have been unreadable from the start, not modified or deleted since.
        if info.skipped and self.compute_signature() != state.stamp:
            raise SourceChangedError(info.name)
        if info.skipped and not self.skip_invalid and state.chunk_count:
            self.spool.save_state(state)
            check_nothing_skipped(info.name, info.skipped)
        self.pipeline.check_has_samples()
        state.warnings, state.splits, state.skipped = list(info.warnings), info.splits, tuple(info.skipped)

    def read_batches(self, free_chunks: bool = False) -> Generator[Batch]:
        """Yield the samples as they are to be stored. If `free_chunks`, truncate each consumed chunk."""
        yield from self.pipeline.finalize_batches(self._read_chunks(free_chunks))

    def _read_chunks(self, free_chunks: bool) -> Iterator[Batch]:
        for index, chunk in enumerate(self.pipeline.jobs.prefetch_chunks(self._load_chunks())):
            batch = chunk if isinstance(chunk, Batch) else chunk.result().batch
            if not isinstance(chunk, Batch) and not self.spool.matches_freed_chunk(index, batch):
                raise SourceChangedError(self.dataset.info.name)
            yield batch
            if free_chunks:
                self.spool.free_chunk(index)
            self.progress.advance(len(batch))

    def _load_chunks(self) -> Iterator[Batch | Future[Chunk]]:
        """Yield each chunk from the spool or, if it is freed or corrupt, convert it from the source again."""
        source = enumerate(self.dataset.iter_unchecked_batches())
        for index in range(self.state.chunk_count):
            if (batch := self.spool.load_chunk(index)) is not None:
                yield batch
            elif (batch := next((batch for i, (batch, _) in source if i == index), None)) is None:
                raise SourceChangedError(self.dataset.info.name)
            else:
                skipped_rows = [sample.row for sample in self.state.unreadable.get(index, ())]
                rows = np.setdiff1d(np.arange(len(batch)), skipped_rows)
                yield self.pipeline.submit_batch(batch.take(rows))
