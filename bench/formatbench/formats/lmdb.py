"""One LMDB file, `data.mdb`. A key is a sample's index as 8 big-endian bytes, and its value a record."""

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Reader, SliceReader, StockReader
from formatbench.formats.common.packed import PackedCodec
from formatbench.formats.library import Library, LibraryFormat, get_local_path, translate_read_errors
from formatbench.formats.size_breakdown import Inventory, Ledger, check_file_size
from formatbench.storage.location import Location
from formatbench.storage.spans import to_byte_strings

_LIBRARY = Library("lmdb", "lmdb")
_FILE_NAME = "data.mdb"
_KEY_BYTES = 8
_INITIAL_MAP_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Lmdb(LibraryFormat):
    """A memory-mapped B-tree with a packed record for each sample."""

    library = _LIBRARY
    libraries = ("lmdb",)
    stock_reader = StockReader("lmdb")
    crashes_on_corruption = True

    readahead: Literal["auto", "on", "off"] | None = None
    """The kernel's read-ahead. `auto`, the default, enables it only for sequential reads."""
    sync: bool | None = None
    """Sync after every batch that is written, and not only at the end."""

    def resolve(self, schema: Schema) -> Self:
        return super().resolve(schema)._apply_defaults(readahead=("auto", "on"), sync=(False, True))

    def get_truncation_sensitive_patterns(self) -> tuple[str, ...]:
        return (_FILE_NAME,)

    def notes(self) -> tuple[str, ...]:
        return ("LMDB fetches one page at a time by index, since it cannot be asked for records ahead.",)

    def estimate_bytes(self, schema: Schema) -> int:
        # A record larger than half a page occupies whole pages.
        return super().estimate_bytes(schema) + min(schema.payload_bytes * 2, 4096 * schema.samples)

    def itemise(self, store: Inventory) -> Ledger:
        sample_count = store.schema.samples
        records = PackedCodec(store.schema.fields).compute_size_breakdown(sample_count)
        records += Ledger({"keys": _KEY_BYTES * sample_count})
        with _Reader(store.location, store.schema, "on") as reader:
            pages = reader.get_environment(scattered=False).stat()
        # LMDB's overhead: a 16-byte header per page, and 10 bytes per key in a leaf.
        framing = 16 * pages["leaf_pages"] + 10 * sample_count
        used_bytes = (pages["leaf_pages"] + pages["overflow_pages"]) * pages["psize"]
        padding = used_bytes - records.size_bytes - framing
        index = pages["branch_pages"] * pages["psize"]
        return records + Ledger({"framing": framing, "padding": padding, "index": index})

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        lmdb, codec, first = _LIBRARY.get_module(), PackedCodec(schema.fields), 0
        path = get_local_path(location, _FILE_NAME)
        map_bytes = _INITIAL_MAP_BYTES + self.estimate_bytes(schema)
        with lmdb.open(path, map_bytes, subdir=False, lock=False, sync=self.sync, mode=0o666) as environment:
            for batch in batches:
                items = [
                    (_encode_key(index), record) for index, record in enumerate(codec.pack(batch), first)
                ]
                first += len(batch)
                while True:
                    try:
                        with environment.begin(write=True) as transaction:
                            transaction.cursor().putmulti(items, append=True)
                        break
                    except lmdb.MapFullError:
                        map_bytes *= 2
                        environment.set_mapsize(map_bytes)
                    except lmdb.Error:
                        # LMDB reports a full disk as a generic I/O error. This write raises the real one.
                        with open(path, "ab") as file:
                            file.write(bytes(1 << 20))
                        raise

    def open(self, location: Location, schema: Schema) -> Reader:
        return _Reader(location, schema, self.readahead or "auto")


def _encode_key(index: int) -> bytes:
    return index.to_bytes(_KEY_BYTES, "big")


@dataclass
class _SharedEnvironment:
    """An environment shared by a process's readers, as LMDB requires. The first reader sets `readahead`."""

    environment: Any
    readahead: bool
    reader_count: int = 0


_OPEN_ENVIRONMENTS: dict[tuple[int, int], _SharedEnvironment] = {}
_OPEN_LOCK = threading.RLock()
os.register_at_fork(
    before=_OPEN_LOCK.acquire, after_in_parent=_OPEN_LOCK.release, after_in_child=_OPEN_LOCK.release
)


class _Reader(SliceReader):
    """Opens the file lazily, because read-ahead depends on the access pattern."""

    reuses_buffers = False

    def __init__(self, location: Location, schema: Schema, readahead: str) -> None:
        super().__init__(schema.samples)
        self._path, self._codec = get_local_path(location, _FILE_NAME), PackedCodec(schema.fields)
        self._readahead, self._entry_count = readahead, schema.samples
        self._shared: _SharedEnvironment | None = None
        with translate_read_errors(self._path):
            status = os.stat(self._path)
        self._file_id = status.st_dev, status.st_ino

    def read(self, start: int, stop: int) -> Batch:
        with translate_read_errors(self._path), self.get_environment(False).begin(buffers=True) as txn:
            cursor = txn.cursor()
            values = cursor.iternext(keys=False) if cursor.set_key(_encode_key(start)) else ()
            return self._unpack_records(list(islice(values, stop - start)), stop - start)

    def take(self, indices: Indices) -> Batch:
        keys = indices.astype(">u8").view(f"V{_KEY_BYTES}").tolist()
        with translate_read_errors(self._path), self.get_environment(True).begin(buffers=True) as txn:
            records = [record for record in map(txn.get, keys) if record is not None]
            return self._unpack_records(records, len(keys))

    def get_environment(self, scattered: bool) -> Any:
        readahead = not scattered if self._readahead == "auto" else self._readahead == "on"
        if self._shared is None or self._shared.readahead != readahead:
            with _OPEN_LOCK:
                self.close()
                if self._file_id not in _OPEN_ENVIRONMENTS:
                    environment = self._open_environment(readahead)
                    _OPEN_ENVIRONMENTS[self._file_id] = _SharedEnvironment(environment, readahead)
                self._shared = _OPEN_ENVIRONMENTS[self._file_id]
                self._shared.reader_count += 1
        return self._shared.environment

    def close(self) -> None:
        with _OPEN_LOCK:
            if shared := self._shared:
                self._shared, shared.reader_count = None, shared.reader_count - 1
                if not shared.reader_count:
                    _OPEN_ENVIRONMENTS.pop(self._file_id).environment.close()

    def _open_environment(self, readahead: bool) -> Any:
        with translate_read_errors(self._path):
            environment = _LIBRARY.get_module().open(
                self._path, subdir=False, readonly=True, lock=False, readahead=readahead, max_spare_txns=0
            )
        # Accessing a memory map past the end of its file crashes the process.
        stat = environment.stat()
        expected_bytes = (environment.info()["last_pgno"] + 1) * stat["psize"]
        if (actual_bytes := os.path.getsize(self._path)) < expected_bytes:
            environment.close()
            check_file_size(self._path, actual_bytes, expected_bytes)
        if stat["entries"] != self._entry_count:
            environment.close()
            raise DamagedError(
                f"{self._path} has {stat['entries']:,} keys for the {self._entry_count:,} samples in the "
                "manifest. Copy or write the store again."
            )
        return environment

    def _unpack_records(self, records: list[memoryview], expected_count: int) -> Batch:
        if len(records) != expected_count:
            raise DamagedError(f"{self._path} lacks some of its keys. Copy or write the store again.")
        return Batch(self._codec.unpack(to_byte_strings(records), self._path))
