"""MXNet's RecordIO files, as `im2rec` and InsightFace write them. All numbers are little-endian.

A record is one or more chunks: a magic number, a uint32 of 3 flag bits and 29 length bits, and the data,
padded to four bytes. The writer splits a record wherever its data contains the magic number, which it omits.
A record's data is a label count, one float label and two IDs, then that many float32 labels, then the image.
"""

import struct
from array import array
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import UnsupportedError
from formatbench.formats.library import Library
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.baselines import LibraryBaseline, RowFetcher
from formatbench.sources.rows.files import SourceFiles, translate_corruption_errors
from formatbench.sources.rows.parts import IMAGE_COLUMN, Part, Row
from formatbench.sources.rows.rows import Container

_MAGIC = struct.pack("<I", 0xCED7230A)
_CHUNK_HEADER, _RECORD_HEADER = struct.Struct("<4sI"), struct.Struct("<IfQQ")
_COMPLETE_FLAG, _LAST_FLAG = 0, 3
_BOX_VALUE_COUNT = 5
_PROBE_RECORD_COUNT = 256


def _open_parts(files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog) -> list[Part]:
    return [_RecordIOFile(files, name, log) for name in names]


class _RecordIOFile(Part):
    box_format, is_normalized = "xyxy", True

    def __init__(self, files: SourceFiles, name: str, log: ImportLog) -> None:
        super().__init__(files, name)
        stem = name.removesuffix(".rec")
        self.index = f"{stem}.idx"
        log.mark_used(self.index, f"{stem}.lst", f"{stem.rpartition('/')[0]}/property".lstrip("/"))
        keys, starts = self._read_index(self.index) if files.has_file(self.index) else self._scan_records()
        self._spans = np.column_stack([starts, np.append(starts[1:], self.size_bytes)[: len(starts)]])
        self.keys, self._is_insightface = keys, False
        with translate_corruption_errors(self.full_path):
            if len(first := np.flatnonzero(keys == 0)):
                (record,) = files.read_ranges(name, self._spans[first[:1]].tolist())
                labels, _, image = _parse_record(record)
                # InsightFace's first record has no image. It says where the images end and its tables begin.
                if not image and len(labels) == 2:
                    images = (keys > 0) & (keys < labels[0])
                    self._is_insightface, self._spans, self.keys = True, self._spans[images], keys[images]
        self.row_count = len(self._spans)

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        for data in self.files.read_ranges(self.name, self._spans[indices].tolist()):
            labels, id, image = _parse_record(data)
            yield {IMAGE_COLUMN: image, "id": id, **self._parse_annotations(labels)}

    def _parse_annotations(self, labels: Array) -> Row:
        if len(labels) == 1:
            return {"label": labels[0]}
        if self._is_insightface:
            return {"label": labels[0], "label_values": labels}
        return (self._has_detection_labels and _parse_objects(labels)) or {"label_values": labels}

    @cached_property
    def _has_detection_labels(self) -> bool:
        """Whether the labels are objects. One record cannot tell: `[2, 7]` is also a header without any."""
        spans = self._spans[:: len(self._spans) // _PROBE_RECORD_COUNT + 1].tolist()
        labels = [_parse_record(record)[0] for record in self.files.read_ranges(self.name, spans)]
        valid = [values for values in labels if len(values) > 1 and _parse_objects(values)]
        # The records that were not probed may have the only objects.
        has_objects = len(spans) < len(self._spans) or any(len(values) > values[0] for values in valid)
        return has_objects and 2 * len(valid) > len(labels) and len({values[1] for values in valid}) == 1

    def _read_index(self, index: str) -> tuple[Indices, Indices]:
        """Return the keys and offsets of the records in file order, from lines of `key<tab>offset`."""
        with translate_corruption_errors(self.files.get_full_path(index)):
            pairs = np.array(self.files.read(index).split(), np.int64).reshape(-1, 2)
            keys, starts = pairs[pairs[:, 1].argsort()].T
            if not len(starts) or starts[0] or not np.diff(starts).all():
                raise ValueError(f"its offsets are not those of the records of {self.name}")
            if starts[-1] >= self.size_bytes:
                raise ValueError(f"it lists records past the end of {self.name}, which may be truncated")
        return keys, starts

    def _scan_records(self) -> tuple[Indices, Indices]:
        starts, size_bytes, is_record_start = array("q"), self.size_bytes, True
        with translate_corruption_errors(self.full_path), self.files.open_stream(self.name) as file:
            while (offset := file.tell()) < size_bytes:
                flag, _, padded_size = _parse_chunk_header(file.read_exactly(_CHUNK_HEADER.size), 0)
                if offset + padded_size > size_bytes:
                    raise ValueError("it ends early")
                starts.extend([offset] if is_record_start else [])
                is_record_start = flag in (_COMPLETE_FLAG, _LAST_FLAG)
                file.seek(offset + padded_size)
        return np.arange(len(starts)), np.array(starts, np.int64)


def _parse_chunk_header(data: bytes, start: int) -> tuple[int, int, int]:
    """Return the flag, the data size and the padded total size of the chunk at `start`."""
    magic, word = _CHUNK_HEADER.unpack_from(data, start)
    if magic != _MAGIC:
        raise ValueError("a record does not start with RecordIO's magic number")
    flag, size = divmod(word, 1 << 29)
    return flag, size, _CHUNK_HEADER.size + size + -size % 4


def _parse_record(record: bytes) -> tuple[Array, int, bytes]:
    """Return the labels, ID and image of `record`."""
    chunks, offset, flag = [], 0, None
    while flag not in (_COMPLETE_FLAG, _LAST_FLAG):
        flag, size, padded_size = _parse_chunk_header(record, offset)
        chunks.append(record[offset + _CHUNK_HEADER.size :][:size])
        offset += padded_size
    if offset != len(record):
        raise ValueError("a record does not end where the index has the next one start")
    data = _MAGIC.join(chunks)
    count, label, id, _ = _RECORD_HEADER.unpack_from(data)
    start = _RECORD_HEADER.size
    labels = np.frombuffer(data, "<f4", count, start) if count else np.array([label], np.float32)
    return labels, id, data[start + 4 * count :]


def _parse_objects(labels: Array) -> Row | None:
    """Parse detection `labels`: the header length, the length of one object, the header, and the objects."""
    header, width = labels[:2].tolist()
    if not (2 <= header <= len(labels) and _BOX_VALUE_COUNT <= width < 1 << 16) or header % 1 or width % 1:
        return None
    if (len(labels) - header) % width:
        return None
    table = labels[int(header) :].reshape(-1, int(width))
    # A class of -1 marks padding.
    table = table[table[:, 0] >= 0]
    objects: dict[str, Any] = {"class": table[:, 0], "bbox": table[:, 1:_BOX_VALUE_COUNT]}
    objects |= {"box_values": table[:, _BOX_VALUE_COUNT:]} if width > _BOX_VALUE_COUNT else {}
    return {"objects": objects} | ({"header_values": labels[2 : int(header)]} if header > 2 else {})


class _Baseline(LibraryBaseline[_RecordIOFile]):
    module = package = "mxnet"

    @classmethod
    def list_part_files(cls, part: _RecordIOFile) -> list[str]:
        if not part.files.has_file(part.index):
            raise UnsupportedError(f"its library needs {part.index} to read by index")
        # Its last release imports with a current NumPy only after patching.
        Library(cls.package, cls.module, needs_torch=True).load()
        return [part.name]

    def open_part(self, part: _RecordIOFile) -> RowFetcher:
        recordio = self.load_library().recordio
        file = recordio.MXIndexedRecordIO(part.files.get_full_path(part.index), part.full_path, "r")
        return lambda rows: [recordio.unpack(file.read_idx(key))[1] for key in part.keys[rows].tolist()]


LAYOUT = Container(lambda files: files.list_by_kind("recordio"), _open_parts, _Baseline)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
