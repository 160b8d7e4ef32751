"""Start a child process, exchange messages with it over a socket, and report how it exited."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from formatbench.process.signals import raise_if_interrupted
from formatbench.process.tree import ProcessTree

_POLL_INTERVAL_SECONDS = 0.1
# Time for a process to remove its temporary files and stop its workers before it is killed.
_EXIT_TIMEOUT_SECONDS = 2.0
_LOG_TAIL_BYTES = 300


class ChildExitedError(Exception):
    """The child exited before it replied. The message has its exit status and its last line of output."""

    def __init__(self, exit_code: int, last_line: str) -> None:
        self.exit_code = exit_code
        if exit_code < 0:
            self.cause = f"it crashed ({signal.strsignal(-exit_code)})"
        else:
            self.cause = f"it exited with status {exit_code}"
        self.output_suffix = f", after printing: {last_line}" if last_line else ""
        super().__init__(self.cause + self.output_suffix)


class ChildProcess:
    """A subprocess whose command line is `program`, its socket's file descriptor, then `arguments`.

    `options` go to `subprocess.Popen`, and must put the process in a new process group.
    """

    def __init__(self, program: Sequence[str], *arguments: str, **options: Any) -> None:
        self._channel, child_socket = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._received = bytearray()
        with child_socket:
            self._process = subprocess.Popen(
                [*program, str(child_socket.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_socket.fileno()],
                **options,
            )
        self.tree = ProcessTree(self._process.pid)

    def send(self, line: bytes) -> None:
        """Send the short `line`, then SIGCONT. Connection errors are ignored; `read_line` reports an exit."""
        self._channel.settimeout(None)
        with suppress(ConnectionError):
            self._channel.sendall(line)
        self.tree.send_signal(signal.SIGCONT)

    def read_line(self, timeout_seconds: float, on_poll: Callable[[], None] = lambda: None) -> bytes:
        """Return the next line. Raises `TimeoutError` or `ChildExitedError` if none arrives."""
        deadline = time.monotonic() + timeout_seconds
        while not (length := self._received.find(b"\n") + 1):
            self._fill_buffer(deadline, on_poll)
        return self.read_bytes(length, 0)

    def read_bytes(self, size_bytes: int, timeout_seconds: float) -> bytes:
        """Return the next `size_bytes` bytes. Raises as `read_line` does."""
        deadline = time.monotonic() + timeout_seconds
        while len(self._received) < size_bytes:
            self._fill_buffer(deadline)
        with memoryview(self._received) as view:
            data = bytes(view[:size_bytes])
        del self._received[:size_bytes]
        return data

    def _fill_buffer(self, deadline: float, on_poll: Callable[[], None] = lambda: None) -> None:
        """Buffer at least one more byte before `deadline`, calling `on_poll` at each idle interval."""
        has_exited = False
        self._channel.settimeout(_POLL_INTERVAL_SECONDS)
        while True:
            raise_if_interrupted()
            try:
                received = self._channel.recv(1 << 20)
            except ConnectionError:
                received = b""
            except TimeoutError:
                # Workers that outlive a crash keep the socket open.
                if has_exited:
                    raise self._build_exit_error() from None
                on_poll()
                # The child may have replied just before it exited, so read the socket once more.
                has_exited = self._process.poll() is not None
                if not has_exited and time.monotonic() > deadline:
                    raise
                continue
            if not received:
                raise self._build_exit_error()
            self._received += received
            return

    def wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Kill the process and its descendants."""
        self.tree.send_signal(signal.SIGKILL)
        self._process.wait()
        self._channel.close()
        self._log.close()

    def _build_exit_error(self) -> ChildExitedError:
        # Wait first: SIGKILL would replace the status of a process that is already exiting.
        self.wait_for_exit()
        self.tree.send_signal(signal.SIGKILL)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ChildExitedError(self._process.wait(), last_line)
