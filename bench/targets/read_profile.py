"""Where each read path's time goes: `python bench/targets/read_profile.py [FORMAT...]`.

Each store is read warm, as stored, by the passes that a trial times. Its rate is paired with `plain-read`.
Further passes are then sampled, and each sample is charged to the innermost line of ours that was running.
"""

import linecache
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from adapter_speed import DATASETS, configure_like_measuring_process

import formatbench
from formatbench.analysis.statistics.estimates import estimate_paired_ratio
from formatbench.benchmark import jobs
from formatbench.benchmark.drivers.base import PassResult
from formatbench.benchmark.drivers.plain_read import PlainDriver
from formatbench.benchmark.drivers.read_order import ReadOrder
from formatbench.benchmark.drivers.reader import ReaderDriver
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.formats.registry import list_format_names, parse_format
from formatbench.images.spec import ImageSpec
from formatbench.results.schema import ReadSettings
from formatbench.sources.builtin import open_builtin
from formatbench.storage.local.page_cache import PageCache
from formatbench.stores.store import Store, plan_manifest, write_store
from formatbench.stores.verify import verify_store

ROUNDS, TRIAL_SECONDS, SAMPLED_SECONDS, SAMPLE_SECONDS, LINES = 6, 0.05, 0.6, 0.0003, 3
# Some formats take seconds over a shuffled epoch of small samples.
MOST_SHUFFLED_BATCHES = {"parquet": 4, "zarr": 4}
PACKAGE = f"{Path(formatbench.__file__).parent}/"


def measure_rate(read: Callable[[], PassResult], min_seconds: float, samples: int) -> float:
    seconds = delivered = 0.0
    while seconds < min_seconds:
        done = read()
        seconds += done.read_cost.seconds + done.open_cost.seconds * len(done.ids) / samples
        delivered += len(done.ids)
    return delivered / seconds


def measure_seconds_by_line(work: Callable[[], object]) -> Counter[tuple[str, int]]:
    """Python handles a signal only after a call into C has returned, so samples are weighted by their gap."""
    seconds, last = Counter[tuple[str, int]](), time.perf_counter()

    def record_sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        gap = time.perf_counter() - last
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        if frame and frame.f_lineno:
            seconds[frame.f_code.co_filename, frame.f_lineno] += gap
        last = time.perf_counter()

    signal.signal(signal.SIGALRM, record_sample)
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS, SAMPLE_SECONDS)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds


def profile_reader(store: Store, prepared: PreparedSource, job: jobs.ReadJob) -> None:
    form, samples = store.schema.form, store.schema.samples
    route = next(ReadOrder(job, samples, None).iter_pass_plans())
    sizes = prepared.compute_sample_bytes(ImageSpec(form))
    ours = ReaderDriver(store, job, Barrier(job.rank), sizes)
    plain = PlainDriver(prepared.get_store(ImageSpec(form)), job, Barrier(job.rank), sizes)
    sides = [lambda: ours.run_pass(route), lambda: plain.run_pass(route)]
    rates: tuple[list[float], list[float]] = [], []
    for number in range(ROUNDS):
        for side in (0, 1) if number % 2 else (1, 0):
            rates[side].append(measure_rate(sides[side], TRIAL_SECONDS, samples))
    ratio = estimate_paired_ratio(*rates)
    print(f"{store.manifest.format}, {prepared.info.name}, {job.settings.access}: ", end="")
    print(f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) of plain-read")
    seconds = measure_seconds_by_line(lambda: measure_rate(sides[0], SAMPLED_SECONDS, samples))
    for (file, line), spent in seconds.most_common(LINES):
        path, text = f"{file.removeprefix(PACKAGE)}:{line}", linecache.getline(file, line).strip()
        print(f"  {spent / seconds.total():4.0%} {path:36} {text[:80]}", flush=True)


def main(names: list[str], directory: Path) -> None:
    configure_like_measuring_process()
    for dataset, (samples, batch_size) in DATASETS.items():
        (directory / dataset).mkdir()
        prepared = PreparedSource(open_builtin(dataset, samples), directory / dataset)
        for text in names:
            name, format = parse_format(text)
            forms = format.abilities.forms
            source = prepared.get_store(
                ImageSpec(prepared.info.form if prepared.info.form in forms else forms[0])
            )
            path = directory / "store"
            store = write_store(path, *plan_manifest(name, format, source.manifest), source.iter_batches())
            borrowed = verify_store(store, source, batch_size, lambda: None)
            for access, fields in (("sequential", borrowed.scan), ("shuffled", borrowed.take)):
                for cache in map(PageCache, (path, source.location.path)):
                    cache.evict()
                    cache.warm()
                most = MOST_SHUFFLED_BATCHES.get(name, samples) if access == "shuffled" else samples
                job = jobs.ReadJob(
                    store=jobs.StoreReference(str(path), name, {}),
                    settings=ReadSettings(
                        access=access, cache="warm", deliver="stored", batch_size=batch_size, copied=fields
                    ),
                    pass_samples=min(samples, most * batch_size),
                    seed=0,
                    round=0,
                    seconds=0,
                    sizes_path="",
                )
                profile_reader(store, prepared, job)
            store.location.remove()
        shutil.rmtree(directory / dataset)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=".") as scratch:
        main(sys.argv[1:] or list_format_names(), Path(scratch).absolute())
