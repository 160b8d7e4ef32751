"""`formatbench.Loader` and `formatbench.open` against their rivals, side by side, in ordinary processes.

    python bench/targets/loader_speed.py [pillow] [thumbs] [epochs] [cold] [tfrecord] [memory]
                                         [--photos SOURCE ...] [--rounds 7] [--dir FOLDER]

- pillow: `Loader` against the usual Pillow `DataLoader`, from the same JPEG bytes to 224×224 float32.
- thumbs: `Loader` against a lean `DataLoader` over `formatbench.open`, which gives only images and labels.
- epochs: the wait for each epoch's first batch, with a transform that imports torch.
- cold: shuffled `raw` from an evicted file, against the same reader with one read in flight.
- tfrecord: `formatbench.open` against tuned tf.data, on one core. It needs TensorFlow.
- memory: the memory of a loop and its workers, over 50 epochs and at two prefetch depths.

Loaders have 2 workers and need PyTorch. Whole epochs are timed, with the wait for each one's first batch, and
a `DataLoader` keeps its workers between them. Each round runs every candidate once, in random order, and a
ratio is the median of the rounds' own. `--dir` keeps the stores for the next run.
"""

import argparse
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image

import formatbench

WORKERS = 2
SIDE = 224
TRIAL_SECONDS = 0.4
# A smaller dataset is repeated, or it would not give each worker a batch.
FEWEST_SAMPLES = 256


def convert_source(source, format, directory):
    store = directory / f"{Path(source).name}-{format}"
    if not store.exists():
        command = [sys.executable, "-m", "formatbench", "convert", source, store, "-f", format]
        subprocess.run(command, check=True, capture_output=True)
    return store


def compare_candidates(title, candidates, rounds):
    """Each candidate returns its samples a second. The first is the baseline. One round warms up."""
    rates, order = {name: [] for name in candidates}, random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(candidates), len(candidates)):
            rates[name].append(candidates[name]())
    baseline = next(iter(rates.values()))[1:]
    print(f"{title:44}{'samples/s':>10}{'ratio':>8}  range")
    for name, (_, *own) in rates.items():
        ratios = [rate / base for base, rate in zip(baseline, own, strict=True)]
        middle, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:42}{statistics.median(own):10,.0f}{middle:8.2f}  {spread}", flush=True)


def measure_epoch_rate(loader):
    # An untimed epoch consumes the batches that were prefetched while other candidates ran.
    for _ in loader:
        pass
    samples, start = 0, time.perf_counter()
    while not samples or time.perf_counter() - start < TRIAL_SECONDS:
        samples += sum(len(batch["image"]) for batch in loader)
    return samples / (time.perf_counter() - start)


class PillowFiles:
    """The usual dataset. It does what torchvision's Resize, ToTensor and Normalize do."""

    def __init__(self, paths, mean, std):
        import torch

        self.paths, self.from_numpy = paths, torch.from_numpy
        self.mean, self.std = (torch.tensor(item).view(-1, 1, 1) for item in (mean, std))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        tensor = self.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
        return {"image": tensor.sub_(self.mean).div_(self.std), "label": index}


def compare_with_pillow(directory, options):
    from torch.utils.data import DataLoader

    from formatbench.torch import Loader

    for source in options.photos:
        store, files = convert_source(source, "raw", directory), directory / f"{Path(source).name}-files"
        images = [sample["image"] for sample in formatbench.open(store)]
        repeats = math.ceil(FEWEST_SAMPLES / len(images))
        paths = [files / f"{number:06}.jpg" for number in range(len(images) * repeats)]
        if not files.exists():
            files.mkdir()
            for path, image in zip(paths, images * repeats, strict=True):
                path.write_bytes(image)
        if repeats > 1:
            store = convert_source(files, "raw", directory)
        normalization = {"mean": "store", "std": "store"}
        ours = partial(Loader, store, 32, split="all", size=(SIDE, SIDE), workers=WORKERS, **normalization)
        dataset = PillowFiles(paths, ours().mean, ours().std)
        gap = (next(iter(ours()))["image"][5] - dataset[5]["image"]).abs().max() * 255 * min(ours().std)
        assert gap < 1.01, f"the two loaders differ by {gap:.1f} levels"
        loaders = {
            "Pillow DataLoader": DataLoader(dataset, 32, True, num_workers=WORKERS, persistent_workers=True),
            "Loader": ours(shuffle=True),
            "Loader, scaled_decode=True": ours(shuffle=True, scaled_decode=True),
            "Loader, processes=True": ours(shuffle=True, processes=True),
        }
        candidates = {name: partial(measure_epoch_rate, loader) for name, loader in loaders.items()}
        compare_candidates(f"{Path(source).name}, {len(paths)} images", candidates, options.rounds)


def flip_with_torch(sample):
    import torch

    return sample | {"image": torch.tensor(sample["image"]).flip(1).numpy()}


def measure_epoch_starts(directory, options):
    store, waits = convert_source(options.photos[0], "raw", directory), []
    keywords = {"split": "all", "size": SIDE, "shuffle": True, "workers": WORKERS}
    with formatbench.Loader(store, 32, transform=flip_with_torch, **keywords) as loader:
        for _ in range(options.rounds + 1):
            start = time.perf_counter()
            waits.append(min(time.perf_counter() - start for _ in loader))
    print("Seconds to each epoch's first batch:", *(f"{wait:.3f}" for wait in waits))


def collate_images_and_labels(samples):
    import torch

    images = torch.from_numpy(np.stack([sample["image"] for sample in samples])).permute(0, 3, 1, 2)
    return {"image": images, "label": torch.tensor([sample["label"] for sample in samples])}


def compare_with_dataloader(directory, options):
    from torch.utils.data import DataLoader

    from formatbench.torch import Loader

    store = convert_source("thumbs", "raw", directory)
    dataset = formatbench.open(store, deliver="tensor")
    loaders = {
        "lean DataLoader": DataLoader(
            dataset,
            64,
            True,
            num_workers=WORKERS,
            collate_fn=collate_images_and_labels,
            persistent_workers=True,
        ),
        "torch Loader, every field": Loader(store, 64, shuffle=True, workers=WORKERS),
        "NumPy Loader, every field": formatbench.Loader(store, 64, shuffle=True, workers=WORKERS),
        "torch Loader, workers=0": Loader(store, 64, shuffle=True, workers=0),
    }
    candidates = {name: partial(measure_epoch_rate, loader) for name, loader in loaders.items()}
    compare_candidates("thumbs from raw, in batches of 64", candidates, options.rounds)


def measure_cold_rate(store, seeds):
    """The first 2% of a fresh shuffle, or one batch, read after the images have left the page cache."""
    with open(store / "image.bin", "rb") as file, formatbench.open(store) as samples:
        order = np.random.default_rng(next(seeds)).permutation(len(samples))
        batches = order[: max(len(order) // 50 // 256, 1) * 256].reshape(-1, 256)
        samples[order[-1]]
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
        delivered = [samples[indices]["image"] for indices in batches]
        seconds = time.perf_counter() - start
    size_bytes = sum(getattr(images, "values", images).nbytes for images in delivered)
    assert psutil.Process().io_counters().read_bytes - before >= 0.9 * size_bytes, "the file stayed cached"
    return batches.size / seconds


def compare_cold_reads(directory, options):
    seeds = iter(range(10**6))

    def measure_without_prefetch(store):
        with mock.patch("formatbench.storage.local.ranges.prefetch_ranges"):
            return measure_cold_rate(store, seeds)

    for name in "thumbs", "scenes":
        store = convert_source(name, "raw", directory)
        candidates = {"one read at a time": partial(measure_without_prefetch, store)}
        candidates["a batch in flight"] = partial(measure_cold_rate, store, seeds)
        compare_candidates(f"{name} from raw, cold and shuffled", candidates, options.rounds * 3)


def measure_open_rate(store, batch_size):
    """A first pass, which imports the reader, is left off the clock. Every pass opens the store's files."""
    opened = formatbench.open(store)
    sum(map(len, opened.batches(batch_size)))
    samples, start = 0, time.perf_counter()
    while time.perf_counter() - start < TRIAL_SECONDS:
        samples += sum(map(len, opened.batches(batch_size)))
    return samples / (time.perf_counter() - start)


def run_in_new_process(function, *arguments):
    """Where no other library has changed what the allocator keeps."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_tf_data_rate(dataset, count, batch_size):
    """Making and ending an iterator are left off the clock."""
    samples = seconds = 0
    while seconds < TRIAL_SECONDS:
        iterator = iter(dataset)
        start = time.perf_counter()
        for _ in islice(iterator, math.ceil(count / batch_size)):
            pass
        samples, seconds = samples + count, seconds + time.perf_counter() - start
    return samples / seconds


def compare_with_tf_data(directory, options):
    stores = {name: convert_source(name, "tfrecord", directory) for name in ("digits", "thumbs", "scenes")}
    # Before TensorFlow starts its threads, which inherit the core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from formatbench.formats.tfrecord.tfdata import build_pipeline
    from formatbench.stores.store import Store

    for name, size in ("digits", 256), ("thumbs", 256), ("scenes", 256), ("scenes", 32):
        store = Store.load(stores[name])
        paths = tuple(sorted(map(str, stores[name].glob("*.tfrecord"))))
        dataset = build_pipeline(
            paths, "none", tuple(store.format.build_layout(store.schema).keys.items()), size
        )
        candidates = {
            "tf.data, tuned": partial(measure_tf_data_rate, dataset, store.schema.samples, size),
            "formatbench.open": partial(run_in_new_process, measure_open_rate, stores[name], size),
        }
        compare_candidates(f"{name} from tfrecord, in batches of {size}", candidates, options.rounds)


def get_tree_megabytes():
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def measure_epoch_peaks(store, epochs, keywords):
    """The memory of each epoch beyond that at the start, once the workers have had time to fill up."""
    loader = formatbench.Loader(
        store, 32, split="all", size=(SIDE, SIDE), shuffle=True, workers=WORKERS, **keywords
    )
    peaks, before = [], get_tree_megabytes()
    for _ in range(epochs):
        for step, _ in enumerate(loader):
            if step == 0:
                time.sleep(0.05 * keywords["prefetch"])
                peaks.append(get_tree_megabytes() - before)
    return peaks


def measure_memory(directory, options):
    store = convert_source(options.photos[0], "raw", directory)
    print(f"{'MB, with batches of 19 MB':44}{'epochs 1-10':>12}{'41-50':>8}{'most':>8}")
    for keywords in {"prefetch": 1}, {"prefetch": 3}, {"prefetch": 1, "processes": True}:
        peaks = run_in_new_process(measure_epoch_peaks, store, 50, keywords)
        early, late = statistics.median(peaks[:10]), statistics.median(peaks[-10:])
        print(f"  {keywords!s:42}{early:12.0f}{late:8.0f}{max(peaks):8.0f}", flush=True)


# tfrecord is last, since it pins this process to one core.
PARTS = {
    "pillow": compare_with_pillow,
    "thumbs": compare_with_dataloader,
    "epochs": measure_epoch_starts,
    "cold": compare_cold_reads,
    "memory": measure_memory,
}
PARTS["tfrecord"] = compare_with_tf_data


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--photos", nargs="+", default=["photos"], help="sources of JPEG images")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", type=Path, help="keep the stores here. For `cold`, it must be on a disk")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.parts) <= set(PARTS):
        parser.error(f"choose one or more rounds, and parts from {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as temporary:
        directory = options.dir or Path(temporary)
        directory.mkdir(exist_ok=True)
        for name in (name for name in PARTS if name in options.parts):
            PARTS[name](directory, options)


if __name__ == "__main__":
    main()
