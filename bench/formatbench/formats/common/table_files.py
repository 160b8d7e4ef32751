"""A table in several files: which samples each holds, and how they are written and read as one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.formats.base import Reader
from formatbench.formats.common.arrow_columns import PYARROW, ArrowCodec

type OpenWriter = Callable[[str], AbstractContextManager[Callable[[Any], None]]]


class TableFile(NamedTuple):
    name: str
    indices: range | Indices
    """The store indices of its samples, ascending."""
    splits: tuple[str, ...] = ()


def plan_numbered_files(
    stem: str, suffix: str, indices: range | Indices, max_rows: int, splits: tuple[str, ...] = ()
) -> list[TableFile]:
    """Return files of at most `max_rows` rows, named `STEM-00000-of-00002.SUFFIX` and so on."""
    starts = range(0, max(len(indices), 1), max_rows)
    return [
        TableFile(f"{stem}-{i:05}-of-{len(starts):05}.{suffix}", indices[start : start + max_rows], splits)
        for i, start in enumerate(starts)
    ]


def write_tables(
    files: Sequence[TableFile],
    codec: ArrowCodec,
    batches: Iterable[Batch],
    size: int,
    open_writer: OpenWriter,
) -> None:
    """Pass each file's writer tables of exactly `size` rows, then the remainder."""
    if len(files) == 1:
        with _FileSink(files[0].name, size, open_writer) as sink:
            for batch in batches:
                sink.add_batch(codec.to_arrow(batch))
            sink.finish()
        return
    file_indices, first = _map_samples_to_files(files), 0
    with ExitStack() as stack:
        sinks: dict[int, _FileSink] = {}
        for batch in batches:
            targets, first = file_indices[first : first + len(batch)], first + len(batch)
            for file_index in np.unique(targets).tolist():
                # A file is open only from its first sample to its last.
                file = files[file_index]
                if file_index not in sinks:
                    sinks[file_index] = stack.enter_context(_FileSink(file.name, size, open_writer))
                sinks[file_index].add_batch(codec.to_arrow(batch.take(np.flatnonzero(targets == file_index))))
                if file.indices[-1] < first:
                    sinks[file_index].finish()


class _FileSink(ExitStack):
    """Opens the file `name`, and regroups record batches into tables of `group_size` rows."""

    def __init__(self, name: str, group_size: int, open_writer: OpenWriter) -> None:
        super().__init__()
        self._write, self._group_size = self.enter_context(open_writer(name)), group_size
        self._pending: list[Any] = []
        self._pending_count = 0

    def add_batch(self, batch: Any) -> None:
        self._pending.append(batch)
        self._pending_count += len(batch)
        self._write_rows(self._pending_count - self._pending_count % self._group_size)

    def finish(self) -> None:
        self._write_rows(self._pending_count)
        self.close()

    def _write_rows(self, row_count: int) -> None:
        if row_count:
            table = PYARROW.get_module().Table.from_batches(self._pending)
            for start in range(0, row_count, self._group_size):
                self._write(table.slice(start, self._group_size))
            self._pending = table.slice(row_count).to_batches()
            self._pending_count -= row_count


def open_tables(files: Sequence[TableFile], open_reader: Callable[[TableFile], Reader]) -> Reader:
    """Return one reader of all `files`. `open_reader` opens one file, whose samples are indexed from 0."""
    return open_reader(files[0]) if len(files) == 1 else _MultiFileReader(files, open_reader)


def _map_samples_to_files(files: Sequence[TableFile]) -> Indices:
    file_indices = np.empty(sum(len(file.indices) for file in files), np.int64)
    for file_index, file in enumerate(files):
        file_indices[_to_array(file.indices)] = file_index
    return file_indices


def _to_array(indices: range | Indices) -> Indices:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


class _MultiFileReader(Reader):
    reuses_buffers = False

    def __init__(self, files: Sequence[TableFile], open_reader: Callable[[TableFile], Reader]) -> None:
        self._file_indices = _map_samples_to_files(files)
        self._rows = np.empty_like(self._file_indices)
        for file in files:
            self._rows[_to_array(file.indices)] = np.arange(len(file.indices))
        with ExitStack() as stack:
            self._readers = [stack.enter_context(open_reader(file)) for file in files]
            self._stack = stack.pop_all()

    @property
    def parts(self) -> Sequence[range]:
        return [range(len(self._file_indices))]

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        """Scan each file once per part, however the files' samples interleave."""
        for part in filter(None, parts):
            file_indices, cursors = self._file_indices[part.start : part.stop], {}
            unique = np.unique(file_indices, return_index=True, return_counts=True)
            for file_index, first, count in zip(*unique, strict=True):
                row = self._rows.item(part.start + first)
                scan = self._readers[file_index].scan([range(row, row + count)], batch_size)
                cursors[int(file_index)] = _Cursor(scan)
            for start in range(0, len(part), batch_size):
                sources = file_indices[start : start + batch_size]
                counts = sorted(Counter(sources.tolist()).items())
                pieces = [piece for index, count in counts for piece in cursors[index].read_samples(count)]
                yield _restore_order(pieces, sources)

    def take(self, indices: Indices) -> Batch:
        file_indices, rows = self._file_indices[indices], self._rows[indices]
        pieces = [self._readers[i].take(rows[file_indices == i]) for i in np.unique(file_indices).tolist()]
        return _restore_order(pieces, file_indices)

    def close(self) -> None:
        self._stack.close()


class _Cursor:
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._buffered: Batch | None = None

    def read_samples(self, count: int) -> Iterator[Batch]:
        """Yield the next `count` samples, in one or more batches."""
        while count:
            batch = self._buffered or next(self._batches)
            piece, self._buffered = batch.slice(0, count), batch.slice(count, len(batch))
            count -= len(piece)
            yield piece


def _restore_order(pieces: list[Batch], file_indices: Indices) -> Batch:
    """Join `pieces`, which are grouped by file, into the sample order that `file_indices` describes."""
    if len(pieces) == 1:
        return pieces[0]
    return Batch.join(pieces).take(file_indices.argsort(kind="stable").argsort())
