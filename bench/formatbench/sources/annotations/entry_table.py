"""Columnar storage for entries, so that millions of them need little memory."""

from collections.abc import Callable, Iterable
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.files.disk_backed_list import DiskBackedList
from formatbench.sources.files.path_index import Strings
from formatbench.sources.import_log import ImportLog

_COLUMNS = {
    "images": object,
    "files": object,
    "attributes": object,
    "box_counts": np.int32,
    "_payload_indices": np.int32,
}
# The payload index of an entry that has no data beyond its row. Lower values index `_in_memory_entries`.
_NO_PAYLOAD = -1


class EntryAttributes(NamedTuple):
    """The attributes of `Entry` that many entries share. Equal instances are interned."""

    splits: tuple[str, ...] = ()
    inferred_splits: tuple[str, ...] | None = None
    labels: tuple[str, ...] = ()
    is_per_image: bool = False
    is_prediction: bool = False


_DEFAULT_ATTRIBUTES = EntryAttributes()
_get_payload = attrgetter("boxes", "classes", "is_normalized", "declared_size", "extras", "box_fields")


class EntryTable:
    """One row per entry. Among the rows of one image, the first takes precedence.

    An entry's payload, such as its boxes, is spooled to a temporary file unless `entries` is a list.
    """

    images: Array
    """Image paths. They are empty for the constructor's entries until their references are resolved."""
    files: Array
    """Each entry's annotation file, or an empty string."""
    attributes: Array
    box_counts: Array
    """The number of boxes in each entry."""
    _payload_indices: Array

    def __init__(self, entries: Iterable[Entry] = (), references: DiskBackedList[str] | None = None) -> None:
        """Store `entries`, appending each one's image reference to `references`."""
        self.loader: Callable[[Entry, ImportLog], None] | None = None
        """The `Entry.loader` for rows that `add_rows` added with an annotation file."""
        self.has_sizes = False
        self._interned_attributes: dict[EntryAttributes, EntryAttributes] = {}
        self._in_memory_entries = entries if isinstance(entries, list) else []
        self._payloads = DiskBackedList[tuple[Any, ...]]()

        def to_record(index: int, entry: Entry) -> tuple[str, str, EntryAttributes, int, int]:
            if references is not None:
                references.append(entry.image)
            return self._store_entry(entry, _NO_PAYLOAD - 1 - index if self._in_memory_entries else 0)

        table = np.fromiter(map(to_record, count(), entries), list(_COLUMNS.items()))
        for name in _COLUMNS:
            setattr(self, name, table[name].copy())

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: SupportsIndex) -> Entry:
        """Return the entry at `row`. A modified entry must be assigned back to persist."""
        if (payload_index := int(self._payload_indices[row])) >= 0:
            boxes, classes, is_normalized, size, extras, box_fields = self._payloads[payload_index]
            entry = Entry("", boxes=boxes, classes=classes, extras=extras, box_fields=box_fields)
            entry.is_normalized, entry.declared_size = is_normalized, size
        elif payload_index == _NO_PAYLOAD:
            entry = Entry("", loader=self.loader if self.files[row] else None)
        else:
            entry = self._in_memory_entries[_NO_PAYLOAD - 1 - payload_index]
        entry.image, entry.annotation_file = self.images[row], self.files[row]
        entry.splits, entry.inferred_splits, entry.labels, entry.is_per_image, entry.is_prediction = (
            self.attributes[row]
        )
        return entry

    def __setitem__(self, row: SupportsIndex, entry: Entry) -> None:
        record = self._store_entry(entry, self._payload_indices[row])
        _, _, self.attributes[row], self.box_counts[row], self._payload_indices[row] = record

    def add_rows(
        self, images: Strings, files: Strings | str = "", attributes: EntryAttributes = _DEFAULT_ATTRIBUTES
    ) -> None:
        """Add rows for images that have no annotation file, or whose files have not been read yet."""
        old_count, values = len(self), (images, files, np.fromiter([attributes], object), 0, _NO_PAYLOAD)
        for name, value in zip(_COLUMNS, values, strict=True) if len(images) else ():
            column: Array = np.empty(old_count + len(images), _COLUMNS[name])
            column[:old_count] = getattr(self, name)
            column[old_count:] = np.array(value, _COLUMNS[name])
            setattr(self, name, column)

    def select_rows(self, rows: Array) -> None:
        """Keep only `rows`, a boolean mask or an array of indices, in that order."""
        for name in _COLUMNS:
            setattr(self, name, getattr(self, name)[rows])

    def sort_by_image(self) -> Indices:
        """Sort the rows by image, and return the offset of each image's rows, followed by the row count."""
        self.select_rows(np.argsort(self.images, kind="stable"))
        starts = np.ones(len(self) + 1, bool)
        starts[1:-1] = self.images[1:] != self.images[:-1]
        return np.flatnonzero(starts)

    def _store_entry(self, entry: Entry, payload_index: int) -> tuple[str, str, EntryAttributes, int, int]:
        self.has_sizes |= bool(entry.declared_size)
        if payload_index >= _NO_PAYLOAD:
            payload_index = self._payloads.append(_get_payload(entry))
        attributes = EntryAttributes(
            entry.splits, entry.inferred_splits, tuple(entry.labels), entry.is_per_image, entry.is_prediction
        )
        attributes = self._interned_attributes.setdefault(attributes, attributes)
        return "", entry.annotation_file, attributes, len(entry.boxes), payload_index
