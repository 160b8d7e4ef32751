"""`formatbench.open`: a store for training code, read with the same reader that the benchmark measures."""

import operator
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, SupportsIndex, overload

import numpy as np

from formatbench.collation.python_values import iter_sample_dicts
from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.core.schema import Form, Schema
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import Format, Reader
from formatbench.images.normalization import check_training_statistics
from formatbench.images.pipeline import ImagePipeline
from formatbench.loading.sampler import NO_RANDOM_ACCESS_MESSAGE, Sampler
from formatbench.storage.urls import is_url
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.owned_reader import OwnedBatchReader
from formatbench.stores.store import Store, compute_stream_batch_size

Deliver = Literal["stored", "pixels", "tensor"]


def open(
    folder: str | os.PathLike[str],
    deliver: Deliver = "stored",
    format: Format | str | None = None,
    *,
    split: str | None = None,
    check: bool | None = None,
) -> Samples:
    """Open the store in the directory or at the URL `folder`.

    `deliver` converts the images to `pixels` or to a normalized `tensor`. `format` is needed only for a store
    that a `file.py:Class` format wrote. `split` selects one split, whose samples keep their ids. A sample
    that fails its checksum raises `DamagedError`. `check=True` also refuses a store that has no checksums,
    and `check=False` ignores them.
    """
    if deliver not in ("stored", "pixels", "tensor"):
        raise InputError(f"deliver is {deliver!r}. Choose from: stored, pixels, tensor.")
    store = Store.load(folder if is_url(folder) else os.path.abspath(os.path.expanduser(folder)), format)
    form = store.schema.form if deliver == "stored" else deliver
    if form == "tensor":
        check_training_statistics(store.schema.tensor)
    return Samples(GuardedStore.from_store(store, check), form, split)


class Samples:
    """The samples of a store. It can be pickled or forked: each process opens its own files on first use.

    The caller owns every returned array, and may modify all but the bytes of encoded images.
    """

    def __init__(self, store: Store, form: Form, split: str | None = None) -> None:
        self._store = store
        self._split = split
        self._sampler = Sampler.from_store(store, split)
        self._field_keys = {field.name: field.key for field in store.schema.fields if field.name != field.key}
        self._form = form
        self._pipeline = ImagePipeline.from_form(store.schema, form)
        # Keyed by pid. A forked child never closes its parent's reader, since that could flush or unlock.
        self._readers: dict[int, Reader] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[type[Samples], tuple[Store, Form, str | None]]:
        return Samples, (self._store, self._form, self._split)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples in {self._store.manifest.format} at {self._store.location}>"

    @property
    def schema(self) -> Schema:
        """The store's schema, with `label_names`, `class_names` and the `tensor` statistics."""
        return self._store.schema

    def __len__(self) -> int:
        return self._sampler.selected_count

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Batch: ...
    def __getitem__(self, index: Any) -> dict[str, Any] | Batch:
        """Return one sample as a dict, or a batch if `index` is a slice or a list of indices."""
        if isinstance(index, slice):
            return self._rename_columns(self._take_samples(np.arange(*index.indices(len(self)))))
        if np.ndim(index):
            return self._rename_columns(self._take_samples(np.asarray(index)))
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the samples at `indices` as dicts, from one read. PyTorch's DataLoader calls this."""
        return list(iter_sample_dicts(self._take_samples(np.asarray(indices)), self.schema, self._form))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batch_size = min(32, compute_stream_batch_size(self.schema.payload_bytes, self.schema.samples))
        for batch in self._read_epoch(0, batch_size=batch_size):
            yield from iter_sample_dicts(batch, self.schema, self._form)

    def batches(
        self,
        batch_size: int = 32,
        *,
        shuffle: bool = False,
        buffer: int | None = None,
        seed: int = 0,
        epoch: int = 0,
        shard: int = 0,
        shards: int = 1,
    ) -> Iterator[Batch]:
        """Iterate over one epoch, or one of its `shards`. The order depends only on `seed` and `epoch`.

        With `buffer`, `shuffle` streams shuffled shards through a buffer of that many samples, and so needs
        no random access. To shuffle a store of several splits, `open` must have been given `split`.
        """
        if buffer is not None and not (shuffle and buffer > 0):
            raise InputError(f"batches needs shuffle=True and buffer >= 1, not {shuffle=}, {buffer=}.")
        if batch_size < 1 or not 0 <= shard < shards or min(seed, epoch) < 0:
            raise InputError(
                "batches needs batch_size >= 1, 0 <= shard < shards, seed >= 0 and epoch >= 0, not "
                f"{batch_size=}, {shard=}, {shards=}, {seed=}, {epoch=}."
            )
        if shuffle and self._split is None:
            self.schema.require_single_split("To shuffle batches, formatbench.open", self._store.location)
        if shuffle and not buffer:
            self._require_random_access()
        batches = self._read_epoch(
            epoch,
            batch_size=batch_size,
            shuffle=shuffle,
            buffer=buffer,
            seed=seed,
            rank=shard,
            world_size=shards,
        )
        return (self._rename_columns(batch) for batch in batches) if self._field_keys else batches

    def close(self) -> None:
        """Close this process's files. They are reopened on the next read."""
        with self._get_lock():
            if reader := self._readers.pop(os.getpid(), None):
                reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _open_reader(self) -> Reader:
        return OwnedBatchReader(self._store, writable=self._form == self.schema.form != "encoded")

    def _read_epoch(self, epoch: int, **settings: Any) -> Iterator[Batch]:
        """Read `epoch` with a reader of its own. `settings` are fields of `Sampler`."""
        with self._open_reader() as reader:
            yield from map(self._pipeline, replace(self._sampler, **settings).read_batches(reader, epoch))

    def _rename_columns(self, batch: Batch) -> Batch:
        """Return `batch` with each column under its original field name."""
        if not self._field_keys:
            return batch
        return Batch({self._field_keys.get(name, name): column for name, column in batch.columns.items()})

    def _get_lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _require_random_access(self) -> None:
        if not self._store.format.abilities.random_access:
            raise UnsupportedError(f"{self._store.location}: {NO_RANDOM_ACCESS_MESSAGE}.")

    def _take_samples(self, indices: Array) -> Batch:
        self._require_random_access()
        if not indices.size:
            return self._take_samples(np.zeros(1, np.int64)).slice(0, 0)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise TypeError(
                f"Indices must be a flat list of integers, not {indices.dtype}{list(indices.shape)}."
            )
        for invalid_index in indices[(indices >= len(self)) | (indices < -len(self))][:1]:
            raise IndexError(f"There is no sample {invalid_index}: the store has {len(self):,}.")
        indices = self._sampler.to_store_indices(indices.astype(np.int64) % len(self))
        with self._get_lock():
            if (pid := os.getpid()) not in self._readers:
                self._readers[pid] = self._open_reader()
            batch = self._readers[pid].take(indices)
        return self._pipeline(batch)
