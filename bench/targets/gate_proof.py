"""Run real gates on a JPEG-decoding loader, and count how they fall.

    python bench/targets/gate_proof.py OUTCOMES.jsonl [--gates N]

There are 50 gates of identical code and 20 of a 20% slowdown, mixed, each a `formatbench loader` command with
its default settings. Each outcome is appended to the file as it falls, and a later call carries on.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

PLAN = ["identical", "identical", "slower", "identical", "identical", "slower", "identical"] * 10
PHOTOS, BATCH, SIDE = 400, 10, 224


def photos(directory: str, repeats: int = 0) -> Iterator[np.ndarray]:
    """Batches of ten. All the work for `repeats` of them is done twice, so 2 is 20% more work."""
    files = sorted(Path(directory).glob("*.jpg"))
    for start in range(0, len(files), BATCH):
        batch = np.empty((BATCH, SIDE, SIDE, 3), np.uint8)
        for position in [*range(BATCH), *range(repeats)]:
            with Image.open(files[start + position]) as image:
                batch[position] = image.convert("RGB").crop((0, 0, SIDE, SIDE))
        yield batch


def write_photos(directory: Path) -> None:
    from formatbench.sources.builtin import open_builtin

    partial = directory.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for batch in open_builtin("photos", PHOTOS).iter_batches():
        for position, number in enumerate(batch["id"]):
            (partial / f"{number:04d}.jpg").write_bytes(batch["image"][position].tobytes())
    partial.rename(directory)


def run_gate(kind: str, directory: Path) -> dict[str, object]:
    command = [sys.executable, "-m", "formatbench", "loader", f"{__file__}:photos", "--json"]
    command += ["--arg", f"folder={directory}", "--arg", f"repeats={2 if kind == 'slower' else 0}"]
    start = time.monotonic()
    gate = subprocess.run([*command, "--base-arg", "repeats=0"], capture_output=True, text=True)
    outcome = {"kind": kind, "exit": gate.returncode, "seconds": time.monotonic() - start}
    if not gate.stdout:
        return {**outcome, "error": gate.stderr}
    result = json.loads(gate.stdout)
    return {**outcome, "turns": result["turns"], **result["decision"]}


def summarize_outcomes(outcomes: list[dict]) -> Iterator[str]:
    for kind in ("identical", "slower"):
        gates = [gate for gate in outcomes if gate["kind"] == kind]
        fell = Counter(gate.get("outcome", "error") for gate in gates)
        yield f"{kind}: {len(gates)} of {PLAN.count(kind)} gates run, {dict(fell)}"
        if slowdowns := [gate["slowdown"] for gate in gates if gate.get("slowdown") is not None]:
            low, middle, high = min(slowdowns), median(slowdowns), max(slowdowns)
            yield f"  estimates {low:+.1%} to {high:+.1%}, median {middle:+.1%}"
    if measured := [gate for gate in outcomes if gate.get("pairs")]:
        seconds, pairs = ([gate[key] for gate in measured] for key in ("seconds", "pairs"))
        yield f"a gate: median {median(seconds):.1f} s, longest {max(seconds):.1f} s"
        yield f"pairs: median {median(pairs):g}, most {max(pairs)}"
        yield f"a pair, with its share of the pilot: median {median(np.divide(seconds, pairs)):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("outcomes", type=Path)
    parser.add_argument("--gates", type=int, default=len(PLAN), help="run at most this many more")
    arguments = parser.parse_args()
    directory = arguments.outcomes.absolute().with_name(f"{arguments.outcomes.stem}-photos")
    if not directory.exists():
        write_photos(directory)
    arguments.outcomes.touch()
    outcomes = [json.loads(line) for line in arguments.outcomes.read_text().splitlines()]
    for kind in PLAN[len(outcomes) :][: arguments.gates]:
        outcomes.append(run_gate(kind, directory))
        with arguments.outcomes.open("a") as file:
            print(json.dumps(outcomes[-1]), file=file)
    print("\n".join(summarize_outcomes(outcomes)))


if __name__ == "__main__":
    main()
