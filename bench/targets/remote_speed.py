"""The formats through an S3 server with 20 ms added: `python bench/targets/remote_speed.py [FORMAT...]`.

It starts SeaweedFS (`weed` must be on PATH) and the tests' counting relay, both on loopback, with dummy keys.
"""

import argparse
import asyncio
import ctypes
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.analysis.statistics.estimates import estimate_paired_ratio
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import UnsupportedError
from formatbench.formats.registry import parse_format
from formatbench.loading.batch_reading import scan_batches, take_batches
from formatbench.loading.sampler import generate_permutation
from formatbench.sources.builtin import open_builtin
from formatbench.storage.factory import create_location
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import Store, plan_manifest, write_store

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import s3_server

FORMATS = ("tfrecord", "webdataset", "raw", "npy", "hdf5", "arrow", "zarr", "lance", "parquet", "jpeg")
WITH_TARGET = ("tfrecord", "webdataset")
SAMPLES = {"scenes": 2048, "thumbs": 20_480}
DELAY_SECONDS, BATCH_SIZE, ROUNDS = 0.02, 256, 6
IN_ORDER_TARGET, MOST_BYTES_OVER_WANTED, SHUFFLED_TARGET = 0.7, 1.2, 10
# Reads of one request each, for the rate of one at a time.
SINGLE_READS = 10
# Part size and parts in flight. The plain download takes the fastest of these.
DOWNLOADS = [(1 << 20, 32), (2 << 20, 16), (2 << 20, 64), (8 << 20, 8), (8 << 20, 32)]
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Plain:
    """s3fs alone, with its connections kept open. It keeps nothing that it fetches."""

    def __init__(self) -> None:
        import s3fs

        self._loop = asyncio.new_event_loop()
        self._files = s3fs.S3FileSystem(
            asynchronous=True, skip_instance_cache=True, config_kwargs={"max_pool_connections": 64}
        )
        self._session = self._loop.run_until_complete(self._files.set_session())

    def get(self, ranges: list[tuple[str, int, int]], concurrency: int) -> None:
        pending = iter(ranges)

        async def fetch_pending() -> None:
            for url, start, stop in pending:
                if len(await self._files._cat_file(url, start=start, end=stop)) != stop - start:
                    sys.exit(f"{url} was not downloaded whole.")

        async def fetch_all() -> None:
            await asyncio.gather(*(fetch_pending() for _ in range(concurrency)))

        self._loop.run_until_complete(fetch_all())

    def download(self, sizes: dict[str, int], part_bytes: int, concurrency: int) -> None:
        starts = ((url, at) for url, size in sizes.items() for at in range(0, size, part_bytes))
        self.get([(url, at, min(at + part_bytes, sizes[url])) for url, at in starts], concurrency)

    def close(self) -> None:
        self._loop.run_until_complete(self._session.close())
        self._loop.close()


def time_call(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_pairs(theirs: Callable[[], object], ours: Callable[[], object], rounds: int) -> list[list[float]]:
    seconds: list[list[float]] = [[], []]
    for number in range(rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            seconds[side].append(time_call((theirs, ours)[side]))
    return seconds


def get_image_bytes(batch: Batch) -> bytes:
    return get_column_arrays(batch["image"])[0].tobytes()


def count_payload_bytes(batch: Batch) -> int:
    return sum(get_column_arrays(column)[0].nbytes for column in batch.columns.values())


def check_batches(batches: Iterator[Batch], order: np.ndarray, all_samples: Batch) -> None:
    for batch, group in zip(batches, np.split(order, len(order) // BATCH_SIZE), strict=True):
        if not np.array_equal(batch["id"], group) or get_image_bytes(batch) != get_image_bytes(
            all_samples.take(group)
        ):
            sys.exit("A reader gave the wrong samples.")


def format_row(
    samples: int, seconds: list[list[float]], counts: dict[str, int], expected: int, target: float
) -> str:
    ratio = estimate_paired_ratio(*seconds)
    return (
        f"{samples / np.median(seconds[1]):8,.0f} samples/s {counts['requests']:6,} requests "
        f"{counts['bytes'] / expected:6.2f} of the bytes  "
        f"{ratio.value:6.2f} ({ratio.low:.2f} to {ratio.high:.2f})"
        + (f"  under the target of {target}" if ratio.value < target else "")
    )


def measure_sequential(store: Store, all_samples: Batch, relay: Any, plain: Plain, rounds: int) -> str:
    """A whole epoch, opening included, against a download of the same objects that needs no listing."""

    def read_epoch() -> Iterator[Batch]:
        with store.open() as reader:
            yield from scan_batches(reader, reader.parts, BATCH_SIZE)

    relay.get_counts(reset=True)
    check_batches(read_epoch(), np.arange(len(all_samples)), all_samples)
    counts = relay.get_counts()
    sizes = {f"{store.location}/{name}": size for name, size in store.location.sizes().items()}
    del sizes[f"{store.location}/manifest.json"]
    # Whole small files leave no part size to choose.
    settings = DOWNLOADS if len(sizes) < len(all_samples) else [(8 << 20, 64)]
    downloads = [partial(plain.download, sizes, *setting) for setting in settings]
    # The first opens the connections.
    downloads[0]()
    best = min(downloads, key=time_call) if downloads[1:] else downloads[0]
    seconds = time_pairs(best, lambda: sum(map(len, read_epoch())), rounds)
    target = IN_ORDER_TARGET if store.manifest.format in WITH_TARGET else 0
    rate = sum(sizes.values()) / np.median(seconds[0]) / 1e6
    return (
        format_row(len(all_samples), seconds, counts, count_payload_bytes(all_samples), target)
        + f"  [download: {rate:.0f} MB/s]"
    )


def measure_shuffled(store: Store, all_samples: Batch, relay: Any, plain: Plain, rounds: int) -> str:
    """A batch from an open store, against plain requests for as many bytes a sample, one at a time."""
    order = generate_permutation(len(all_samples), 0, 0)[:BATCH_SIZE]
    name, size = max(store.location.sizes().items(), key=lambda file: file[1])
    item = min(size, count_payload_bytes(all_samples) // len(all_samples))
    starts = np.linspace(0, size - item, SINGLE_READS, dtype=int).tolist()
    singles = partial(plain.get, [(f"{store.location}/{name}", at, at + item) for at in starts], 1)
    with store.open() as reader:
        relay.get_counts(reset=True)
        check_batches(take_batches(reader, order, BATCH_SIZE), order, all_samples)
        counts, expected = relay.get_counts(), count_payload_bytes(all_samples.take(order))
        seconds = time_pairs(singles, lambda: sum(map(len, take_batches(reader, order, BATCH_SIZE))), rounds)
    seconds[0] = [value * len(order) / SINGLE_READS for value in seconds[0]]
    over = f"  over the target of {MOST_BYTES_OVER_WANTED}" * (
        counts["bytes"] > MOST_BYTES_OVER_WANTED * expected
    )
    return format_row(len(order), seconds, counts, expected, SHUFFLED_TARGET) + over


@contextmanager
def prepare_stores(dataset: str, names: list[str]) -> Iterator[tuple[Batch, Iterator[Store]]]:
    source = open_builtin(dataset, SAMPLES[dataset])
    builder = SchemaBuilder(source.info.form)
    batches = list(builder.observe_batches(source.iter_batches()))
    manifest = Manifest(format="", options={}, dataset=dataset, fingerprint="", schema=builder.build_schema())
    root = create_location(f"s3://{s3_server.BUCKET}/speed-{secrets.token_hex(4)}")

    def write_stores() -> Iterator[Store]:
        for number, name in enumerate(names):
            try:
                planned = plan_manifest(*parse_format(name), manifest)
                if manifest.schema.form not in planned[0].abilities.forms:
                    raise UnsupportedError(f"it does not hold the {manifest.schema.form} form")
            except UnsupportedError as error:
                print(f"{name:12} {dataset:7} skipped: {error}")
                continue
            yield write_store(root.child(str(number)), *planned, batches)

    try:
        yield Batch.join(batches), write_stores()
    finally:
        root.remove()


def main(port: int, datasets: list[str], names: list[str], rounds: int) -> None:
    # As in a measuring process.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 256 << 20)
    with s3_server.Relay(port) as relay, s3_server.connect_to_port(relay.port), closing(Plain()) as plain:
        for dataset in datasets:
            with prepare_stores(dataset, names) as (all_samples, stores):
                for store in stores:
                    relay.set_behavior(delay=DELAY_SECONDS)
                    for access, measure in (("in order", measure_sequential), ("shuffled", measure_shuffled)):
                        outcome = measure(store, all_samples, relay, plain, rounds)
                        print(f"{store.manifest.format:12} {dataset:7} {access:9}{outcome}", flush=True)
                    relay.set_behavior()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), metavar="FORMAT")
    parser.add_argument("--dataset", choices=list(SAMPLES), help="only this one")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--port", type=int, help="of a server that tests/s3_server.py has already started")
    given = parser.parse_args()
    run = partial(
        main,
        datasets=[given.dataset] if given.dataset else list(SAMPLES),
        names=given.formats,
        rounds=given.rounds,
    )
    if given.port:
        run(given.port)
    elif s3_server.is_installed():
        with s3_server.run_seaweedfs() as started:
            run(started)
    else:
        sys.exit(f"This {s3_server.NOT_INSTALLED_REASON}.")
