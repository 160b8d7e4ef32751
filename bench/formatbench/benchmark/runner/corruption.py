"""Corrupt a store on purpose, to test whether its format detects it."""

import os
from dataclasses import dataclass
from pathlib import Path

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.job_runner import JobRunner
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays, slice_column
from formatbench.results.schema import CorruptionOutcome, StoreRecord
from formatbench.storage.local.location import LocalLocation
from formatbench.stores.checksums import METADATA_FILES

_PATTERN_BYTES = 32
_SEARCH_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class CorruptionTarget:
    """A byte of an image in a store's files."""

    path: Path
    offset: int

    def flip_byte(self) -> None:
        """Invert the byte. A second call restores it."""
        self._make_writable()
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, self.offset)[0] ^ 0xFF]), self.offset)

    def truncate_file(self) -> None:
        """Drop the second half of the file."""
        self._make_writable()
        os.truncate(self.path, self.path.stat().st_size // 2)

    def _make_writable(self) -> None:
        self.path.chmod(self.path.stat().st_mode | 0o200)


def run_corruption_tests(runner: JobRunner) -> None:
    """Flip a byte of each store, then truncate a file, and record how a new process reacts to each."""
    targets: list[tuple[StoreRecord, CorruptionTarget]] = []
    for store in runner.stores.values():
        if store.verified and (directory := runner.locations[store.id].path):
            pattern = select_search_pattern(next(runner.prepared.get_store(store.spec).iter_batches(1)))
            if target := find_corruption_target(directory, pattern):
                targets.append((store, target))
    verify_jobs = [runner.create_verify_job(store, is_corrupted=True) for store, _ in targets]
    runner.close()
    for _, target in targets:
        target.flip_byte()
    for (store, _), response in zip(targets, runner.pool.run_jobs(verify_jobs), strict=True):
        store.flipped_byte = classify_reaction(response)
        runner.on_step("testing corruption of scratch copies")
    runner.close()
    for _, target in targets:
        target.flip_byte()
        target.truncate_file()
    for (store, _), response in zip(targets, runner.pool.run_jobs(verify_jobs), strict=True):
        store.cut_file = classify_reaction(response)
        runner.on_step("testing corruption of scratch copies")


def select_search_pattern(batch: Batch) -> bytes:
    """Return the most varied bytes in the second half of the batch's first image, to locate that image."""
    image = get_column_arrays(slice_column(batch["image"], 0, 1))[0].tobytes()
    tail = image[len(image) // 2 :][: 256 * _PATTERN_BYTES]
    chunks = (tail[start : start + _PATTERN_BYTES] for start in range(0, len(tail), _PATTERN_BYTES))
    return max(chunks, key=lambda chunk: len(set(chunk)), default=b"")


def find_corruption_target(directory: Path, pattern: bytes) -> CorruptionTarget | None:
    """Return the middle of `pattern` or, if images are re-encoded, of the largest file."""
    paths = (directory / name for name in LocalLocation(directory).list() if name not in METADATA_FILES)
    largest = CorruptionTarget(directory, 0)
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pattern with few distinct values, such as zeros, would match any padding.
            for start in range(0, size if len(set(pattern)) > 3 else 0, _SEARCH_CHUNK_BYTES):
                chunk = os.pread(file.fileno(), _SEARCH_CHUNK_BYTES + len(pattern), start)
                if (match_offset := chunk.find(pattern)) >= 0:
                    return CorruptionTarget(path, start + match_offset + len(pattern) // 2)
        largest = max(largest, CorruptionTarget(path, size // 2), key=lambda target: target.offset)
    return largest if largest.offset else None


def classify_reaction(response: jobs.Response) -> CorruptionOutcome:
    """Classify the `response` to verifying a corrupted store."""
    if not isinstance(response, jobs.FailureResponse):
        return "unaffected"
    if response.cause == "wrong":
        return "wrong data"
    return response.cause if response.cause in ("crashed", "hung") else "noticed"
