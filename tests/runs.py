"""Real runs on tiny datasets, and fake results with known figures."""

import os
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from formatbench.benchmark.run import Run
from formatbench.images.spec import Loss
from formatbench.results.schema import (
    DatasetRecord,
    Machine,
    ReadRecord,
    Request,
    Result,
    Settings,
    StoreRecord,
    Trial,
)
from formatbench.sources.dataset import Dataset, DatasetInfo
from samples import make_batch, split_batch

BAD_FORMAT_PREFIX = f"{Path(__file__).with_name('bad_formats.py')}:"
COMMAND = [sys.executable, "-m", "formatbench"]


class TinyDataset(Dataset):
    def __init__(self, kind="pixels", count=40, seed=0):
        self.batch, schema = make_batch(kind, count, seed)
        self.info = DatasetInfo("tiny", "generated", schema.form, count)

    def iter_batches(self):
        return iter(split_batch(self.batch, 16))


def plan_run(directory, dataset=None, **request):
    """A run of one round and one write, whose trials are a single pass."""
    (directory / "scratch").mkdir(parents=True)
    request = Request(**{"rounds": 1, "writes": 1, "batch_size": 8} | request)
    run = Run(request, [dataset or TinyDataset()], directory / "scratch", "test")
    run.result.settings = replace(run.result.settings, trial_seconds=0.0, pass_seconds=30.0)
    return run


def run_benchmark(directory, dataset=None, timeout_seconds=60, **request):
    run = plan_run(directory, dataset, **request)
    run.measure(directory / "result.json", timeout_seconds, lambda activity, fraction: None)
    return run.result


def run_cli_subprocess(*arguments, cwd, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | environment)


def make_case(label, rates, dataset="cells", **fields):
    """Return a case whose trials ran at `rates` samples per second, with 1,000 bytes per sample."""
    trials = [
        Trial(
            round=index,
            samples=1000,
            bytes=1_000_000,
            seconds=1000 / rate,
            cpu_seconds=500 / rate,
            disk_bytes=0,
            first_batch_seconds=0.001,
            peak_memory_bytes=1,
            core=1,
        )
        for index, rate in enumerate(rates)
    ]
    defaults = {"form": "encoded", "access": "sequential", "cache": "warm", "deliver": "stored"}
    if label.startswith("plain-read"):
        defaults["driver"] = "plain-read"
    return ReadRecord(
        store=f"{dataset}/{label}",
        dataset=dataset,
        format=label,
        batch_size=32,
        pass_samples=1000,
        trials=trials,
        **defaults | fields,
    )


def make_result(*cases, **dataset_fields):
    stores = {case.store: case for case in cases if case.has_store}
    return Result(
        machine=Machine(
            system="Linux", processor="CPU", cores=2, memory_bytes=10**9, filesystem="ext4", device="d"
        ),
        versions={"python": "3.11"},
        command="formatbench run",
        commit=None,
        started="2026-01-01T00:00:00+00:00",
        finished="2026-01-01T00:02:00+00:00",
        request=Request(),
        settings=Settings(
            rounds=len(cases[0].trials), writes=3, seed=0, trial_seconds=0.25, pass_seconds=1.0
        ),
        datasets=[
            DatasetRecord(
                name=name,
                samples=1000,
                boxes=1,
                fingerprint="v1:0",
                layout="voc",
                form="encoded",
                **dataset_fields,
            )
            for name in dict.fromkeys(case.dataset for case in cases)
        ],
        stores=[
            StoreRecord(
                id=case.store,
                dataset=case.dataset,
                format=case.format,
                adapter="raw",
                form=case.form,
                verified=True,
                bytes=2_000_000 * (index + 1),
                allocated_bytes=2_100_000 * (index + 1),
                files=3,
                write_seconds=[0.5, 0.25, 2.0],
                losses=tuple(Loss("earlier", description) for description in case.lossy),
            )
            for index, case in enumerate(stores.values())
        ],
        reads=list(cases),
    )


def make_training_case(label, rate, rounds=6, trial=None, **fields):
    """A steady case of shuffled reading to tensors. `trial` holds fields for each of its trials."""
    rates = rate if isinstance(rate, list) else [rate] * rounds
    case = make_case(label, rates, **{"access": "shuffled", "deliver": "tensor"} | fields)
    case.trials = [replace(base_trial, **trial or {}) for base_trial in case.trials]
    return case
