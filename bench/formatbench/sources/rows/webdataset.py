"""Third-party WebDataset shards: tar files in which a sample is consecutive members with the same key."""

import gzip
import io
import json
import random
import re
import tarfile
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.columns import Indices
from formatbench.errors import InputError
from formatbench.sources.baseline import IndexedImage
from formatbench.sources.column_roles import KEY
from formatbench.sources.files.file_types import KIND_BY_SUFFIX
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.baselines import LibraryBaseline, to_image
from formatbench.sources.rows.decoding import values
from formatbench.sources.rows.decoding.pickles import load_plain_pickle
from formatbench.sources.rows.files import ForwardReader, SourceFiles, translate_corruption_errors
from formatbench.sources.rows.parts import IMAGE_COLUMN, Part, Row
from formatbench.sources.rows.rows import Container

# The key ends at the first dot of the file's own name, so `a.seg.png` is the field `seg.png` of `a`.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
# The library skips `__meta__` and the like. macOS adds `._NAME` for each file.
_NOT_A_SAMPLE = re.compile(r"__[^/]*__($|/)|(.*/)?\.[^/]*$")
_IMAGE_SUFFIXES = [suffix for suffix, kind in KIND_BY_SUFFIX.items() if kind == "image"]
_INTEGER_SUFFIXES = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXT_SUFFIXES = ("txt", "text", "transcript")
_PROBE_MEMBER_COUNT, _PROBE_BYTES = 64, 1 << 16
# The buffer that the library's guides use.
_SHUFFLE_BUFFER = 1000
_MAX_COPIED_SHARDS = 16
# YOLO, KITTI and LabelMe also store annotations next to their images.
_OTHER_LAYOUT = {
    "txt": re.compile(rb"\s*(\S+([ \t]+[-+.\de]+){4,}\s*(\n|$)|$)"),
    "json": re.compile(rb'(?s).*"shapes"\s*:'),
}


class _Member(NamedTuple):
    key: str
    field: str
    start: int
    """The offset of its first header."""
    stop: int
    data: bytes


def is_shard(files: SourceFiles, name: str, is_one_of_many: bool = False) -> bool:
    """Return whether the tar file `name` starts like a shard, rather than an archived directory.

    Images alone make a shard only if `is_one_of_many`, since a single archive is better read as a directory.
    """
    members: list[_Member] = []
    with (
        suppress(InputError),
        translate_corruption_errors(name),
        files.open_stream(name, files.detect_compression(name)) as file,
    ):
        # Use the members before any corruption, so that a truncated shard is reported as a shard.
        for member in islice(_iter_members(file, ImportLog(), _PROBE_BYTES), _PROBE_MEMBER_COUNT):
            members.append(member)
    groups = groupby(members, lambda member: member.key)
    samples = [{member.field: member.data for member in group} for _, group in groups]
    samples = samples[:-1] if len(samples) > 1 and len(samples[-1]) < len(samples[0]) else samples
    fields = {field for sample in samples for field in sample}
    other_fields = fields.difference(_IMAGE_SUFFIXES)
    if "cls" in other_fields:
        return True
    if not samples or "xml" in fields or not all(any(map(_is_image_field, sample)) for sample in samples):
        return False
    for field, signature in _OTHER_LAYOUT.items():
        if field in fields and all(signature.match(sample[field]) for sample in samples if field in sample):
            return False
    has_directories = any("/" in member.key for member in members)
    if not any(len(sample) > 1 for sample in samples) or not other_fields:
        return is_one_of_many and not has_directories
    return is_one_of_many or not has_directories or "json" in other_fields


def _is_image_field(field: str) -> bool:
    return field.rpartition(".")[2] in (*_IMAGE_SUFFIXES, "npy")


def _select_files(files: SourceFiles) -> list[str]:
    tars = files.list_by_kind("tar")
    # A single named tar file reaches here only if it is a shard, or --layout says so.
    if files.has_named_files and len(tars) == 1 and files.location.path:
        return tars
    has_no_images = not files.list_by_kind("image")
    return tars if any(is_shard(files, name, has_no_images and len(tars) > 1) for name in tars[:3]) else []


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    for name in names:
        # img2dataset repeats each shard's JSON in a table, with the downloads that failed, and counts them.
        stem = name.rpartition(".tar")[0]
        log.mark_used(f"{stem}.parquet", f"{stem}_stats.json")
        yield _Shard(files, name, options.image_key, log)


class _Shard(Part):
    """A tar file has no index, so its headers are scanned once for the offsets of the samples."""

    def __init__(self, files: SourceFiles, name: str, image_key: str | None, log: ImportLog) -> None:
        super().__init__(files, name)
        self._image_key, self._starts, self._stops = image_key, array("q"), array("q")
        with translate_corruption_errors(self.full_path):
            self.codec = files.detect_compression(name)
            with files.open_stream(name, self.codec) as file:
                for key, members in groupby(_iter_members(file, log, 0), lambda member: member.key):
                    self._add_sample(key, list(members))
                # tarfile does not detect truncation between members, but a complete archive ends in zeros.
                if file.last_read != bytes(tarfile.BLOCKSIZE):
                    raise ValueError("the end of the archive is missing")
                file.drain()
        self.row_count = len(self._starts)

    def read_records(self, indices: Indices) -> Iterator[bytes]:
        """Yield the raw tar members, with their headers, of each sample at `indices`."""
        spans = ((self._starts[index], self._stops[index]) for index in indices.tolist())
        return self.files.read_ranges(self.name, spans, self.codec)

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        for data in self.read_records(indices):
            file = ForwardReader(io.BytesIO(data), len(data), is_seekable=True)
            members = list(_iter_members(file, ImportLog(), len(data)))
            yield self._decode_row(members[0].key, {member.field: member.data for member in members})

    def _add_sample(self, key: str, members: list[_Member]) -> None:
        if len({member.field for member in members}) < len(members):
            raise InputError(f"{self.full_path} has a file of the sample {key!r} twice. Rewrite the shard.")
        self._starts.append(members[0].start)
        self._stops.append(members[-1].stop)

    def _decode_row(self, key: str, members: dict[str, bytes]) -> Row:
        row: Row = {KEY: key}
        # Samples may differ in their image's codec, and so in its suffix.
        if not self._image_key and (suffix := next((s for s in _IMAGE_SUFFIXES if s in members), None)):
            row[IMAGE_COLUMN] = members.pop(suffix)
        decoded = {field: self._decode_member(key, field, data) for field, data in members.items()}
        metadata = decoded.pop("json") if isinstance(decoded.get("json"), dict) else {}
        row |= {"caption" if field == "txt" else field: value for field, value in decoded.items()}
        for name, value in metadata.items():
            is_scalar = isinstance(row.get(name), str | int) and isinstance(value, str | int)
            is_duplicate = is_scalar and row[name] == value
            row[f"json.{name}" if name in row and not is_duplicate else name] = value
        return row

    def _decode_member(self, key: str, field: str, data: bytes) -> Any:
        suffix = field.rpartition(".")[2]
        try:
            if suffix in _INTEGER_SUFFIXES:
                return int(data) if re.fullmatch(rb"\s*-?\d+\s*", data) else values.decode_text(data).strip()
            if suffix in _TEXT_SUFFIXES:
                return data.decode("utf-8-sig", "surrogateescape")
            if suffix in ("pyd", "pickle", "pkl"):
                return load_plain_pickle(data, f"{key}.{field} of {self.full_path}")
            if suffix in ("json", "jsn"):
                return json.loads(data)
            return values.decode_npy(data) if suffix == "npy" else data
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"{key}.{field}: {error}") from error


def _iter_members(file: ForwardReader, log: ImportLog, max_data_bytes: int) -> Iterator[_Member]:
    """Yield each sample member of `file`, with up to `max_data_bytes` of its data."""
    source: Any = file
    with tarfile.TarFile(fileobj=source) as tar:
        while member := tar.next():
            # tarfile would keep every header.
            tar.members.clear()  # type: ignore[attr-defined]
            name = member.name.removeprefix("./")
            if member.isdir() or _NOT_A_SAMPLE.match(name):
                continue
            if not (match := _NAME.fullmatch(name)) or not member.isreg() or member.issparse():
                log.count_skip("Members of shards that are links or have no suffix", name)
                continue
            read_bytes = min(member.size, max_data_bytes)
            data = file.read_exactly(read_bytes) if read_bytes else b""
            yield _Member(match[1], match[2].lower(), member.offset, tar.offset, data)


class _Baseline(LibraryBaseline[_Shard]):
    """Each worker streams whole shards through a shuffle buffer."""

    module = package = "webdataset"
    random_access = False

    def prepare(self, scratch_directory: Path) -> _Baseline:
        """Copy a subset to its own shards, since skipping other samples would slow only the baseline."""
        if all(len(rows) == part.row_count for part, rows in self.selected_rows):
            return self
        scratch_directory.mkdir(exist_ok=True)
        step, copies = -(-len(self.selected_rows) // _MAX_COPIED_SHARDS), dict[str, Any]()
        for start in range(0, len(self.selected_rows), step):
            group = self.selected_rows[start : start + step]
            first = group[0][0]
            name, opener = (f"{start}.tar.gz", gzip.open) if first.codec else (f"{start}.tar", open)
            with opener(scratch_directory / name, "wb") as file:
                file.writelines(record for part, rows in group for record in part.read_records(rows))
                file.write(bytes(2 * tarfile.BLOCKSIZE))
            copies[name] = first, np.arange(sum(len(rows) for _, rows in group))
        files, selected = list(copies), list(copies.values())
        return replace(self, directory=scratch_directory, files=files, selected_rows=selected)

    def stream_images(self, worker_index: int, worker_count: int, seed: int) -> Iterator[IndexedImage]:
        webdataset = self.load_library()
        start_indices = accumulate((len(rows) for _, rows in self.selected_rows), initial=0)
        shards = list(zip(self.files, start_indices, strict=False))
        random.Random(seed).shuffle(shards)
        settings = {"shardshuffle": False, "workersplitter": None, "nodesplitter": None}
        samples = (
            numbered
            for name, first in shards[worker_index::worker_count]
            for numbered in enumerate(webdataset.WebDataset([f"{self.directory}/{name}"], **settings), first)
        )
        # By default it reads two samples per output until the buffer is full, so a short pass would show half
        # its throughput. Filling the buffer first counts as open time.
        shuffle = webdataset.shuffle(_SHUFFLE_BUFFER, initial=_SHUFFLE_BUFFER, seed=seed + worker_index)
        for index, members in shuffle(samples):
            field = next(field for field in (self.image_key, *_IMAGE_SUFFIXES) if field in members)
            data = members[field]
            yield index, to_image(values.decode_npy(data) if field.endswith("npy") else data)


LAYOUT = Container(_select_files, _open_parts, _Baseline, is_hub_layout=True)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
