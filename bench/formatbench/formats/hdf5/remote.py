"""An HDF5 file on remote storage. libhdf5 issues one read at a time, so its bytes are prefetched."""

import gc
import math
import struct
from typing import Any

from h5py import h5d

from formatbench.core.columns import Array
from formatbench.formats.common.prefetch_cache import CachedFile, Locate, PrefetchCache
from formatbench.formats.common.streamed_columns import make_contiguous_locator
from formatbench.storage.location import Range

# libhdf5 reads a dataset's header and adjacent metadata in several small reads.
_METADATA_BYTES = 4096
# A node of a chunk index (HDF5's version 1 B-tree) has a header, then 65 keys with 64 addresses between them.
_NODE_SIGNATURE = b"TREE\x01"
_NODE_HEADER = struct.Struct("<5xBH16x")
_MAX_CHILDREN = 64
_ADDRESS_BYTES = 8


class Hdf5File(CachedFile):
    """A remote file. While `is_opening`, it caches every read, and fetches chunk indexes level by level."""

    def __init__(self, cache: PrefetchCache, name: str, is_opening: bool) -> None:
        super().__init__(cache, name)
        self.is_opening = is_opening

    def read_at(self, start: int, size: int) -> Array:
        if not self.is_opening and self.cache.has_range(self.name, start, size):
            return super().read_at(start, size)
        # h5py holds its lock while this read waits for the event loop's thread. If that thread collected an
        # h5py object, it would deadlock on the lock. Python cannot disable collection for one thread only.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return self._read_at(start, size)
        finally:
            if was_enabled:
                gc.enable()

    def _read_at(self, start: int, size: int) -> Array:
        if self.is_opening and size and not self.cache.has_range(self.name, start):
            prefetch_bytes = min(max(size, _METADATA_BYTES), self.size_bytes - start)
            self.cache.pin_ranges([(self.name, start, prefetch_bytes)])
        data = super().read_at(start, size)
        nodes = [data] if self.is_opening else []
        while children := [child for node in nodes for child in self._list_uncached_children(node)]:
            nodes = self.cache.pin_ranges(children)
        return data

    def _list_uncached_children(self, node: Array) -> list[Range]:
        """Return the ranges of the uncached children of `node`, if it is an internal B-tree node."""
        total_key_bytes = len(node) - _NODE_HEADER.size - _MAX_CHILDREN * _ADDRESS_BYTES
        key_bytes, remainder = divmod(total_key_bytes, _MAX_CHILDREN + 1)
        if remainder or key_bytes <= 0 or node[: len(_NODE_SIGNATURE)].tobytes() != _NODE_SIGNATURE:
            return []
        level, count = _NODE_HEADER.unpack_from(node.data)
        offsets = range(_NODE_HEADER.size + key_bytes, len(node), key_bytes + _ADDRESS_BYTES)[:count]
        starts = sorted(int.from_bytes(node.data[i : i + _ADDRESS_BYTES], "little") for i in offsets if level)
        uncached = (start for start in starts if not self.cache.has_range(self.name, start))
        return [(self.name, start, len(node)) for start in uncached]


def make_locator(dataset: h5d.DatasetID, name: str) -> Locate:
    """Return a `Locate` for the rows of `dataset`: exact ranges, or whole chunks if they are compressed."""
    row_bytes = dataset.dtype.itemsize * math.prod(dataset.shape[1:])
    creation = dataset.get_create_plist()
    if creation.get_layout() != h5d.CHUNKED:
        return make_contiguous_locator(name, dataset.get_offset() or 0, row_bytes)
    chunk_rows, is_filtered = creation.get_chunk()[0], creation.get_nfilters() > 0
    chunks: dict[int, tuple[int, int]] = {}

    def record_chunk(chunk: Any) -> None:
        chunks[chunk.chunk_offset[0]] = chunk.byte_offset, chunk.size

    dataset.chunk_iter(record_chunk)
    if len(chunks) != -(-dataset.shape[0] // chunk_rows):
        raise ValueError("some of its chunks are missing")

    def locate_rows(start: int, stop: int) -> list[Range]:
        ranges = []
        for first in range(start - start % chunk_rows, stop, chunk_rows) if start < stop else ():
            offset, size = chunks[first]
            if not is_filtered:
                skip, end = max(start - first, 0), min(stop - first, chunk_rows)
                offset, size = offset + skip * row_bytes, (end - skip) * row_bytes
            ranges.append((name, offset, size))
        return ranges

    return locate_rows
