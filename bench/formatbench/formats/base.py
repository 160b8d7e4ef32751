"""The adapter interface. An adapter only moves bytes: timing, syncing and checking belong to the harness."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, ClassVar, Self

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import FORMS, Field, Form, Schema
from formatbench.errors import UnsupportedError
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.results.workload import StockReader as StockReader
from formatbench.storage.location import Location

USE_STOCK_READER: dict[str, str | int | float | bool | None] = {"use_stock_reader": True}
"""The `StockReader.options` of a built-in format."""


@dataclass(frozen=True)
class Abilities:
    """The capabilities of a format with its current options."""

    forms: tuple[Form, ...] = FORMS
    random_access: bool = True
    checksums: bool = False
    remote: bool = False
    """Whether it takes a `Location` without a path. If not, a remote store is copied first."""


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A frozen dataclass whose fields are its options.

    An option is a `bool`, `int`, `float`, `str` or `Literal` of strings, optionally `| None`. Reject
    conflicting options in `__post_init__`, with an `InputError`.
    """

    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions that it uses to read and write. A result records their versions."""
    stock_reader: ClassVar[StockReader | None] = None
    """The reader that the format's own library provides, if any."""
    crashes_on_corruption: ClassVar[bool] = False
    """Whether corrupt bytes can crash the process. If so, `open` and `Loader` verify the files first."""

    form: Form | None = None
    """The form to store. By default the dataset's own, or the nearest that the format can hold."""
    use_stock_reader: bool = False
    """Whether a built-in format uses its library's reader. It is not an option, and is never saved."""

    @property
    def abilities(self) -> Abilities:
        return Abilities()

    def resolve(self, schema: Schema) -> Self:
        """Return this format with every automatic option resolved for `schema`.

        Raise `UnsupportedError`, with the remedy, if it cannot store the dataset or a library is missing. The
        harness calls `write` and `open` only on the result, and records its options.
        """
        return self

    def candidates(self, schema: Schema) -> Sequence[Mapping[str, str | int | float | bool]]:
        """Return the other options that `tune` should try, such as `[{"chunk": 1}, {"chunk": 64}]`.

        `schema` describes a subset of the dataset, so no option may depend on the sample count.
        """
        return ()

    def with_stock_reader(self) -> Self:
        """Return the format that opens the same store with the library's reader, for `--through stock`."""
        options: dict[str, Any] = self.stock_reader.options if self.stock_reader else {}
        return replace(self, **options)

    def code_path(self) -> str:
        """Return the name of the code that reads the store. Different names are never the same case."""
        return "default"

    def notes(self) -> tuple[str, ...]:
        """Return the caveats to show with this format's results, as complete sentences."""
        return ()

    def get_warnings(self) -> tuple[str, ...]:
        """Return a sentence for each problem with the installation that slows this format down."""
        return ()

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        """Return the caveats that replace `notes` if the store is read directly from a remote `location`."""
        return self.notes()

    def has_record_checksums(self) -> bool:
        """Return whether its reader verifies every byte of a sample, so that `open` need not do so again."""
        return False

    def get_truncation_sensitive_patterns(self) -> tuple[str, ...]:
        """Return glob patterns of files whose truncation while open would crash the reader or yield zeros."""
        return ()

    def make_repeatable(self, location: Location, schema: Schema) -> None:  # noqa: B027
        """Rewrite any bytes that depend on thread timing in `write`. `convert` calls it on a local store."""

    def tolerance(self, field: Field) -> float:
        """Return the relative error that this format may add to a float `field`. Above 0 counts as lossy."""
        return 0.0

    def estimate_bytes(self, schema: Schema) -> int:
        """Return an upper estimate of the store's size on disk, for the free-space check."""
        return int(schema.payload_bytes * 1.05) + 256 * schema.samples

    def itemise(self, store: Inventory) -> Ledger:
        """Return the size breakdown of `store`. Bytes that it omits are reported as `container`."""
        return Ledger()

    @abstractmethod
    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        """Write `batches` to the empty `location`, and close all files. `manifest.json` is reserved."""

    @abstractmethod
    def open(self, location: Location, schema: Schema) -> Reader: ...


class Reader(ABC):
    """An open store. Batches may be views of mapped or reused memory: the harness then copies them."""

    reuses_buffers = True
    """Whether memory of a returned batch may be written again. If so, `open` and `Loader` copy its images."""
    allocates_batches = False
    """Whether every array of every batch is new, so that none is copied. It needs `reuses_buffers=False`."""

    @property
    @abstractmethod
    def parts(self) -> Sequence[range]:
        """The indices of all samples, in order, split into ranges that can be scanned independently."""

    @abstractmethod
    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        """Yield the samples of `parts`, in the order given.

        A format with random access may be given any range within a part. Batches of any size are correct, but
        those of `batch_size` avoid re-batching.
        """

    def take(self, indices: Indices) -> Batch:
        """Return the samples at `indices` (one or more, all valid), preserving order and duplicates."""
        raise UnsupportedError("this format can only be read in order")

    def close(self) -> None:  # noqa: B027
        """Release every file and memory map."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


class SliceReader(Reader):
    """A reader that can start at any index, so its single part may be split into any ranges.

    A subclass implements `read` and `take`, and inherits `parts` and `scan`.
    """

    def __init__(self, samples: int) -> None:
        self._sample_count = samples

    @abstractmethod
    def read(self, start: int, stop: int) -> Batch:
        """Return the samples from index `start` up to, but excluding, `stop`."""

    @property
    def parts(self) -> Sequence[range]:
        return [range(self._sample_count)]

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        for part in parts:
            for start in part[::batch_size]:
                yield self.read(start, min(start + batch_size, part.stop))
