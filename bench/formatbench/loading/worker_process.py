"""A worker process, which transforms batches when a user's `transform` would hold the GIL.

The process never opens the store, so no library's files or threads have to survive a fork. Its thread in the
parent sends it each batch and receives the result, both through one shared memory buffer.
"""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np

from formatbench.core.batch import Batch
from formatbench.errors import FormatbenchError, InputError
from formatbench.loading.inputs import BatchPreprocessor, TransformedBatch
from formatbench.loading.user_transform import seed_generators
from formatbench.process.configuration import configure_process
from formatbench.process.isolation import to_picklable_error

# Smaller arrays are pickled in-band, which is cheaper than a system call for each.
_MIN_SHARED_BYTES = 32 << 10


class _Channel:
    """Sends objects in both directions, one at a time. Large arrays go through an in-memory file."""

    def __init__(self, pipe: Connection, memory_fd: int, peer_sentinel: int) -> None:
        self._pipe, self._peer_sentinel = pipe, peer_sentinel
        self._shared_file = open(memory_fd, "r+b")  # noqa: SIM115

    def send(self, message: object) -> None:
        sizes: list[int] = []

        def write_if_large(buffer: pickle.PickleBuffer) -> bool:
            if (data := buffer.raw()).nbytes >= _MIN_SHARED_BYTES:
                sizes.append(self._shared_file.write(data))
            return data.nbytes < _MIN_SHARED_BYTES

        self._shared_file.seek(0)
        pickled = pickle.dumps(message, 5, buffer_callback=write_if_large)
        self._shared_file.flush()
        # If `send` fails, its traceback holds a view of a `BytesIO`, which raises when it is collected.
        self._pipe.send_bytes(pickle.dumps((pickled, sizes)))

    def receive(self) -> Any:
        """Return the next object. Raises `EOFError` if the other process has exited."""
        if self._pipe not in wait([self._pipe, self._peer_sentinel]):
            raise EOFError
        pickled, sizes = pickle.loads(self._pipe.recv_bytes())
        buffers = [np.empty(size, np.uint8) for size in sizes]
        self._shared_file.seek(0)
        for buffer in buffers:
            self._shared_file.readinto(buffer.data)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        self._pipe.close()
        self._shared_file.close()


def _create_shared_memory() -> int:
    """Return the descriptor of an anonymous file. On Linux it is in memory, and not limited by /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("formatbench-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles lambdas and the functions of `__main__` by value. A `multiprocessing.Value` stays shared."""

    def __init__(self, file: io.BytesIO) -> None:
        shared_reducers: Any = reduction.ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(*cloudpickle.Pickler.dispatch_table.maps, shared_reducers)
        super().__init__(file)


@dataclass
class _WorkerArguments:
    preprocessor: BatchPreprocessor

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            _ByValuePickler(file := io.BytesIO()).dump(self.preprocessor)
        except pickle.PicklingError, TypeError, RuntimeError:
            # A function whose globals cannot be pickled, such as a lock, may still be imported by its name.
            return _WorkerArguments, (self.preprocessor,)
        return _load_arguments, (file.getvalue(),)


def _load_arguments(pickled: bytes) -> _WorkerArguments:
    return _WorkerArguments(pickle.loads(pickled))


class WorkerProcess:
    """A `multiprocessing.Process` that runs `preprocessor`. It uses the program's start method."""

    def __init__(self, preprocessor: BatchPreprocessor) -> None:
        parent_pipe, child_pipe = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_serve_requests,
            args=(_WorkerArguments(preprocessor), child_pipe),
            name="formatbench-loader",
            daemon=True,
        )
        with child_pipe:
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise InputError(
                    f"transform cannot be sent to a worker process ({error}). "
                    "Define it at the top of a module, or pass processes=False."
                ) from error
            except (ConnectionError, EOFError) as error:
                raise InputError(
                    "A worker process failed while it imported the main script. "
                    'Put the script\'s work under `if __name__ == "__main__":`, or pass processes=False.'
                ) from error
        memory_fd = _create_shared_memory()
        self._channel = _Channel(parent_pipe, memory_fd, self._process.sentinel)
        # If the process has already exited, the first batch reports it. A missing ack is a RuntimeError.
        with suppress(OSError, RuntimeError):
            reduction.send_handle(parent_pipe, memory_fd, self._process.pid)

    def transform_batch(self, batch: Batch, epoch: int) -> TransformedBatch:
        try:
            self._channel.send((batch, epoch))
            response: TransformedBatch | Exception = self._channel.receive()
        except EOFError, ConnectionError:
            self._process.join()
            code = self._process.exitcode or 0
            reason = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise FormatbenchError(
                f"A worker process {reason} while it had the batch of {', '.join(batch['name'].to_text())}. "
                "Pass workers=0 to run the transform in this process."
            ) from None
        if isinstance(response, Exception):
            raise response
        # Images are sent in memory order, since only a contiguous array is pickled without a copy.
        return response._replace(images=response.images.transpose(0, 3, 1, 2))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._channel.close()


def _serve_requests(arguments: _WorkerArguments, pipe: Connection) -> None:
    preprocessor = arguments.preprocessor
    # SIGINT reaches the whole process group, but the parent is responsible for stopping its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_process()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(EOFError, ConnectionError):
        channel = _Channel(pipe, reduction.recv_handle(pipe), parent.sentinel)
        while True:
            batch, epoch = channel.receive()
            try:
                seed_generators(preprocessor.seed, epoch, batch["id"].item(0))
                result = preprocessor.transform_batch(batch, epoch)
                channel.send(result._replace(images=result.images.transpose(0, 2, 3, 1)))
            except Exception as error:
                channel.send(to_picklable_error(error))
