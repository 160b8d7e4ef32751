"""Third-party MosaicML MDS shards, with any columns, compressed or not."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.mds import Index, ShardEntry
from formatbench.formats.offset_shards.layout import split_sample
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows import indexed
from formatbench.sources.rows.decoding import values
from formatbench.sources.rows.decoding.pickles import load_plain_pickle
from formatbench.sources.rows.decoding.values import Decoder
from formatbench.sources.rows.files import SourceFiles, translate_corruption_errors
from formatbench.sources.rows.parts import Part, Row
from formatbench.sources.rows.rows import Container

_INDEX_SIGNATURE = re.compile(rb'"column_encodings"\s*:')
_CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
_TYPES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_ARRAY = re.compile(rf"ndarray(?::({'|'.join(_TYPES.values())})(?::(\d+(?:,\d+)*))?)?")
_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("str", "str_decimal"), values.decode_text),
    **dict.fromkeys(("jpeg_array", "jpegarray"), values.decode_byte_strings),
    **dict.fromkeys(("list[jpeg]", "list[png]"), lambda data: values.decode_byte_strings(data[4:])),
    **{dtype: values.make_number_decoder(dtype) for dtype in _TYPES.values()},
    "list[pil]": lambda data: list(map(values.decode_pil_image, values.decode_byte_strings(data[4:]))),
    "int": lambda data: int(values.decode_array(data, "int64", ())),
    "str_int": int,
    "str_float": float,
    "pil": values.decode_pil_image,
    "json": json.loads,
}


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    def list_shards(index: str) -> list[Part]:
        with translate_corruption_errors(files.get_full_path(index)):
            entries = msgspec.json.decode(files.read(index), type=Index).shards
            # The library leaves a decompressed copy next to each compressed shard that it has read.
            compressed = [entry.zip_data.basename for entry in entries if entry.zip_data]
            log.mark_used(*(indexed.resolve_shard_path(index, name) for name in compressed))
            start_indices = accumulate((entry.samples for entry in entries), initial=0)
            return [_Shard(files, index, *pair) for pair in zip(start_indices, entries, strict=False)]

    return indexed.iter_unique_parts(names, list_shards, log)


class _Shard(indexed.IndexedShard):
    def __init__(self, files: SourceFiles, index: str, first: int, entry: ShardEntry) -> None:
        path, name = files.get_full_path(index), indexed.resolve_shard_path(index, entry.raw_data.basename)
        self.codec = None
        if entry.format != "mds":
            raise InputError(f"{path} lists shards of {entry.format!r}, and only those of 'mds' are read.")
        if entry.zip_data and entry.compression and not files.has_file(name):
            name = indexed.resolve_shard_path(index, entry.zip_data.basename)
            if not (codec := _CODECS.get(entry.compression.partition(":")[0])):
                raise InputError(f"{path} names the compression {entry.compression!r}, which is not read.")
            self.codec = codec
        super().__init__(files, name)
        self.index, self.first_sample_index, self.encodings = index, first, entry.column_encodings
        self.row_count, self._sizes = entry.samples, [size or None for size in entry.column_sizes]
        self._columns = list(zip(entry.column_names, entry.column_encodings, strict=True))

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        decoders = [(name, _get_decoder(encoding, name, self.full_path)) for name, encoding in self._columns]
        for sample in indexed.read_shard_samples(self, indices, self.codec):
            columns = zip(decoders, split_sample(sample, self._sizes), strict=True)
            yield {name: decode(data) for (name, decode), data in columns if name not in exclude}


def _get_decoder(encoding: str, column: str, path: str) -> Decoder:
    if encoding == "pkl":
        return lambda data: load_plain_pickle(data, f"'{column}' of {path}")
    if match := _ARRAY.fullmatch(encoding):
        return lambda data: _decode_array(data, match[1], match[2])
    if encoding not in _DECODERS:
        raise InputError(f"{path}: '{column}' has the encoding {encoding!r}, which is not one of MDS's own.")
    return _DECODERS[encoding]


def _decode_array(data: bytes, dtype: str | None, shape_text: str | None) -> Array:
    """Decode an array. The dtype and the shape precede the values, unless the encoding's name has them."""
    if dtype is None:
        dtype, data = _TYPES[data[0]], data[1:]
    if shape_text:
        return values.decode_array(data, dtype, list(map(int, shape_text.split(","))))
    rank, width = data[0] >> 2, 1 << (data[0] & 3)
    shape = np.frombuffer(data, f"<u{width}", rank, 1).tolist()
    return values.decode_array(data[1 + rank * width :], dtype, shape)


class _Baseline(indexed.IndexedBaseline[_Shard]):
    module, package = "streaming", "mosaicml-streaming"

    @classmethod
    def list_part_files(cls, part: _Shard) -> list[str]:
        if "pkl" in part.encodings:
            raise UnsupportedError("its library would run its pickles")
        if part.codec:
            raise UnsupportedError("its library would unpack its shards into your directory")
        return [part.name]

    def open_dataset(self, directory: str) -> Any:
        return self.load_library().LocalDataset(directory)


LAYOUT = Container(lambda files: indexed.find_indexes(files, _INDEX_SIGNATURE), _open_parts, _Baseline)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
