"""An adapter that hands out batches it already has, so that timing it times the harness alone."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.formats.base import Reader
from formatbench.formats.raw import Raw
from formatbench.storage.location import Location

_READERS: dict[str, Reader] = {}


class DoNothing(Raw):
    def open(self, location: Location, schema: Schema) -> Reader:
        if location.url not in _READERS:
            _READERS[location.url] = _Remembered(partial(super().open, location, schema))
        return _READERS[location.url]


class _Remembered(Reader):
    """It keeps copies and no open reader, since a store that is still mapped cannot be evicted."""

    def __init__(self, open_real: Callable[[], Reader]) -> None:
        self._open_real = open_real
        self._scanned: list[Batch] = []
        with open_real() as real:
            self._parts = real.parts

    @property
    def parts(self) -> Sequence[range]:
        return self._parts

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        # Filled by the pass that every trial discards.
        if not self._scanned:
            with self._open_real() as real:
                self._scanned = list(map(deepcopy, real.scan(parts, batch_size)))
        return iter(self._scanned)

    def take(self, indices: Indices) -> Batch:
        with self._open_real() as real:
            return deepcopy(real.take(indices))
