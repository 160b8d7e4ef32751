"""Measuring processes that are forked from a server which has done their imports, to start in milliseconds.

They are real processes all the same: they crash, hang, are pinned and are suspended. A test that is about
how a process starts, or what it imports, goes without.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from formatbench.benchmark.worker import main as worker

# Settings that are read as a process starts. Each combination of them has a server of its own.
STARTUP_ENV_PREFIXES = ("PYTHON", "FSSPEC_", "MALLOC_")
_servers = {}


def use_fork_server():
    """Fork measuring processes from the server. A context manager, and a decorator."""
    fake_subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start_process})
    return mock.patch("formatbench.process.child.subprocess", fake_subprocess)


def start_process(command, **options):
    """Fork a measuring process, and start any other command normally."""
    return (ForkedProcess if worker.__name__ in command else subprocess.Popen)(command, **options)


class ForkServer:
    """`fork_server` in a process of its own, which ends when this one does."""

    def __init__(self, kind, environment):
        self._requests, server_end = multiprocessing.Pipe()
        self._lock = threading.Lock()
        script = Path(__file__).with_name("fork_server.py")
        with server_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(server_end.fileno()), kind],
                stdin=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                env=environment,
                start_new_session=True,
            )

    def send_request(self, *request, descriptors=()):
        with self._lock:
            self._requests.send(request)
            for descriptor in descriptors:
                send_handle(self._requests, descriptor, self._process.pid)
            return self._requests.recv()


class ForkedProcess:
    """As much of `subprocess.Popen` as the runner uses."""

    def __init__(self, command, *, stdout, pass_fds, env, **_):
        kind = command[-1]
        key = kind, frozenset(item for item in env.items() if item[0].startswith(STARTUP_ENV_PREFIXES))
        if key not in _servers:
            _servers[key] = ForkServer(kind, env)
        self._server, self._code = _servers[key], None
        self.pid = self._server.send_request(
            "start", os.getcwd(), env, descriptors=(*pass_fds, stdout.fileno())
        )

    def poll(self, flags=os.WNOHANG):
        if self._code is None:
            self._code = self._server.send_request("reap", self.pid, flags)
        return self._code

    def wait(self, timeout=None):
        if timeout is None:
            return self.poll(flags=0)
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a measuring process", timeout)
            time.sleep(0.005)
        return self._code
