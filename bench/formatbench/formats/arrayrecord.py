"""One ArrayRecord file, `data.array_record`, with a packed record for each sample."""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Abilities, Reader, SliceReader, StockReader
from formatbench.formats.common.packed import PackedCodec
from formatbench.formats.library import (
    Library,
    LibraryFormat,
    check_group_size,
    count_samples_in,
    get_local_path,
    translate_read_errors,
)
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.storage.location import Location
from formatbench.storage.spans import to_byte_strings

_LIBRARY = Library("array-record", "array_record.python.array_record_module", survives_fork=False)
_FILE_NAME = "data.array_record"
_STOCK_GROUP_SIZE = 65536
# Riegeli's framing: a header for each chunk, and one at the start of each block of the file.
_CHUNK_HEADER_BYTES = 40
_BLOCK_HEADER_BYTES = 24
_BLOCK_BYTES = 64 << 10
# The library's recommended options for random access. Its default buffer far exceeds a small record.
_RANDOM_OPTIONS = {"options": "readahead_buffer_size:0,max_parallelism:0", "file_reader_buffer_size": 4096}
# The default, 16 MB, distributes a batch's records over the whole thread pool, which is slow on one core.
_SEQUENTIAL_OPTIONS = {"options": "readahead_buffer_size:1M,max_parallelism:1"}


@dataclass(frozen=True, kw_only=True)
class ArrayRecord(LibraryFormat):
    """Checksummed, indexed records, as Grain and TensorFlow Datasets read them."""

    library = _LIBRARY
    libraries = ("array-record",)
    stock_reader = StockReader("ArrayRecord", {"preset": "stock"})

    group: int | None = None
    """Samples in a chunk, which is read and checked whole. By default 1."""
    compression: Literal["none", "zstd", "snappy", "brotli"] | None = None

    def __post_init__(self) -> None:
        self._check_counts("group")
        super().__post_init__()

    @property
    def abilities(self) -> Abilities:
        return Abilities(checksums=True)

    def resolve(self, schema: Schema) -> Self:
        defaults = {"group": (1, _STOCK_GROUP_SIZE), "compression": ("none", "zstd")}
        format = super().resolve(schema)._apply_defaults(**defaults)
        check_group_size("group", format.group or 1, schema)
        return format

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"group": count_samples_in(256 << 10, schema)}, {"compression": "zstd"}]

    def notes(self) -> tuple[str, ...]:
        threading_note = "ArrayRecord reads with its own threads, and leaves the kernel's read-ahead on."
        tuning_note = "Its read options are tuned for one core. Add --through stock to time the defaults."
        return (threading_note,) if self.preset == "stock" else (threading_note, tuning_note)

    def estimate_bytes(self, schema: Schema) -> int:
        return super().estimate_bytes(schema) + 3 * _BLOCK_BYTES

    def itemise(self, store: Inventory) -> Ledger:
        sample_count, size_bytes = store.schema.samples, store.size_of(_FILE_NAME)
        records = PackedCodec(store.schema.fields).compute_size_breakdown(sample_count)
        chunk_count, block_count = -(-sample_count // (self.group or 1)), size_bytes // _BLOCK_BYTES
        framing = Ledger({"framing": chunk_count * _CHUNK_HEADER_BYTES + block_count * _BLOCK_HEADER_BYTES})
        if self.compression == "none":
            return records + framing
        # The library does not expose chunk boundaries, so its index and padding count as compressed bytes.
        return Ledger({"compressed": size_bytes - framing.size_bytes}, records.parts) + framing

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        codec = PackedCodec(schema.fields)
        compression = "uncompressed" if self.compression == "none" else self.compression
        path, options = get_local_path(location, _FILE_NAME), f"group_size:{self.group},{compression}"
        with closing(_LIBRARY.get_module().ArrayRecordWriter(path, options)) as writer:
            for batch in batches:
                for record in codec.pack(batch):
                    writer.write(record)

    def open(self, location: Location, schema: Schema) -> Reader:
        return _Reader(get_local_path(location, _FILE_NAME), schema, self.preset == "tuned")


class _Reader(SliceReader):
    """Opens the file lazily, because the read options depend on the access pattern."""

    reuses_buffers = False

    def __init__(self, path: str, schema: Schema, is_tuned: bool) -> None:
        super().__init__(schema.samples)
        self._path, self._codec, self._is_tuned = path, PackedCodec(schema.fields), is_tuned
        self._files: dict[bool, Any] = {}

    def read(self, start: int, stop: int) -> Batch:
        with translate_read_errors(self._path):
            return self._unpack_records(self._get_file(False).read(start, stop))

    def take(self, indices: Indices) -> Batch:
        with translate_read_errors(self._path):
            return self._unpack_records(self._get_file(self._is_tuned).read(indices.tolist()))

    def close(self) -> None:
        while self._files:
            # `close` re-raises any error that a read has already reported.
            with suppress(RuntimeError):
                self._files.popitem()[1].close()

    def _get_file(self, scattered: bool) -> Any:
        if scattered not in self._files:
            settings = (_RANDOM_OPTIONS if scattered else _SEQUENTIAL_OPTIONS) if self._is_tuned else {}
            file = _LIBRARY.get_module().ArrayRecordReader(self._path, **settings)
            if not file.ok() or file.num_records() != self._sample_count:
                # Only `close` raises the error that explains a failed open.
                file.close()
                raise DamagedError(
                    f"{self._path} lacks its {self._sample_count:,} records. Write the store again."
                )
            self._files[scattered] = file
        return self._files[scattered]

    def _unpack_records(self, records: list[bytes]) -> Batch:
        return Batch(self._codec.unpack(to_byte_strings(records), self._path))
