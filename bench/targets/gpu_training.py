"""ResNet training on a GPU, fed by `Loader(device="cuda")`, by a tuned `DataLoader`, and by a resident batch.

    python bench/targets/gpu_training.py DIRECTORY [check] [scaling] [training] [--rounds 3]

- check: the batches on the GPU equal the CPU's, although each is read only after a slow step.
- scaling: the throughput of threads and processes without a model.
- training: ResNet-18 and ResNet-50 in bfloat16 and channels-last, with SGD, reading the loss in every step.

The recipe is a random resized crop to 224 × 224, a flip and normalization, in batches of 256. The images are
500 × 375 JPEG files, cut from scikit-image's photographs. `DIRECTORY` keeps them and their stores.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice, product, repeat
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from skimage import data
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import v2

import formatbench
from formatbench.process.limits import count_usable_cores
from formatbench.torch import Loader

SAMPLE_COUNT = 8192
CLASS_COUNT = 16
BATCH_SIZE = 256
# The warm-up consumes whatever was prefetched at the start. Timed steps are a multiple of each worker count.
WARMUP_STEPS = 48
TIMED_STEPS = 96
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
RECIPE = {"size": 224, "fit": "random-resized-crop", "flip": True, "shuffle": True, "mean": MEAN, "std": STD}
STORE_FORMATS = {"same bytes": "raw", "short side 256": "raw:short=256,quality=90"}


def write_image(directory, photographs, index):
    generator = np.random.default_rng(index)
    photograph = photographs[index % len(photographs)]
    width = min(photograph.width, photograph.height * 4 / 3) * generator.uniform(0.8, 1)
    left, top = generator.random(2) * (photograph.width - width, photograph.height - width * 3 / 4)
    pixels = np.asarray(photograph.resize((500, 375), box=(left, top, left + width, top + width * 3 / 4)))
    # Noise brings the files to ImageNet's mean size of about 110 kB, on which the decoding time depends.
    pixels = (pixels + generator.normal(0, 7, (375, 500, 1))).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(path := directory / f"{index % CLASS_COUNT}/{index}.jpg", quality=95)
    return path


def create_stores(directory):
    for label in range(CLASS_COUNT):
        (directory / f"images/{label}").mkdir(parents=True)
    photographs = [
        Image.fromarray(load()) for load in (data.astronaut, data.chelsea, data.coffee, data.rocket)
    ]
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(partial(write_image, directory / "images", photographs), range(SAMPLE_COUNT)))
    print(f"{len(paths):,} images of {statistics.mean(path.stat().st_size for path in paths) / 1e3:.0f} kB")
    for name, format in STORE_FORMATS.items():
        samples = (
            {"image": path, "label": int(path.parent.name), "boxes": [[100, 100, 400, 300]], "classes": [0]}
            for path in paths
        )
        formatbench.write(directory / name, samples, format).close()


def check_batches(store):
    """Queue each read behind a slow kernel, and drop the batch at once, so that reused memory would show."""
    with Loader(store, BATCH_SIZE, device="cuda", **RECIPE) as loader:
        copies = []
        for batch in loader:
            torch.cuda._sleep(100_000_000)
            copies.append([batch["image"].clone(), batch["label"].clone(), batch["boxes"].values.clone()])
    with Loader(store, BATCH_SIZE, **RECIPE) as loader:
        for actual, batch in zip(copies, loader, strict=True):
            expected = [tensor.cuda() for tensor in (batch["image"], batch["label"], batch["boxes"].values)]
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    print(f"{len(copies)} batches on the GPU equal the CPU's")


def iter_loader(store, **keywords):
    with Loader(store, BATCH_SIZE, as_tuple=True, device="cuda", **RECIPE, **keywords) as loader:
        while True:
            yield from loader


def read_image(path):
    return torchvision.io.decode_image(path, "RGB")


def iter_dataloader(directory):
    """Decode to tensors, send uint8 from pinned memory on a second stream, and never end the epoch."""
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    dataset = torchvision.datasets.ImageFolder(directory, transform, loader=read_image)
    sampler, stream = RandomSampler(dataset, num_samples=1 << 30), torch.cuda.Stream()
    mean, std = (torch.tensor(values, device="cuda").view(3, 1, 1) * 255 for values in (MEAN, STD))
    previous = None
    for batch in DataLoader(
        dataset, BATCH_SIZE, sampler=sampler, num_workers=count_usable_cores(), pin_memory=True
    ):
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.stream(stream):
            batch = [tensor.cuda(non_blocking=True) for tensor in batch]
        for tensor in batch:
            tensor.record_stream(torch.cuda.current_stream())
        if previous:
            yield (previous[0] - mean).div_(std), previous[1]
        previous = batch


def iter_resident():
    images = torch.randn(BATCH_SIZE, 3, 224, 224, device="cuda")
    yield from repeat((images, torch.randint(CLASS_COUNT, (BATCH_SIZE,), device="cuda")))


def create_step(model_name):
    model = torchvision.models.get_model(model_name).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def run_step(images, labels):
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    run_step(*next(iter_resident()))
    return run_step


def measure_throughput(batches, run_step):
    with closing(batches):
        for step_count in WARMUP_STEPS, TIMED_STEPS:
            start = time.perf_counter()
            for images, labels in islice(batches, step_count):
                run_step(images, labels)
            torch.cuda.synchronize()
        return TIMED_STEPS * BATCH_SIZE / (time.perf_counter() - start)


def compare_candidates(title, candidates, run_step, round_count):
    """Print each candidate's median throughput, its range, and its ratio to the first candidate's."""
    rates, order = {name: [] for name in candidates}, random.Random(0)
    for _ in range(round_count):
        for name in order.sample(list(candidates), len(candidates)):
            rates[name].append(measure_throughput(candidates[name](), run_step))
    print(f"\n{title}, samples/s")
    baseline = statistics.median(next(iter(rates.values())))
    for name, values in rates.items():
        median = statistics.median(values)
        print(f"{name:44}{median:8,.0f} ({min(values):,.0f} to {max(values):,.0f}) {median / baseline:6.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", choices=["check", "scaling", "training"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    directory, parts = options.directory, options.parts or ["check", "scaling", "training"]
    multiprocessing.set_forkserver_preload(["torch", "torchvision"])
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, {count_usable_cores()} cores, PyTorch {torch.__version__}")
    if not (directory / "images").exists():
        create_stores(directory)
    store = directory / "same bytes"
    dataloader = {"DataLoader": partial(iter_dataloader, directory / "images")}
    if "check" in parts:
        check_batches(store)
    if "scaling" in parts:
        candidates = {
            f"{count} {kind}": partial(iter_loader, store, workers=count, processes=kind == "processes")
            for kind in ("threads", "processes")
            for count in (4, 8, 16)
        }
        compare_candidates("No model", candidates | dataloader, lambda *_: None, options.rounds)
    if "training" in parts:
        candidates = {"resident batch": iter_resident} | dataloader
        candidates["same bytes, default workers"] = partial(iter_loader, store)
        for name, kind in product(STORE_FORMATS, ("threads", "processes")):
            keywords = {"workers": count_usable_cores(), "processes": kind == "processes"}
            candidates[f"{name}, {kind} on every core"] = partial(iter_loader, directory / name, **keywords)
        for model_name in "resnet18", "resnet50":
            compare_candidates(model_name, candidates, create_step(model_name), options.rounds)


if __name__ == "__main__":
    main()
