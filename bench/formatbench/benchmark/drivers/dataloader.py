"""Drivers that load the conventional way: a plain dataset in worker processes.

| Driver       | Reads                                            | Decodes and fits with              |
|--------------|--------------------------------------------------|------------------------------------|
| `dataloader` | a store, through `formatbench.open`              | `open` if it can, and else Pillow  |
| `stock`      | a store, through the library's reader            | Pillow                             |
| `baseline`   | the user's data, unconverted                     | Pillow                             |
"""

import importlib
import importlib.util
import pickle
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec import structs

from formatbench.benchmark.drivers.consumer import Batches, ConsumerDriver
from formatbench.benchmark.drivers.pillow import PillowPipeline
from formatbench.benchmark.drivers.read_order import create_sampler
from formatbench.benchmark.drivers.workers import ForkedWorkers, TorchWorkers, UnstackedBatch, Workers
from formatbench.benchmark.jobs import ReadJob
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.collation.python_values import collate_field, get_field_values
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices
from formatbench.errors import UnsupportedError
from formatbench.images.annotations import drop_invalid_boxes
from formatbench.images.normalization import normalize, resolve_loader_settings
from formatbench.loading.sampler import Sampler
from formatbench.loading.samples import Samples
from formatbench.results.schema import LoaderSettings
from formatbench.sources.baseline import Baseline
from formatbench.storage.local.page_cache import PageCache
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.store import Store


def _has_torch() -> bool:
    """Return whether PyTorch is installed. Import it now, before anything is timed."""
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch"))


class _PlainDatasetDriver(ConsumerDriver):
    """Uses PyTorch's workers if it is installed."""

    pipeline_class = PillowPipeline

    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        self._has_torch = _has_torch()
        self._workers: Workers | None = None

    @cached_property
    def _pillow_pipeline(self) -> PillowPipeline:
        return self.pipeline_class(self._store.schema, self._loader_settings, self._transform, self._seed)

    @abstractmethod
    def iter_worker_batches(self, epoch: int, worker: int) -> Iterator[UnstackedBatch]:
        """Yield the batches of `worker`. Runs in that worker's process."""

    def iter_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        if self._workers is None:
            workers_class = TorchWorkers if self._has_torch else ForkedWorkers
            self._workers = workers_class(self.iter_worker_batches, self._settings.workers)
        yield from self._workers.iter_batches(epoch, cycle_count)

    def release_resources(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def _plan_shuffled_batches(self, epoch: int) -> list[Indices]:
        sample_count, batch_size = self._sample_count, self._settings.batch_size
        sampler = Sampler(sample_count=sample_count, batch_size=batch_size, shuffle=True, seed=self._seed)
        return list(sampler.iter_batch_indices(epoch))


class DataLoaderDriver(_PlainDatasetDriver):
    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        tensor, form = store.schema.tensor, store.schema.form
        size = (tensor.width, tensor.height) if tensor else None
        is_default = self._loader_settings == LoaderSettings(size=size)
        if form == "tensor" and not is_default:
            raise UnsupportedError("it holds finished tensors, which only --through loader can fit again")
        self._delivers_tensors = form == "tensor" or (is_default and job.settings.driver == "dataloader")
        # `Loader` gives pixel / 255, where `open` applies the store's statistics.
        self._tensor = tensor and resolve_loader_settings(store.schema)
        if form != "tensor":
            schema = structs.replace(store.schema, tensor=self._tensor)
            store = replace(store, manifest=structs.replace(store.manifest, schema=schema))
        # `formatbench.open` verifies checksums, and a library's own reader does not.
        store = GuardedStore.from_store(store) if job.settings.driver == "dataloader" else store
        self._dataset = Samples(store, "tensor" if self._delivers_tensors else form)

    def plan_batch_ids(self, epoch: int) -> Sequence[Indices] | None:
        """A stream's order is unknown here, since a library that is used before a fork may hang after it."""
        if self._settings.access == "shuffled":
            return self._plan_shuffled_batches(epoch)
        if not self._store.format.abilities.random_access:
            return None
        sampler = create_sampler(self._settings, self._sample_count, self._seed, self._settings.workers)
        return sampler.interleave_ranks(epoch)

    def iter_worker_batches(self, epoch: int, worker: int) -> Iterator[UnstackedBatch]:
        schema, settings = self._store.schema, self._settings
        if settings.access == "shuffled":
            batch_indices = self._plan_shuffled_batches(epoch)[worker :: settings.workers]
            batches: Iterator[Batch] = (self._dataset[ids.tolist()] for ids in batch_indices)
        else:
            batches = self._dataset.batches(
                settings.batch_size,
                shuffle=settings.access == "buffered",
                buffer=settings.buffer_samples,
                seed=self._seed,
                epoch=epoch,
                shard=worker,
                shards=settings.workers,
            )
        for batch in batches:
            if self._delivers_tensors:
                valid_batch = drop_invalid_boxes(batch, schema)
                values = {field.key: collate_field(valid_batch, field) for field in schema.annotations}
                images = batch["image"]
                if schema.form == "tensor" and schema.tensor != self._tensor:
                    images = normalize(images, self._tensor, stored=schema.tensor)
                yield list(images.transpose(0, 3, 1, 2)), values
            else:
                yield self._pillow_pipeline(
                    get_field_values(batch, schema["image"], schema.form), batch, epoch
                )


class StockDriver(DataLoaderDriver):
    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        format = store.format.with_stock_reader().resolve(store.schema)
        super().__init__(replace(store, format=format), job, barrier, stored_bytes)


class BaselineDriver(_PlainDatasetDriver):
    """Its store is the prepared source, from which it takes the annotations."""

    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        assert job.baseline_path is not None
        self._baseline: Baseline = pickle.loads(Path(job.baseline_path).read_bytes())
        names = [field.name for field in store.schema.annotations]
        batches = [Batch({name: batch[name].copy() for name in names}) for batch in store.iter_batches()]
        self._annotations = Batch.join(batches)

    def create_page_cache(self) -> PageCache | None:
        directory = self._baseline.directory
        return PageCache(directory, self._baseline.files) if directory else None

    def plan_batch_ids(self, epoch: int) -> Sequence[Indices] | None:
        return self._plan_shuffled_batches(epoch) if self._baseline.random_access else None

    def iter_worker_batches(self, epoch: int, worker: int) -> Iterator[UnstackedBatch]:
        for images, annotations in self._iter_source_batches(epoch, worker, self._settings.workers):
            yield self._pillow_pipeline(images, annotations, epoch)

    def _iter_source_batches(
        self, epoch: int, worker: int, worker_count: int
    ) -> Iterator[tuple[Iterable[bytes | Array], Batch]]:
        """Yield the unconverted images and the annotations of each batch of `worker`."""
        if self._baseline.random_access:
            for ids in self._plan_shuffled_batches(epoch)[worker::worker_count]:
                yield self._baseline.read_images(ids), self._annotations.take(ids)
            return
        stream = self._baseline.stream_images(worker, worker_count, self._seed + epoch)
        while pairs := list(islice(stream, self._settings.batch_size)):
            indices, images = zip(*pairs, strict=True)
            yield images, self._annotations.take(np.array(indices))
