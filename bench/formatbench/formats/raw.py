"""Packed binary in native types: a file for each field, laid out as `column_files` describes."""

from collections.abc import Iterable
from dataclasses import dataclass

from formatbench.core.batch import Batch
from formatbench.core.schema import Schema
from formatbench.formats.base import Abilities, Format, Reader
from formatbench.formats.common.column_files import ColumnFiles, ColumnWriter, compute_columns_breakdown
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.storage.location import Location, RowAccess


@dataclass(frozen=True, kw_only=True)
class Raw(Format):
    """Packed binary in native types, a file for each field."""

    reader: RowAccess = "auto"
    """How scattered images are fetched. `auto` maps small ones if they are cached."""

    @property
    def abilities(self) -> Abilities:
        return Abilities(remote=self.reader != "mmap")

    def code_path(self) -> str:
        return self.reader

    def itemise(self, store: Inventory) -> Ledger:
        return compute_columns_breakdown(store, store.schema.fields)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        with ColumnWriter(location, schema.fields) as writer:
            for batch in batches:
                writer.append(batch.columns)

    def open(self, location: Location, schema: Schema) -> Reader:
        return ColumnFiles(location, schema, schema.fields).open_reader(self.reader)
