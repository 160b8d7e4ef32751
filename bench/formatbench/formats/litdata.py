"""Lightning's LitData: `index.json`, and `chunk-0-0.bin` and so on, laid out as `offset_shards` describes."""

import json
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from formatbench.core.schema import Field, Schema
from formatbench.formats.base import USE_STOCK_READER, StockReader
from formatbench.formats.library import Library
from formatbench.formats.mds import Count
from formatbench.formats.offset_shards import OffsetShards
from formatbench.formats.offset_shards.codec import Encoding, SampleCodec, is_bytes
from formatbench.formats.offset_shards.layout import Shard

# LitData identifies a NumPy dtype by its index in this tuple.
NUMPY_TYPES = (
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
)
_SCALARS = {"int64": "int", "float64": "float", "bool": "bool"}


class ChunkEntry(msgspec.Struct):
    filename: str
    chunk_size: Count
    """The number of samples."""
    chunk_bytes: Count


class Config(msgspec.Struct):
    data_format: list[str] | None = None
    data_spec: str | None = None
    compression: str | None = None
    compression_level: str | None = None
    encryption: Any = None
    item_loader: str = "PyTreeLoader"


class Index(msgspec.Struct):
    """The fields of `index.json` that are read."""

    chunks: list[ChunkEntry]
    config: Config


@dataclass(frozen=True, kw_only=True)
class LitData(OffsetShards):
    """The chunks of Lightning's LitData, written and read without its library."""

    library = Library("litdata", "litdata", needs_torch=True)
    libraries = ("litdata",)
    stock_reader = StockReader("LitData", USE_STOCK_READER)

    def _open_dataset(self, directory: str, scattered: bool) -> Any:
        # By default it decodes up to 256 adjacent samples, which random access never uses.
        return self.library.get_module().StreamingDataset(directory, batch_decode=0 if scattered else "auto")

    def _create_codec(self, schema: Schema) -> SampleCodec:
        return SampleCodec(schema, lambda field: self._get_encoding(field, schema), sort_by_name=False)

    def _get_encoding(self, field: Field, schema: Schema) -> Encoding:
        if is_bytes(field, schema):
            return Encoding(self.images if field.name == "image" else "str" if field.is_text else "bytes")
        is_ragged, dtype_code = field.kind == "ragged", NUMPY_TYPES.index(field.dtype)
        dimensions = (0, *field.shape) if is_ragged else field.shape
        if not dimensions and field.dtype in _SCALARS:
            return Encoding(_SCALARS[field.dtype])
        if len(dimensions) == 1:
            return Encoding(f"no_header_numpy:{dtype_code}")
        prefix = struct.pack(f"<II{len(dimensions)}I", dtype_code, len(dimensions), *dimensions)
        return Encoding("numpy", prefix, count_offset=struct.calcsize("<II") if is_ragged else None)

    def _get_shard_name(self, shard_index: int) -> str:
        return f"chunk-0-{shard_index}.bin"

    def _encode_index(self, codec: SampleCodec, shards: Sequence[Shard]) -> bytes:
        names = [field.name for field in codec.fields]
        leaves: list[object] = [{"type": None, "context": None, "children_spec": []}] * len(names)
        tree = {"type": "builtins.dict", "context": json.dumps(names), "children_spec": leaves}
        config = {
            "chunk_bytes": None,
            "chunk_size": self.shard,
            "compression": None,
            "encryption": None,
            "data_format": [encoding.name for encoding in codec.encodings],
            "data_spec": json.dumps([1, tree]),
            "item_loader": "PyTreeLoader",
        }
        chunks = [
            {"filename": name, "chunk_size": sample_count, "chunk_bytes": size_bytes, "dim": None}
            for name, sample_count, size_bytes in shards
        ]
        # The library keys its cache of a remote dataset by this timestamp, so each store needs a new one.
        index = {"chunks": chunks, "config": config, "updated_at": f"{time.time():.6f}"}
        return json.dumps(index, sort_keys=True).encode()

    def _decode_index(self, index: bytes) -> list[Shard]:
        chunks = msgspec.json.decode(index, type=Index).chunks
        return [Shard(chunk.filename, chunk.chunk_size, chunk.chunk_bytes) for chunk in chunks]
