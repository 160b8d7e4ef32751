"""`convert` at scale, timed from outside: this script runs the command, and imports nothing of formatbench.

    python bench/targets/convert_speed.py PHOTOS [PART...] --old PATH/TO/formatbench

PHOTOS is a folder of real JPEG files, which are linked as often as it takes to make a dataset. `--old` is the
command of an earlier release, for `speed`. The parts are speed, jobs, disk, resume, growth, memory and huge.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from PIL import Image

COMMAND = [sys.executable, "-m", "formatbench"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
RESIZING = "raw:short=256,quality=90"
# One shuffled epoch. It prints the samples that came, the seconds, and the most private memory in bytes.
EPOCH = """
import re, sys, time, formatbench
count, most, began = 0, 0, time.perf_counter()
for batch in formatbench.Loader(sys.argv[1], batch_size=1000, shuffle=True, workers=0, dtype="uint8"):
    count += len(batch["id"])
    with open("/proc/self/status") as status:
        most = max(most, 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", status.read())[1]))
print(count, time.perf_counter() - began, most)
"""


def make_dataset(photos: Path, directory: Path, megapixels: int) -> Path:
    files, pixels = sorted(photos.rglob("*.jpg")), 0
    (copies := directory / "copies").mkdir()
    (source := directory / "source").mkdir()
    sized = []
    for number, file in enumerate(files):
        with Image.open(file) as image:
            sized.append((shutil.copy(file, copies / f"{number}.jpg"), image.width * image.height))
    for number, (file, size) in enumerate(itertools.cycle(sized)):
        os.link(file, source / f"{number:08}.jpg")
        if (pixels := pixels + size) >= megapixels * 1e6:
            print(f"{number + 1:,} images of {pixels / (number + 1) / 1e6:.2f} megapixels")
            return source
    raise SystemExit(f"{photos} has no .jpg files.")


def start_conversion(source: Path, *flags: str, command: list[str] = COMMAND) -> subprocess.Popen[bytes]:
    if "--resume" not in flags:
        shutil.rmtree(source.parent / "out", ignore_errors=True)
        (source.parent / "out").mkdir()
        os.sync()
    return subprocess.Popen([*command, "convert", source, source.parent / "out/store", *flags], **QUIET)


def time_conversion(source: Path, *flags: str, command: list[str] = COMMAND) -> float:
    process, began = start_conversion(source, *flags, command=command), time.perf_counter()
    if process.wait():
        raise SystemExit(f"Failed: {process.args}")
    return time.perf_counter() - began


def print_figure(what: str, values: list[float], target: str) -> None:
    figures = f"{statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})"
    print(f"{what:52} {figures}   target: {target}", flush=True)


def measure_speed(source: Path, arguments: argparse.Namespace) -> None:
    pairs = [
        (time_conversion(source, "-f", "raw", command=[arguments.old]), time_conversion(source, "-f", "raw"))
        for _ in range(arguments.rounds)
    ]
    print_figure("speed, against the earlier release", [old / new for old, new in pairs], "3")
    print_figure("images a second", [len(os.listdir(source)) / new for _, new in pairs], "none")


def measure_jobs(source: Path, arguments: argparse.Namespace) -> None:
    one, two = (("-f", RESIZING, "--jobs", count) for count in "12")
    print_figure(
        "resizing, 2 jobs against 1",
        [time_conversion(source, *one) / time_conversion(source, *two) for _ in range(arguments.rounds)],
        "1.7",
    )


def get_allocated_bytes(directory: Path) -> int:
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_blocks * 512
    return total


def measure_disk(source: Path, arguments: argparse.Namespace) -> None:
    for text in ("raw", "parquet", "tfrecord:short=256,quality=90"):
        process, peak = start_conversion(source, "-f", text), 0
        while process.poll() is None:
            peak = max(peak, get_allocated_bytes(source.parent / "out"))
            time.sleep(0.01)
        print_figure(
            f"peak disk against the store, {text}",
            [peak / get_allocated_bytes(source.parent / "out/store")],
            "at most 1.2",
        )


def poll_progress(
    process: subprocess.Popen[bytes], work: Path
) -> Iterator[tuple[float, tuple[int, int, int]]]:
    """The time, and how far the work folder shows it to be: passes finished, and chunks made and freed."""
    while process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            passes = json.loads((work / "state.json").read_bytes())["finished_steps"]
            sizes = [
                file.stat().st_size
                for directory in os.scandir(work / "chunks")
                for file in os.scandir(directory)
            ]
            yield time.perf_counter(), (passes, len(sizes), sizes.count(4))
        time.sleep(0.1)


def measure_resume(source: Path, arguments: argparse.Namespace) -> None:
    """One conversion shows where it is at a moment, and how long it then has to go. The next is killed at
    that place, and what its resume takes beyond that time was done twice.

    A kill by the clock would fall anywhere, since two conversions' times differ by a tenth.
    """
    work = source.parent / "out/.store.converting"
    for text in ("raw", RESIZING):
        fractions = {"at 90%": [], "late in writing": []}
        for _ in range(arguments.rounds):
            process, began = start_conversion(source, "-f", text), time.perf_counter()
            seen, ended = list(poll_progress(process, work)), time.perf_counter()
            marks = (
                next(mark for mark in seen if mark[0] >= began + 0.9 * (ended - began)),
                next(mark for mark in seen if mark[1][2] >= 0.75 * max(path[1] for _, path in seen)),
            )
            for (moment, path), own in zip(marks, fractions.values(), strict=True):
                with start_conversion(source, "-f", text) as process:
                    next(now for _, now in poll_progress(process, work) if now >= path)
                    process.kill()
                own.append(
                    (time_conversion(source, "-f", text, "--resume") - (ended - moment)) / (ended - began)
                )
        for (when, own), target in zip(fractions.items(), ("under 0.1", "none"), strict=True):
            print_figure(f"share done twice after a kill {when}, {text}", own, target)


def write_tiny_samples(directory: Path, count: int) -> Path:
    """8×8 images, so that the work for each sample shows."""
    random, file = np.random.default_rng(0), directory / f"{count}.npz"
    if not file.exists():
        images = random.integers(0, 256, (count, 8, 8, 3), np.uint8)
        np.savez(file, images=images, labels=random.integers(0, 9, count))
    return file


def measure_growth(source: Path, arguments: argparse.Namespace) -> None:
    files = [write_tiny_samples(source.parent, times * arguments.samples) for times in (1, 10)]
    for text in arguments.formats:
        few, many = (time_conversion(file, "-f", text) for file in files)
        print_figure(f"time for 10× the samples, {text} ({many:.1f} s)", [many / few], "at most 12")


def measure_epoch(directory: Path, count: int) -> tuple[float, float]:
    """The seconds and the private bytes of one epoch over the last store."""
    words = subprocess.check_output([sys.executable, "-c", EPOCH, directory / "out/store"]).split()
    if int(words[0]) != count:
        raise SystemExit(f"The epoch had {int(words[0]):,} of {count:,} samples.")
    return float(words[1]), float(words[2])


def measure_memory(source: Path, arguments: argparse.Namespace) -> None:
    for text in ("raw", "hdf5"):
        private = []
        for count in (arguments.samples, 10 * arguments.samples):
            time_conversion(write_tiny_samples(source.parent, count), "-f", text)
            private.append(measure_epoch(source.parent, count)[1])
        print_figure(
            f"a worker's private bytes a sample, {text}",
            [np.diff(private)[0] / (9 * arguments.samples)],
            "16",
        )


def measure_huge(source: Path, arguments: argparse.Namespace) -> None:
    count = 100 * arguments.samples
    took = time_conversion(write_tiny_samples(source.parent, count), "-f", "raw")
    print_figure(f"seconds to convert {count:,} samples", [took], "none")
    took, private = measure_epoch(source.parent, count)
    print_figure("seconds for their shuffled epoch", [took], "none")
    print_figure("private megabytes of that epoch", [private / 1e6], "none")


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (
        measure_speed,
        measure_jobs,
        measure_disk,
        measure_resume,
        measure_growth,
        measure_memory,
        measure_huge,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--old", help="The `formatbench` command of an earlier release.")
    parser.add_argument(
        "--megapixels", type=int, default=3000, help="The size of the dataset of photographs."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=100_000, help="The smallest set of tiny images.")
    parser.add_argument("-f", dest="formats", action="append", help="For `growth`. Default: every format.")
    arguments = parser.parse_args()
    arguments.formats = arguments.formats or [
        point.name for point in entry_points(group="formatbench.formats")
    ]
    with tempfile.TemporaryDirectory(dir=".") as directory:
        source = make_dataset(arguments.photos, Path(directory).absolute(), arguments.megapixels)
        for part in arguments.parts:
            if part != "speed" or arguments.old:
                PARTS[part](source, arguments)


if __name__ == "__main__":
    main()
