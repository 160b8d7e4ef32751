"""One image file for each sample or frame, its bytes untouched, plus annotations.

Sample 1234 is `images/0001/00001234.jpg`, and frame 5 of such a clip is `images/0001/00001234-0005.jpg`.
The suffix follows the bytes, so a PNG stays a PNG. Its mask is `mask/0001/00001234.png`, and a blob is in
its field's directory too, as `.bin`. Other fields are the files that `column_files` describes, or
`annotations.jsonl`. Both give each file's size and suffix, so that reading lists no directory.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import (
    Array,
    Column,
    Indices,
    Nested,
    Ragged,
    get_column_arrays,
    lengths_to_offsets,
)
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Abilities, Format, Reader
from formatbench.formats.common import json_rows
from formatbench.formats.common.column_files import (
    ColumnFiles,
    ColumnWriter,
    compute_columns_breakdown,
    compute_offsets_breakdown,
)
from formatbench.formats.common.columnar import ColumnarReader, get_offset_names
from formatbench.formats.common.prefetch import Prefetcher, Span
from formatbench.formats.common.streamed_columns import StreamedReader
from formatbench.formats.size_breakdown import Inventory, Ledger, get_part_name, sum_breakdowns
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.storage.location import Location

_FILES_PER_DIRECTORY = 1000
_BLOCK_BYTES = 4096
_PREFETCH_FILES = 128  # Enough to keep every connection of a remote scan busy while a batch is consumed.
_MAX_PREFETCH_BATCHES = 64  # Each batch uses a thread.
_SUFFIX_FILE = "image.suffixes"
_JSON_FILE = "annotations.jsonl"
_FILE_PATTERN = r"/\d+/[\d-]+\.\w+"
_JSON_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"(:?)')
# Stores refer to these by index, so new suffixes may only be appended.
_SUFFIXES = ("jpg", "png", "webp", "bmp", "gif", "tif", "pnm", "bin", "avif")


@dataclass(frozen=True, kw_only=True)
class Jpeg(Format):
    """An image file for each sample or frame, its bytes untouched."""

    annotations: Literal["binary", "json"] = "binary"

    @property
    def abilities(self) -> Abilities:
        return Abilities(forms=("encoded",), remote=True)

    def code_path(self) -> str:
        return self.annotations

    def notes(self) -> tuple[str, ...]:
        if self.annotations == "json":
            return ()
        return ("Its annotations are binary. Add jpeg:annotations=json to time parsing them from text.",)

    def estimate_bytes(self, schema: Schema) -> int:
        file_count = sum(max(schema.samples, field.items) for field in _get_file_fields(schema))
        return super().estimate_bytes(schema) + _BLOCK_BYTES * file_count

    def itemise(self, store: Inventory) -> Ledger:
        schema, file_fields = store.schema, _get_file_fields(store.schema)
        files = sum_breakdowns(_compute_files_breakdown(store, field) for field in file_fields)
        if self.annotations == "json":
            return files + _compute_json_breakdown(store)
        suffixes = Ledger({"index": store.size_of(_SUFFIX_FILE, schema["image"].items or schema.samples)})
        offsets = sum_breakdowns(compute_offsets_breakdown(store, field) for field in file_fields)
        return files + suffixes + offsets + compute_columns_breakdown(store, _get_column_fields(schema))

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        written = _write_files(location, schema, batches)
        if self.annotations == "json":
            with location.open(_JSON_FILE, "wb") as file:
                for batch, suffix_codes in written:
                    file.write(_to_json_lines(batch, suffix_codes, schema))
            return
        file_fields, column_fields = _get_file_fields(schema), _get_column_fields(schema)
        with ColumnWriter(location, column_fields) as writer, location.open(_SUFFIX_FILE, "wb") as suffixes:
            for name in (name for field in file_fields for name in get_offset_names(field)):
                writer.append_offsets(name, np.zeros(1, np.int64))
            for batch, suffix_codes in written:
                writer.append({field.name: batch[field.name] for field in column_fields})
                for field in file_fields:
                    _, *levels = get_column_arrays(batch[field.name])
                    for name, offsets in zip(get_offset_names(field), levels, strict=True):
                        writer.append_offsets(name, offsets)
                suffixes.write(bytes(suffix_codes))

    def open(self, location: Location, schema: Schema) -> Reader:
        prefetcher = Prefetcher(location)
        if self.annotations == "json":
            return _open_json(prefetcher, schema)
        suffixes = {_SUFFIX_FILE: ("uint8", (schema["image"].items if schema.clips else schema.samples,))}
        columns = ColumnFiles(location, schema, schema.fields, suffixes)
        if (suffix_codes := columns.arrays[_SUFFIX_FILE]).max(initial=0) >= len(_SUFFIXES):
            raise DamagedError(f"{location}/{_SUFFIX_FILE} is damaged. Write the store again.")
        files = {
            field.name: _FileColumn(prefetcher, field, suffix_codes, *columns.get_offsets(field))
            for field in _get_file_fields(schema)
        }
        return columns.open_reader(external_columns=files, prefetcher=prefetcher)


def _get_file_fields(schema: Schema) -> list[Field]:
    """Return the fields that have a file for each value: images, masks and blobs."""
    return [field for field in schema.fields if field.meaning.content_type == "bytes"]


def _get_column_fields(schema: Schema) -> list[Field]:
    return [field for field in schema.fields if field.meaning.content_type != "bytes"]


def _get_directory(field: Field) -> str:
    return "images" if field.role == "image" else field.name


def _get_suffix_code(field: Field) -> int:
    """Return the index in `_SUFFIXES` for the files of a non-image `field`."""
    return _SUFFIXES.index("png" if field.role == "mask" else "bin")


def _build_file_names(
    directory: str, indices: Indices, frame_counts: Indices | None, codes: list[int]
) -> list[str]:
    """Return the file name of each value of the samples at `indices`. Clips have `frame_counts` frames."""
    stems = [f"{directory}/{index // _FILES_PER_DIRECTORY:04d}/{index:08d}" for index in indices.tolist()]
    if frame_counts is not None:
        clips = zip(stems, frame_counts.tolist(), strict=True)
        stems = [f"{stem}-{frame:04d}" for stem, count in clips for frame in range(count)]
    return [f"{stem}.{_SUFFIXES[code]}" for stem, code in zip(stems, codes, strict=True)]


def _write_files(
    location: Location, schema: Schema, batches: Iterable[Batch]
) -> Iterable[tuple[Batch, list[int]]]:
    """Write each batch's files, then yield it with the suffix codes of its images."""
    first, other_fields = 0, [field for field in _get_file_fields(schema) if field.role != "image"]
    for batch in batches:
        image, samples = batch["image"], np.arange(first, first + len(batch))
        items, frames = (image.items, image.lengths) if isinstance(image, Nested) else (image, None)
        rows = list(items)
        suffixes = [detect_image_suffix(row[:SIGNATURE_BYTES].tobytes()) for row in rows]
        suffix_codes = [_SUFFIXES.index(suffix if suffix in _SUFFIXES else "bin") for suffix in suffixes]
        files = list(zip(_build_file_names("images", samples, frames, suffix_codes), rows, strict=True))
        for field in other_fields:
            names = _build_file_names(field.name, samples, None, [_get_suffix_code(field)] * len(batch))
            files += [(name, row) for name, row in zip(names, batch[field.name], strict=True) if len(row)]
        location.write_files(files)
        first += len(batch)
        yield batch, suffix_codes


def _compute_files_breakdown(store: Inventory, field: Field) -> Ledger:
    directory = _get_directory(field)
    pattern = re.compile(directory + _FILE_PATTERN)
    actual_bytes = sum(size for name, size in store.sizes.items() if pattern.fullmatch(name))
    if actual_bytes != field.total:
        raise DamagedError(
            f"{store.location}/{directory} has {actual_bytes:,} bytes of {directory}, but {field.total:,} "
            "were written. Copy or write the store again."
        )
    return Ledger({get_part_name(field): actual_bytes})


class _FileColumn:
    """A column with a file for each value. `codes` index `_SUFFIXES` for the images."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        field: Field,
        codes: Array,
        offsets: Indices,
        clips: Indices | None = None,
    ) -> None:
        self._prefetcher, self._directory, self._sizes = prefetcher, _get_directory(field), np.diff(offsets)
        self._is_sparse = field.role != "image"
        self._codes = (
            np.full(len(self._sizes), _get_suffix_code(field), np.uint8) if self._is_sparse else codes
        )
        self._clips = None if clips is None else Ragged(np.arange(len(self._sizes)), clips)

    def stream(self, spans: Sequence[Span]) -> Iterator[Column]:
        max_span_length = max((stop - start for start, stop in spans), default=1)
        concurrency = min(max(_PREFETCH_FILES // max_span_length, 2), _MAX_PREFETCH_BATCHES)
        return self._prefetcher.map_spans(self.slice, spans, concurrency)

    def slice(self, start: int, stop: int) -> Column:
        return self.take(np.arange(start, stop))

    def take(self, indices: Indices) -> Column:
        clips = None if self._clips is None else self._clips.take(indices)
        items, frames = (indices, None) if clips is None else (clips.values, clips.lengths)
        offsets = lengths_to_offsets(sizes := self._sizes[items])
        if self._is_sparse:
            indices = items = items[sizes > 0]
        names = _build_file_names(self._directory, indices, frames, self._codes[items].tolist())
        images = Ragged(self._prefetcher.location.read_files(names, self._sizes[items]), offsets)
        return images if clips is None else Nested(images, clips.offsets)


def _to_json_lines(batch: Batch, codes: list[int], schema: Schema) -> bytes:
    image = batch["image"]
    sizes = (image.items if schema.clips else image).lengths.tolist()
    files = [{"suffix": _SUFFIXES[code], "bytes": size} for code, size in zip(codes, sizes, strict=True)]
    bounds = image.offsets.tolist() if schema.clips else range(len(batch) + 1)
    rows = json_rows.to_rows(batch, _get_column_fields(schema))
    other_fields = [field for field in _get_file_fields(schema) if field.role != "image"]
    other_sizes = {field.name: batch[field.name].lengths.tolist() for field in other_fields}
    for index, row in enumerate(rows):
        row |= {name: {"bytes": lengths[index]} for name, lengths in other_sizes.items()}
        row["files"] = files[bounds[index] : bounds[index + 1]]
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _compute_json_breakdown(store: Inventory) -> Ledger:
    breakdown = Ledger()
    with store.location.open(_JSON_FILE) as file:
        while lines := [line.rpartition(b'"files":') for line in file.readlines(1 << 20)]:
            breakdown += _compute_text_breakdown(b"".join(line[0] for line in lines), "annotations")
            breakdown += _compute_text_breakdown(b"".join(line[1] + line[2] for line in lines), "index")
            store.progress()
    return breakdown


def _compute_text_breakdown(text: bytes, part: str) -> Ledger:
    """Return the size breakdown of JSON `text`. Quotes, brackets and separators count as encoding."""
    pieces = _JSON_STRING.split(text)
    keys = sum(len(string) for string, colon in zip(pieces[1::3], pieces[2::3], strict=True) if colon)
    values = sum(map(len, pieces[1::3])) - keys + len(b"".join(pieces[::3]).translate(None, b"[]{}, \n"))
    return Ledger({"keys": keys, part: values, "encoding": len(text) - keys - values})


def _open_json(prefetcher: Prefetcher, schema: Schema) -> Reader:
    location = prefetcher.location
    with location.open(_JSON_FILE) as file:
        text = file.read()
    try:
        lines = json.loads(b"[%s]" % b",".join(text.splitlines()))
        if len(lines) != schema.samples:
            raise ValueError(f"{len(lines):,} lines for {schema.samples:,} samples")
        columns = json_rows.from_rows(lines, _get_column_fields(schema))
        files = [file for line in lines for file in line["files"]]
        offsets = dict[str, list[Indices]]()
        for field in _get_file_fields(schema):
            entries = files if field.role == "image" else [line[field.name] for line in lines]
            offsets[field.name] = [lengths_to_offsets([entry["bytes"] for entry in entries])]
        suffix_codes = np.array([_SUFFIXES.index(file["suffix"]) for file in files], np.uint8)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(
            f"{location}/{_JSON_FILE} is damaged ({error!r}). Write the store again."
        ) from error
    if schema.clips:
        offsets["image"].append(lengths_to_offsets([len(line["files"]) for line in lines]))
    bulk = {name: _FileColumn(prefetcher, schema[name], suffix_codes, *offsets[name]) for name in offsets}
    reader_class = ColumnarReader if location.path else StreamedReader
    return reader_class(schema, Batch(columns), bulk, prefetcher.close)
