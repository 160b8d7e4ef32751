"""Our adapters against their libraries' own code: `python bench/targets/adapter_speed.py [FORMAT...]`.

Both read the same store, warm, on one core, opening it in every pass and owning what they deliver.
"""

import ctypes
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from library_readers import HEAVY_READERS, READERS

from formatbench.analysis.statistics.estimates import estimate_paired_ratio
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.registry import parse_format
from formatbench.loading.batch_reading import scan_batches, take_batches
from formatbench.loading.sampler import generate_permutation
from formatbench.process import resource_usage
from formatbench.sources.builtin import open_builtin
from formatbench.storage.local.page_cache import PageCache
from formatbench.stores.buffer_ownership import is_file_mapped
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import Store, plan_manifest, write_store

# Samples and batch size.
DATASETS = {"thumbs": (20_480, 256), "scenes": (640, 32)}
ROUNDS, TRIAL_SECONDS, PASS_SECONDS, TARGET = 8, 0.08, 0.1, 0.9
ALL_READERS = READERS | HEAVY_READERS
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

Pass = Callable[[list[np.ndarray]], Iterator[tuple]]


def read_with_adapter(
    store: Store, borrowed: list[str], scattered: bool, groups: list[np.ndarray]
) -> Iterator[tuple]:
    size = len(groups[0])
    with store.open() as reader:
        if scattered:
            batches = take_batches(reader, np.concatenate(groups), size, borrowed)
        else:
            batches = scan_batches(reader, reader.parts, size, borrowed)
        for _, batch in zip(groups, batches, strict=False):
            yield batch["id"], get_column_arrays(batch["image"])[0]


def find_borrowed_fields(store: Store, scattered: bool) -> list[str]:
    with store.open() as reader:
        batch = reader.take(np.arange(8)) if scattered else next(reader.scan(reader.parts, 8))
        return [name for name, column in batch.columns.items() if is_file_mapped(column)]


def time_pass(read: Pass, groups: list[np.ndarray], min_seconds: float = TRIAL_SECONDS) -> float:
    start, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() - start < min_seconds:
        for _ in read(groups):
            pass
        passes += 1
    return (time.perf_counter() - start) / passes


def check_batches(read: Pass, groups: list[np.ndarray], all_samples: Batch) -> None:
    for group, (ids, images, *_) in zip(groups, read(groups), strict=True):
        if (
            not np.array_equal(ids, group)
            or bytes(images) != get_column_arrays(all_samples.take(group)["image"])[0].tobytes()
        ):
            sys.exit(f"{read} gave the wrong samples.")


def compare_readers(store: Store, all_samples: Batch, batch_size: int, scattered: bool) -> str:
    order = generate_permutation(len(all_samples), 0, 0) if scattered else np.arange(len(all_samples))
    groups = np.split(order, len(order) // batch_size)
    library = partial(ALL_READERS[store.manifest.format], store.location.path, scattered=scattered)
    sides: list[Pass] = [
        library,
        partial(read_with_adapter, store, find_borrowed_fields(store, scattered), scattered),
    ]
    for side in sides:
        check_batches(side, groups[:2], all_samples)
    # A pass is the whole dataset, or as many batches as keep the slower side brief.
    count = 1
    while count < len(groups) and max(time_pass(side, groups[:count], 0) for side in sides) < PASS_SECONDS:
        count *= 3
    groups, seconds = groups[:count], ([], [])
    for number in range(ROUNDS):
        for side in (0, 1) if number % 2 else (1, 0):
            seconds[side].append(time_pass(sides[side], groups))
    ratio, rate = estimate_paired_ratio(*seconds), len(groups) * batch_size / np.median(seconds[1])
    verdict = "" if ratio.value >= TARGET else f"   under the target of {TARGET}"
    return f"{ratio.value:6.2f} ({ratio.low:.2f} to {ratio.high:.2f})   ours {rate:11,.0f} samples/s{verdict}"


def configure_like_measuring_process() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 256 << 20)
    resource_usage.pin_to_core()


def main(names: list[str], directory: Path) -> None:
    configure_like_measuring_process()
    for dataset, (samples, batch_size) in DATASETS.items():
        source = open_builtin(dataset, samples)
        builder = SchemaBuilder(source.info.form)
        batches = list(builder.observe_batches(source.iter_batches()))
        manifest = Manifest(
            format="", options={}, dataset=dataset, fingerprint="", schema=builder.build_schema()
        )
        all_samples = Batch.join(batches)
        for name in names:
            store = write_store(directory / name, *plan_manifest(*parse_format(name), manifest), batches)
            cache = PageCache(directory / name)
            cache.evict()
            cache.warm()
            for access in ("in order", "shuffled"):
                outcome = compare_readers(store, all_samples, batch_size, access == "shuffled")
                print(f"{name:12} {dataset:7} {access:9}{outcome}", flush=True)
            shutil.rmtree(directory / name)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - ALL_READERS.keys():
        sys.exit(f"There is no baseline for {unknown.pop()}. Choose from: {', '.join(ALL_READERS)}.")
    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as scratch:
        main(sys.argv[1:] or list(READERS), Path(scratch).absolute())
