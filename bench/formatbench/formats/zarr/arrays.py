"""Writing and reading one Zarr array."""

import asyncio
import os
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from formatbench.core.columns import Array, Indices
from formatbench.formats.common.named_arrays import gather_by_slices
from formatbench.formats.library import Library, translate_read_errors

ZARR = Library("zarr zarrs", "zarr", "zarr.codecs", "zarr.core.sync")
INDEX_ENTRY_BYTES = 16
CRC_BYTES = 4


def get_file_grid(array: Any) -> list[int]:
    """Return the number of files along each dimension of `array`."""
    return [-(-size // step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True)]


def list_chunk_files(path: str) -> set[str]:
    return {name for name in os.listdir(path) if name.startswith("c.")}


def write_empty_files(path: str, array: Any) -> None:
    """Write the all-zero files, which zarrs omits even with `write_empty_chunks` set."""
    existing, steps = list_chunk_files(path), array.shards or array.chunks
    for cell in np.ndindex(*get_file_grid(array)):
        if ".".join(map(str, ("c", *cell))) not in existing:
            region = tuple(slice(i * step, (i + 1) * step) for i, step in zip(cell, steps, strict=True))
            ZARR.get_module().open_array(path, mode="r+", zarr_format=3)[region] = 0


def sort_shard_chunks(shard: Path, chunk_count: int) -> None:
    """Sort the chunks of `shard`, which zarrs stores in the order that its threads finish."""
    index_bytes = INDEX_ENTRY_BYTES * chunk_count + CRC_BYTES
    index_offset = shard.stat().st_size - index_bytes
    index = np.fromfile(shard, "<i8", 2 * chunk_count, offset=index_offset).reshape(-1, 2)
    starts, sizes = index[present := index[:, 1] >= 0].T
    if (np.diff(starts) > 0).all():
        return
    data = memoryview(shard.read_bytes())
    pieces = [data[start:stop] for start, stop in zip(starts, starts + sizes, strict=True)]
    index[present, 0] = sizes.cumsum() - sizes
    checksum = crc32c(index.tobytes()).to_bytes(CRC_BYTES, "little")
    shard.write_bytes(b"".join([*pieces, index.tobytes(), checksum]))


class Appender:
    """Writes whole files only: Zarr would otherwise read and rewrite a shard for each batch."""

    def __init__(self, array: Any) -> None:
        self.array, self._rows_per_file = array, (array.shards or array.chunks)[0]
        self._pending: list[Array] = []
        self._written_count = self._received_count = 0

    def append(self, rows: Array) -> None:
        self._pending.append(rows)
        self._received_count += len(rows)
        stop = self._received_count
        if stop != self.array.shape[0]:
            stop -= stop % self._rows_per_file
        if stop > self._written_count:
            rows = np.concatenate(self._pending) if len(self._pending) > 1 else np.ascontiguousarray(rows)
            self.array[self._written_count : stop] = rows[: stop - self._written_count]
            self._pending, self._written_count = [rows[stop - self._written_count :]], stop


class ArrayValues:
    def __init__(self, array: Any, path: str, is_tuned: bool) -> None:
        self.array, self._path, self._is_tuned = array, path, is_tuned

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty((0, *self.array.shape[1:]), self.array.dtype)
        with translate_read_errors(self._path):
            return np.asarray(self.array[start:stop])

    def take(self, indices: Indices) -> Array:
        if self._is_tuned:
            return self.gather(indices, np.ones(len(indices), np.int64))
        with translate_read_errors(self._path):
            return np.asarray(self.array.oindex[indices])

    def gather(self, starts: Indices, lengths: Indices) -> Array:
        if not self._is_tuned or not lengths.any():
            return gather_by_slices(self.read, starts, lengths)
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        runs = [slice(start, stop) for start, stop in spans if start < stop]

        async def fetch_runs() -> list[Array]:
            return list(await asyncio.gather(*map(self.array.async_array.getitem, runs)))

        # On Zarr's own event loop, which is then entered once for a batch and not once for each sample.
        with translate_read_errors(self._path):
            return np.concatenate(ZARR.get_module().core.sync.sync(fetch_runs()))
