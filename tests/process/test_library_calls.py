"""Public calls leave the state of their caller's process unchanged."""

import json
import subprocess
import sys

import pytest

# Libraries add warning filters and variables as they load, so those are judged by who sets them.
PROGRAM = """
import ctypes, gc, io, json, os, resource, signal, sys, threading, time, warnings

changes, stage = set(), "import"

def get_state():
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM
    return {
        "signal handlers": [signal.getsignal(number) for number in signals],
        "hooks": (sys.unraisablehook, sys.excepthook, threading.excepthook),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "limits": [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_AS)],
        "directory": os.getcwd(),
    }

def compare_state():
    changes.update(f"{stage}: {key}" for key, value in get_state().items() if value != initial_state[key])

def poll_state():
    while True:
        compare_state()
        time.sleep(0.005)

def record_caller(setting, frame):
    while frame.f_globals.get("__name__") in ("os", "collections.abc", "contextlib", "_py_warnings"):
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").startswith("formatbench"):
        changes.add(f"{stage}: {setting} in {frame.f_globals['__name__']}")

def spy_on(owner, *names):
    for name in names:
        def spy(*arguments, name=name, original=getattr(owner, name), **keywords):
            record_caller(name, sys._getframe(1))
            return original(*arguments, **keywords)
        setattr(owner, name, spy)

spy_on(signal, "signal", "setitimer")
spy_on(sys, "setprofile", "settrace")
spy_on(gc, "disable", "freeze", "set_threshold")
spy_on(resource, "setrlimit")
spy_on(os, "putenv", "unsetenv")
spy_on(warnings, "filterwarnings", "simplefilter")
spy_on(warnings.catch_warnings, "__enter__")
initial_state = get_state()
threading.Thread(target=poll_state, daemon=True).start()

import formatbench
from formatbench.process import configuration
spy_on(configuration, "retain_freed_memory")
for name in dir(formatbench):
    getattr(formatbench, name)
import numpy as np
from PIL import Image

os.makedirs("images/cat")
for index in range(8):
    pixels = np.random.default_rng(index).integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(pixels).save(f"images/cat/{index}.png")
for stage in sys.argv[1:]:
    exec(stage)
    compare_state()
print(json.dumps(sorted(changes)))
"""


def find_state_changes(directory, *calls):
    command = [sys.executable, "-c", PROGRAM, *calls]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_inspecting_writing_and_loading_change_nothing(tmp_path):
    calls = [
        "formatbench.inspect('images')",
        "formatbench.convert('images', 'store', 'hdf5:short=16').close()",
        "formatbench.write('written', [{'image': pixels, 'label': 0}]).close()",
        "list(formatbench.open('store').batches(4))",
        "list(formatbench.Loader('store', 4, size=8, workers=2))",
        "list(formatbench.Loader('store', 4, size=8, workers=1, transform=dict))",
    ]
    assert find_state_changes(tmp_path, *calls) == []


@pytest.mark.slow
def test_running_and_tuning_change_nothing(tmp_path):
    calls = [
        "formatbench.run('images', formats='raw', quick=True, rounds=1, cache='warm')",
        "formatbench.tune('images', formats='raw', size=16, budget=10, workers=1)",
    ]
    assert find_state_changes(tmp_path, *calls) == []


def test_the_changes_that_the_command_makes_are_detected(tmp_path):
    call = "from formatbench.cli import app; app.app = lambda **_: None; app.main()"
    changes = {change.removeprefix(f"{call}: ") for change in find_state_changes(tmp_path, call)}
    assert changes >= {
        "signal handlers",
        "signal in formatbench.process.signals",
        "filterwarnings in formatbench.process.configuration",
        "retain_freed_memory in formatbench.process.configuration",
    }
