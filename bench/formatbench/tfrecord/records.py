"""Zero-copy views of record payloads in their read buffers."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError


class Records:
    """Each row of `spans` is a payload's block, start and length. `describe_row(row)` names it in errors."""

    __slots__ = ("blocks", "describe_row", "spans")

    def __init__(
        self, blocks: Sequence[bytes | Array], spans: Indices, describe_row: Callable[[int], str]
    ) -> None:
        self.blocks = blocks
        self.spans = spans
        self.describe_row = describe_row

    @classmethod
    def from_payloads(cls, payloads: Iterable[bytes]) -> Records:
        payloads = unwrap_tensor(payloads)
        if isinstance(payloads, bytes | bytearray | memoryview | str) or not isinstance(payloads, Iterable):
            raise InputError(
                f"Expected a list of records, not {type(payloads).__name__}. Put one record in a list, "
                "or get a file's records from read_records(path)."
            )
        blocks = [payload if type(payload) is bytes else _to_bytes(payload) for payload in payloads]
        spans = np.zeros((len(blocks), 3), np.int64)
        spans[:, 0] = np.arange(len(blocks))
        spans[:, 2] = list(map(len, blocks))
        return cls(blocks, spans, "Record {}".format)

    @classmethod
    def join(cls, chunks: Sequence[Records]) -> Records:
        """Concatenate one or more `chunks` without copying their payloads."""
        if len(chunks) == 1:
            return chunks[0]
        first_rows = [0, *accumulate(map(len, chunks))]
        spans = np.concatenate([chunk.spans for chunk in chunks])
        blocks: list[bytes | Array] = []
        for first_row, chunk in zip(first_rows, chunks, strict=False):
            spans[first_row : first_row + len(chunk), 0] += len(blocks)
            blocks += chunk.blocks

        def describe_row(row: int) -> str:
            chunk = bisect.bisect_right(first_rows, row) - 1
            return chunks[chunk].describe_row(row - first_rows[chunk])

        return cls(blocks, spans, describe_row)

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[bytes]:
        views = [block if isinstance(block, bytes) else block.data for block in self.blocks]
        return (bytes(views[block][start : start + size]) for block, start, size in self.spans.tolist())

    def slice(self, start: int, stop: int) -> Records:
        describe_row = self.describe_row
        return Records(self.blocks, self.spans[start:stop], lambda row: describe_row(start + row))

    def take(self, rows: Indices) -> Records:
        describe_row = self.describe_row
        return Records(self.blocks, self.spans[rows], lambda row: describe_row(int(rows[row])))


def rebatch_records(chunks: Iterable[Records], batch_size: int) -> Iterator[Records]:
    """Yield the records of `chunks` in batches of `batch_size`. The last batch may be smaller."""
    pending: list[Records] = []
    remaining = batch_size
    for chunk in chunks:
        start = 0
        while len(chunk) - start >= remaining:
            yield Records.join([*pending, chunk.slice(start, start + remaining)])
            pending, start, remaining = [], start + remaining, batch_size
        if start < len(chunk):
            pending.append(chunk.slice(start, len(chunk)))
            remaining -= len(chunk) - start
    if pending:
        yield Records.join(pending)


def unwrap_tensor(data: Any) -> Any:
    """Return the bytes or array in a TensorFlow tensor, or `data` itself if it is not a tensor."""
    if isinstance(data, np.ndarray) and data.dtype.kind == "S":
        raise InputError("An `S` array loses the trailing NULs of its bytes. Use a list, or dtype=object.")
    return data.numpy() if hasattr(data, "numpy") else data


def _to_bytes(payload: object) -> bytes:
    payload = unwrap_tensor(payload)
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise InputError(f"A record must be bytes, not {type(payload).__name__}.")
    return bytes(payload)
