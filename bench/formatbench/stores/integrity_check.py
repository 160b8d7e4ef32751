"""Find corruption in a store: first in its files, by their checksums, and then in its samples."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Literal

import numpy as np
from msgspec import Struct

from formatbench.core.columns import Array, Indices
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import DamagedError, WorkerError
from formatbench.formats.base import Reader
from formatbench.process.child import ChildExitedError
from formatbench.process.isolation import iterate_in_subprocess
from formatbench.storage.factory import create_location
from formatbench.storage.location import Location
from formatbench.stores.checksums import (
    CHECKSUMS_NAME,
    METADATA_FILES,
    compute_file_checksums,
    read_file_checksums,
    read_sample_checksums,
)
from formatbench.stores.manifest import MANIFEST_NAME, Manifest, read_manifest, verify_manifest_checksum
from formatbench.stores.modification_guard import find_corrupt_rows
from formatbench.stores.store import Store, compute_stream_batch_size

Progress = Callable[[str, float], None]

# Listing every sample of a missing file would be slow, and of no use.
MAX_REPORTED_SAMPLES = 1000
# A corrupt index can send a library into an infinite loop.
_READ_TIMEOUT_SECONDS = 120


class IntegrityReport(Struct, kw_only=True):
    """The result of `formatbench verify` for one store."""

    store: str
    outcome: Literal["sound", "damaged", "undecided"] = "sound"
    has_checksums: bool = True
    files: int = 0
    bytes: int = 0
    """The total size of the files that were checked."""
    damaged_files: dict[str, str] = {}
    """A description of the corruption, by file name."""
    other_files: list[str] = []
    """Files that were not written as part of the store."""
    damaged_samples: list[int] = []
    """The ids of corrupt samples, up to `MAX_REPORTED_SAMPLES`."""
    read_error: str | None = None
    """The error that ended the scan of the samples, or a fingerprint mismatch."""


def check_store_integrity(path_or_url: str, progress: Progress = lambda *_: None) -> IntegrityReport:
    """Check the store at `path_or_url`. `progress` receives the stage's name and its completed fraction."""
    location = create_location(path_or_url)
    report = IntegrityReport(store=str(location))
    try:
        verify_manifest_checksum(location)
        manifest = read_manifest(location)
    except DamagedError:
        report.outcome = "damaged"
        report.damaged_files = {MANIFEST_NAME: "is damaged, so nothing was checked"}
        return report
    if manifest.checksums:
        _check_files(location, manifest, report, progress)
        if report.damaged_files and CHECKSUMS_NAME not in report.damaged_files:
            _check_samples(path_or_url, Store.load(location), report, progress)
    else:
        report.has_checksums, store = False, Store.load(location)
        _check_samples(path_or_url, store, report, progress)
        if any(map(store.format.tolerance, store.schema.fields)):
            report.outcome = "undecided"
    if report.damaged_files or report.read_error:
        report.outcome = "damaged"
    return report


def _check_files(location: Location, manifest: Manifest, report: IntegrityReport, progress: Progress) -> None:
    sizes = location.sizes()
    try:
        files = read_file_checksums(location, manifest)
        read_sample_checksums(location, manifest)
    except DamagedError:
        problem = "is damaged" if CHECKSUMS_NAME in sizes else "is missing"
        report.damaged_files[CHECKSUMS_NAME] = f"{problem}, so nothing was checked"
        return
    total_bytes = sum(file.size_bytes for file in files)

    def report_progress(size_bytes: int) -> None:
        report.bytes += size_bytes
        progress("Checking files", min(1.0, report.bytes / total_bytes))

    intact_sizes = {name: actual_bytes for name, actual_bytes, _ in files if sizes.get(name) == actual_bytes}
    checksums = compute_file_checksums(location, intact_sizes, report_progress)
    for name, size_bytes, checksum in files:
        report.files += 1
        if (actual_bytes := sizes.pop(name, None)) is None:
            report.damaged_files[name] = "is missing"
        elif actual_bytes != size_bytes:
            report.damaged_files[name] = f"has {actual_bytes:,} bytes, but {size_bytes:,} were written"
        elif checksums[name] != checksum:
            report.damaged_files[name] = "fails its checksum"
    report.other_files = [name for name in sizes if name not in METADATA_FILES]


def _check_samples(path_or_url: str, store: Store, report: IntegrityReport, progress: Progress) -> None:
    """Fill in `report` from a child process, since corruption can crash or hang a format's library."""
    timeout_seconds = math.inf if store.requires_download else _READ_TIMEOUT_SECONDS
    try:
        with closing(iterate_in_subprocess(partial(_scan_store, path_or_url), timeout_seconds)) as messages:
            for sample_count, corrupt_ids in messages:
                report.damaged_samples += corrupt_ids[: MAX_REPORTED_SAMPLES - len(report.damaged_samples)]
                progress("Reading samples", sample_count / store.schema.samples)
                if len(report.damaged_samples) == MAX_REPORTED_SAMPLES:
                    break
    except DamagedError as error:
        report.read_error = str(error)
    except (ChildExitedError, TimeoutError, WorkerError) as error:
        report.read_error = f"The format's library crashed or hung while it read the samples: {error}."


def _scan_store(path_or_url: str) -> Iterator[tuple[int, list[int]]]:
    store = Store.load(path_or_url)
    return _iter_corrupt_samples(store) if store.manifest.checksums else _scan_fingerprint(store)


def _iter_corrupt_samples(store: Store) -> Iterator[tuple[int, list[int]]]:
    """Yield, for each batch, the cumulative sample count and the ids of its corrupt samples."""
    checksums, schema = read_sample_checksums(store.location, store.manifest), store.schema
    batch_size, read_count = compute_stream_batch_size(schema.payload_bytes, schema.samples), 0
    with store.open() as reader:
        if not store.format.abilities.random_access:
            for batch in reader.scan(reader.parts, batch_size):
                rows = np.flatnonzero(find_corrupt_rows(batch, store, checksums))
                yield read_count + len(batch), (read_count + rows).tolist()
                read_count += len(batch)
            return
        for start in range(0, schema.samples, batch_size):
            ids = np.arange(start, stop := min(start + batch_size, schema.samples))
            yield stop, _find_corrupt_ids(ids, reader, store, checksums)


def _find_corrupt_ids(ids: Indices, reader: Reader, store: Store, checksums: Array) -> list[int]:
    """Return the corrupt samples among `ids`, bisecting `ids` if the read fails."""
    try:
        batch = reader.take(ids)
    except DamagedError:
        if len(ids) == 1:
            return [ids.item()]
        first, second = (_find_corrupt_ids(half, reader, store, checksums) for half in np.array_split(ids, 2))
        return first + second
    return list(map(int, ids[find_corrupt_rows(batch, store, checksums) | (batch["id"] != ids)]))


def _scan_fingerprint(store: Store) -> Iterator[tuple[int, list[int]]]:
    """Verify the fingerprint of a store without checksums. This detects corruption, but cannot locate it."""
    builder = SchemaBuilder(store.schema.form, store.schema.extras)
    for _ in builder.observe_batches(store.iter_batches()):
        yield builder.sample_count, []
    if not any(map(store.format.tolerance, store.schema.fields)):
        store.check_fingerprint(builder)
