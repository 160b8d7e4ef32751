"""A store as a source. A full read is verified against the store's fingerprint."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.loading.batch_reading import take_batches
from formatbench.sources import subset
from formatbench.sources.dataset import Dataset, DatasetInfo
from formatbench.sources.options import SourceOptions
from formatbench.storage.location import Location
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.store import Store, compute_stream_batch_size


class StoreDataset(Dataset):
    def __init__(self, location: Path | Location, options: SourceOptions) -> None:
        store = Store.load(location)
        # Verify checksums, or corruption would be copied into a new store under new checksums.
        self._store = GuardedStore.from_store(store)
        manifest, schema = self._store.manifest, self._store.schema
        self.info = DatasetInfo(
            manifest.dataset,
            "store",
            schema.form,
            schema.samples,
            label_names=schema.label_names,
            class_names=schema.class_names,
            tensor=schema.tensor,
            apply_exif=schema.apply_exif,
            pixel_ranges=schema.pixel_ranges,
            lossy=manifest.lossy,
            content_id=repr(manifest),
            notes=[
                f"Left out when it was converted: {entry.reason}: {entry.count:,}."
                for entry in manifest.skipped
            ],
            warnings=replace(options, split=None).warn_unused_flags("store"),
            extras=schema.extras,
        )
        if (indices := schema.get_split_indices(options.split, location)) is None:
            indices = np.arange(schema.samples)
        self._indices = subset.select_subset(indices, options, self._list_sizes, self.info)
        counts = {name: int(np.isin(members, self._indices).sum()) for name, members in schema.splits.items()}
        self.info.splits = {name: count for name, count in counts.items() if count}

    def iter_batches(self) -> Iterator[Batch]:
        store, sample_count = self._store, 0
        is_full_read = len(self._indices) == store.schema.samples
        is_exact = is_full_read and not any(map(store.format.tolerance, store.schema.fields))
        builder = SchemaBuilder(store.schema.form, store.schema.extras)
        batches = self._read_batches(self._indices)
        for batch in builder.observe_batches(batches) if is_exact else batches:
            # A reader's memory may be reused for its next batch.
            columns = {name: column.copy() for name, column in batch.columns.items()}
            ids = np.arange(sample_count, sample_count + len(batch), dtype=np.int64)
            yield Batch(columns).replace(id=ids)
            sample_count += len(batch)
        if is_exact:
            store.check_fingerprint(builder)

    def _read_batches(self, indices: Indices) -> Iterator[Batch]:
        store, schema = self._store, self._store.schema
        if len(indices) == schema.samples:
            yield from store.iter_batches()
        elif store.format.abilities.random_access:
            with store.open() as reader:
                batch_size = compute_stream_batch_size(schema.payload_bytes, schema.samples)
                yield from take_batches(reader, indices, batch_size)
        else:
            is_selected = np.zeros(schema.samples, bool)
            is_selected[indices] = True
            for batch in store.iter_batches():
                if len(rows := np.flatnonzero(is_selected[batch["id"]])):
                    yield batch.take(rows)

    def _list_sizes(self, indices: Indices) -> list[tuple[int, int, int, int]]:
        schema = self._store.schema
        frames = max(1, schema["image"].items // schema.samples)
        sizes = (size for batch in self._read_batches(indices) for size in batch["size"].tolist())
        return [(frames, height, width, channels) for height, width, channels in sizes]
