"""`formatbench.open` against an earlier release, on stores that have only the seven fields.

    python bench/targets/release_speed.py OLD_PYTHON FOLDER [FORMAT...]

The earlier release writes the stores into FOLDER, where a later run finds them. Each release then reads them
in a process of its own, warm, on the same core, in alternating turns. The target is 0.95 or more.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

FORMATS = ["raw", "tfrecord", "hdf5", "jpeg", "float32", "npy", "webdataset", "arrow"]
WAYS = ["in order", "shuffled", "as dicts", "as tensors"]
SAMPLES, ROUNDS = 2000, 15

READER = """
import sys, time
import formatbench

for line in sys.stdin:
    folder, way = line.rstrip().split("\\t")
    samples = formatbench.open(folder, "tensor" if way == "as tensors" else "stored")
    passes, start = 0, time.perf_counter()
    while time.perf_counter() - start < 0.03:
        for _ in samples if way == "as dicts" else samples.batches(32, shuffle=way == "shuffled"):
            pass
        passes += 1
    print(passes / (time.perf_counter() - start), flush=True)
"""


def measure_rate(reader: subprocess.Popen[str], store: Path, way: str) -> float:
    assert reader.stdin
    assert reader.stdout
    print(store, way, sep="\t", file=reader.stdin, flush=True)
    return float(reader.stdout.readline())


def main(old_python: str, directory: str, *formats: str) -> None:
    stores = {name: Path(directory, name).absolute() for name in formats or FORMATS}
    for name, store in stores.items():
        if not store.exists():
            command = ["-m", "formatbench", "convert", "thumbs", store, "-f", name, "--samples", str(SAMPLES)]
            subprocess.run([old_python, *command], check=True, capture_output=True)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": directory}
    with (
        subprocess.Popen([old_python, "-c", READER], **pipes) as old,
        subprocess.Popen([sys.executable, "-c", READER], **pipes) as new,
    ):
        print(f"{'speed against the release':<26}" + "".join(f"{way:>12}" for way in WAYS))
        for name, store in stores.items():
            cells = []
            for way in WAYS:
                # The first round warms both up.
                turns = [(old, new) if number % 2 else (new, old) for number in range(ROUNDS + 1)]
                rates = [{reader: measure_rate(reader, store, way) for reader in turn} for turn in turns][1:]
                cells.append(statistics.median(item[new] / item[old] for item in rates))
            print(f"{name:<26}" + "".join(f"{cell:>12.2f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
