"""Decode the leaves of a LitData sample, and rebuild its tree of dicts and lists."""

import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.formats.litdata import NUMPY_TYPES
from formatbench.sources.rows.decoding import values
from formatbench.sources.rows.decoding.pickles import load_plain_pickle
from formatbench.sources.rows.decoding.values import Decoder

# LitData's numbers for PyTorch's types, some of which have two names. NumPy has no bfloat16.
_TORCH_TYPES = {
    0: "float32",
    1: "float32",
    2: "float64",
    3: "float64",
    8: "float16",
    9: "float16",
    11: "uint8",
    12: "int8",
    13: "int16",
    14: "int16",
    15: "int32",
    16: "int32",
    17: "int64",
    18: "int64",
    19: "bool",
    20: "uint16",
}
_TYPES = {
    "numpy": {number: name for number, name in enumerate(NUMPY_TYPES) if "complex" not in name},
    "tensor": _TORCH_TYPES,
}
_IMAGE_FORMATS = ("jpeg", "image", "tiff", "tifffile")
_FILE_FORMATS = (*_IMAGE_FORMATS, "bytes", "file", "video", "audio", "nifti", "mesh", "pdf")
_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(_FILE_FORMATS, bytes),
    **dict.fromkeys(("str", "text"), values.decode_text),
    "int": lambda data: struct.unpack("<q", data)[0],
    "float": lambda data: struct.unpack("<d", data)[0],
    "bool": lambda data: struct.unpack("?", data)[0],
    "pil": values.decode_pil_image,
    "jpeg_array": values.decode_byte_strings,
    "numpy": lambda data: _decode_array(data, "<", _TYPES["numpy"]),
    # Older releases wrote a little-endian header, in which the type number or the rank starts its word.
    "tensor": lambda data: _decode_array(data, "<" if data[0] or data[4] else ">", _TYPES["tensor"]),
    # Older releases wrote plain JSON, which starts with no byte as low as a tag.
    "json": lambda data: json.loads(data) if data[0] > ord(" ") else _TaggedValueReader(data).read_value(),
}


def get_decoder(name: str, error_context: str) -> Decoder:
    kind, _, detail = name.partition(":")
    if kind == "pickle":
        return lambda data: load_plain_pickle(data, error_context)
    if (types := _TYPES.get(kind.removeprefix("no_header_"))) and detail.isdigit() and int(detail) in types:
        return lambda data: np.frombuffer(data, types[int(detail)])
    if kind not in _DECODERS:
        raise InputError(f"{error_context} has values in the format {name!r}, which is not read.")
    return _DECODERS[kind]


def unflatten_tree(node: dict[str, Any], leaves: Iterator[Any]) -> Any:
    """Build the value that `node` of the index's `data_spec` describes, consuming `leaves`."""
    if node["type"] is None:
        return next(leaves)
    children = [unflatten_tree(child, leaves) for child in node["children_spec"]]
    if node["type"] not in ("builtins.dict", "collections.OrderedDict"):
        return children
    return dict(zip(map(str, json.loads(node["context"])), children, strict=True))


def _decode_array(data: bytes, byte_order: str, types: dict[int, str]) -> Array:
    type_code, rank = struct.unpack_from(f"{byte_order}II", data)
    if type_code not in types:
        raise ValueError(f"an array has the type number {type_code}, which is not read")
    shape = np.frombuffer(data, f"{byte_order}u4", rank, 8).tolist()
    return values.decode_array(data[8 + 4 * rank :], types[type_code], shape)[()]


class _TaggedValueReader:
    """Decodes LitData's packed lists and dicts: a type tag of one byte, followed by the value."""

    _JSON, _TEXTS, _DICT, _RECORDS = 0, 1, 5, 6
    _LISTS = {2: "<i8", 3: "<f8", 4: "?"}  # noqa: RUF012
    # Each scalar has a second tag, for within a record.
    _NUMBERS = {8: "<q", 9: "<d", 10: "?", 0x12: "<q", 0x13: "<d", 0x14: "?"}  # noqa: RUF012
    _TEXT, _NONE = (7, 0x11), (11, 0x10)

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_value(self) -> Any:
        (tag,) = self._read_bytes(1)
        if tag in self._NONE:
            return None
        if tag in self._TEXT:
            return self._read_text()
        if tag in self._NUMBERS:
            return struct.unpack(self._NUMBERS[tag], self._read_bytes(struct.calcsize(self._NUMBERS[tag])))[0]
        count = self._read_count()
        if tag == self._JSON:
            return json.loads(self._read_bytes(count))
        if tag in self._LISTS:
            dtype = np.dtype(self._LISTS[tag])
            return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype).tolist()
        if tag == self._TEXTS:
            return [self._read_text() for _ in range(count)]
        if tag == self._DICT:
            return {self._read_text(): self.read_value() for _ in range(count)}
        if tag != self._RECORDS or not (keys := [self._read_text() for _ in range(self._read_count())]):
            raise ValueError("a nested value has an unknown tag")
        return [{key: self.read_value() for key in keys} for _ in range(count)]

    def _read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise ValueError("a nested value ends early")
        return self._data[start : self._offset]

    def _read_count(self) -> int:
        return int.from_bytes(self._read_bytes(4), "little")

    def _read_text(self) -> str:
        return values.decode_text(self._read_bytes(self._read_count()))
