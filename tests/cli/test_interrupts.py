"""Signals are real here, so each scenario runs in a new interpreter."""

import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from formatbench import convert
from formatbench.cli import app
from formatbench.process import signals

PRELUDE = """
import signal, sys, time, weakref
from contextlib import suppress
from pathlib import Path
from formatbench.process.signals import handle_signals, raise_if_interrupted

signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupt_directly():
    signal.raise_signal(signal.SIGINT)

def interrupt_in_callback():
    target = set()
    reference = weakref.ref(target, lambda _: interrupt_directly())
    del target

def interrupt_in_finalizer():
    type("Finalized", (), {"__del__": lambda self: interrupt_directly()})()

def interrupt_and_suppress():
    with suppress(BaseException):
        interrupt_directly()

def interrupt_and_wrap():
    try:
        interrupt_directly()
    except KeyboardInterrupt:
        raise OSError("the source of rows failed") from None

def interrupt_while_writing(interrupt):
    from formatbench.conversion.spool import Spool
    Spool.free_chunk = lambda *arguments: interrupt()
"""
DISCARDED = ["interrupt_in_callback", "interrupt_in_finalizer"]


def run_program(source, directory):
    command = [sys.executable, "-c", PRELUDE + source]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("ignored", [None, signal.SIGHUP])
def test_sigterm_and_sighup_are_handled_like_sigint_unless_ignored(ignored):
    with (
        mock.patch("signal.getsignal", lambda number: signal.SIG_IGN if number == ignored else None),
        mock.patch("signal.signal") as install,
        mock.patch.object(app, "app"),
    ):
        app.main()
    expected = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} - {ignored}
    assert {call.args[0] for call in install.mock_calls} == expected


def test_a_repeated_signal_does_not_abort_the_cleanup(monkeypatch):
    raise_times = []

    def send_signals(handler):
        for now in (0, 0.1, 2, 4):
            monkeypatch.setattr(signals, "monotonic", lambda now=now: now)
            try:
                handler(signal.SIGTERM, None)
            except KeyboardInterrupt:
                raise_times.append(now)

    with mock.patch("signal.signal") as install, pytest.raises(SystemExit), signals.handle_signals():
        send_signals(install.call_args.args[1])
    assert raise_times == [0, 4]


@pytest.mark.parametrize(
    ("interrupt", "next_step"),
    [
        *((name, "pass") for name in ("interrupt_directly", "interrupt_and_wrap")),
        *((name, "raise_if_interrupted()") for name in (*DISCARDED, "interrupt_and_suppress")),
        *((name, "time.sleep(60)") for name in DISCARDED),
    ],
)
def test_an_interrupt_ends_the_command_after_its_cleanup(tmp_path, interrupt, next_step):
    source = f"""
with handle_signals():
    try:
        {interrupt}()
        {next_step}
        print("continued")
    finally:
        raise_if_interrupted()
        print("cleaned up")
"""
    process = run_program(source, tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (130, "cleaned up\n", "")


@pytest.fixture
def existing_store_bytes(tmp_path):
    convert("digits", tmp_path / "store", "hdf5", samples=5).close()
    return (tmp_path / "store/data.h5").read_bytes()


@pytest.mark.parametrize("interrupt", ["interrupt_in_callback", "interrupt_and_suppress"])
def test_an_interrupted_command_does_not_overwrite_the_store(tmp_path, existing_store_bytes, interrupt):
    source = f"""
from formatbench.cli.app import main
interrupt_while_writing({interrupt})
sys.argv[1:] = "convert digits store -f hdf5 --overwrite --samples 9".split()
main()
"""
    assert run_program(source, tmp_path).returncode == 130
    assert (tmp_path / "store/data.h5").read_bytes() == existing_store_bytes


def test_ctrl_c_in_a_library_call_raises_and_keeps_the_store(tmp_path, existing_store_bytes):
    source = """
import formatbench
interrupt_while_writing(interrupt_directly)
formatbench.convert("digits", "store", "hdf5", samples=9, overwrite=True)
"""
    assert run_program(source, tmp_path).stderr.splitlines()[-1] == "KeyboardInterrupt"
    assert (tmp_path / "store/data.h5").read_bytes() == existing_store_bytes


def test_ctrl_c_in_a_library_run_leaves_no_child_process(tmp_path):
    source = """
import formatbench, psutil
from formatbench.process.child import ChildProcess

def interrupt_reading(*arguments):
    print(*(child.pid for child in psutil.Process().children()))
    interrupt_directly()

ChildProcess.read_line = interrupt_reading
try:
    formatbench.run("digits", formats=["raw"], samples=8)
except KeyboardInterrupt:
    print(len(psutil.Process().children()))
"""
    pids, child_count = run_program(source, tmp_path).stdout.splitlines()
    assert (bool(pids), child_count) == (True, "0")
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.split())
