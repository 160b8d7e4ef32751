"""Verify a store without a copy of its samples, using a checksum of each field of each sample."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.checksums import compute_row_checksums, mix_checksums
from formatbench.core.columns import Array
from formatbench.core.schema import Field, Schema
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.base import Format
from formatbench.formats.common.column_files import ColumnWriter
from formatbench.formats.raw import Raw
from formatbench.storage.local.location import LocalLocation
from formatbench.stores.checksums import list_checksummed_fields
from formatbench.stores.store import Store, compute_stream_batch_size
from formatbench.stores.verify import verify_store

# The shuffled read covers a window of this many batches at a time: some tens of megabytes.
_WINDOW_BATCHES = 16


class ChecksumWriter(ColumnWriter):
    """Writes checksums as a `raw` store. A field that `format` may round is written as values instead."""

    def __init__(self, directory: Path, format: Format) -> None:
        super().__init__(LocalLocation(directory))
        self._format = format
        self._rounded_fields: list[str] | None = None

    def add(self, batch: Batch, builder: SchemaBuilder) -> None:
        if self._rounded_fields is None:
            self._rounded_fields = _list_rounded_fields(builder.build_schema(), self._format)
        self.append(_compute_field_checksums(batch, self._rounded_fields).columns)


def verify_by_checksums(store: Store, directory: Path, progress: Callable[[int], None]) -> None:
    """Verify `store` against the checksums in `directory`. `progress` receives each batch's sample count."""
    batch_size = compute_stream_batch_size(store.schema.payload_bytes, store.schema.samples)
    rounded_fields = _list_rounded_fields(store.schema, store.format)
    source = _load_checksum_store(store, directory)
    view = partial(_compute_field_checksums, rounded_fields=rounded_fields)
    window = batch_size * _WINDOW_BATCHES
    verify_store(store, source, batch_size, lambda: progress(batch_size), view=view, window_samples=window)


def iter_sample_checksums(store: Store, directory: Path) -> Iterator[Array]:
    """Yield the per-sample checksums of `store`, combined from the per-field checksums in `directory`."""
    names = list_checksummed_fields(store.schema, store.format)
    for batch in _load_checksum_store(store, directory).iter_batches():
        yield mix_checksums((batch[name] for name in names), len(batch))


def _load_checksum_store(store: Store, directory: Path) -> Store:
    """Return the `raw` store that `ChecksumWriter` wrote to `directory` for `store`."""
    schema, rounded_fields = store.schema, _list_rounded_fields(store.schema, store.format)
    fields = tuple(
        field if field.name in rounded_fields else Field(field.name, "fixed", "uint32", (), schema.samples, 1)
        for field in schema.fields
    )
    manifest = replace(store.manifest, schema=replace(schema, fields=fields))
    return Store(LocalLocation(directory), manifest, Raw())


def _list_rounded_fields(schema: Schema, format: Format) -> list[str]:
    return [field.name for field in schema.fields if format.tolerance(field)]


def _compute_field_checksums(batch: Batch, rounded_fields: Collection[str]) -> Batch:
    checksums = {name: compute_row_checksums(batch[name]) for name in batch.columns.keys() - rounded_fields}
    return Batch(batch.columns | checksums)
