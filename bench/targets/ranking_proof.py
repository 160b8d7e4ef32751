"""Check that rankings call a tie a tie and see a real gap, and that worker projections hold.

    python bench/targets/ranking_proof.py simulate [--runs N]
    python bench/targets/ranking_proof.py twice | slowed | workers [--runs N]

`simulate` is seeded. The others are real `formatbench run` commands, each reported as it falls:
`twice` enters one format twice, `slowed` sets it against a copy that takes 30% longer, and `workers` projects
two workers from one and compares that with two measured.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from formatbench.formats.raw import Raw

LONGER = 1.3
NOISES = ("16%", "mixed", "heavy tails", "one noisy")


def draw_rates(random: np.random.Generator, noise: str, formats: int, rounds: int) -> np.ndarray:
    """Rates of identical formats by rounds, on a machine that drifts by up to 1.6× between rounds."""
    spread = 0.16 if noise == "16%" else random.uniform(0.10, 0.16, (formats, 1))
    if noise == "one noisy":
        spread[0] *= 3
    size = (formats, rounds)
    errors = random.standard_t(3, size) / 3**0.5 if noise == "heavy tails" else random.normal(size=size)
    return np.exp(spread * errors + random.uniform(0, np.log(1.6), rounds))


def find_slower_formats(rates: np.ndarray, workloads: int) -> list[int]:
    from formatbench.analysis.ranking import rank_by_throughput
    from formatbench.analysis.statistics.significance import find_significant_pairs

    # Nothing is slower unless some pair is separated, and that is far quicker to learn.
    if not find_significant_pairs(np.log(rates), workloads).any():
        return []
    return [
        row
        for row, outcome, _ in rank_by_throughput(rates, workloads, range(len(rates)))
        if outcome == "slower"
    ]


def compute_false_alarm_rate(noise: str, formats: int, workloads: int, rounds: int, runs: int) -> float:
    """The share of whole runs in which any of the identical formats is called slower, in any workload."""
    random = np.random.default_rng(0)
    alarms = (
        any(
            find_slower_formats(draw_rates(random, noise, formats, rounds), workloads)
            for _ in range(workloads)
        )
        for _ in range(runs)
    )
    return sum(alarms) / runs


def compute_detection_rate(
    noise: str, formats: int, workloads: int, rounds: int, runs: int, gap: float, slow: int = 1
) -> float:
    """The share of runs in which one of `slow` formats, which take `gap` times as long, is called slower."""
    random, count = np.random.default_rng(0), 0
    for _ in range(runs):
        rates = draw_rates(random, noise, formats, rounds)
        rates[-slow:] /= gap
        count += formats - 1 in find_slower_formats(rates, workloads)
    return count / runs


def simulate_runs(runs: int) -> Iterator[str]:
    settings = list(product((2, 5, 13, 20), (1, 5)))
    yield f"{'formats × workloads':44}" + "".join(f"{f'{k}×{w}':>6}" for k, w in settings)

    def format_row(title: str, fractions: list[float]) -> str:
        return f"{title:44}" + "".join(f"{100 * fraction:6.1f}" for fraction in fractions)

    for rounds, noise in product((6, 12), NOISES):
        fractions = [compute_false_alarm_rate(noise, k, w, rounds, runs) for k, w in settings]
        yield format_row(f"separated, {rounds} rounds, {noise}", fractions)
    gaps = [(12, 1 / 0.7, "30% lower rate"), (12, LONGER, "30% longer"), (6, 1.5, "1.5×"), (6, 2, "2×")]
    for (rounds, gap, name), noise in [*product(gaps, ["mixed"]), *product(gaps[:2], ["16%"])]:
        fractions = [compute_detection_rate(noise, k, w, rounds, runs // 2, gap) for k, w in settings]
        yield format_row(f"{name} seen, {rounds} rounds, {noise}", fractions)
    for rounds, gap, name in gaps[:2]:
        fractions = [
            compute_detection_rate("mixed", k, w, rounds, runs // 2, gap, slow=k - 1) for k, w in settings
        ]
        yield format_row(f"{name} seen, all but one slow, mixed", fractions)


@dataclass(frozen=True)
class Slowed(Raw):
    """`raw`, with a reader that spins until each `take` has lasted 30% longer."""

    def open(self, location, schema):
        reader = super().open(location, schema)
        take = reader.take

        def take_slowly(indices):
            start = time.perf_counter()
            batch = take(indices)
            end = start + LONGER * (time.perf_counter() - start)
            while time.perf_counter() < end:
                pass
            return batch

        reader.take = take_slowly
        return reader


def run_benchmark(*arguments: str):
    from formatbench.results.file import load_result

    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as directory:
        path = Path(directory, "result.json")
        command = [sys.executable, "-m", "formatbench", "run", *arguments, "--writes", "1", "--no-report"]
        done = subprocess.run([*command, "--dir", directory, "-o", path], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return load_result(path)


def compare_with_raw(other_format: str) -> Iterator[str]:
    from formatbench.analysis.ranking import rank_workloads

    workload = ["--access", "shuffled", "--cache", "warm", "--deliver", "stored", "--rounds", "12"]
    result = run_benchmark("scenes", "--samples", "300", "-f", "raw", "-f", other_format, *workload)
    ((ranking,),) = rank_workloads(result, "scenes").values()
    second = ranking.ranked_cases[1]
    name, ratio = second.case.format.rpartition(":")[2], second.ratio
    yield f"{name}: {second.outcome}, {ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f}) of the leader"


def measure_workers() -> Iterator[str]:
    from formatbench.analysis.scaling import build_scaling_curves

    formats = ["-f", "raw", "-f", "tfrecord"]
    workloads = ["--access=shuffled", "--cache=warm,cold", "--deliver=tensor,stored", "--workers=1,2"]
    for curve in build_scaling_curves(
        run_benchmark("scenes", "--samples", "600", *formats, *workloads), "scenes"
    ):
        if not curve.case.is_limit:
            one, two = curve.points
            gain = two.efficiency.multiply_by(2)
            yield (
                f"{one.case.format}, {one.case.cache}, {one.case.deliver}: 2 workers {gain.value:.2f}× one "
                f"({gain.low:.2f} to {gain.high:.2f}), projected {2 / gain.value - 1:+.0%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("proof", choices=("simulate", "twice", "slowed", "workers"))
    parser.add_argument("--runs", type=int, help="default: 1,000 for each simulated setting, or one real run")
    arguments = parser.parse_args()
    rivals = {"twice": "raw", "slowed": f"{Path(__file__).absolute()}:Slowed"}
    if arguments.proof == "simulate":
        reports = [simulate_runs(arguments.runs or 1000)]
    else:
        other_format = rivals.get(arguments.proof)
        reports = [
            compare_with_raw(other_format) if other_format else measure_workers()
            for _ in range(arguments.runs or 1)
        ]
    for lines in reports:
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
