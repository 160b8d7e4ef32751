"""The directory in which a conversion saves its completed work, so that it can be resumed.

| Name         | Holds                                                                                 |
|--------------|---------------------------------------------------------------------------------------|
| `state.json` | `ConversionState`, which is replaced atomically                                       |
| `chunks/N`   | a CRC-32C, then one batch in MessagePack. Once it is in the store, only the CRC stays |
| `checksums/` | a checksum of each field of each sample, to verify the store by                       |
| `claimed`    | the names at a remote destination that the conversion has begun to delete or upload   |
| `new/`       | the store, once it is complete                                                        |
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
from crc32c import crc32c

from formatbench.conversion.pipeline import PipelineState
from formatbench.core.batch import Batch
from formatbench.core.columns import build_column, get_column_arrays, to_byte_view
from formatbench.errors import InputError
from formatbench.storage.sync import write_atomically
from formatbench.storage.urls import to_local_path
from formatbench.stores.manifest import Checksums, Manifest, Skipped

_STATE_NAME = "state.json"
_CLAIMED_NAME = "claimed"
# This file identifies a spool directory. It is locked while its conversion is running.
_LOCK_NAME = "formatbench-conversion.lock"
_CRC_BYTES = 4
_CHUNKS_PER_DIRECTORY = 1000

_SerializedColumns = dict[str, list[tuple[str, list[int], memoryview]]]
"""The type, shape and bytes of each array of each column."""


class ConversionState(PipelineState, kw_only=True):
    version: str
    """Of formatbench and Pillow."""
    request: dict[str, str]
    """Every setting that affects the store's content, keyed by its name in error messages."""
    stamp: str
    """The source's signature, from `compute_source_signature`."""
    finished_steps: int = 0
    lossy: tuple[str, ...] = ()
    warnings: list[str] = msgspec.field(default_factory=list)
    splits: dict[str, int] = msgspec.field(default_factory=dict)
    skipped: tuple[Skipped, ...] = ()
    """`lossy`, `warnings`, `splits` and `skipped` are copied from the `DatasetInfo` as the source is read."""
    manifest: Manifest | None = None
    checksums: Checksums | None = None
    """The checksums of the written store."""


def get_spool_directory(destination: Path | str) -> Path:
    """Return a sibling of a local `destination`, so that a rename can publish the store. TMPDIR for a URL."""
    if (path := to_local_path(destination)) is None:
        name = hashlib.sha256(f"{os.getuid()} {destination}".rstrip("/").encode()).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"formatbench-{name}.converting")
    resolved_path = Path(path).resolve()
    return resolved_path.with_name(f".{resolved_path.name}.converting")


class Spool:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.store_directory, self.checksum_directory = directory / "new", directory / "checksums"

    @classmethod
    @contextmanager
    def acquire(cls, directory: Path) -> Iterator[Spool]:
        """Yield the spool in `directory`, which is created if missing, while holding its exclusive lock."""
        directory.mkdir(parents=True, exist_ok=True)
        lock_path = directory / _LOCK_NAME
        if directory.is_symlink() or (not lock_path.exists() and any(directory.iterdir())):
            raise InputError(
                f"{directory} is needed as a spool directory, but has other content. Move it away."
            )
        with lock_path.open("ab") as file:
            # On a filesystem without locks, continue unlocked.
            with suppress(OSError):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"Another conversion is writing that store, in {directory}.") from None
            yield cls(directory)

    def load_state(self) -> ConversionState | None:
        """Return the saved state, or None if it is missing, corrupt or in another version's format."""
        try:
            return msgspec.json.decode((self.directory / _STATE_NAME).read_bytes(), type=ConversionState)
        except FileNotFoundError, msgspec.DecodeError:
            return None

    def load_claimed_names(self) -> set[str]:
        path = self.directory / _CLAIMED_NAME
        return msgspec.json.decode(path.read_bytes(), type=set[str]) if path.exists() else set()

    def save_claimed_names(self, names: set[str]) -> None:
        write_atomically(self.directory / _CLAIMED_NAME, msgspec.json.encode(names))

    def save_state(self, state: ConversionState) -> None:
        write_atomically(self.directory / _STATE_NAME, msgspec.json.encode(state))

    @property
    def has_state(self) -> bool:
        return (self.directory / _STATE_NAME).exists()

    def save_chunk(self, index: int, batch: Batch) -> None:
        """Write chunk `index` without fsync.

        After a power failure it fails its CRC and is converted again.
        """
        data, path = _serialize_batch(batch), self._get_chunk_path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines([_compute_crc(data), data])

    def load_chunk(self, index: int) -> Batch | None:
        """Return chunk `index`, or None if it is missing, freed or corrupt."""
        try:
            content = memoryview(self._get_chunk_path(index).read_bytes())
        except FileNotFoundError:
            return None
        data = content[_CRC_BYTES:]
        return _deserialize_batch(data) if data and content[:_CRC_BYTES] == _compute_crc(data) else None

    def free_chunk(self, index: int) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self._get_chunk_path(index), _CRC_BYTES)

    def matches_freed_chunk(self, index: int, batch: Batch) -> bool:
        """Return whether `batch` has the CRC of the freed chunk `index`. True if that CRC was lost."""
        path = self._get_chunk_path(index)
        if not path.exists() or path.stat().st_size != _CRC_BYTES:
            return True
        return path.read_bytes() in (_compute_crc(_serialize_batch(batch)), bytes(_CRC_BYTES))

    def count_chunk_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.glob("chunks/*/*"))

    def clear(self, keep: tuple[str, ...] = ()) -> None:
        """Remove the saved work, except `keep`. The state goes first, so a crash leaves no stale state."""
        for child in sorted(self.directory.iterdir(), key=lambda child: child.name != _STATE_NAME):
            if child.name not in (*keep, _LOCK_NAME, _CLAIMED_NAME):
                shutil.rmtree(child) if child.is_dir() else child.unlink()

    def clear_store(self) -> None:
        """Remove the output of an interrupted write."""
        self.clear(keep=(_STATE_NAME, "chunks", self.checksum_directory.name))

    def remove(self) -> None:
        self.clear()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _get_chunk_path(self, index: int) -> Path:
        return self.directory / "chunks" / str(index // _CHUNKS_PER_DIRECTORY) / str(index)


def _compute_crc(data: bytes | memoryview) -> bytes:
    return crc32c(data).to_bytes(_CRC_BYTES, "little")


def _serialize_batch(batch: Batch) -> bytes:
    """Serialize `batch` with zero ids, since ids are assigned only once all earlier chunks are known."""
    columns: _SerializedColumns = {}
    for name, column in batch.replace(id=np.zeros(len(batch), np.int64)).columns.items():
        arrays = get_column_arrays(column)
        columns[name] = [(array.dtype.str, list(array.shape), to_byte_view(array)) for array in arrays]
    return msgspec.msgpack.encode(columns)


def _deserialize_batch(data: memoryview) -> Batch:
    columns = {}
    for name, entries in msgspec.msgpack.decode(data, type=_SerializedColumns).items():
        arrays = (np.ndarray(shape, dtype, buffer) for dtype, shape, buffer in entries)
        columns[name] = build_column(*(np.require(array, requirements="A") for array in arrays))
    return Batch(columns)
