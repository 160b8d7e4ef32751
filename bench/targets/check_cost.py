"""The cost of checksums: the default rate against that with `check=False`, in alternating warm epochs.

    python bench/targets/check_cost.py FOLDER

The first call writes the stores there. `bare` is the same reading with no guard against a store that changes.
It compares CPU time.
"""

import sys
import time
from collections.abc import Callable, Iterable
from operator import truediv
from pathlib import Path
from statistics import median

import formatbench
from formatbench.cli.app import app
from formatbench.stores.store import Store

STORES = {"photos raw": 256, "thumbs raw": 10_000, "thumbs hdf5": 10_000}
ROUNDS = 9


def format_ratios(epochs: dict[str, Callable[[], Iterable[object]]]) -> str:
    """Each rate against the first, paired by round."""
    seconds: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(1 + ROUNDS):
        for name, epoch in epochs.items():
            start = time.process_time()
            for _ in epoch():
                pass
            seconds[name].append(time.process_time() - start)
    first, *_ = seconds.values()
    fractions = {name: median(map(truediv, first[1:], own[1:], strict=True)) for name, own in seconds.items()}
    return ", ".join(
        f"{name} {fractions[name]:.2f} ({median(seconds[name]) * 1e3:.1f} ms)" for name in seconds
    )


def measure_store(store: Path) -> None:
    plain, checked = (formatbench.open(store, check=check) for check in (False, None))
    bare = formatbench.Samples(Store.load(store), plain.schema.form)
    stored = {"unchecked": plain, "default": checked, "bare": bare}
    epochs = {name: lambda own=own: own.batches(32, shuffle=True) for name, own in stored.items()}
    print(f"{store.name}, {len(plain):,} samples as stored:", format_ratios(epochs))
    loaders = {
        name: formatbench.Loader(store, 32, shuffle=True, workers=0, check=check)
        for name, check in (("unchecked", False), ("default", None))
    }
    print(
        f"{store.name}, through Loader:", format_ratios({name: own.__iter__ for name, own in loaders.items()})
    )


def main() -> None:
    directory = Path(sys.argv[1])
    if not directory.exists():
        for name, samples in STORES.items():
            source, format = name.split()
            app(
                ["convert", source, str(directory / name), "-f", format, f"--samples={samples}"],
                standalone_mode=False,
            )
        print("The stores are written. Run this again to measure.")
        return
    for name in STORES:
        measure_store(directory / name)


if __name__ == "__main__":
    main()
