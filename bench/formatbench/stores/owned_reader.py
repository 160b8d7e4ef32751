"""A reader whose batches the caller owns. Images are copied only if their memory is borrowed."""

from collections.abc import Iterator, Sequence

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, build_column, get_column_arrays
from formatbench.stores.buffer_ownership import get_buffer_owner
from formatbench.stores.store import DelegatingReader, Store


class OwnedBatchReader(DelegatingReader):
    """Wraps the reader of `store`, so that a batch stays valid after the next read.

    Every column but `image` is copied, since most readers return views of their own arrays. If `writable`,
    images can be modified in place too.
    """

    def __init__(self, store: Store, writable: bool) -> None:
        self._reader = store.open()
        self._writable = writable
        self._never_reuses_buffers = not self._reader.reuses_buffers
        self._allocates_all_arrays = self._never_reuses_buffers and self._reader.allocates_batches

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        return map(self._to_owned_batch, self._reader.scan(parts, batch_size))

    def take(self, indices: Indices) -> Batch:
        return self._to_owned_batch(self._reader.take(indices))

    def _to_owned_batch(self, batch: Batch) -> Batch:
        image = batch.columns["image"]
        values, *offset_arrays = (image,) if isinstance(image, np.ndarray) else get_column_arrays(image)
        if self._allocates_all_arrays and values.flags.writeable:
            return batch
        values = values if self._is_owned(values) else values.copy()
        image = build_column(values, *[offsets.copy() for offsets in offset_arrays])
        columns = batch.columns.items()
        return Batch({name: image if name == "image" else column.copy() for name, column in columns})

    def _is_owned(self, values: Array) -> bool:
        if self._writable and not values.flags.writeable:
            return False
        owner = get_buffer_owner(values)
        if isinstance(owner, np.ndarray):
            return self._never_reuses_buffers and owner.flags.owndata
        return type(owner) is bytes or (self._never_reuses_buffers and type(owner) is bytearray)
