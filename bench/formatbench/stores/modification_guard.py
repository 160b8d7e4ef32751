"""Guard reads against a store that is corrupt, or that is replaced or truncated while it is open."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.checksums import compute_mixed_checksums
from formatbench.core.columns import Array, Indices
from formatbench.errors import DamagedError, InputError
from formatbench.formats.base import Reader
from formatbench.storage.factory import create_location
from formatbench.storage.faults import create_size_mismatch_error
from formatbench.storage.location import Location
from formatbench.stores.checksums import (
    compute_file_checksums,
    compute_sample_checksums,
    list_checksummed_fields,
    read_file_checksums,
    read_sample_checksums,
)
from formatbench.stores.manifest import MANIFEST_NAME, Manifest, read_manifest, verify_manifest_checksum
from formatbench.stores.store import DelegatingReader, Store

FileSignature = tuple[int, int, int]
# Polling the manifest after every batch would cost the fastest reads 10% of their throughput.
_POLL_INTERVAL_SECONDS = 0.0002


@dataclass(frozen=True)
class GuardedStore(Store):
    """A store whose readers return its samples as of the time it was first opened, or raise an error."""

    check: bool = False
    """Whether the store's checksums are verified."""
    sample_checksums: Array | None = field(default=None, compare=False, repr=False)
    """The expected checksum of each sample. None without `check`, or if the format verifies its records."""
    manifest_signature: FileSignature | None = None
    """The inode, size and mtime of the manifest, which is parsed again only if they change."""
    truncation_sensitive_paths: tuple[str, ...] = ()
    """The files that must not be read after they are truncated."""

    @classmethod
    def from_store(
        cls, store: Store, check: bool | None = None, *, is_verified: bool = False
    ) -> GuardedStore:
        """Guard `store`. If `check` is None, its checksums are verified if it has any.

        `is_verified` means that the caller has just read its files back, so they are not read whole again.
        """
        if isinstance(store, GuardedStore) and check in (None, store.check):
            return store
        location, manifest, format = store.location, store.manifest, store.format
        check, checksums = bool(manifest.checksums if check is None else check), None
        if check and not is_verified:
            _verify_store_files(store)
        # A record's own checksum cannot show that a remote file belongs to another version of the store.
        if check and not (location.path and format.has_record_checksums()):
            checksums = read_sample_checksums(location, manifest)
        directory, patterns = location.path, format.get_truncation_sensitive_patterns()
        paths = [str(path) for pattern in patterns for path in directory.glob(pattern)] if directory else []
        signature = _get_file_signature(_get_manifest_path(store))
        return cls(location.pin_versions(), manifest, format, check, checksums, signature, tuple(paths))

    @contextmanager
    def download(self) -> Iterator[Store]:
        with super().download() as copy:
            _compare_manifest(self, copy.location)
            yield GuardedStore.from_store(copy, self.check)

    def open(self) -> Reader:
        return _GuardedReader(self, super().open)


def find_corrupt_rows(batch: Batch, store: Store, checksums: Array) -> Array:
    """Return a mask of the samples in `batch` that do not match `checksums`, which is indexed by id."""
    actual = compute_sample_checksums(batch, store.schema, store.format)
    return np.asarray(actual != checksums.take(batch["id"], mode="clip"))


def _verify_store_files(store: Store) -> None:
    """Verify what the per-sample checksums cannot cover, once for all readers of `store`."""
    if not store.manifest.checksums:
        raise InputError(
            f"{store.location} has no checksums, since an older release wrote it. "
            "Convert it again to get them, or omit check=True."
        )
    verify_manifest_checksum(store.location)
    # A remote store is verified once it has been downloaded.
    if store.format.crashes_on_corruption and not store.requires_download:
        files = read_file_checksums(store.location, store.manifest)
        actual = compute_file_checksums(store.location, {file.name: file.size_bytes for file in files})
        for file in files:
            if actual[file.name] != file.crc32c:
                raise DamagedError(f"{store.location}/{file.name} fails its checksum. Copy the store again.")


class _GuardedReader(DelegatingReader):
    def __init__(self, store: GuardedStore, open_reader: Callable[[], Reader]) -> None:
        self._store, self._manifest_signature = store, store.manifest_signature
        self._manifest_path = _get_manifest_path(store)
        self._checksums = store.sample_checksums
        self._checksummed_fields = list_checksummed_fields(store.schema, store.format)
        self._unpinned_read_count = store.location.unpinned_read_count
        if not self._manifest_path:
            _compare_manifest(store)
        self._check_not_replaced()
        with ExitStack() as stack:
            self._reader = stack.enter_context(open_reader())
            # Seeking to the end of an open file returns its size at a tenth of the cost of `stat`.
            paths = filter(os.path.exists, store.truncation_sensitive_paths)
            files = [stack.enter_context(io.FileIO(path)) for path in paths]
            self._monitored_files = [(file, file.seek(0, os.SEEK_END)) for file in files]
            self._stack = stack.pop_all()
        self.reuses_buffers = self._reader.reuses_buffers
        self.allocates_batches = self._reader.allocates_batches

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        batches = iter(self._run_guarded(self._reader.scan, parts, batch_size))
        while (batch := self._run_guarded(next, batches, None)) is not None:
            yield batch if self._checksums is None else self._verify_batch(batch, batch["id"])
        self._check_not_replaced()

    def take(self, indices: Indices) -> Batch:
        return self._verify_batch(self._run_guarded(self._reader.take, indices), indices)

    def close(self) -> None:
        self._stack.close()

    def _run_guarded[T](self, read: Callable[..., T], *arguments: object) -> T:
        """Call `read`. Check before, since a truncated mapping raises SIGBUS, and after, for a race."""
        if self._monitored_files:
            self._check_not_truncated()
        try:
            return read(*arguments)
        except DamagedError:
            if not self._manifest_path:
                _compare_manifest(self._store)
            raise
        finally:
            if not self._manifest_path or perf_counter() > self._next_poll_time:
                self._check_not_replaced()
            if self._monitored_files:
                self._check_not_truncated()

    def _verify_batch(self, batch: Batch, ids: Array) -> Batch:
        """Raise unless `batch` holds the samples `ids`. A sample's checksum covers its id too."""
        if self._checksums is not None:
            columns = [batch.columns[name] for name in self._checksummed_fields]
            actual, expected = (
                compute_mixed_checksums(columns, len(ids)),
                self._checksums.take(ids, mode="clip"),
            )
            # For a small batch, comparing bytes is several times faster than comparing arrays.
            if actual.tobytes() != expected.astype(np.uint32, copy=False).tobytes():
                _compare_manifest(self._store)
                raise DamagedError(
                    f"{self._store.location}: sample {ids[actual != expected][0]} fails its checksum. "
                    "`formatbench verify` names the files to copy again."
                )
        return batch

    def _check_not_truncated(self) -> None:
        for file, size_bytes in self._monitored_files:
            if file.seek(0, os.SEEK_END) < size_bytes:
                raise create_size_mismatch_error(str(file.name), size_bytes)

    def _check_not_replaced(self) -> None:
        """Raise if the manifest describes another store. Allow a move or deletion: open files stay valid."""
        if (signature := _get_file_signature(self._manifest_path)) and signature != self._manifest_signature:
            _compare_manifest(self._store)
            self._manifest_signature = signature
        # Without checksums, only the manifest shows which store a remote file of unknown version belongs to.
        read_count = self._store.location.unpinned_read_count
        if self._checksums is None and read_count != self._unpinned_read_count:
            _compare_manifest(self._store)
            self._unpinned_read_count = read_count
        self._next_poll_time = perf_counter() + _POLL_INTERVAL_SECONDS


def _compare_manifest(store: Store, copy: Location | None = None) -> None:
    """Raise if the manifest that is now at the location of `store`, or in its `copy`, is another store's."""
    manifest = read_manifest(copy or create_location(store.location.url))
    if _get_identity(manifest) != _get_identity(store.manifest):
        raise InputError(f"{store.location} was replaced by another store while it was open. Open it again.")


def _get_identity(manifest: Manifest) -> tuple[object, ...]:
    return manifest.format, manifest.options, manifest.fingerprint, manifest.schema.extras_fingerprint


def _get_manifest_path(store: Store) -> str | None:
    return f"{store.location.path}/{MANIFEST_NAME}" if store.location.path else None


def _get_file_signature(path: str | None) -> FileSignature | None:
    if path:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None
