"""Does a training loop get the verdict's rate? `python bench/targets/promised_rate.py SOURCE [FLAG...]`.

Each try is a whole `formatbench run` through `Loader` with 2 workers, and then `training_loop.py` on a store
that `convert` wrote, with the keywords that the verdict gave. The flags, such as `--samples`, go to both
commands. The target is a median ratio within 15% of 1. It exits 1 on a miss.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

TRIES, LOOP_SECONDS, TOLERANCE = 5, 3, 0.15
FORMAT = ("-f", "raw")
RUN = ("--through", "loader", "--workers", "2", "--writes", "1", "--no-report")


def run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stderr}")
    return done.stdout


def main(source: str, flags: list[str], directory: Path) -> int:
    run_python("-m", "formatbench", "convert", source, directory / "store", *FORMAT, *flags)
    ratios = []
    for number in range(TRIES):
        result = directory / f"{number}.json"
        run_python(
            "-m", "formatbench", "run", source, *FORMAT, *flags, *RUN, "--dir", directory, "-o", result
        )
        (verdict,) = json.loads(result.read_text())["verdict"]
        script, keywords = Path(__file__).with_name("training_loop.py"), json.dumps(verdict["loader"])
        rate = float(run_python(script, directory / "store", keywords, LOOP_SECONDS))
        ratios.append(rate / verdict["samples_per_second"])
        print(
            f"verdict {verdict['samples_per_second']:9,.0f}/s  loop {rate:9,.0f}/s  {ratios[-1]:.2f}",
            flush=True,
        )
    met = abs(median(ratios) - 1) <= TOLERANCE
    print(f"{source}: the loop got {median(ratios):.2f} of the verdict's rate: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as scratch:
        sys.exit(main(sys.argv[1], sys.argv[2:], Path(scratch).absolute()))
