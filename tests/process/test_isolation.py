import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from formatbench.errors import DamagedError, WorkerError
from formatbench.process.child import ChildExitedError
from formatbench.process.importing import import_from_path
from formatbench.process.isolation import iterate_in_subprocess

PRODUCERS = """
import os, time
def yield_pid_then_call(function):
    print("output that is no part of the protocol")
    yield os.getpid()
    function()
def raise_error(error):
    raise error
"""


@pytest.fixture
def producers(tmp_path, monkeypatch):
    (tmp_path / "producers.py").write_text(PRODUCERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_from_path(tmp_path / "producers.py")
    del sys.modules["producers"]


def test_items_of_any_size_arrive_in_order():
    expected = [b"", b"\n" * 3_000_000, None, {"a": 1}]
    assert list(iterate_in_subprocess(partial(list, expected), 60)) == expected


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [(DamagedError("bad page"), DamagedError, "^bad page"), (KeyError("a"), WorkerError, "^KeyError: 'a'")],
)
def test_an_exception_is_raised_in_the_parent(producers, error, expected_type, message):
    with pytest.raises(expected_type, match=message):
        list(iterate_in_subprocess(partial(producers.raise_error, error), 60))


def test_a_crash_is_raised_after_the_earlier_items(producers):
    crash = partial(signal.raise_signal, signal.SIGKILL)
    items = iterate_in_subprocess(partial(producers.yield_pid_then_call, crash), 60)
    assert next(items) != os.getpid()
    with pytest.raises(ChildExitedError, match="crashed"):
        next(items)


def test_a_hang_times_out():
    with pytest.raises(TimeoutError):
        next(iterate_in_subprocess(partial(time.sleep, 600), 0.2))


def test_closing_the_generator_ends_the_child(producers):
    items = iterate_in_subprocess(partial(producers.yield_pid_then_call, partial(time.sleep, 600)), 60)
    pid = next(items)
    items.close()
    assert not psutil.pid_exists(pid)


def test_a_script_needs_no_main_guard_and_its_child_exits_when_it_is_killed(tmp_path, producers):
    (tmp_path / "script.py").write_text("""
import functools, os, time, producers
from formatbench.process.isolation import iterate_in_subprocess
hang = functools.partial(time.sleep, 600)
items = iterate_in_subprocess(functools.partial(producers.yield_pid_then_call, hang), 60)
print(next(items), flush=True)
os.kill(os.getpid(), 9)
""")
    pid = int(subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True).stdout)
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
