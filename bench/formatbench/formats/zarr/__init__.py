"""A Zarr version 3 group, `data.zarr`, of the arrays that `named_arrays` describes."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.formats.base import USE_STOCK_READER, Abilities, Reader, StockReader
from formatbench.formats.common.columnar import ColumnarReader, StoredColumn
from formatbench.formats.common.named_arrays import (
    NamedArray,
    get_bulk_arrays,
    iter_array_rows,
    list_arrays,
    load_metadata_arrays,
)
from formatbench.formats.common.prefetch_cache import CachedValues, PrefetchCache
from formatbench.formats.common.streamed_columns import (
    StreamedColumn,
    StreamedReader,
    StreamedValues,
    UnencodedValues,
)
from formatbench.formats.library import (
    Library,
    LibraryFormat,
    check_group_size,
    count_samples_in,
    get_local_path,
    translate_read_errors,
)
from formatbench.formats.size_breakdown import Inventory, Ledger, sum_breakdowns
from formatbench.formats.zarr.arrays import (
    CRC_BYTES,
    INDEX_ENTRY_BYTES,
    ZARR,
    Appender,
    ArrayValues,
    get_file_grid,
    list_chunk_files,
    sort_shard_chunks,
    write_empty_files,
)
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import stage_upload

_ZARRS = Library("zarrs", "zarrs", survives_fork=False)
_DIRECTORY = "data.zarr"
_PIPELINES = {"zarrs": "zarrs.ZarrsCodecPipeline", "zarr": "zarr.core.codec_pipeline.BatchedCodecPipeline"}
_SHARD_BYTES = 16 << 20
# A shard's whole index is read and checked for each sample that is fetched from it.
_SHARD_CHUNKS = 256


@dataclass(frozen=True, kw_only=True)
class Zarr(LibraryFormat):
    """Chunked arrays in shards, one array for each field."""

    library = ZARR
    libraries = ("zarr", "zarrs")
    stock_reader = StockReader("zarr-python", USE_STOCK_READER)

    chunk: int | None = None
    """Samples in a chunk, or 0 to let Zarr choose. By default 1."""
    shard: int | None = None
    """Chunks in a shard, or 0 for a file for each chunk. By default 256, within 16 MiB."""
    compression: Literal["none", "zstd"] | None = None
    checksum: bool = False
    """Add a CRC-32C to each chunk."""

    def __post_init__(self) -> None:
        if not all(0 <= (count or 0) < 1 << 31 for count in (self.chunk, self.shard)):
            raise InputError("chunk counts samples and shard counts chunks, each from 0 to 2,147,483,647.")
        if self.shard and (self.chunk == 0 or (self.chunk is None and self.preset == "stock")):
            raise InputError("shard counts chunks, so it needs a chunk of 1 or more samples.")
        if self.checksum or self.preset == "stock":
            # zarrs skips the checksum when it reads part of a shard, and is not the library's default.
            object.__setattr__(self, "use_stock_reader", True)
        super().__post_init__()
        if not self.use_stock_reader:
            with suppress(UnsupportedError):
                _ZARRS.load()

    @property
    def abilities(self) -> Abilities:
        return Abilities(checksums=self.checksum, remote=True)

    def resolve(self, schema: Schema) -> Self:
        format = super().resolve(schema)._apply_defaults(chunk=(1, 0), compression=("none", "zstd"))
        chunk = format.chunk or 0
        shard = chunk and max(1, min(_SHARD_CHUNKS, count_samples_in(_SHARD_BYTES, schema) // chunk))
        format = format._apply_defaults(shard=(shard, 0))
        check_group_size("chunk", chunk, schema)
        if chunk and format.shard:
            check_group_size("shard", chunk * format.shard, schema)
        if not self.use_stock_reader:
            _ZARRS.load()
        return format

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"chunk": count_samples_in(256 << 10, schema)}, {"compression": "zstd"}]

    def code_path(self) -> str:
        return "zarr" if self.use_stock_reader else "zarrs"

    def notes(self) -> tuple[str, ...]:
        threading_note = "Zarr keeps several reads in flight with its own threads, and leaves read-ahead on."
        if self.use_stock_reader:
            return (threading_note,)
        return (threading_note, "It uses the zarrs pipeline. Add --through stock to time zarr-python's own.")

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        note = "Its shard indexes are fetched once, and its chunks concurrently, by formatbench's client."
        if self._slices_chunks:
            return (note, "Images are cut straight from them. Add --through stock to time zarr-python.")
        return (note, "zarr-python decodes them: zarrs cannot read through that client.")

    def itemise(self, store: Inventory) -> Ledger:
        location = store.location
        files = None if location.path else _create_remote_store(PrefetchCache(location), store.sizes)
        arrays = list_arrays(store.schema)
        return sum_breakdowns(self._compute_array_breakdown(store, array, files) for array in arrays)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        with stage_upload(location) as directory:
            self._write_group(directory, schema, batches)
            # Otherwise the number of requests in a scan would vary between writes.
            if location.path is None:
                self.make_repeatable(directory, schema)

    def make_repeatable(self, location: Location, schema: Schema) -> None:
        for array in get_bulk_arrays(schema).values() if self.chunk and self.shard else ():
            stored = self._open_values(location, array).array
            for name in location.list():
                if name.startswith(f"{_DIRECTORY}/{array.name}/c"):
                    chunk_count = stored.shards[0] // stored.chunks[0]
                    sort_shard_chunks(Path(get_local_path(location, name)), chunk_count)

    def _write_group(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        with self._select_pipeline():
            group = ZARR.get_module().create_group(get_local_path(location, _DIRECTORY), zarr_format=3)
            settings = {a.name: self._build_array_settings(a, schema) for a in list_arrays(schema)}
            writers = {name: Appender(group.create_array(name, **settings[name])) for name in settings}
            for name, rows in iter_array_rows(schema, batches):
                writers[name].append(rows)
        if not self.use_stock_reader:
            with self.with_stock_reader()._select_pipeline():
                for name, writer in writers.items():
                    write_empty_files(get_local_path(location, f"{_DIRECTORY}/{name}"), writer.array)

    def open(self, location: Location, schema: Schema) -> Reader:
        if location.path is None:
            return self._open_remote(location, schema)
        annotations, offsets, values = self._open_arrays(location, schema)
        bulk = {name: StoredColumn(values[name], offsets[name]) for name in values}
        return ColumnarReader(schema, annotations, bulk)

    def _open_arrays(
        self, location: Location, schema: Schema, remote: Any = None
    ) -> tuple[Batch, dict[str, list[Indices]], dict[str, ArrayValues]]:
        """Return the small fields, and the offsets and the values of the bulk ones."""
        open_values = partial(self._open_values, location, remote=remote)
        annotations, offsets = load_metadata_arrays(
            schema, lambda array: open_values(array).read(0, array.shape[0]), f"{location}/{_DIRECTORY}"
        )
        return annotations, offsets, {name: open_values(a) for name, a in get_bulk_arrays(schema).items()}

    @property
    def _slices_chunks(self) -> bool:
        """Whether remote images are sliced from their chunks without decoding."""
        return self.compression == "none" and bool(self.chunk) and not self.use_stock_reader

    def _open_remote(self, location: Location, schema: Schema) -> Reader:
        """List the files, then fetch all non-bulk files concurrently, and then the bulk shards' indexes."""
        from formatbench.formats.zarr.remote import ChunkIndex

        cache, sizes, url = PrefetchCache(location), location.sizes(), f"{location}/{_DIRECTORY}"
        bulk_prefixes = tuple(f"{_DIRECTORY}/{field.name}/c" for field in schema.bulk)
        small_files = [n for n in sizes if n.startswith(f"{_DIRECTORY}/") and not n.startswith(bulk_prefixes)]
        files = _create_remote_store(cache, sizes)

        cache.pin_ranges((name, 0, sizes[name]) for name in small_files)
        annotations, offsets, arrays = self._open_arrays(location, schema, files)
        cache.clear()
        bulk = {}
        for name, values in arrays.items():
            with translate_read_errors(f"{url}/{name}"):
                chunks = ChunkIndex(files, values.array)
            fetched: StreamedValues = CachedValues(values, cache, chunks.locate_chunks)
            if self._slices_chunks and (locate := chunks.get_exact_locator()):
                fetched = UnencodedValues(cache, schema[name], locate)
            bulk[name] = StreamedColumn(fetched, offsets[name])
        return StreamedReader(schema, annotations, bulk, cache.close)

    def _select_pipeline(self) -> AbstractContextManager[object]:
        """Return a context that selects the codec pipeline of the arrays that are opened within it."""
        if not self.use_stock_reader:
            _ZARRS.get_module()
        pipeline, write_empty = _PIPELINES[self.code_path()], self.preset == "tuned"
        settings = {"codec_pipeline.path": pipeline, "array.write_empty_chunks": write_empty}
        setting: AbstractContextManager[object] = ZARR.get_module().config.set(settings)
        return setting

    def _build_array_settings(self, array: NamedArray, schema: Schema) -> dict[str, Any]:
        codecs = ZARR.get_module().codecs
        compressors = [codecs.ZstdCodec()] if self.compression == "zstd" else []
        compressors += [codecs.Crc32cCodec()] if self.checksum else []
        settings: dict[str, Any] = {"shape": array.shape, "dtype": array.dtype, "compressors": compressors}
        if self.preset == "tuned":
            # One directory per array, rather than one per dimension of each shard.
            settings["chunk_key_encoding"] = {"name": "default", "separator": "."}
        if not self.chunk:
            return settings
        row_count, row_shape = max(array.shape[0], 1), array.shape[1:]
        if not array.bulk:
            # Small fields are loaded whole, so they get a few chunks of equal size.
            chunks = max(1, -(-array.size_bytes // _SHARD_BYTES))
            return settings | {"chunks": (-(-row_count // chunks), *row_shape)}
        # Whole samples if they have a fixed size, and otherwise their mean number of values.
        chunk = min(row_count, -(-row_count * self.chunk // max(schema.samples, 1)))
        shard = min(self.shard or 0, -(-row_count // chunk))
        shard_shape = (chunk * shard, *row_shape) if shard else None
        return settings | {"chunks": (chunk, *row_shape), "shards": shard_shape}

    def _open_values(self, location: Location, array: NamedArray, remote: Any = None) -> ArrayValues:
        name, path = f"{_DIRECTORY}/{array.name}", f"{location}/{_DIRECTORY}/{array.name}"
        store_arguments = {"store": path} if remote is None else {"store": remote, "path": name}
        format = self if remote is None else self.with_stock_reader()
        with format._select_pipeline(), translate_read_errors(path):
            stored = ZARR.get_module().open_array(**store_arguments, mode="r", zarr_format=3)
        array.check_matches(stored.shape, stored.dtype, path)
        # Zarr reads a missing file as zeros. That is detectable only if empty chunks are written.
        if self.preset == "tuned":
            if remote is None:
                file_count = len(list_chunk_files(path))
            else:
                file_count = sum(key.startswith(f"{name}/c.") for key in remote.sizes)
            if (missing_count := math.prod(get_file_grid(stored)) - file_count) > 0:
                raise DamagedError(
                    f"{path} lacks {missing_count:,} of its files. Copy or write the store again."
                )
        return ArrayValues(stored, path, self.preset == "tuned")

    def _compute_array_breakdown(self, store: Inventory, array: NamedArray, files: Any) -> Ledger:
        stored, prefix = self._open_values(store.location, array, files).array, f"{_DIRECTORY}/{array.name}/c"
        sizes = [size for name, size in store.sizes.items() if name.startswith(prefix)]
        index = 0
        if stored.shards:
            index = len(sizes) * (INDEX_ENTRY_BYTES * (stored.shards[0] // stored.chunks[0]) + CRC_BYTES)
        chunk_bytes = sum(sizes) - index
        if self.compression == "zstd" or chunk_bytes < array.size_bytes:
            chunks = Ledger({array.part: chunk_bytes}, {array.part: array.size_bytes})
            return chunks + Ledger({"index": index})
        framing = CRC_BYTES * self.checksum * (chunk_bytes // _compute_chunk_bytes(stored, self.checksum))
        overhead = {"index": index, "framing": framing, "padding": chunk_bytes - array.size_bytes - framing}
        return Ledger({array.part: array.size_bytes}) + Ledger(overhead)


def _create_remote_store(cache: PrefetchCache, sizes: Mapping[str, int]) -> Any:
    ZARR.get_module()
    from formatbench.formats.zarr.remote import CachedStore

    return CachedStore(cache, sizes)


def _compute_chunk_bytes(array: Any, checksum: bool) -> int:
    return int(math.prod(array.chunks) * array.dtype.itemsize + CRC_BYTES * checksum)
