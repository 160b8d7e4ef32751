"""The harness's own speed targets: `python bench/targets/core_speed.py [readers decode memory time]`."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from formatbench.analysis.statistics.estimates import Estimate, estimate_median, estimate_paired_ratio
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.images.pipeline import ImagePipeline
from formatbench.results.file import load_result
from formatbench.sources.builtin import open_builtin

COMMAND = [sys.executable, "-m", "formatbench"]
DO_NOTHING = f"{Path(__file__).absolute().with_name('do_nothing.py')}:DoNothing:reader=pread"
ROUNDS = 12
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def print_figure(what: str, estimate: Estimate, target: str) -> None:
    print(f"{what:46} {estimate.value:7.3f} ({estimate.low:.3f} to {estimate.high:.3f})   target: {target}")


def measure_readers(directory: Path) -> None:
    """Through the ordinary runner, on all of `thumbs`, warm."""
    formats = ["-f", "raw", "-f", "hdf5", "-f", DO_NOTHING]
    flags = ["--cache", "warm", "--rounds", str(ROUNDS), "--writes", "1", "--no-report", "-o", "readers.json"]
    subprocess.run(
        [*COMMAND, "run", "thumbs", *formats, *flags], cwd=directory, check=True, capture_output=True
    )
    reads = load_result(directory / "readers.json").reads
    rates = {(read.format, read.access): [trial.rate for trial in read.trials] for read in reads}
    for name, access, target in (
        ("raw", "sequential", 0.6),
        ("hdf5", "sequential", 0.4),
        ("raw", "shuffled", 0.25),
    ):
        ratio = estimate_paired_ratio(rates[name, access], rates["plain-read", access])
        print_figure(f"{name}, {access}, against plain-read", ratio, f"at least {target}")
    cost = estimate_paired_ratio(rates["raw", "sequential"], rates[DO_NOTHING, "sequential"])
    print_figure("the harness's share of raw's time, in order", cost, "under 0.05")


def measure_decode(directory: Path) -> None:
    builder = SchemaBuilder("encoded")
    all_samples = next(builder.observe_batches(open_builtin("scenes", 64).iter_batches()))
    batches = [
        all_samples.slice(start, min(start + 32, len(all_samples)))
        for start in range(0, len(all_samples), 32)
    ]
    files = [image.tobytes() for image in all_samples["image"]]
    convert = ImagePipeline.from_form(builder.build_schema(), "pixels")

    def decode_with_pillow(data: bytes) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))

    def decode_all_with_pillow() -> None:
        for data in files:
            decode_with_pillow(data)

    def decode_batches() -> None:
        for batch in batches:
            convert(batch)

    if not all(
        map(
            np.array_equal,
            convert(all_samples)["image"],
            (decode_with_pillow(data).reshape(-1) for data in files),
            strict=False,
        )
    ):
        sys.exit("The pixels differ from Pillow's.")
    seconds: dict[Callable[[], None], list[float]] = {decode_all_with_pillow: [], decode_batches: []}
    for number in range(3 * ROUNDS):
        for contender in list(seconds)[:: 1 if number % 2 else -1]:
            seconds[contender].append(time_call(contender))
    print_figure(
        "decoding scenes, against a Pillow loop", estimate_paired_ratio(*seconds.values()), "at least 1.4"
    )


def measure_memory(directory: Path) -> None:
    """The peak of the resident memory of the runner and all of its processes, added up."""
    peaks = []
    for samples in (200, 2000):
        flags = ["--samples", str(samples), "--rounds", "1", "--writes", "1", "--no-report"]
        run = psutil.Popen([*COMMAND, "run", "scenes", *flags], cwd=directory, **SILENT)
        peaks.append(0)
        while run.poll() is None:
            peaks[-1] = max(peaks[-1], get_resident_bytes(run))
            time.sleep(0.02)
        if run.returncode:
            sys.exit(f"The run of {samples} scenes failed.")
    print(
        f"peak memory: {peaks[0] / 1e6:.0f} MB, then {peaks[1] / 1e6:.0f} MB with ten times the scenes: ",
        end="",
    )
    print(f"{peaks[1] / peaks[0]:.2f}   target: at most 1.3")


def measure_time(directory: Path) -> None:
    def make_command(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([*COMMAND, *arguments], cwd=directory, check=True, capture_output=True)

    print_figure(
        "--help, seconds",
        estimate_median([time_call(make_command("--help")) for _ in range(ROUNDS)]),
        "at most 0.3",
    )
    print(f"run --quick: {time_call(make_command('run', '--quick')):.1f} s   target: at most 20")
    free_bytes = least_bytes = psutil.disk_usage(str(directory)).free
    start = time.perf_counter()
    run = psutil.Popen([*COMMAND, "run"], cwd=directory, **SILENT)
    while run.poll() is None:
        least_bytes = min(least_bytes, psutil.disk_usage(str(directory)).free)
        time.sleep(0.25)
    print(f"run: {time.perf_counter() - start:.0f} s, exit code {run.returncode}   target: about 120")
    print(f"scratch: {(free_bytes - least_bytes) / 1e9:.2f} GB   target: at most 2")


def time_call(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def get_resident_bytes(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


if __name__ == "__main__":
    targets = {
        "readers": measure_readers,
        "decode": measure_decode,
        "memory": measure_memory,
        "time": measure_time,
    }
    for target in sys.argv[1:] or targets:
        with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as scratch:
            targets[target](Path(scratch).absolute())
