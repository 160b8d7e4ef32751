"""Check what `formatbench tune` promises, from outside: only its commands and its public `Loader` are used.

    python bench/targets/tune_proof.py gain SOURCE WORK   # speed against Pillow, the promised rate, the time
    python bench/targets/tune_proof.py size SOURCE WORK   # the size predicted from a tenth of the data
    python bench/targets/tune_proof.py grid SOURCE WORK   # the choice of `gain` against an exhaustive grid

WORK is a folder for one source. `grid` keeps its figures there, and with --stop-after goes on where it
stopped. Everything is at 224×224, with the default fit and 2 workers. It needs PyTorch.
"""

import argparse
import itertools
import json
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from PIL import Image

import formatbench

SIZE, WORKERS, BATCH_SIZE, FLOOR_DECIBELS = (224, 224), 2, 32, 36
PLAIN = {"batch_size": BATCH_SIZE, "size": SIZE, "shuffle": True, "workers": WORKERS, "split": "all"}
CODECS = (
    *(f"quality={quality}" for quality in (60, 75, 85, 95)),
    "quality=90,chroma=444",
    "codec=webp",
    "form=pixels",
)
SIZES = ("exact=224x224", "short=224", "short=256")
CONTAINERS = ("raw", "hdf5", "tfrecord")


def run_command(*words, cwd):
    """Run formatbench, and return how long it took."""
    start = perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "formatbench", *map(str, words)], cwd=cwd, capture_output=True
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return perf_counter() - start


def run_tune(options, name, *flags):
    (output := options.work / f"{name}.json").unlink(missing_ok=True)
    flags = (
        "--size",
        "224x224",
        "--workers",
        WORKERS,
        "--budget",
        f"{options.budget}s",
        "-o",
        output,
        *flags,
    )
    seconds = run_command("tune", options.source, *flags, cwd=options.work)
    [verdict] = json.loads(output.read_text())["verdict"]
    print(verdict["sentences"][0])
    return verdict, seconds


def convert_source(options, name, format):
    run_command(
        "convert", options.source, name, "-f", format, "--overwrite", *options.whole, cwd=options.work
    )
    return options.work / name


def get_format(verdict):
    words = shlex.split(verdict["command"] or sys.exit("The verdict is to keep the files."))
    return words[words.index("-f") + 1]


def list_source_files(options):
    """The source's images as files, in the order of their ids."""
    if not (directory := options.work / "files").exists():
        with formatbench.open(convert_source(options, "own", "raw"), deliver="stored") as samples:
            directory.mkdir()
            for number in range(len(samples)):
                (directory / f"{number:07d}.jpg").write_bytes(bytes(samples[number]["image"]))
    return sorted(directory.iterdir())


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def load_with_pillow(path):
    return np.array(Image.open(path).convert("RGB").resize(SIZE, Image.Resampling.BILINEAR)).transpose(
        2, 0, 1
    )


def compute_median_psnr(store, keywords, inputs):
    errors = [
        np.mean((image.astype(np.float32) - inputs[number]) ** 2)
        for batch in formatbench.Loader(store, **keywords, dtype="uint8")
        for number, image in zip(batch["id"], batch["image"], strict=True)
    ]
    return 10 * np.log10(255**2 / max(median(errors), 1e-6))


def measure_rate(loader, seconds):
    """Samples a second in a loop over whole epochs, after one that is not timed."""
    for _ in loader:
        pass
    samples, start = 0, perf_counter()
    while perf_counter() - start < seconds:
        for batch in loader:
            samples += len(batch["image"])
    return samples / (perf_counter() - start)


def measure_paired_rates(loaders, rounds, seconds):
    """Each loader's rates, over rounds in which they take turns in random order."""
    rates = {name: [] for name in loaders}
    for _ in range(rounds):
        for name in random.sample(list(loaders), len(loaders)):
            rates[name].append(measure_rate(loaders[name], seconds))
    return {name: np.array(item) for name, item in rates.items()}


def make_pillow_loader(files):
    import torch

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return len(files)

        def __getitem__(self, number):
            return {
                "image": torch.from_numpy(load_with_pillow(files[number])).float() / 255,
                "label": 0,
            }

    return torch.utils.data.DataLoader(
        Files(),
        BATCH_SIZE,
        shuffle=True,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def measure_gain(options):
    files = list_source_files(options)
    verdict, seconds = run_tune(options, "tuned", *options.whole)
    (options.work / "seconds").write_text(str(seconds))
    store = convert_source(options, "chosen", get_format(verdict))
    from formatbench.torch import Loader

    rates = measure_paired_rates(
        {"ours": Loader(store, **verdict["loader"]), "usual": make_pillow_loader(files)}, 5, 0.5
    )
    ratios, loop = rates["ours"] / rates["usual"], np.median(rates["ours"])
    psnr = compute_median_psnr(store, verdict["loader"], [load_with_pillow(path) for path in files])
    print(f"time: {seconds:.1f} s of {options.budget} s (target: at most {1.1 * options.budget:.0f} s)")
    print(
        f"gain: {np.median(ratios):.1f}× ({ratios.min():.1f} to {ratios.max():.1f}) the usual DataLoader's "
        f"{np.median(rates['usual']):,.0f} samples/s, at {psnr:.1f} dB, in "
        f"{get_directory_bytes(store) / get_directory_bytes(files[0].parent):.2f} of the space"
    )
    promise = verdict["samples_per_second"]
    print(f"promise: {promise:,.0f} samples/s, {promise / loop - 1:+.1%} from {loop:,.0f} (target: 15%)")


def measure_size(options):
    count = len(list_source_files(options))
    all_samples = ("--full-size", count) if options.whole else ()
    verdict, _ = run_tune(options, "tenth", "--samples", round(count / 10), *all_samples, "--no-report")
    predicted, real = (
        verdict["full_size_bytes"],
        get_directory_bytes(convert_source(options, "whole", get_format(verdict))),
    )
    print(f"size: {predicted:,} bytes predicted, {predicted / real - 1:+.1%} from {real:,} (target: 5%)")


def measure_grid(options):
    files, state = list_source_files(options), options.work / "grid.json"
    inputs, limit = [load_with_pillow(path) for path in files], 1.05 * get_directory_bytes(files[0].parent)
    plans = [
        (f"{item}:{size},{codec}", False)
        for size, codec, item in itertools.product(SIZES, CODECS, CONTAINERS)
    ]
    plans += itertools.product(CONTAINERS, (False, True))
    rows, begun = json.loads(state.read_text()) if state.exists() else [], perf_counter()
    for format, scaled_decode in plans[len(rows) :]:
        if perf_counter() - begun > options.stop_after:
            print(f"{len(rows)} of {len(plans)} plans are measured. Run this again.")
            return
        start, keywords = perf_counter(), PLAIN | {"scaled_decode": scaled_decode}
        store = convert_source(options, f"plan-{len(rows)}", format)
        allowed = bool(
            get_directory_bytes(store) <= limit
            and compute_median_psnr(store, keywords, inputs) >= FLOOR_DECIBELS
        )
        row = {"format": format, "store": str(store), "keywords": keywords, "allowed": allowed}
        row["rate"] = measure_rate(formatbench.Loader(store, **keywords), 0.5)
        rows.append(row | {"seconds": perf_counter() - start})
        state.write_text(json.dumps(rows))
        if not allowed:
            shutil.rmtree(store)
    [verdict] = json.loads((options.work / "tuned.json").read_text())["verdict"]
    best = sorted((row for row in rows if row["allowed"]), key=lambda row: -row["rate"])[:3]
    loaders = {row["format"]: formatbench.Loader(row["store"], **row["keywords"]) for row in best}
    rates = measure_paired_rates(
        loaders | {"chosen": formatbench.Loader(options.work / "chosen", **verdict["loader"])}, 9, 0.3
    )
    fraction, other_format = min((np.median(rates["chosen"] / rates[name]), name) for name in loaders)
    tune_seconds, grid_seconds = (
        float((options.work / "seconds").read_text()),
        sum(row["seconds"] for row in rows),
    )
    print(f"grid: {get_format(verdict)} has {fraction:.2f} of the speed of {other_format} (target: 0.9)")
    print(
        f"time: {tune_seconds:.0f} s, {tune_seconds / grid_seconds:.2f} of {grid_seconds:.0f} s (target: 0.2)"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=("gain", "size", "grid"))
    parser.add_argument("source")
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("--budget", type=int, default=60, help="of tune, in seconds")
    parser.add_argument("--generate", type=int, help="how many samples a built-in source has")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="seconds of the grid")
    options = parser.parse_args()
    options.source = Path(options.source).resolve() if Path(options.source).exists() else options.source
    options.whole = ("--samples", options.generate) if options.generate else ()
    options.work.mkdir(parents=True, exist_ok=True)
    {"gain": measure_gain, "size": measure_size, "grid": measure_grid}[options.target](options)


if __name__ == "__main__":
    main()
