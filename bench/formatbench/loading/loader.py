"""The `Loader` class: its arguments, its epochs and its saved state."""

import operator
import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, Never, Self

from formatbench.core.choices import DEFAULT_RATIO, DEFAULT_SCALE, Interpolation
from formatbench.core.columns import Indices
from formatbench.core.field_roles import DEFAULT_IGNORE_INDEX
from formatbench.core.schema import CORE_FIELDS, Schema
from formatbench.core.splits import ALL_SPLITS
from formatbench.errors import InputError
from formatbench.formats.base import Format
from formatbench.images.fit import Fit, Geometry
from formatbench.images.normalization import resolve_loader_settings
from formatbench.images.pipeline import ORIGINAL_SIZE
from formatbench.loading.delivery import BatchDelivery
from formatbench.loading.distributed import (
    LoopState,
    announce_loop,
    get_default_rank,
    is_accelerate_active,
    require_all_ranks,
)
from formatbench.loading.inputs import BatchPreprocessor
from formatbench.loading.library_transforms import get_library
from formatbench.loading.sampler import Sampler
from formatbench.loading.samples import Samples
from formatbench.loading.shuffle_buffer import DEFAULT_INTERLEAVED_SCANS, compute_default_buffer_samples
from formatbench.loading.user_transform import Transform
from formatbench.loading.workers import WorkerPool
from formatbench.process.limits import count_usable_cores
from formatbench.storage.buffer_pool import BufferPool
from formatbench.storage.urls import is_url
from formatbench.stores.modification_guard import GuardedStore
from formatbench.stores.store import Store

# Beyond this, threads mostly wait for the GIL.
_MAX_DEFAULT_WORKERS = 8
_DATALOADER_KEYWORDS = {
    "num_workers": "Write workers={!r} instead, or omit it to use the available cores.",
    "prefetch_factor": "Write prefetch={!r} instead.",
    "pin_memory": "Write device='cuda' instead, which pins each batch and copies it to the GPU.",
    "persistent_workers": "Omit it: workers always live across epochs.",
    "sampler": "Write shuffle=True instead: each rank gets its own samples without a sampler.",
    "collate_fn": "Write as_tuple=True for (images, labels), or transform= to change each sample.",
    "generator": "Write seed= with an integer instead.",
}


class Loader:
    """Batches of model input from a store, as dicts of NumPy arrays. docs/loading.md has the details.

    Each `for` loop over it is one epoch. The batches depend on `seed` and the epoch, never on the workers.

    - `store` is a directory, a URL, or what `convert`, `write` or `open` returned.
    - `size` is width, height. `fit` says how an image is resized to it, and `flip` mirrors half of them.
      `scale` and `ratio` are torchvision's, for `random-resized-crop`. `crop_pct` is timm's, for
      `center-crop`. `interpolation` is the resize filter. With `fit=None`, `transform` gets the whole image.
    - `dtype="float32"` gives `(pixel / 255 - mean) / std`, by default pixel / 255. `mean="store"` with
      `std="store"` selects the statistics of the store's training split.
    - `buffer` streams shuffled shards through a buffer of that many samples, instead of reading by index.
    - `split` is required if the store has several splits. `"all"` merges them.
    - `fields` names the extra fields to deliver. `transform` takes and returns one resized sample's dict,
      or is a torchvision, timm or Albumentations pipeline. Floats that it returns are not normalized.
    - `workers` are threads or, with a `transform`, processes, unless `processes` says otherwise. Each
      prefetches up to `prefetch` batches.
    - `scaled_decode` decodes large JPEG images at 1/2, 1/4 or 1/8 of their size. It is faster, and lossy.
    - `rank` and `world_size` default to torch's. Every rank gets the same number of batches.
    - `check` verifies each sample's CRC-32C on read, and raises `DamagedError` on a mismatch.
    - `as_tuple=True` yields `(images, labels)` in place of a dict. A list of keys yields their values.
    - `device` delivers tensors on that device. It needs `formatbench.torch.Loader`.
    - `format` is needed only for a store that a `file.py:Class` format wrote.
    """

    _local_copy: tuple[Store, ExitStack] | None
    # If true, a loop prefetches nothing for the next one and closes its files, so that it can be timed alone.
    _isolates_loops = False
    # Lightning reads this attribute of anything that has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        store: str | os.PathLike[str] | Samples | Store,
        batch_size: int = 32,
        *,
        size: int | Sequence[int] | None = None,
        fit: Fit | None = "stretch",
        scale: tuple[float, float] = DEFAULT_SCALE,
        ratio: tuple[float, float] = DEFAULT_RATIO,
        crop_pct: float | None = None,
        interpolation: Interpolation = "bilinear",
        flip: bool = False,
        shuffle: bool = False,
        buffer: int | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        dtype: Literal["float32", "uint8"] = "float32",
        mean: float | Sequence[float] | Literal["store"] | None = None,
        std: float | Sequence[float] | Literal["store"] | None = None,
        split: str | None = None,
        fields: Sequence[str] | None = None,
        transform: Transform | None = None,
        scaled_decode: bool = False,
        workers: int | None = None,
        processes: bool | None = None,
        prefetch: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        format: Format | str | None = None,
        check: bool | None = None,
        as_tuple: bool | Sequence[str] = False,
        device: Any = None,
        **unsupported: Never,
    ) -> None:
        _reject_keywords(unsupported)
        if isinstance(store, Samples):
            split = store._split if split is None else split
            store = store._store
        elif not isinstance(store, Store):
            store = Store.load(store if is_url(store) else os.path.abspath(os.path.expanduser(store)), format)
        self._store, self._split, schema = GuardedStore.from_store(store, check), split, store.schema
        if fit is None and (transform is None or size is not None):
            raise InputError("fit=None leaves resizing to transform. Give a transform, and no size.")
        if fit == "stretch" and size is None and get_library(transform):
            fit = None
        # NumPy and PyTorch dtypes are accepted too.
        dtype_name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
        if dtype_name not in ("float32", "uint8"):
            raise InputError(f"dtype is {dtype!r}. Choose from: float32, uint8.")
        if dtype_name == "uint8" and (mean is not None or std is not None):
            raise InputError("mean and std have no effect with dtype='uint8'. Drop them, or use float32.")
        if transform is not None and not callable(transform):
            raise InputError(f"transform must be a function from a sample to a sample, not {transform!r}.")
        if buffer is not None and not shuffle:
            raise InputError("buffer is the size of a shuffle buffer, so it needs shuffle=True.")
        interleaved_scans = 1
        if shuffle and buffer is None and not store.format.abilities.random_access:
            buffer, interleaved_scans = compute_default_buffer_samples(schema), DEFAULT_INTERLEAVED_SCANS
        self._has_explicit_seed = seed is not None
        self._seed = None if seed is None else _validate_integer("seed", seed, 0)
        self._default_seeds = self._get_default_seeds()
        if split is None:
            schema.require_single_split("Loader", store.location)
        self._requested_rank = rank, world_size
        rank, world_size = _resolve_rank(rank, world_size)
        self._initial_sampler = Sampler.from_store(
            store,
            split,
            batch_size=_validate_integer("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            buffer=None if buffer is None else _validate_integer("buffer", buffer, 1),
            interleaved_scans=interleaved_scans,
            drop_last=bool(drop_last),
            rank=rank,
            world_size=world_size,
            equal_batch_counts=True,
        )
        workers = _get_default_worker_count() if workers is None else workers
        self._worker_count = _validate_integer("workers", workers, 0)
        self._prefetch = _validate_integer("prefetch", prefetch, 1)
        tensor = resolve_loader_settings(schema, _parse_size(size), mean, std)
        geometry = Geometry((tensor.height, tensor.width), fit, bool(flip), self._sampler.seed)
        geometry = replace(geometry, scale=scale, ratio=ratio, crop_pct=crop_pct, interpolation=interpolation)
        self._preprocessor = BatchPreprocessor(
            schema,
            tensor,
            geometry.validate(),
            dtype_name,
            self._sampler.seed,
            bool(scaled_decode),
            _validate_field_keys(store, fields),
            transform,
            # The training loop still holds its previous batch while it receives the next.
            BufferPool(self._worker_count * self._prefetch + 2),
            allows_floats=dtype_name == "float32" and mean is None and std is None,
            tuple_keys=_parse_tuple_keys(as_tuple) or (),
        )
        self._uses_processes = transform is not None if processes is None else bool(processes)
        self._delivery = self._create_delivery(_parse_tuple_keys(as_tuple), device)
        self._epoch = self._completed_batches = 0
        self._finished_epoch: int | None = None
        self._has_started = False
        self._reset_resources()

    def __repr__(self) -> str:
        store = self._store
        return f"<Loader of {len(self):,} batches from {store.manifest.format} at {store.location}>"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the position, but not the workers or the local copy of a remote store."""
        return vars(self) | dict.fromkeys(("_active_iterators", "_idle_pools", "_local_copy"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_resources()

    def __len__(self) -> int:
        """Return the number of batches in an epoch, which is the same on every rank."""
        return self._sampler.batch_count

    @property
    def schema(self) -> Schema:
        """The store's schema, with `label_names` and `class_names`."""
        return self._store.schema

    @property
    def mean(self) -> tuple[float, ...]:
        """The per-channel mean, on a scale of 0 to 1. Pass it and `std` to the loader of another store."""
        return tuple(value / 255 for value in self._preprocessor.tensor.mean)

    @property
    def std(self) -> tuple[float, ...]:
        return tuple(value / 255 for value in self._preprocessor.tensor.std)

    @property
    def ignore_index(self) -> int:
        """The mask value of padding and of missing masks, which no class in the store has."""
        values = (spec.ignore_index for spec in self.schema.extras.values() if spec.role == "mask")
        return next(filter(None, values), DEFAULT_IGNORE_INDEX)

    @property
    def epoch(self) -> int:
        """The epoch that is running or was interrupted. After a loop has completed, the next epoch."""
        return self._epoch

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning, and scripts for `DistributedSampler`, call `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next loop. A position that was loaded for the same `epoch` is kept."""
        if self._has_started or epoch != self._epoch:
            self._epoch = _validate_integer("epoch", epoch, 0)
            self._completed_batches = len(self) if epoch == self._finished_epoch else 0
            self._has_started = False

    def __iter__(self) -> Generator[Any]:
        """Start the next epoch. Its workers stay for the following one, unless the loop is left early."""
        batches = self._iter_next_epoch()
        self._active_iterators.add(batches)
        return batches

    def batch_ids(self) -> list[Indices]:
        """Return the ids in each of this rank's batches of the current `epoch`. No image is read."""
        if self._sampler.random_access:
            return list(self._sampler.iter_batch_indices(self._epoch))
        with self._get_readable_store().open() as reader:
            return list(self._sampler.iter_batch_indices(self._epoch, reader.parts))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last yielded batch, as built-in types. It is equal on all ranks."""
        return {"epoch": self._epoch, "batches": self._completed_batches, **self._get_order_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the next loop from the position in `state`. The number of workers may have changed."""
        settings = self._get_order_settings()
        if not self._has_explicit_seed:
            settings["seed"] = state.get("seed")
        for key, expected in settings.items():
            if key not in state:
                raise InputError(f"This is not the state of a Loader: it has no '{key}'.")
            if state[key] != expected:
                raise InputError(
                    f"The state was saved with {key}={state[key]!r}, but this Loader has {key}={expected!r}. "
                    "Use the same value, or call set_epoch() to start a new epoch."
                )
        epoch = _validate_integer("The state's 'epoch'", state.get("epoch"), 0)
        completed_batches = _validate_integer("The state's 'batches'", state.get("batches"), 0)
        if completed_batches > len(self):
            raise InputError(
                f"The state counts {completed_batches:,} batches, but an epoch has {len(self):,}."
            )
        self._seed = _validate_integer("The state's 'seed'", state["seed"], 0)
        # After an epoch's last batch the next loop is the next epoch, unless `set_epoch` asks for this one.
        self._finished_epoch = epoch if 0 < completed_batches == len(self) else None
        position = (epoch, completed_batches) if self._finished_epoch is None else (epoch + 1, 0)
        (self._epoch, self._completed_batches), self._has_started = position, False

    def close(self) -> None:
        """Stop the workers, and delete the local copy of a remote store. A later loop starts new workers."""
        for batches in list(self._active_iterators):
            batches.close()
        _close_pools(self._idle_pools)
        if self._local_copy:
            self._local_copy[1].close()
            self._local_copy = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _sampler(self) -> Sampler:
        """The sampler of the current rank.

        Some launchers start their processes after the loader is created.
        """
        rank, world_size = _resolve_rank(*self._requested_rank)
        return replace(
            self._initial_sampler,
            rank=rank,
            world_size=world_size,
            seed=self._default_seeds[world_size > 1] if self._seed is None else self._seed,
            pad_last_batch=not self._initial_sampler.drop_last and is_accelerate_active(world_size),
        )

    @staticmethod
    def _get_default_seeds() -> tuple[int, int]:
        """Return the default seed of a single process, and the one that several ranks share."""
        return 0, 0

    @staticmethod
    def _create_delivery(tuple_keys: tuple[str, ...] | None, device: Any) -> BatchDelivery:
        if device is not None:
            raise InputError(
                f"device={device!r} needs tensors. Write `from formatbench.torch import Loader`."
            )
        return BatchDelivery(tuple_keys)

    def _reset_resources(self) -> None:
        self._active_iterators: weakref.WeakSet[Generator[Any]] = weakref.WeakSet()
        self._local_copy = None
        self._idle_pools: list[WorkerPool] = []
        weakref.finalize(self, _close_pools, self._idle_pools)

    def _iter_next_epoch(self) -> Generator[Any]:
        """Yield one epoch. No state changes before the first `next`; only the newest iterator updates it."""
        if self._has_started:
            self.set_epoch(self._epoch + 1)
        self._has_started, self._finished_epoch = True, None
        sampler, epoch = self._sampler, self._epoch
        step_samples = sampler.batch_size * sampler.world_size
        is_padded = sampler.pad_last_batch and sampler.selected_count % sampler.world_size
        loop = LoopState(sampler.selected_count % step_samples if is_padded else 0)
        self._current_loop = loop
        with ExitStack() as stack:
            if is_accelerate_active(sampler.world_size):
                stack.enter_context(loop.register_with_accelerate())
            batches = self._iter_batches(sampler, epoch, self._completed_batches, loop)
            for batch in stack.enter_context(closing(batches)):
                if self._has_started and self._current_loop is loop:
                    self._completed_batches += 1
                yield batch
        if self._has_started and self._current_loop is loop:
            self.set_epoch(epoch + 1)

    def _iter_batches(
        self, sampler: Sampler, epoch: int, start_batch: int, loop: LoopState
    ) -> Generator[Any]:
        last_index = sampler.batch_count - 1
        if start_batch > last_index:
            return
        has_inferred_rank = self._requested_rank == (None, None)
        samples_key = f"{self._store.manifest.fingerprint}/{self._split}"
        if has_inferred_rank:
            announce_loop(samples_key)
        pool = self._acquire_pool(sampler)
        try:
            for batch_index in range(start_batch, last_index):
                yield pool.get_batch(epoch, batch_index)
            last_batch = pool.get_batch(epoch, last_index)
            if has_inferred_rank:
                require_all_ranks(samples_key)
        except BaseException as error:
            if self._isolates_loops and isinstance(error, GeneratorExit):
                self._release_pool(pool)
            else:
                pool.close()
            raise
        # Lightning stops at `len(loader)`, and never resumes the iterator after its last batch.
        self._release_pool(pool)
        loop.end_of_dataloader = True
        yield last_batch

    def _acquire_pool(self, sampler: Sampler) -> WorkerPool:
        """Return the previous loop's workers, or new ones if the process, rank or seed has changed."""
        for pool in self._idle_pools:
            if pool.pid == os.getpid() and pool.sampler == sampler:
                return self._idle_pools.pop()
        _close_pools(self._idle_pools)
        geometry = replace(self._preprocessor.geometry, seed=sampler.seed)
        return WorkerPool(
            store=self._get_readable_store(),
            sampler=sampler,
            preprocessor=replace(self._preprocessor, geometry=geometry, seed=sampler.seed),
            delivery=self._delivery.bind_device(),
            worker_count=self._worker_count,
            prefetch=self._prefetch,
            uses_processes=self._uses_processes,
            prefetches_next_epoch=not self._isolates_loops,
        )

    def _release_pool(self, pool: WorkerPool) -> None:
        if self._isolates_loops or not self._worker_count:
            pool.stop_reading()
        _close_pools(self._idle_pools)
        self._idle_pools.append(pool)

    def _get_readable_store(self) -> Store:
        """Return the store or, if its format needs local files, one download for all workers and epochs."""
        if self._store.requires_download and not self._local_copy:
            stack = ExitStack()
            self._local_copy = stack.enter_context(self._store.download()), stack
            weakref.finalize(self, stack.close)
        return self._local_copy[0] if self._local_copy else self._store

    def _get_order_settings(self) -> dict[str, Any]:
        """Return every setting that determines which samples are in which batch."""
        sampler, names = self._sampler, ("batch_size", "shuffle", "buffer", "seed", "drop_last", "world_size")
        settings = {"samples": sampler.sample_count} | {name: getattr(sampler, name) for name in names}
        if sampler.interleaved_scans > 1:
            settings["buffer"] = "default"
        split = None if self._split == ALL_SPLITS else self._split
        return {"fingerprint": self._store.manifest.fingerprint, "split": split, **settings}


def _close_pools(pools: list[WorkerPool]) -> None:
    while pools:
        pools.pop().close()


def _reject_keywords(keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if name not in _DATALOADER_KEYWORDS:
            raise TypeError(f"Loader() got an unexpected keyword argument {name!r}")
        raise InputError(f"{name}= is a keyword of DataLoader. {_DATALOADER_KEYWORDS[name].format(value)}")


def _parse_tuple_keys(as_tuple: Any) -> tuple[str, ...] | None:
    if isinstance(as_tuple, bool):
        return ("image", "label") if as_tuple else None
    if not (isinstance(as_tuple, list | tuple) and as_tuple):
        raise InputError(f"as_tuple must be True or keys, such as ('image', 'mask'), not {as_tuple!r}.")
    return tuple(as_tuple)


def _validate_integer(name: str, value: Any, min_value: int) -> int:
    if not hasattr(value, "__index__") or value < min_value:
        raise InputError(f"{name} must be an integer >= {min_value}, not {value!r}.")
    return operator.index(value)


def _parse_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if hasattr(size, "__len__") else (size, size)
    if len(sides) != 2 or isinstance(size, str):
        raise InputError(f"size must be a width and a height, such as (640, 480), not {size!r}.")
    return _validate_integer("size's height", sides[1], 1), _validate_integer("size's width", sides[0], 1)


def _resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    environment_rank, environment_size = get_default_rank()
    world_size = _validate_integer("world_size", environment_size if world_size is None else world_size, 1)
    if rank is None and world_size not in (1, environment_size):
        raise InputError(f"world_size={world_size} needs a rank, from 0 to {world_size - 1}.")
    rank = _validate_integer("rank", environment_rank % world_size if rank is None else rank, 0)
    if rank >= world_size:
        raise InputError(f"rank={rank} needs a world_size above it, not {world_size}.")
    return rank, world_size


def _validate_field_keys(store: Store, fields: Sequence[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    keys = (fields,) if isinstance(fields, str) else tuple(fields)
    extras = [field.key for field in store.schema.fields if field.name not in CORE_FIELDS]
    for key in keys:
        if key not in (*CORE_FIELDS, ORIGINAL_SIZE, *extras):
            available = f"Its extra fields are: {', '.join(extras)}" if extras else "It has no extra fields"
            raise InputError(f"{store.location} has no field called {key!r}. {available}.")
    return keys


def _get_default_worker_count() -> int:
    """Return the usable cores divided by the number of local ranks, within 1 and `_MAX_DEFAULT_WORKERS`."""
    cores_per_rank = count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cores_per_rank, _MAX_DEFAULT_WORKERS))
