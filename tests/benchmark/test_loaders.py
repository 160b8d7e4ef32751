"""Cases that are timed in the process that consumes their batches."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from forks import use_fork_server
from formatbench import Loader
from formatbench.benchmark import jobs
from formatbench.benchmark.drivers import consumer, dataloader
from formatbench.benchmark.drivers.pillow import PillowPipeline
from formatbench.benchmark.drivers.workers import ForkedWorkers, TorchWorkers
from formatbench.benchmark.runner.aggregate import aggregate_trial
from formatbench.benchmark.user_code import load_function
from formatbench.benchmark.worker import stopwatch
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.trial import TrialRunner
from formatbench.collation.python_values import get_field_values
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.errors import FormatbenchError, InputError, VerificationError
from formatbench.images.fit import FITS
from formatbench.results.file import load_result
from formatbench.results.runs import from_result
from formatbench.results.schema import Goal, LoaderSettings, ReadSettings
from formatbench.sources.baseline import Baseline, ImageFilesBaseline
from formatbench.sources.open_source import SourceOptions, open_dataset
from runs import TinyDataset, run_benchmark
from saved_runs import run_in_process

# The baseline's workers fork, as DataLoader's do. Other tests leave threads in this process.
FORKS_WORKERS = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded:DeprecationWarning", "ignore:lance is not fork-safe"
)
SPY_TRANSFORM_SOURCE = """
import gc, json, os, time
def spy(sample):
    facts = dict(os.environ, cores=len(os.sched_getaffinity(0)), frozen=gc.get_freeze_count())
    with open({seen!r}, "w") as file:
        json.dump(facts, file)
    spy.memory = getattr(spy, "memory", None) or b"x" * 60_000_000
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass
    return sample
"""
PLUGIN_SOURCE = """
from pathlib import Path
from formatbench import StockReader
from formatbench.formats.raw import Raw
class Mine(Raw):
    stock_reader = StockReader("a map", {{"reader": "mmap"}}, random_access=False)
    def open(self, location, schema):
        Path({seen!r}).write_text(self.reader)
        return super().open(location, schema)
"""


class DatasetWithImageFiles(TinyDataset):
    """A dataset whose images are also files in a directory."""

    def __init__(self, directory):
        super().__init__("encoded", 40)
        self.directory = directory
        for index, image in enumerate(self.batch["image"]):
            with open(directory / f"{index}.jpg", "wb") as file:
                file.write(image.tobytes())
                file.flush()
                os.fsync(file.fileno())

    def get_baseline(self):
        return ImageFilesBaseline("your files", self.directory, [f"{index}.jpg" for index in range(40)])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return PreparedSource(
        TinyDataset("encoded", 40), tmp_path_factory.mktemp("prepared"), (12, 16)
    ).source_store


@pytest.fixture
def job(tmp_path, store):
    np.save(tmp_path / "sizes.npy", np.full((2, 40), 100))
    loader_settings = LoaderSettings(size=(16, 12))
    settings = ReadSettings(
        access="shuffled",
        cache="warm",
        deliver="tensor",
        through="loader",
        workers=2,
        batch_size=4,
        loader=loader_settings,
    )
    reference = jobs.StoreReference(str(store.location), "raw", {})
    return jobs.ReadJob(reference, settings, 0, 0, 0, 0.0, str(tmp_path / "sizes.npy"), can_evict=False)


@pytest.fixture
def scripted_trial(monkeypatch, store, job):
    """A trial of a loader whose first epoch starts in 100 s, others in 3 s, and whose cycles take 1 s."""
    now = [0.0]
    for module in (consumer, stopwatch):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def run_trial(pass_seconds, ids=range(40), planned=None):
        class Scripted(consumer.ConsumerDriver):
            def iter_batches(self, epoch, cycle_count):
                now[0] += 3 if epoch else 100
                for index, start in enumerate(range(0, len(ids), 4)):
                    now[0] += 1 - index % 2
                    yield {"id": np.array(ids[start : start + 4])}
                now[0] += 2

            def plan_batch_ids(self, epoch):
                return planned

        monkeypatch.setattr("pkgutil.resolve_name", lambda name: Scripted)
        timed_job = replace(job, pass_seconds=pass_seconds)
        return aggregate_trial(
            timed_job, TrialRunner(store, timed_job, lambda: None, Barrier(job.rank)).run_trial(None).logs, 40
        )

    return run_trial


def test_full_epoch_includes_start_and_end_but_not_first_startup(scripted_trial):
    trial = scripted_trial(pass_seconds=100)
    assert (trial.samples, trial.seconds, trial.startup_seconds) == (40, 3 + 5 + 2, 101)


def test_partial_epoch_is_whole_cycles_plus_its_fraction_of_the_start(scripted_trial):
    trial = scripted_trial(pass_seconds=1)
    assert (trial.samples, trial.open_seconds, trial.first_batch_seconds) == (16, 3, 4)
    assert trial.seconds == pytest.approx(2 + 3 * 16 / 40)


@pytest.mark.parametrize(
    ("ids", "planned", "message"),
    [
        (range(39), None, "39 samples; expected 40"),
        ([0, 0, *range(2, 40)], None, "duplicate sample 0"),
        ([*range(39), 40], None, "sample 40"),
        (range(40), np.split(np.arange(40)[::-1], 10), "sample 0 at index 0; expected sample 39"),
        ([], None, "no samples"),
    ],
)
def test_ids_are_checked(scripted_trial, ids, planned, message):
    with pytest.raises(VerificationError, match=message):
        scripted_trial(100, ids, planned)


@use_fork_server()
def test_a_loader_runs_in_an_ordinary_process_and_its_whole_tree_is_counted(tmp_path, monkeypatch):
    for name in ("MALLOC_MMAP_THRESHOLD_", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "spy.py").write_text(SPY_TRANSFORM_SOURCE.format(seen=str(tmp_path / "seen")))
    loader_settings = LoaderSettings(transform=f"{tmp_path}/spy.py:spy")
    (case,) = run_benchmark(
        tmp_path, formats=("raw",), through=("loader",), workers=(2,), loader=loader_settings
    ).reads
    assert not case.reason
    (trial,) = case.trials
    seen = json.loads((tmp_path / "seen").read_text())
    assert not {"MALLOC_MMAP_THRESHOLD_", "OMP_NUM_THREADS"} & seen.keys()
    assert (seen["cores"], seen["frozen"], trial.core) == (len(os.sched_getaffinity(0)), 0, None)
    assert trial.cpu_seconds > 40 * 0.005
    assert trial.peak_memory_bytes > 2 * 60e6
    assert trial.samples == case.pass_samples == 40
    assert case.shuffle.quality > 0.5


@pytest.mark.needs("torch")
@use_fork_server()
def test_the_loader_is_measured_beside_the_baseline_cold_and_warm(cold_disk):
    directory = cold_disk()
    request = {"goal": Goal(need=10), "workers": (2,), "cache": ("cold", "warm"), "tensor_size": (8, 8)}
    result = run_benchmark(
        directory, DatasetWithImageFiles(cold_disk()), formats=("raw", "jpeg"), through=("loader",), **request
    )
    assert {read.reason for read in result.reads} == {None}
    assert [read.driver for read in result.reads] == [*["loader"] * 4, *["baseline"] * 2]
    for read in result.reads:
        assert (read.trials[0].disk_bytes > 0) == (read.cache == "cold")
    assert len(from_result(load_result(directory / "result.json")).cases) == 6 + 2


@pytest.mark.needs("torch")
@use_fork_server()
def test_selected_store_is_also_read_through_dataloader(tmp_path):
    result = run_benchmark(
        tmp_path, formats=("raw",), through=("loader",), workers=(1,), rounds=6, step_seconds=9.0
    )
    assert [(read.driver, len(read.trials)) for read in result.reads] == [("loader", 6), ("dataloader", 6)]
    assert all(read.trials[0].busy_share > 0.99 for read in result.reads)


@pytest.mark.parametrize(
    "recipe",
    [
        *({"size": (16, 12), "fit": fit} for fit in FITS),
        {"size": (16, 12), "fit": "random-resized-crop", "scale": (0.5, 0.6), "ratio": (1, 2)},
        {"size": (16, 12), "fit": "center-crop", "crop_pct": 0.8},
        {"fit": None},
    ],
)
def test_the_plain_dataset_makes_the_same_input_as_the_loader(store, recipe):
    def darken_image(sample):
        return sample | {"image": sample["image"][:8, :8] // 2}

    batch = next(store.iter_batches(8))
    loader_settings = LoaderSettings(flip=True, **recipe)
    images = get_field_values(batch, store.schema["image"], "encoded")
    images, values = PillowPipeline(store.schema, loader_settings, darken_image, 5)(images, batch, 0)
    with Loader(store, 8, seed=5, transform=darken_image, workers=0, **loader_settings.keywords) as loader:
        expected = next(iter(loader))
    assert np.abs(np.stack(images) - expected["image"]).max() * 255 < 1.01
    assert values.keys() | {"image"} == expected.keys()
    assert np.array_equal(np.concatenate(values["boxes"]), np.concatenate(expected["boxes"]))


def iter_uneven_batches(epoch, worker):
    for index in range(3 - 2 * worker):
        if epoch == 9:
            raise KeyError("lost")
        yield [np.full(2, epoch, np.float32)], {"id": (worker, index)}


@FORKS_WORKERS
@pytest.mark.parametrize(
    "workers_class", [ForkedWorkers, pytest.param(TorchWorkers, marks=pytest.mark.needs("torch"))]
)
def test_workers_are_read_round_robin_and_leak_no_batches_into_the_next_epoch(workers_class):
    workers = workers_class(iter_uneven_batches, 2)
    first = workers.iter_batches(0, 1)
    assert [next(first)["id"], next(first)["id"]] == [(0, 0), (1, 0)]
    for epoch in (1, 2):
        batches = list(workers.iter_batches(epoch, None))
        assert [batch["id"] for batch in batches] == [(0, 0), (1, 0), (0, 1), (0, 2)]
        assert [batch["image"].tolist() for batch in batches] == [[[epoch, epoch]]] * 4
    with pytest.raises(FormatbenchError, match="KeyError: 'lost'"):
        list(workers.iter_batches(9, None))
    workers.close()


@pytest.mark.slow
@use_fork_server()
def test_stock_opens_the_same_store_with_the_library_reader(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE.format(seen=str(tmp_path / "seen")))
    formats = ("raw", f"{tmp_path}/mine.py:Mine")
    result = run_benchmark(tmp_path, formats=formats, through=("stock",), workers=(2,), buffer_samples=8)
    assert [(read.access, read.reason, len(read.trials)) for read in result.reads] == [
        ("shuffled", "the format has no library reader", 0),
        ("shuffled", "a map only reads sequentially; see --access buffered", 0),
        ("buffered", "the format has no library reader", 0),
        ("buffered", None, 1),
    ]
    assert (tmp_path / "seen").read_text() == "mmap"
    assert [store.options["reader"] for store in result.stores] == ["auto", "auto"]


class StreamedBaseline(Baseline):
    random_access = False

    def stream_images(self, worker_index, worker_count, seed):
        return (
            (index, Path(self.files[index]).read_bytes()) for index in range(worker_index, 40, worker_count)
        )


@FORKS_WORKERS
@pytest.mark.parametrize("kind", ["files", "stream", "stand-in"])
def test_a_baseline_is_read_without_torch(tmp_path, monkeypatch, store, job, kind):
    from formatbench.benchmark.runner.baseline import save_baseline

    monkeypatch.setattr(dataloader, "_has_torch", lambda: False)
    files = DatasetWithImageFiles(tmp_path).get_baseline()
    stream = StreamedBaseline("a library", None, [f"{tmp_path}/{name}" for name in files.files])
    path = save_baseline({"files": files, "stream": stream}.get(kind), store, tmp_path)
    job = replace(
        job, settings=replace(job.settings, driver="baseline"), baseline_path=str(path), pass_seconds=100
    )
    timed = TrialRunner(store, job, lambda: None, Barrier(job.rank)).run_trial(None)
    assert aggregate_trial(job, timed.logs, 40).samples == 40
    assert timed.shuffle


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f.py", "as in file.py:function"),
        ("no.py:f", "no file"),
        ("f.py:g", "no function"),
        ("bad.py:f", "does not load"),
    ],
)
def test_a_transform_that_cannot_be_loaded_gets_one_message(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "f.py").write_text("g = 1")
    (tmp_path / "bad.py").write_text("1 / 0")
    with pytest.raises(InputError, match=message):
        load_function("--transform", text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--flip", "--flip only has an effect on loaders"),
        ("--need 5 --through reader --fit letterbox", "--fit only has an effect on loaders"),
        ("--crop-pct 0.9 --through loader", "crop_pct has no effect with fit='stretch'"),
        ("--interpolation bicubic", "--interpolation only has an effect on loaders"),
        ("--through loader --fit none", "--fit none leaves resizing to --transform"),
        ("--through loader --fit leterbox", "Did you mean 'letterbox'"),
        ("--through torch", "--through cannot be 'torch'"),
        ("--through loader --deliver stored", "A loader delivers tensors"),
        ("--through loader --transform absent.py:f", "there is no file absent.py"),
    ],
)
def test_invalid_flags_are_rejected_before_any_work(tmp_path, flags, message):
    process = run_in_process("run", "digits", "--samples", 8, *flags.split(), cwd=tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in " ".join(process.stderr.split())


def test_directory_baseline_has_exactly_the_samples_of_the_run(tmp_path):
    for index, image in enumerate(TinyDataset("encoded", 12).batch["image"]):
        (tmp_path / f"{index}.jpg").write_bytes(image.tobytes()[: 20 if index % 3 == 1 else None])
    dataset = open_dataset(str(tmp_path), SourceOptions(samples=9))
    images = [image.tobytes() for batch in dataset.iter_batches() for image in batch["image"]]
    assert 4 < len(images) < 9
    assert list(dataset.get_baseline().read_images(np.arange(len(images)))) == images
    assert len(dataset.get_baseline().files) == len(images)
