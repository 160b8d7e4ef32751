"""Third-party LMDB databases. LMDB has no standard value format, so the dialect is detected from the data.

| Dialect | Keys                                      | Value                                          |
|---------|-------------------------------------------|------------------------------------------------|
| OCR     | `image-000000001`, `label-000000001`…     | an image file; its text                        |
| Caffe   | any                                       | a protobuf `Datum`, encoded or as raw pixels   |
| pickled | any, beside `__keys__` and `__len__`      | a pickle or MessagePack of a tuple or a dict   |
| plain   | any                                       | an image file                                  |
"""

import importlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import cache
from typing import Any

import msgspec
import numpy as np

from formatbench.core.columns import Indices
from formatbench.formats.library import Library
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.sources.column_roles import KEY
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.baselines import LibraryBaseline, RowFetcher
from formatbench.sources.rows.decoding import values
from formatbench.sources.rows.decoding.lmdb_reader import read_database
from formatbench.sources.rows.decoding.pickles import load_plain_pickle
from formatbench.sources.rows.files import SourceFiles, require_library, translate_corruption_errors
from formatbench.sources.rows.parts import IMAGE_COLUMN, Part, Row, to_row
from formatbench.sources.rows.rows import Container

_LIBRARY = Library("lmdb", "lmdb")
_METADATA_KEY = re.compile(rb"__\w+__|num[-_]samples|length")
_OCR_KEY = re.compile(rb"([a-zA-Z_]+)-(\d+)")
_PICKLE = re.compile(rb"(?s)\x80[\x02-\x05]|\(.*\.$")
# A MessagePack array or map of under 16 items.
_MESSAGEPACK = re.compile(rb"[\x81-\x8f\x91-\x9f]")
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(1, 8)


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    for name in names:
        log.mark_used(name.removesuffix("data.mdb") + "lock.mdb", f"{name}-lock")
        yield _Database(files, name, log)


class _Database(Part):
    def __init__(self, files: SourceFiles, name: str, log: ImportLog) -> None:
        super().__init__(files, name)
        self._log = log
        require_library(_LIBRARY, self.full_path)
        with translate_corruption_errors(self.full_path):
            keys = [key for key in read_database(self.full_path) if not _METADATA_KEY.fullmatch(key)]
        columns = {match[1] for match in map(_OCR_KEY.fullmatch, keys) if match}
        self.is_ocr = b"label" in columns and len(columns) > 1
        samples: dict[bytes, list[bytes]] = defaultdict(list)
        for key in keys:
            if not self.is_ocr:
                samples[key].append(key)
            elif match := _OCR_KEY.fullmatch(key):
                samples[match[2]].append(key)
            else:
                log.count_skip("LMDB keys that belong to no numbered sample", _format_key(key))
        # LMDB orders keys by their bytes, which puts 10 before 2.
        numbered = all(key.isdigit() for key in samples)
        self.keys = [samples[key] for key in (sorted(samples, key=int) if numbered else samples)]
        self.row_count = len(self.keys)

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        samples = [self.keys[index] for index in indices.tolist()]
        all_keys = [key for keys in samples for key in keys]
        with closing(read_database(self.full_path, all_keys)) as stored_values:
            for keys in samples:
                yield self.decode_row(dict(zip(keys, stored_values, strict=False)))

    def decode_row(self, sample: dict[bytes, bytes]) -> Row:
        return _decode_ocr_row(sample) if self.is_ocr else self._decode_value(*sample.popitem())

    def _decode_value(self, key: bytes, data: bytes) -> Row:
        name = _format_key(key)
        sample: Any
        if detect_image_suffix(data[:SIGNATURE_BYTES]):
            sample = data
        elif _PICKLE.match(data):
            sample = load_plain_pickle(data, f"{self.full_path}, under the key {name!r},")
        elif _MESSAGEPACK.match(data):
            sample = msgspec.msgpack.decode(data)
        else:
            sample = self._parse_datum(data) or {"value": data}
        return {KEY: name} | {column: _unwrap_batch(value) for column, value in to_row(sample).items()}

    def _parse_datum(self, data: bytes) -> Row | None:
        empty, message, unknown = _import_protobuf()
        try:
            fields = list(unknown.UnknownFieldSet(empty.Empty.FromString(data)))
        except message.DecodeError:
            return None
        datum = {field.field_number: field.data for field in fields}
        if not datum.keys() & {_DATA, _FLOATS} or not datum.keys() <= set(range(_CHANNELS, _ENCODED + 1)):
            return None
        label = int(np.uint64(datum[_LABEL]).astype(np.int64)) if _LABEL in datum else None
        if datum.get(_ENCODED) or not datum.get(_CHANNELS):
            return {IMAGE_COLUMN: datum.get(_DATA), "label": label}
        shape = [datum.get(side, 0) for side in (_CHANNELS, _HEIGHT, _WIDTH)]
        if datum.get(_DATA):
            image = values.decode_array(datum[_DATA], "uint8", shape)
        else:
            floats = (field.data for field in fields if field.field_number == _FLOATS)
            packed = b"".join(v if isinstance(v, bytes) else v.to_bytes(4, "little") for v in floats)
            image = values.decode_array(packed, "<f4", shape)
        if len(image) == 3:
            self._log.add_note("Caffe's raw pixels are read as blue, green, red, as its tools write them.")
        return {IMAGE_COLUMN: (image[::-1] if len(image) == 3 else image).transpose(1, 2, 0), "label": label}


@cache
def _import_protobuf() -> list[Any]:
    """Import protobuf. An empty message keeps all fields as unknown ones, so `Datum` needs no definition."""
    names = ("empty_pb2", "message", "unknown_fields")
    return [importlib.import_module(f"google.protobuf.{name}") for name in names]


def _format_key(key: bytes) -> str:
    return key.decode() if key.isascii() and key.decode().isprintable() else key.hex()


def _decode_ocr_row(sample: dict[bytes, bytes]) -> Row:
    """Decode an OCR sample, whose label is a transcription, not a class."""
    row: Row = {}
    for key, data in sample.items():
        column, number = key.decode().split("-")
        is_image_column = column.startswith(IMAGE_COLUMN) and column != "imagepath"
        is_image = is_image_column or detect_image_suffix(data[:SIGNATURE_BYTES])
        row["text" if column == "label" else column] = data if is_image else values.decode_text(data)
        row[KEY] = f"{IMAGE_COLUMN}-{number}"
    return row


def _unwrap_batch(value: Any) -> Any:
    """Unwrap a batch of one, which a popular script pickles straight from a `DataLoader`."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes):
        return value[0]
    return value[0] if isinstance(value, np.ndarray) and value.shape == (1,) else value


class _Baseline(LibraryBaseline[_Database]):
    """Decodes values with `load_plain_pickle`, since `pickle` could execute code."""

    module = package = "lmdb"

    def open_part(self, part: _Database) -> RowFetcher:
        settings = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
        get = self.load_library().open(part.full_path, **settings).begin().get
        return lambda rows: [
            part.decode_row({key: get(key) for key in part.keys[row]})[self.image_key] for row in rows
        ]


LAYOUT = Container(
    lambda files: files.list_by_kind("lmdb") if files.location.path else [], _open_parts, _Baseline
)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
