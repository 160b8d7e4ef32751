"""The checks that every format must pass. Each raises if the format breaks its rule."""

import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.errors import FormatbenchError, UnsupportedError, VerificationError
from formatbench.formats.base import Format
from formatbench.formats.registry import build_format
from formatbench.loading.sampler import Sampler, generate_permutation
from formatbench.process.child import ChildExitedError
from formatbench.process.isolation import iterate_in_subprocess
from formatbench.storage.factory import create_location
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import STAGING_DIRECTORY_NAME
from formatbench.storage.usage import measure_disk_usage
from formatbench.stores.manifest import Manifest, read_manifest
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store, plan_manifest, write_store
from formatbench.stores.verify import BatchVerifier, check_ids, verify_store
from formatbench.testing.datasets import (
    ROLE_SHAPES,
    SHAPES,
    ConformanceDataset,
    InMemoryFormat,
    Variant,
    make_dataset,
)

_SAMPLE_COUNT = 23
_ALL_IDS = np.arange(_SAMPLE_COUNT)
_BATCH_SIZE = 5
_WORKER_COUNT = 3
_WORKER_TIMEOUT_SECONDS = 120
_PROC = Path("/proc/self")
# A library's background threads may release files with a delay.
_RELEASE_RETRY_DELAYS_SECONDS = (0, 0, 0.02, 0.3)


@dataclass
class FormatUnderTest:
    """A format under test, and an empty directory for its stores."""

    name: str
    format: Format
    directory: Path
    remote: Location | None = None
    """An empty remote prefix to use instead of `directory`."""
    tested_datasets: list[str] = field(default_factory=list)
    """The titles of the datasets tested so far, the current one last."""
    skip_reasons: list[str] = field(default_factory=list)
    """Why the format does not support the other datasets."""

    def iter_datasets(
        self, sample_count: int = _SAMPLE_COUNT, variant: Variant = ""
    ) -> Iterator[ConformanceDataset]:
        """Yield a dataset of each form and layout that the format supports."""
        # Extra fields depend only on the form, so fewer shapes are enough for them.
        for form, layout in ROLE_SHAPES if variant == "every role" else SHAPES:
            if form in self.format.abilities.forms and self.format.form in (None, form):
                dataset = make_dataset(form, layout, sample_count, variant)
                try:
                    self._plan_store(dataset)
                except UnsupportedError as error:
                    self.skip_reasons.append(str(error))
                    continue
                self.tested_datasets.append(dataset.title)
                yield dataset

    def get_first_dataset(self) -> ConformanceDataset:
        for dataset in self.iter_datasets():
            return dataset
        raise UnsupportedError("it holds none of the datasets")

    def write(self, dataset: ConformanceDataset, batches: Iterable[Batch] | None = None) -> Store:
        """Write a store. A local one is written under a temporary name and renamed, as every store is."""
        location = (self.remote or LocalLocation(self.directory)).child(str(len(self.tested_datasets)))
        return write_store(location, *self._plan_store(dataset), batches or dataset.iter_batches())

    def _plan_store(self, dataset: ConformanceDataset) -> tuple[Format, Manifest]:
        source = Manifest(format="", options={}, dataset=dataset.title, fingerprint="", schema=dataset.schema)
        return plan_manifest(self.name, self.format, source)


def verify_round_trip(subject: FormatUnderTest, dataset: ConformanceDataset) -> Store:
    """Write `dataset`, and verify everything that is read back against it."""
    store = subject.write(dataset)
    # Reopen from the manifest, as a measuring process does.
    store = Store.load(str(store.location), build_format(subject.name, store.manifest.options))
    if dataset.schema.samples:
        reference = InMemoryFormat(all_samples=dataset.all_samples)
        source = Store(LocalLocation(subject.directory), store.manifest, reference)
        verify_store(store, source, _BATCH_SIZE)
    elif sample_count := sum(map(len, store.iter_batches())):
        raise VerificationError(f"it gave {sample_count:,} samples instead of none")
    return store


def _make_round_trip_check(sample_count: int, variant: Variant = "") -> Callable[[FormatUnderTest], None]:
    def check_round_trips(subject: FormatUnderTest) -> None:
        for dataset in subject.iter_datasets(sample_count, variant):
            store = verify_round_trip(subject, dataset)
            compute_size_breakdown(store)
            measure_disk_usage(store.location)

    return check_round_trips


def _check_repeated_indices(subject: FormatUnderTest) -> None:
    if not subject.format.abilities.random_access:
        raise UnsupportedError("it can only be read sequentially")
    last = _SAMPLE_COUNT - 1
    index_lists = [last], [4, 4, 4], [last, 0, 9, 0, last, 8], [1, 2] * _SAMPLE_COUNT
    for dataset in subject.iter_datasets():
        store = subject.write(dataset)
        with store.open() as reader:
            for indices in map(np.array, index_lists):
                _verify_batches(store, dataset, [reader.take(indices)], indices, f"at {indices[:6].tolist()}")
            _verify_batches(store, dataset, reader.scan(reader.parts, 100), _ALL_IDS, "after reads by index")


def _check_workers(subject: FormatUnderTest) -> None:
    """Read with several readers at once in this process, and while they are open, with one in another."""
    dataset = subject.get_first_dataset()
    store = subject.write(dataset)
    field_names = [field.name for field in store.schema.fields]
    with store.open() as first, store.open() as second:
        for shuffle in (False, True)[: 1 + store.format.abilities.random_access]:
            order, start = generate_permutation(_SAMPLE_COUNT, 0, 0) if shuffle else _ALL_IDS, 0
            for worker, reader in enumerate((first, second, first)):
                if store.format.abilities.random_access:
                    shard = order[start : (start := _SAMPLE_COUNT * (worker + 1) // _WORKER_COUNT)]
                else:
                    shard = np.fromiter(chain(*reader.parts[worker::_WORKER_COUNT]), np.int64)
                sampler = Sampler.from_store(
                    store, batch_size=_BATCH_SIZE, shuffle=shuffle, rank=worker, world_size=_WORKER_COUNT
                )
                batches = sampler.read_batches(reader, 0, borrowed_fields=field_names)
                _verify_batches(store, dataset, batches, shard, f"by worker {worker + 1} of {_WORKER_COUNT}")
        check_ids(np.fromiter(chain(*first.parts), np.int64), _ALL_IDS, "by its parts")
        second.close()
        _verify_batches(store, dataset, _read_in_subprocess(store), _ALL_IDS, "by another process")
        batches = first.scan(first.parts, _BATCH_SIZE)
        _verify_batches(store, dataset, batches, _ALL_IDS, "after another reader closed")


def _check_close(subject: FormatUnderTest) -> None:
    dataset = subject.get_first_dataset()
    store = subject.write(dataset)
    _check_released(subject, "after writing")
    with store.open() as reader:
        next(iter(reader.scan(reader.parts, _BATCH_SIZE)))
        if store.format.abilities.random_access:
            reader.take(np.array([1, 0]))
    _check_released(subject, "after close()")


class _SourceFailedError(Exception):
    pass


def _check_failed_write(subject: FormatUnderTest) -> None:
    dataset = subject.get_first_dataset()

    def iter_failing_batches() -> Iterator[Batch]:
        yield next(dataset.iter_batches())
        raise _SourceFailedError

    with suppress(_SourceFailedError):
        subject.write(dataset, iter_failing_batches())
        raise VerificationError("its source raised an error, and write() did not propagate it")
    _check_released(subject, "after a failed write")
    store = subject.write(dataset)
    _verify_batches(store, dataset, store.iter_batches(), _ALL_IDS, "after a failed write and a new one")


CHECKS: dict[str, Callable[[FormatUnderTest], None]] = {
    "round trips": _make_round_trip_check(_SAMPLE_COUNT),
    "extra fields": _make_round_trip_check(9, "extra fields"),
    "every role": _make_round_trip_check(9, "every role"),
    "no samples": _make_round_trip_check(0),
    "one sample": _make_round_trip_check(1),
    "blank samples": _make_round_trip_check(3, "blank"),
    "trailing NULs": _make_round_trip_check(4, "trailing NULs"),
    "repeated indices": _check_repeated_indices,
    "workers": _check_workers,
    "closing": _check_close,
    "failed write": _check_failed_write,
}


def _verify_batches(
    store: Store, dataset: ConformanceDataset, batches: Iterable[Batch], order: Indices, error_context: str
) -> None:
    reference = InMemoryFormat(all_samples=dataset.all_samples).open(store.location, dataset.schema)
    BatchVerifier(store, reference, lambda: None).verify_batches(batches, order, error_context)


def _read_in_subprocess(store: Store) -> list[Batch]:
    try:
        read_batches = partial(_read_batches, str(store.location))
        return list(iterate_in_subprocess(read_batches, _WORKER_TIMEOUT_SECONDS))
    except (FormatbenchError, ChildExitedError, TimeoutError) as error:
        raise VerificationError(f"another process could not read the store ({error})") from error


def _read_batches(path_or_url: str) -> Iterable[Batch]:
    manifest = read_manifest(create_location(path_or_url))
    return Store.load(path_or_url, build_format(manifest.format, manifest.options)).iter_batches()


def _check_released(subject: FormatUnderTest, error_context: str) -> None:
    """Raise if a store file is still mapped, which prevents eviction, or open, which leaks on every pass."""
    if not _PROC.exists():
        return
    store_prefix = f"/{STAGING_DIRECTORY_NAME}/" if subject.remote else f"{subject.directory.resolve()}/"
    for delay_seconds in _RELEASE_RETRY_DELAYS_SECONDS:
        time.sleep(delay_seconds)
        open_paths = (_PROC / "maps").read_text(errors="replace").splitlines()
        for descriptor in (_PROC / "fd").iterdir():
            with suppress(OSError):
                open_paths.append(os.readlink(descriptor))
        if not (open_paths := [line.rpartition("/")[2] for line in open_paths if store_prefix in line]):
            return
        gc.collect()
    name = open_paths[0].removesuffix(" (deleted)")
    raise VerificationError(f"{error_context}, {name} is still open or mapped")
