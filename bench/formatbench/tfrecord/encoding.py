"""Encode columns as framed `Example`s. Keys are sorted, so equal data gives equal bytes on either path."""

import functools
import zlib
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from formatbench.core.columns import Array, Indices, Ragged
from formatbench.errors import InputError
from formatbench.tfrecord import compiled
from formatbench.tfrecord.compression import WINDOW_BITS, Compression
from formatbench.tfrecord.framing import MAX_RECORD_BYTES, frame_payload
from formatbench.tfrecord.lists import FIELD_NUMBERS, FeatureColumn, encode_key

# Covers a typical batch. Building the offsets for each key of each batch costs as much as encoding it.
_MAX_CACHED_ROWS = 4096


def encode_records(columns: Mapping[str, FeatureColumn], count: int) -> Ragged:
    """Return `count` framed records. Every column must be contiguous and have `count` rows."""
    sorted_columns = sorted((encode_key(key), lists) for key, lists in columns.items())
    if compiled.native:
        native_columns = [(key, FIELD_NUMBERS[lists.dtype], *lists[:3]) for key, lists in sorted_columns]
        if encoded := compiled.native.encode(native_columns, count):
            return Ragged(*encoded)
    entries = [_encode_map_entries(key, lists) for key, lists in sorted_columns]
    payloads = (_encode_field(1, b"".join([next(column) for column in entries])) for _ in range(count))
    return Ragged.from_bytes([frame_payload(check_record_size(payload)) for payload in payloads])


def check_record_size(payload: bytes) -> bytes:
    if len(payload) > MAX_RECORD_BYTES:
        raise InputError(f"A record of {len(payload):,} bytes is over the limit of 2 GiB. Split it.")
    return payload


class RecordSink:
    """Writes framed records to an open file, through GZIP or ZLIB at TensorFlow's default level."""

    def __init__(self, file: BinaryIO, compression: Compression) -> None:
        self._file = file
        self._deflater = None if compression == "none" else zlib.compressobj(wbits=WINDOW_BITS[compression])

    def write(self, framed: bytes | Array) -> None:
        data = framed if isinstance(framed, bytes) else framed.data
        self._file.write(self._deflater.compress(data) if self._deflater else data)

    def finish(self) -> None:
        if self._deflater:
            self._file.write(self._deflater.flush())


def _encode_map_entries(key: bytes, lists: FeatureColumn) -> Iterator[bytes]:
    key_field, field_number = _encode_field(1, key), FIELD_NUMBERS[lists.dtype]
    for body in _encode_lists(lists):
        yield _encode_field(1, key_field + _encode_field(2, _encode_field(field_number, body)))


def _encode_lists(lists: FeatureColumn) -> Iterator[bytes]:
    bounds = pairwise(lists.offsets.tolist())
    if lists.items is not None:
        return _encode_bytes_lists(lists.values, lists.items, bounds)
    if lists.dtype == "float32":
        floats = lists.values.astype("<f4", copy=False)
        return (
            _encode_field(1, floats[start:stop].tobytes()) if stop > start else b"" for start, stop in bounds
        )
    from formatbench.tfrecord.messages import Int64List

    return (Int64List(value=lists.values[start:stop].tolist()).SerializeToString() for start, stop in bounds)


def _encode_bytes_lists(values: Array, items: Indices, bounds: Iterator[tuple[int, int]]) -> Iterator[bytes]:
    view, offsets = values.data, items.tolist()
    for start, stop in bounds:
        yield b"".join([_encode_field(1, view[offsets[i] : offsets[i + 1]]) for i in range(start, stop)])


def _encode_field(number: int, body: bytes | memoryview) -> bytes:
    header, size = [number << 3 | 2], len(body)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + body


def get_uniform_offsets(row_count: int, row_length: int = 1) -> Indices:
    """Return the offsets of `row_count` rows of `row_length` values.

    The array is cached, so it is read-only.
    """
    build = _build_uniform_offsets if row_count <= _MAX_CACHED_ROWS else _build_uniform_offsets.__wrapped__
    return build(row_count, row_length)


@functools.lru_cache(maxsize=64)
def _build_uniform_offsets(row_count: int, row_length: int) -> Indices:
    offsets = np.arange(row_count + 1, dtype=np.int64) * row_length
    offsets.flags.writeable = False
    return offsets
