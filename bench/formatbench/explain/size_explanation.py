"""Explain the size of a store, or of any TFRecord files."""

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from formatbench.errors import InputError
from formatbench.explain.record_images import find_image_keys
from formatbench.explain.savings import SampledRecords, Saving
from formatbench.formats.size_breakdown import Ledger
from formatbench.formats.tfrecord import TFRecord
from formatbench.formats.tfrecord.size_breakdown import IMAGE_KEYS, RecordCounter
from formatbench.storage.remote.staging import create_staging_directory
from formatbench.storage.urls import to_local_path, validate_url
from formatbench.storage.usage import measure_disk_usage
from formatbench.stores.manifest import MANIFEST_NAME, find_remote_store, is_store
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store
from formatbench.tfrecord.compression import detect_compression
from formatbench.tfrecord.files import is_tfrecord, open_file
from formatbench.tfrecord.framing import HEADER_BYTES
from formatbench.tfrecord.inspection.feature_statistics import KeyStatistics
from formatbench.tfrecord.inspection.sampling import RecordReservoir
from formatbench.tfrecord.records import Records

_BLOCK_BYTES = 512

Progress = Callable[[str, float], None]


@dataclass
class RecordDetails:
    """Statistics of the records' contents. Sizes are before compression."""

    records: int = 0
    foreign_records: int = 0
    keys: dict[str, KeyStatistics] = field(default_factory=dict)
    image_keys: list[str] = field(default_factory=list)
    sampled_record_count: int = 0
    sampled_file_bytes: int = 0
    """The size on disk of the files that the sample represents."""
    savings: list[Saving] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    name: str
    store_format: str | None
    """None for TFRecord files that are not a store."""
    samples: int
    files: int
    allocated_bytes: int
    breakdown: Ledger
    records: RecordDetails | None
    skipped: list[str] = field(default_factory=list)
    """Files in a requested directory that are not TFRecord files."""


def explain_size(paths: Sequence[str], progress: Progress = lambda stage, fraction: None) -> Explanation:
    """Explain the size of one store, or of any files, directories and glob patterns of TFRecord files."""
    urls = [validate_url(text) for text in paths if to_local_path(text) is None]
    patterns = [pattern for pattern in map(to_local_path, paths) if pattern is not None]
    local_paths = [path for pattern in patterns for path in _expand_pattern(pattern)]
    name = paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    if not urls:
        return _explain_paths(name, local_paths, progress)
    if len(paths) == 1 and (location := find_remote_store(urls[0])):
        store = Store.load(location)
        if not isinstance(store.format, TFRecord):
            return _explain_store(name, store, progress)
        urls = [location.url]
    return _explain_remote_files(name, urls, local_paths, progress)


def _explain_remote_files(
    name: str, urls: list[str], local_paths: list[Path], progress: Progress
) -> Explanation:
    """Explain remote files from a download of them, since every record is read more than once."""
    from formatbench.storage.remote.download import fetch_url, get_parent_url

    def report_progress(_: object, downloaded_bytes: int, total_bytes: int | None) -> None:
        progress("downloading", downloaded_bytes / (total_bytes or downloaded_bytes))

    with create_staging_directory() as directory:
        copies = {url: directory / f"{index}.copy" for index, url in enumerate(urls)}
        try:
            for url, copy in copies.items():
                copy.mkdir()
                local_paths += fetch_url(url, copy, report_progress)
            explanation = _explain_paths(name, local_paths, progress)
        except InputError as error:
            for url, copy in copies.items():
                error.args = (str(error).replace(str(copy), get_parent_url(url)),)
            raise
    # The local copy's block allocation says nothing about the server's.
    return replace(explanation, allocated_bytes=explanation.breakdown.size_bytes)


def _explain_paths(name: str, local_paths: list[Path], progress: Progress) -> Explanation:
    directory = local_paths[0].parent if local_paths[0].name == MANIFEST_NAME else local_paths[0]
    if len(local_paths) == 1 and is_store(directory):
        return _explain_store(name, Store.load(directory), progress)
    files, skipped = _list_record_files(local_paths)
    if not files:
        raise InputError(
            f"{name} is not a store, and holds no TFRecord file. Name a directory that `formatbench convert` "
            "wrote, or TFRecord files."
        )
    counter, details = _scan_files(files, None, progress)
    image_key_set = set(details.image_keys)
    breakdown = counter.compute_size_breakdown(
        lambda key, statistics: {"image" if key in image_key_set else "annotations": statistics.data_bytes}
    )
    allocated_bytes = sum(file.stat().st_blocks for file in files) * _BLOCK_BYTES
    return Explanation(name, None, details.records, len(files), allocated_bytes, breakdown, details, skipped)


def _explain_store(name: str, store: Store, progress: Progress) -> Explanation:
    usage, details = measure_disk_usage(store.location), None
    breakdown = compute_size_breakdown(store, lambda: progress("counting", 0))
    if isinstance(store.format, TFRecord) and (directory := store.location.path):
        details = _scan_files(sorted(directory.glob("data-*.tfrecord*")), IMAGE_KEYS, progress)[1]
    counts = store.schema.samples, usage.file_count, usage.allocated_bytes
    return Explanation(name, store.manifest.format, *counts, breakdown, details)


def _scan_files(
    files: Sequence[Path], images: Sequence[str] | None, progress: Progress
) -> tuple[RecordCounter, RecordDetails]:
    # A remedy affects compressed and uncompressed files differently, so sample only the larger group.
    bytes_by_compression: dict[bool, int] = {False: 0, True: 0}
    compressed = {path: _is_compressed(path) for path in files}
    for path in files:
        bytes_by_compression[compressed[path]] += path.stat().st_size
    sampling_compressed = bytes_by_compression[True] > bytes_by_compression[False]
    total_bytes = max(sum(bytes_by_compression.values()), 1)
    reservoir, completed_bytes = RecordReservoir(), 0

    def on_records(records: Records) -> None:
        if compressed[path] == sampling_compressed:
            reservoir.add(records)
        progress("reading", min(1, (completed_bytes + file.tell()) / total_bytes))

    counter = RecordCounter(on_records)
    for path in files:
        with open_file(path) as file:
            counter.add_file(file, str(path))
            completed_bytes += file.tell()
    keys, payloads = counter.keys, reservoir.payloads
    sampled = SampledRecords(payloads, sampling_compressed)
    images = (
        find_image_keys(keys, sampled.messages) if images is None else [key for key in images if key in keys]
    )
    return counter, RecordDetails(
        records=counter.record_count,
        foreign_records=counter.uncompressed.foreign_records + counter.decompressed.foreign_records,
        keys=keys,
        image_keys=images,
        sampled_record_count=len(payloads),
        sampled_file_bytes=bytes_by_compression[sampling_compressed],
        savings=sampled.estimate_savings(keys, images),
    )


def _is_compressed(path: Path) -> bool:
    with open_file(path) as file:
        return detect_compression(file.read(HEADER_BYTES)) != "none"


def _expand_pattern(text: str) -> list[Path]:
    text = os.path.expanduser(text)
    matches = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
    if not matches:
        raise InputError(f"{text!r} matches no file or directory. Name a store, or TFRecord files.")
    return [Path(path) for path in matches]


def _list_record_files(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Return the unique files to read, and those skipped.

    An explicit file is never skipped, so it can raise.
    """
    files: dict[Path, Path] = {}
    skipped = []
    for path in paths:
        if not path.is_dir():
            if not path.is_file():
                raise InputError(f"{path} is a pipe, a device or a broken link. Save it as a file first.")
            files.setdefault(path.resolve(), path)
            continue
        for parent, subdirectories, names in os.walk(path, onerror=_raise_read_error):
            subdirectories.sort()
            for file in (Path(parent, name) for name in sorted(names)):
                if is_tfrecord(file):
                    files.setdefault(file.resolve(), file)
                else:
                    skipped.append(str(file.relative_to(path)))
    return list(files.values()), skipped


def _raise_read_error(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}.")
