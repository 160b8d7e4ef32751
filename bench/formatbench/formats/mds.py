"""MosaicML's MDS: `index.json`, and `shard.00000.mds` and so on, laid out as `offset_shards` describes."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from formatbench.core.schema import Field, Schema
from formatbench.formats.base import USE_STOCK_READER, StockReader
from formatbench.formats.library import Library
from formatbench.formats.offset_shards import OffsetShards
from formatbench.formats.offset_shards.codec import Encoding, SampleCodec, is_bytes
from formatbench.formats.offset_shards.layout import Shard

_VERSION = 2
# In the byte before an array's shape, the two low bits mark each dimension as a uint32.
_UINT32_DIMENSIONS = 2

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class FileEntry(msgspec.Struct):
    basename: str
    bytes: Count


class ShardEntry(msgspec.Struct):
    format: str
    samples: Count
    raw_data: FileEntry
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[Count | None] = []
    compression: str | None = None
    zip_data: FileEntry | None = None


class Index(msgspec.Struct):
    """The fields of `index.json` that are read."""

    version: int
    shards: list[ShardEntry]


@dataclass(frozen=True, kw_only=True)
class Mds(OffsetShards):
    """The shards of MosaicML Streaming, written and read without its library."""

    library = Library("mosaicml-streaming", "streaming", needs_torch=True)
    libraries = ("mosaicml-streaming",)
    stock_reader = StockReader("MosaicML Streaming", USE_STOCK_READER)

    def _open_dataset(self, directory: str, scattered: bool) -> Any:
        return self.library.get_module().LocalDataset(directory)

    def _create_codec(self, schema: Schema) -> SampleCodec:
        return SampleCodec(schema, lambda field: self._get_encoding(field, schema), sort_by_name=True)

    def _get_encoding(self, field: Field, schema: Schema) -> Encoding:
        if is_bytes(field, schema):
            return Encoding(self.images if field.name == "image" else "str" if field.is_text else "bytes")
        dtype = "uint8" if field.dtype == "bool" else field.dtype
        if field.kind == "ragged":
            # The library cannot write an array of no rows, as for an image without boxes, but it reads one.
            dimensions = (0, *field.shape)
            rank = len(dimensions)
            prefix = struct.pack(f"<B{rank}I", rank << 2 | _UINT32_DIMENSIONS, *dimensions)
            return Encoding(f"ndarray:{dtype}", prefix, count_offset=1)
        if field.shape:
            return Encoding(f"ndarray:{dtype}:{','.join(map(str, field.shape))}", has_length=False)
        return Encoding("int" if dtype == "int64" else dtype, has_length=False)

    def _get_shard_name(self, shard_index: int) -> str:
        return f"shard.{shard_index:05}.mds"

    def _encode_preface(self, codec: SampleCodec) -> bytes:
        return json.dumps(self._build_shard_settings(codec), sort_keys=True).encode()

    def _encode_index(self, codec: SampleCodec, shards: Sequence[Shard]) -> bytes:
        settings, entries = self._build_shard_settings(codec), []
        for name, sample_count, size_bytes in shards:
            raw_data = {"basename": name, "bytes": size_bytes, "hashes": {}}
            entries.append(settings | {"samples": sample_count, "raw_data": raw_data, "zip_data": None})
        return json.dumps({"version": _VERSION, "shards": entries}, sort_keys=True).encode()

    def _decode_index(self, index: bytes) -> list[Shard]:
        entries = msgspec.json.decode(index, type=Index).shards
        return [Shard(entry.raw_data.basename, entry.samples, entry.raw_data.bytes) for entry in entries]

    def _build_shard_settings(self, codec: SampleCodec) -> dict[str, Any]:
        """Return exactly the keys that the library passes from a shard's entry to its constructor."""
        columns = list(zip(codec.fields, codec.encodings, strict=True))
        return {
            "version": _VERSION,
            "format": "mds",
            "compression": None,
            "hashes": [],
            "size_limit": None,
            "column_names": [field.name for field, _ in columns],
            "column_encodings": [encoding.name for _, encoding in columns],
            "column_sizes": [None if encoding.has_length else f.value_bytes for f, encoding in columns],
        }
