"""The targets for the standard recipes. It exits 1 on a miss.

    python bench/targets/recipe_speed.py [predictions] [peers] [store] [dataset] [epoch] [verdict]
                                         [--photos SOURCE ...] [--samples 500] [--rounds 6] [--budget 60s]

- predictions: those of timm/resnet18.a1_in1k that differ between `Loader` and timm's evaluation transform.
  It downloads the model.
- peers: `Loader` against the fastest of DALI, torchcodec and SPDL, on the same JPEG bytes.
- store: `Loader` on the store that `tune` selects, no larger and at 36 dB, against that peer on the source.
- dataset: `Dataset` against `ImageFolder` in a `DataLoader`, with the same bytes and transform.
- epoch: the wait for the first batch of the second epoch, with a transform that imports PyTorch.
- verdict: a loop with one small torch operation on each batch of `thumbs`, against the verdict's rate.
  It also runs with one torch thread, since OpenMP's idle threads spin on the loader's cores.

Loaders have 2 workers and batches of 32. The training recipe is a random resized crop to 224×224 and a flip.
Each part takes about a minute for each source. Sources must hold JPEG images.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from loader_speed import FEWEST_SAMPLES, SIDE, WORKERS, convert_source, run_in_new_process

import formatbench

BATCH_SIZE = 32
LOOP_SECONDS = 2
TRAINING_RECIPE = {"size": SIDE, "fit": "random-resized-crop", "flip": True}
WORKLOAD = {"batch_size": BATCH_SIZE, "workers": WORKERS}


def report_target(title, value, target, is_met):
    print(f"{title:76}{value:>9}  target {target}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def iter_image_directories(directory, options):
    """Yield each source's images in `ImageFolder`'s layout, repeated if they are too few for the workers."""
    for source in options.photos:
        files = directory / f"{Path(source).name}-files"
        if not files.exists():
            (files / "class").mkdir(parents=True)
            with formatbench.open(convert_source(source, "raw", directory)) as samples:
                count = min(max(len(samples), FEWEST_SAMPLES), options.samples)
                for index in range(count):
                    (files / f"class/{index:06}.jpg").write_bytes(samples[index % len(samples)]["image"])
        yield files


def get_output_keywords(directory):
    return {
        "dir": directory,
        "output": Path(tempfile.mkdtemp(dir=directory), "result.json"),
        "no_report": True,
    }


def compare_predictions(directory, options):
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    from formatbench.torch import Loader

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    recipe = {name: config[name] for name in ("crop_pct", "interpolation", "mean", "std")}
    for files in iter_image_directories(directory, options):
        dataset = ImageFolder(files, timm.data.create_transform(**config))
        store, changed_count = convert_source(files, "raw", directory), 0
        with (
            Loader(store, size=SIDE, fit="center-crop", **recipe, **WORKLOAD) as loader,
            torch.inference_mode(),
        ):
            for batch in loader:
                expected = torch.stack([dataset[index][0] for index in batch["id"].tolist()])
                changed_count += int((model(batch["image"]).argmax(1) != model(expected).argmax(1)).sum())
        fraction, title = changed_count / len(dataset), f"{files.name}: {changed_count} of {len(dataset)}"
        yield report_target(f"{title} predictions changed", f"{fraction:.1%}", "1%", fraction <= 0.01)


def report_peer_gain(files, result, target):
    verdict = result.verdict
    if not (peer := verdict.peer):
        sys.exit(f"No peer was compared. {' '.join(verdict.sentences)}")
    title = f"{files.name}: {verdict.format or 'a store'} against {peer.driver}"
    title += f" at {peer.samples_per_second:,.0f}/s ({peer.gain_low:.2f} to {peer.gain_high:.2f})"
    return report_target(title, f"{peer.gain:.2f}×", f"{target}×", peer.gain >= target)


def compare_with_peers(directory, options):
    for files in iter_image_directories(directory, options):
        keywords = TRAINING_RECIPE | WORKLOAD | get_output_keywords(directory)
        result = formatbench.run(
            files, formats="raw", through="dali,torchcodec,spdl", rounds=options.rounds, writes=1, **keywords
        )
        yield report_peer_gain(files, result, 1.25)


def compare_tuned_store(directory, options):
    for files in iter_image_directories(directory, options):
        keywords = TRAINING_RECIPE | WORKLOAD | get_output_keywords(directory)
        result = formatbench.tune(files, formats="raw", prefer="speed", budget=options.budget, **keywords)
        yield report_peer_gain(files, result, 3)


def measure_loop_rate(loader, count_samples):
    sample_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < LOOP_SECONDS:
        sample_count += sum(map(count_samples, loader))
    return sample_count / (time.perf_counter() - start)


def create_training_transform():
    from torchvision import transforms

    steps = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    return transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


def compare_with_image_folder(directory, options):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    from formatbench.torch import Dataset

    for files in iter_image_directories(directory, options):
        transform = create_training_transform()
        datasets = ImageFolder(files, transform), Dataset(convert_source(files, "raw", directory), transform)
        loaders = [
            DataLoader(d, BATCH_SIZE, True, num_workers=WORKERS, persistent_workers=True) for d in datasets
        ]
        ratios = []
        # The first round starts the workers, and the order alternates.
        for round_index in range(options.rounds + 1):
            order = loaders[:: (-1) ** round_index]
            rates = {loader: measure_loop_rate(loader, lambda batch: len(batch[1])) for loader in order}
            ratios.append(rates[loaders[1]] / rates[loaders[0]])
        ratio = statistics.median(ratios := ratios[1:])
        title = f"{files.name}: Dataset against ImageFolder ({min(ratios):.2f} to {max(ratios):.2f})"
        yield report_target(title, f"{ratio:.2f}×", "1.1×", ratio >= 1.1)


def measure_epoch_start(directory, options):
    from formatbench.torch import Loader

    for files in iter_image_directories(directory, options):
        store, waits = convert_source(files, "raw", directory), []
        with Loader(store, shuffle=True, transform=create_training_transform(), **WORKLOAD) as loader:
            for _ in range(2):
                start = time.perf_counter()
                waits.append(min(time.perf_counter() - start for _ in loader))
        title = f"{files.name}: first batch of epoch 2 (epoch 1: {waits[0]:.1f} s)"
        yield report_target(title, f"{waits[1]:.3f} s", "0.1 s", waits[1] <= 0.1)


def measure_torch_loop_rate(store, keywords, thread_count):
    import torch

    from formatbench.torch import Loader

    torch.set_num_threads(thread_count or torch.get_num_threads())

    def run_step(batch):
        batch["image"].mean()
        return len(batch["image"])

    with Loader(store, **keywords) as loader:
        sum(map(run_step, loader))
        return measure_loop_rate(loader, run_step)


def compare_with_verdict(directory, options):
    store, ratios = convert_source("thumbs", "raw", directory), {None: [], 1: []}
    for _ in range(3):
        keywords = WORKLOAD | get_output_keywords(directory)
        verdict = formatbench.run("thumbs", formats="raw", through="loader", writes=1, **keywords).verdict
        for thread_count, values in ratios.items():
            rate = run_in_new_process(measure_torch_loop_rate, store, verdict.loader, thread_count)
            values.append(rate / verdict.samples_per_second)
    for thread_count, values in ratios.items():
        ratio, threads = statistics.median(values), "1 torch thread" if thread_count else "default threads"
        title = (
            f"thumbs: a loop's rate over the verdict's, {threads} ({min(values):.2f} to {max(values):.2f})"
        )
        yield report_target(title, f"{ratio:.2f}", "within 15%", abs(ratio - 1) <= 0.15)


PARTS = {
    "predictions": compare_predictions,
    "peers": compare_with_peers,
    "store": compare_tuned_store,
    "dataset": compare_with_image_folder,
    "epoch": measure_epoch_start,
    "verdict": compare_with_verdict,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--photos", nargs="+", default=["photos"], help="sources of JPEG images")
    parser.add_argument("--samples", type=int, default=500, help="the maximum for each source")
    parser.add_argument("--rounds", type=int, default=6, help="a verdict needs at least 6")
    parser.add_argument("--budget", default="60s", help="of each `tune`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as scratch:
        parts = (PARTS[name](Path(scratch).absolute(), options) for name in options.parts or PARTS)
        return int(not all(list(itertools.chain.from_iterable(parts))))


if __name__ == "__main__":
    sys.exit(main())
