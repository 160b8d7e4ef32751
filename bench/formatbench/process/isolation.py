"""Run code that may crash or hang in a new interpreter, which neither forks nor imports `__main__`.

The child runs this module, so the imports at the top are few. Each of its messages is a line with a byte
count, and then a pickled `(kind, value)` of that size.
"""

import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from formatbench.errors import FormatbenchError, WorkerError


def iterate_in_subprocess[T](function: Callable[[], Iterable[T]], timeout_seconds: float) -> Generator[T]:
    """Yield the items of `function()`, which runs in a child process until the generator ends or is closed.

    `function` and its items must be picklable. The child's exception is raised as `to_picklable_error`
    converts it. Raises `ChildExitedError` if the child dies, and `TimeoutError` if an item takes longer than
    `timeout_seconds`.
    """
    from formatbench.process.child import ChildProcess

    request = pickle.dumps(sys.path) + pickle.dumps(function)
    with closing(ChildProcess([sys.executable, "-P", "-m", __name__], start_new_session=True)) as child:
        child.send(request)
        while True:
            size_bytes = int(child.read_line(timeout_seconds))
            kind, value = pickle.loads(child.read_bytes(size_bytes, timeout_seconds))
            if kind == "error":
                raise value
            if kind == "end":
                return
            yield value


def to_picklable_error(error: Exception) -> FormatbenchError:
    """Return a copy of `error` that is sure to survive pickling, with the traceback as a note."""
    import traceback

    if isinstance(error, FormatbenchError):
        copy = type(error)(str(error))
    else:
        copy = WorkerError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)))
    return copy


def _serve_request(channel: socket.socket) -> None:
    """In the child: call the function that arrives on `channel`, and send back its items."""

    def send_message(kind: str, value: object = None) -> None:
        payload = pickle.dumps((kind, value))
        channel.sendall(b"%d\n%b" % (len(payload), payload))

    def exit_with_parent() -> None:
        try:
            channel.recv(1)
        finally:
            os._exit(1)

    try:
        with channel.makefile("rb") as request:
            sys.path[:] = pickle.load(request)
            function = pickle.load(request)
        threading.Thread(target=exit_with_parent, daemon=True).start()
        for item in function():
            send_message("item", item)
    except Exception as error:
        send_message("error", to_picklable_error(error))
    else:
        send_message("end")


if __name__ == "__main__":
    _serve_request(socket.socket(fileno=int(sys.argv[1])))
