"""Third-party LitData chunks: uncompressed, in any of its compression modes, or as Arrow rows."""

import json
import re
import struct
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from formatbench.core.columns import Indices
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.common.arrow_columns import PYARROW
from formatbench.formats.litdata import ChunkEntry, Config, Index
from formatbench.formats.offset_shards.layout import split_sample
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import group_by_part
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows import indexed
from formatbench.sources.rows.decoding import litdata_values
from formatbench.sources.rows.decoding.arrow_values import select_rows, to_rows
from formatbench.sources.rows.files import (
    SourceFiles,
    decompress_zstd,
    require_library,
    translate_corruption_errors,
)
from formatbench.sources.rows.parts import Part, Row, to_row
from formatbench.sources.rows.rows import Container

_INDEX_SIGNATURE = re.compile(rb'"chunk_bytes"\s*:')
_FRAMED_MAGIC, _ARROW_MAGIC = b"LDFZ01\0\0", b"LDARW01\0"
# Magic bytes, version, flags, sample count, samples per frame, and frame count.
_FRAMED_HEADER = struct.Struct("<8sHHIII")
_FRAME = np.dtype([("first", "<u4"), ("samples", "<u4"), ("start", "<i8"), ("size", "<u4"), ("plain", "<u4")])
_ARROW_TAIL = struct.Struct("<I8s")


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    def list_chunks(name: str) -> list[Part]:
        with translate_corruption_errors(path := files.get_full_path(name)):
            index = msgspec.json.decode(files.read(name), type=Index)
            if index.config.encryption:
                raise InputError(f"{path} says that its chunks are encrypted. Write them again without that.")
            if index.config.item_loader != "PyTreeLoader":
                raise InputError(f"{path} is for LitData's {index.config.item_loader}, which is not read.")
            start_indices = accumulate((entry.chunk_size for entry in index.chunks), initial=0)
            chunks = zip(start_indices, index.chunks, strict=False)
            return [_Chunk(files, name, first, entry, index.config) for first, entry in chunks]

    return indexed.iter_unique_parts(names, list_chunks, log)


class _Chunk(indexed.IndexedShard):
    def __init__(self, files: SourceFiles, index: str, first: int, entry: ChunkEntry, config: Config) -> None:
        super().__init__(files, indexed.resolve_shard_path(index, entry.filename))
        self.row_count, self._config = entry.chunk_size, config
        self.index, self.first_sample_index, self.formats = index, first, config.data_format or []
        self._tree = json.loads(config.data_spec or "")[1]

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        if not self._config.compression and (ipc := self._read_arrow_payload()):
            reader = require_library(PYARROW, self.full_path).ipc.open_file(ipc)
            for batch in select_rows(map(reader.get_batch, range(reader.num_record_batches)), indices):
                yield from to_rows(batch)
            return
        decoders = [litdata_values.get_decoder(name, self.full_path) for name in self.formats]
        for sample in self._read_samples(indices):
            pieces = split_sample(sample, [None] * len(decoders))
            leaves = (decode(data) for decode, data in zip(decoders, pieces, strict=True))
            yield to_row(litdata_values.unflatten_tree(self._tree, leaves))

    def _read_samples(self, indices: Indices) -> Iterator[bytes]:
        if not self._config.compression:
            return indexed.read_shard_samples(self, indices)
        if self.files.read_head(self.name, len(_FRAMED_MAGIC)) == _FRAMED_MAGIC:
            return self._read_framed_samples(indices)
        if self._config.compression_level == "sample":
            return (decompress_zstd(sample) for sample in indexed.read_shard_samples(self, indices))
        return indexed.read_shard_samples(self, indices, self.files.detect_compression(self.name))

    def _read_arrow_payload(self) -> bytes | None:
        """Return the Arrow file of a chunk of dicts: after its empty samples, before a size and magic."""
        end = self.size_bytes - _ARROW_TAIL.size
        if end < 0:
            return None
        size, magic = _ARROW_TAIL.unpack(*self.files.read_ranges(self.name, [(end, self.size_bytes)]))
        if magic != _ARROW_MAGIC:
            return None
        return b"".join(self.files.read_ranges(self.name, [(max(end - size, 0), end)]))

    def _read_framed_samples(self, indices: Indices) -> Iterator[bytes]:
        """Yield samples of a framed chunk: a header, uncompressed offsets, a frame table, and the frames."""
        head = self.files.read_head(self.name, _FRAMED_HEADER.size)
        _, version, _, samples, _, count = _FRAMED_HEADER.unpack(head)
        if (version, samples) != (1, self.row_count):
            raise ValueError("its header contradicts index.json")
        table_start = _FRAMED_HEADER.size + 4 * (samples + 1)
        header = self.files.read_head(self.name, table_start + count * _FRAME.itemsize)
        offsets = np.frombuffer(header, "<u4", samples + 1, _FRAMED_HEADER.size).tolist()
        frames = np.frombuffer(header, _FRAME, count, table_start)
        rows_by_frame = list(group_by_part(indices, frames["samples"].tolist()))
        spans = [(start, start + size) for start, size in frames[["start", "size"]].tolist()]
        if any(not 0 <= start <= stop <= self.size_bytes for start, stop in spans):
            raise ValueError("a frame lies outside it")
        payloads = self.files.read_ranges(self.name, [spans[index] for index, _ in rows_by_frame])
        for (frame_index, rows), data in zip(rows_by_frame, payloads, strict=True):
            decompressed, first = decompress_zstd(data), int(frames["first"][frame_index])
            for row in (rows + first).tolist():
                yield decompressed[offsets[row] - offsets[first] : offsets[row + 1] - offsets[first]]


class _Baseline(indexed.IndexedBaseline[_Chunk]):
    module = package = "litdata"

    @classmethod
    def list_part_files(cls, part: _Chunk) -> list[str]:
        if "pickle" in part.formats:
            raise UnsupportedError("its library would run its pickles")
        if part.files.detect_compression(part.name):
            raise UnsupportedError("its library would unpack its chunks into your directory")
        return [part.name]

    def open_dataset(self, directory: str) -> Any:
        return self.load_library().StreamingDataset(directory, batch_decode=0)


LAYOUT = Container(lambda files: indexed.find_indexes(files, _INDEX_SIGNATURE), _open_parts, _Baseline)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
