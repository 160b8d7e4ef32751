"""Worker processes that send batches to a consumer: PyTorch's `DataLoader`, or the same scheme without it.

In both, workers persist across epochs, each prefetches up to two batches, and they are read round-robin. A
batch's images are stacked into one new shared memory segment, and all else is pickled.
"""

import importlib
import mmap
import multiprocessing
import os
import socket
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np

from formatbench.benchmark.runner.simulated_accelerator import PREFETCH_FACTOR
from formatbench.core.columns import Array
from formatbench.errors import FormatbenchError
from formatbench.process.isolation import to_picklable_error

_FORK_CONTEXT = multiprocessing.get_context("fork")
_NO_BATCH_LIMIT = -1

UnstackedBatch = tuple[Sequence[Array], dict[str, Any]]
"""Each image of a batch, and its other values."""
BatchSource = Callable[[int, int], Iterator[UnstackedBatch]]
"""Returns a worker's batches, given an epoch and the worker's index."""


class Workers(Protocol):
    def iter_batches(self, epoch: int, max_batches: int | None) -> Iterator[dict[str, Any]]:
        """Yield an epoch, with at most `max_batches` from each worker, so that none is left in flight."""

    def close(self) -> None: ...


def _iter_batches_or_error(
    source: BatchSource, worker: int, epoch: int, max_batches: int
) -> Iterator[UnstackedBatch | Exception]:
    """Yield an error as a value, since a raised one may not survive pickling or PyTorch's rewrapping."""
    try:
        yield from islice(source(epoch, worker), None if max_batches == _NO_BATCH_LIMIT else max_batches)
    except Exception as error:
        yield to_picklable_error(error)


def _raise_if_error(batch: dict[str, Any] | Exception) -> dict[str, Any]:
    if isinstance(batch, Exception):
        raise batch
    return batch


class TorchWorkers:
    def __init__(self, batch_source: BatchSource, worker_count: int) -> None:
        torch = importlib.import_module("torch")
        torch_data = torch.utils.data
        request = self._shared_request = _FORK_CONTEXT.RawArray("q", 2)

        def iter_worker_batches(_: object) -> Iterator[UnstackedBatch | Exception]:
            return _iter_batches_or_error(batch_source, torch_data.get_worker_info().id, *request[:])

        def collate_batch(batch: UnstackedBatch | Exception) -> object:
            if isinstance(batch, Exception):
                return batch
            images = [torch.from_numpy(image) for image in batch[0]]
            return {"image": torch_data.default_collate(images), **batch[1]}

        dataset = type("WorkerDataset", (torch_data.IterableDataset,), {"__iter__": iter_worker_batches})()
        # More workers than cores are flagged in the report.
        with warnings.catch_warnings(action="ignore"):
            self._loader = torch_data.DataLoader(
                dataset,
                batch_size=None,
                num_workers=worker_count,
                collate_fn=collate_batch,
                prefetch_factor=PREFETCH_FACTOR,
                persistent_workers=True,
                multiprocessing_context=_FORK_CONTEXT,
            )

    def iter_batches(self, epoch: int, max_batches: int | None) -> Iterator[dict[str, Any]]:
        self._shared_request[:] = epoch, max_batches or _NO_BATCH_LIMIT
        return map(_raise_if_error, self._loader)

    def close(self) -> None:
        """PyTorch stops the workers when their loader is garbage-collected."""
        del self._loader


class ForkedWorkers:
    def __init__(self, batch_source: BatchSource, worker_count: int) -> None:
        self._pipes, self._processes = list[Connection](), []
        self._pending_pipes = deque[Connection]()
        for worker in range(worker_count):
            parent_end, child_end = _FORK_CONTEXT.Pipe()
            self._pipes.append(parent_end)
            with child_end:
                args = (batch_source, worker, child_end)
                process = _FORK_CONTEXT.Process(target=self._serve_requests, args=args, daemon=True)
                process.start()
            self._processes.append(process)

    def iter_batches(self, epoch: int, max_batches: int | None) -> Iterator[dict[str, Any]]:
        request = epoch, max_batches or _NO_BATCH_LIMIT
        try:
            # Only end-of-epoch markers remain from the previous epoch.
            while self._pending_pipes:
                _receive_batch(self._pending_pipes.popleft())
            for pipe in self._pipes * PREFETCH_FACTOR:
                pipe.send(request)
                self._pending_pipes.append(pipe)
            while self._pending_pipes:
                if (batch := _receive_batch(pipe := self._pending_pipes.popleft())) is not None:
                    pipe.send(request)
                    self._pending_pipes.append(pipe)
                    yield batch
        except EOFError, ConnectionError:
            raise FormatbenchError("a worker process died") from None

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def _serve_requests(self, batch_source: BatchSource, worker: int, pipe: Connection) -> None:
        """Answer each request with the next batch of its epoch, or with None after the last."""
        for inherited in self._pipes:
            inherited.close()
        current_request, batches = None, iter(list[UnstackedBatch | Exception]())
        with suppress(EOFError, ConnectionError):
            while request := pipe.recv():
                if request != current_request:
                    current_request, batches = request, _iter_batches_or_error(batch_source, worker, *request)
                _send_batch(pipe, next(batches, None))


def _to_socket(pipe: Connection) -> socket.socket:
    """Wrap `pipe` for descriptor passing. On macOS and from Python 3.14, `multiprocessing` awaits an ack."""
    return socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _send_batch(pipe: Connection, batch: UnstackedBatch | Exception | None) -> None:
    if not isinstance(batch, tuple):
        pipe.send(batch)
        return
    images, values = batch
    shape, dtype = (len(images), *images[0].shape), images[0].dtype
    with tempfile.TemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as file:
        np.stack(images, out=np.memmap(file, dtype, "w+", shape=shape))
        pipe.send((shape, dtype, values))
        with _to_socket(pipe) as channel:
            socket.send_fds(channel, [b"."], [file.fileno()])


def _receive_batch(pipe: Connection) -> dict[str, Any] | None:
    if (message := pipe.recv()) is None:
        return None
    if isinstance(message, Exception):
        raise message
    shape, dtype, values = message
    with _to_socket(pipe) as channel:
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        raise EOFError
    with open(descriptors[0], "r+b") as file:
        return {"image": np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0)), **values}
