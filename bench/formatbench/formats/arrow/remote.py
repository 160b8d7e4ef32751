"""Open an Arrow IPC file on remote storage without fetching its bulk fields.

pyarrow reads whole record batches and does not expose their offsets, so those are parsed from the footer.
"""

import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.formats.common.arrow_columns import PYARROW, ArrowCodec
from formatbench.formats.common.prefetch import Prefetcher
from formatbench.formats.common.prefetch_cache import CachedFile, PrefetchCache
from formatbench.storage.location import Location

_TAIL_BYTES = 16 << 10
# The file ends with its footer, the footer's size, and `ARROW1`.
_TRAILER = struct.Struct("<i6x")
# From Arrow's File.fbs: the footer's fourth field lists the record batches.
_RECORD_BATCHES_FIELD = 3
_BLOCK_DTYPE = np.dtype([("start", "<i8"), ("metadata_bytes", "<i4"), ("", "<i4"), ("body_bytes", "<i8")])


class RemoteIpcFile:
    """Fetches the schema and the record batches of an IPC file, except the values of bulk fields."""

    def __init__(self, location: Location, name: str) -> None:
        self._location, self._name = location, name
        with closing(PrefetchCache(location)) as cache:
            file = CachedFile(cache, name)
            size_bytes = file.size_bytes
            cache.pin_ranges([(name, max(size_bytes - _TAIL_BYTES, 0), min(size_bytes, _TAIL_BYTES))])
            end = size_bytes - _TRAILER.size
            (footer_bytes,) = _TRAILER.unpack(file.read_at(end, _TRAILER.size).data)
            if footer_bytes + _TRAILER.size > _TAIL_BYTES:
                cache.pin_ranges([(name, end - footer_bytes, footer_bytes + _TRAILER.size - _TAIL_BYTES)])
            # pyarrow validates the footer here, so its internal offsets can be trusted below.
            self.schema = PYARROW.get_module().ipc.open_file(file).schema
            blocks = _parse_blocks(file.read_at(end - footer_bytes, footer_bytes))
            self.blocks = [(start, metadata, metadata + body) for start, metadata, _, body in blocks]
        if not all(0 <= start < start + head <= start + size <= end for start, head, size in self.blocks):
            raise ValueError("its footer has an offset outside the file")

    def iter_groups(self, codec: ArrowCodec, bulk: Sequence[str]) -> Iterator[tuple[Batch, int]]:
        """Yield each record batch and its origin: an address in the batch minus the origin is a file offset.

        The values of the `bulk` fields are not loaded. The other data is valid until the next iteration.
        """
        pa, name = PYARROW.get_module(), self._name
        # Untouched pages, such as those of the images, use no memory.
        buffer = np.frombuffer(mmap.mmap(-1, max((size for _, _, size in self.blocks), default=1)), np.uint8)

        def parse_group(size: int) -> Any:
            return pa.ipc.read_record_batch(pa.py_buffer(buffer[:size]), self.schema)

        with closing(Prefetcher(self._location)) as prefetcher:
            headers = list(prefetcher.fetch_groups([(name, start, size)] for start, size, _ in self.blocks))
            spans = []
            for header, (_, _, size) in zip(headers, self.blocks, strict=True):
                buffer[: len(header)] = header
                edges = [0]
                for values in (parse_group(size).column(field).buffers()[-1] for field in bulk):
                    if values and values.size:
                        first = values.address - buffer.ctypes.data
                        edges += [first, min(first + values.size, size)]
                spans.append(list(zip(edges[::2], [*edges[1::2], size], strict=True)))
            fetched = prefetcher.fetch_groups(
                [(name, start + first, stop - first) for first, stop in byte_spans]
                for (start, _, _), byte_spans in zip(self.blocks, spans, strict=True)
            )
            for (start, _, size), byte_spans in zip(self.blocks, spans, strict=True):
                data = next(fetched)
                for first, stop in byte_spans:
                    buffer[first:stop], data = data[: stop - first], data[stop - first :]
                group = parse_group(size)
                group.validate()
                yield codec.from_arrow(group), buffer.ctypes.data - start


def _parse_blocks(footer: Array) -> list[tuple[int, int, int, int]]:
    """Return the footer's blocks, following FlatBuffers offsets: root table, vtable, then the vector."""

    def read_integer(struct_format: str, offset: int) -> int:
        return int(struct.unpack_from(struct_format, footer.data, offset)[0])

    table = read_integer("<I", 0)
    fields = table - read_integer("<i", table)
    entry = 4 + 2 * _RECORD_BATCHES_FIELD
    if entry >= read_integer("<H", fields) or not (field := read_integer("<H", fields + entry)):
        return []
    vector = table + field + read_integer("<I", table + field)
    block_count = read_integer("<I", vector)
    blocks: list[Any] = np.frombuffer(footer.data, _BLOCK_DTYPE, block_count, vector + 4).tolist()
    return blocks
