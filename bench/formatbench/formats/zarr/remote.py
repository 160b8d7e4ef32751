"""A Zarr group on remote storage.

zarr-python fetches a shard's index for each read, and then its chunks one by one, and zarrs has a client of
its own. Here every index is fetched once, and a batch's chunks concurrently. Importing this imports Zarr.
"""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from crc32c import crc32c
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from formatbench.formats.common.prefetch_cache import Locate, PrefetchCache
from formatbench.formats.zarr.arrays import CRC_BYTES, INDEX_ENTRY_BYTES
from formatbench.storage.location import Range


class CachedStore(Store):  # type: ignore[misc]
    """A read-only Zarr store of files with known `sizes`, read through `cache`."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, cache: PrefetchCache, sizes: Mapping[str, int]) -> None:
        super().__init__(read_only=True)
        self.cache, self.sizes = cache, sizes

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self.sizes:
            return None
        start, stop = 0, self.sizes[key]
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif byte_range is not None:
            start = max(stop - byte_range.suffix, 0)
        return prototype.buffer.from_bytes(self.cache.read(key, int(start), int(stop - start)).data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.sizes

    def _raise_unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this store supports neither writing nor listing")

    set = delete = list = list_prefix = list_dir = _raise_unsupported


class ChunkIndex:
    """The byte ranges of an array's chunks. Zarr may omit an all-zero chunk."""

    def __init__(self, store: CachedStore, array: Any) -> None:
        self._store, self._array, self._chunk_rows = store, array, array.chunks[0]
        self._prefix, self._encode_key = f"{array.path}/", array.metadata.encode_chunk_key
        self._row_bytes = array.dtype.itemsize * math.prod(array.shape[1:])
        grid = [-(-size // step) for size, step in zip(array.shape, array.chunks, strict=True)]
        self._trailing_grid = grid[1:]
        self._chunks_per_shard = array.shards[0] // self._chunk_rows if array.shards else 0
        self._shards: dict[int, tuple[str, Any]] = {}
        if array.shards:
            self._load_indexes()

    def locate_chunks(self, start: int, stop: int) -> list[Range]:
        """Return the range of every stored chunk that overlaps rows `start:stop`."""
        return [chunk for i in self._get_chunk_indices(start, stop) for chunk in self._locate_chunk(i)]

    def get_exact_locator(self) -> Locate | None:
        """Return a `Locate` for exact rows, if every chunk is present, unencoded and holds whole rows."""
        if self._array.compressors or self._array.chunks[1:] != self._array.shape[1:]:
            return None
        count = len(self._get_chunk_indices(0, self._array.shape[0]))
        size = self._chunk_rows * self._row_bytes
        if self._chunks_per_shard:
            sizes = np.concatenate([[], *(index[:, 1] for _, index in self._shards.values())])[:count]
        else:
            sizes = np.array([chunk[2] for chunk in self.locate_chunks(0, self._array.shape[0])])
        return self._locate_rows if len(sizes) == count and (sizes == size).all() else None

    def _locate_rows(self, start: int, stop: int) -> list[Range]:
        ranges = []
        for chunk_index in self._get_chunk_indices(start, stop):
            ((name, offset, _),), first = self._locate_chunk(chunk_index), chunk_index * self._chunk_rows
            skip, end = max(start - first, 0), min(stop - first, self._chunk_rows)
            ranges.append((name, offset + skip * self._row_bytes, (end - skip) * self._row_bytes))
        return ranges

    def _get_chunk_indices(self, start: int, stop: int) -> range:
        return range(start // self._chunk_rows, -(-stop // self._chunk_rows) if start < stop else 0)

    def _locate_chunk(self, chunk_index: int) -> list[Range]:
        if not self._chunks_per_shard:
            keys = (self._encode_key((chunk_index, *cell)) for cell in np.ndindex(*self._trailing_grid))
            names = (self._prefix + key for key in keys)
            return [(name, 0, self._store.sizes[name]) for name in names if name in self._store.sizes]
        shard, row = divmod(chunk_index, self._chunks_per_shard)
        if shard not in self._shards:
            return []
        name, index = self._shards[shard]
        start, size = index[row].tolist()
        return [(name, start, size)] if size >= 0 else []

    def _load_indexes(self) -> None:
        """Load each shard's trailer: an offset and a size per chunk (-1 if absent), then their CRC-32C."""
        sizes, size = self._store.sizes, INDEX_ENTRY_BYTES * self._chunks_per_shard + CRC_BYTES
        shards = range(-(-self._array.shape[0] // self._array.shards[0]))
        names = {n: self._prefix + self._encode_key((n, *[0] * len(self._trailing_grid))) for n in shards}
        names = {shard: name for shard, name in names.items() if name in sizes}
        indexes = self._store.cache.pin_ranges((name, sizes[name] - size, size) for name in names.values())
        for (shard, name), data in zip(names.items(), indexes, strict=True):
            if crc32c(data.data[:-CRC_BYTES]) != int.from_bytes(data.data[-CRC_BYTES:], "little"):
                raise ValueError(f"the index of {name} fails its checksum")
            self._shards[shard] = name, data[:-CRC_BYTES].view("<i8").reshape(-1, 2)
