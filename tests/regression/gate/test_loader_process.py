"""Real loaders in real processes."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest

from formatbench.process.tree import ProcessTree
from formatbench.regression.gate.loader_process import (
    LoaderError,
    LoaderSpec,
    _compute_wait_quantile,
    start_loader,
)
from formatbench.regression.gate.single import measure_loader
from loaders import HERE
from saved_runs import run_in_process


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within 60 s"
        time.sleep(0.01)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_process_tree(name):
    (root,) = (child for child in psutil.Process().children() if name in " ".join(child.cmdline()))
    return [root, *root.children(recursive=True)]


def test_the_whole_tree_is_suspended_between_turns_counted_and_ended():
    with start_loader(LoaderSpec(HERE + "start_workers", {"megabytes": 40}), 60) as process:
        tree = find_process_tree("start_workers")
        process.run_turn(seconds=0.2)
        wait_until(lambda: {member.status() for member in tree} == {psutil.STATUS_STOPPED})
        workers_cpu = sum(member.cpu_times().user for member in tree[1:])
        process.run_turn(seconds=0.2)
        assert sum(member.cpu_times().user for member in tree[1:]) > workers_cpu
        trial = process.finish()
    assert trial.processes == 3
    assert 80e6 < trial.peak_memory_bytes < 140e6
    wait_until(lambda: not any(map(is_alive, tree)))


def test_a_suspended_loader_ends_when_its_parent_is_killed():
    code = (
        "import time; from formatbench.regression.gate.loader_process import *\n"
        f"with start_loader(LoaderSpec({HERE + 'make_batches'!r}), 60): print(flush=True); time.sleep(100)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (probe,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: not is_alive(probe))


@pytest.mark.parametrize(("batches", "epoch"), [(5, 20), (-1, None)])
def test_short_and_endless_loaders_are_measured(batches, epoch):
    head = measure_loader(LoaderSpec(HERE + "make_batches", {"batches": batches}), 0.01, 2, 60).head
    assert (head.epoch_samples, head.batch_samples, len(head.trials)) == (epoch, 4, 2)
    assert all(trial.samples == 4 * trial.batches > 0 for trial in head.trials)
    assert head.versions["python"] == sys.version.split()[0]


def test_stall_quantiles_come_from_the_bins():
    waits = [(0, 2), (-100, 98)]
    assert (_compute_wait_quantile(waits, 0.5), _compute_wait_quantile(waits, 0.99)) == (
        pytest.approx(0.368, abs=1e-3),
        1,
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("make_broken_loader", {"failure": "raise"}, r"raised KeyError at .*loaders.py, line \d+: 'lost'"),
        ("make_broken_loader", {"failure": "crash"}, r"crashed \(Killed"),
        ("make_broken_loader", {"failure": "crash before its worker"}, r"crashed \(Killed"),
        ("make_broken_loader", {"failure": "exit"}, "exited with status 7"),
        ("make_broken_loader", {"failure": "hang"}, "time limit of 1 s"),
        ("make_broken_loader", {"failure": "empty"}, "yields no batches"),
        ("make_batches", {"batches": 1}, "no samples come after an epoch's first batch"),
        ("make_batches", {"colour": 1}, "unexpected keyword argument 'colour'"),
        ("return_none", {}, "returned a NoneType"),
        ("absent", {}, "has no 'absent'"),
        ("HERE", {}, "is a str"),
    ],
)
def test_a_broken_loader_gets_one_message(name, arguments, message):
    with pytest.raises(LoaderError, match=message):
        measure_loader(LoaderSpec(HERE + name, arguments), 0.01, 1, 1 if "limit" in message else 60)


@contextmanager
def start_loader_that_exits_between_polls(tmp_path, fails):
    """Start a blocked loader, which responds and exits while its memory is being sampled."""
    with start_loader(
        LoaderSpec(HERE + "make_blocked_loader", {"until": str(tmp_path / "go"), "fails": fails}), 60
    ) as process:
        (probe,) = find_process_tree("make_blocked_loader")
        if not fails:
            process.run_turn(40)

        def release_loader(tree):
            (tmp_path / "go").touch()
            wait_until(lambda: not is_alive(probe))

        with mock.patch.object(ProcessTree, "sample_usage", release_loader):
            yield process


def test_a_loader_that_exits_right_after_its_last_response_is_measured(tmp_path):
    with start_loader_that_exits_between_polls(tmp_path, fails=False) as process:
        process.finish(describe=True)
    assert process.record.declared_batches == 9


def test_the_error_of_a_loader_that_exits_immediately_is_reported(tmp_path):
    with (
        start_loader_that_exits_between_polls(tmp_path, fails=True) as process,
        pytest.raises(LoaderError, match="'lost'"),
    ):
        process.run_turn(40)


def test_a_store_reader_is_measured(tmp_path):
    assert not run_in_process(
        "convert", "digits", "store", "-f", "raw", "--samples", 50, cwd=tmp_path
    ).returncode
    head = measure_loader(
        LoaderSpec(HERE + "open_store", {"directory": str(tmp_path / "store")}), 0.01, 1, 60
    ).head
    assert (head.epoch_samples, head.batch_samples) == (50, 8)


@pytest.mark.parametrize(
    ("name", "counted_by", "processes"),
    [
        pytest.param("make_torch_loader", "len(batch[0])", 3, marks=pytest.mark.needs("torch")),
        pytest.param("make_tf_pipeline", "len(batch['image'])", 1, marks=pytest.mark.needs("tensorflow")),
    ],
)
def test_a_prefetching_framework_is_measured_in_turns(name, counted_by, processes):
    with start_loader(
        LoaderSpec("loaders:" + name, working_directory=Path(__file__).parents[2]), 120
    ) as process:
        for samples in range(40, 400, 40):
            process.run_turn(samples)
            wait_until(
                lambda: (
                    {m.status() for m in find_process_tree(name) if is_alive(m)} == {psutil.STATUS_STOPPED}
                )
            )
        trial = process.finish(describe=True)
    assert (process.record.epoch_samples, process.record.counted_by) == (250, counted_by)
    assert (process.record.declared_batches, trial.samples) == (32, process.samples_read - 2 * 8)
    assert trial.processes >= processes
    assert any(library.startswith(("torch", "tensorflow")) for library in process.record.versions)
