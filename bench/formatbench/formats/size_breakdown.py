"""A store's size breakdown (`Ledger`), and the inputs from which a format computes it (`Inventory`)."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError
from formatbench.storage.faults import create_missing_file_error
from formatbench.storage.location import Location

PARTS = ("image", "annotations", "padding", "keys", "encoding", "framing", "index", "container")
# Listed only where they occur: masks, a stream compressed as a whole, and payloads that are not examples.
OPTIONAL_PARTS = ("masks", "compressed", "unparsed")


@dataclass(frozen=True)
class Ledger:
    parts: dict[str, int] = field(default_factory=dict)
    """Stored bytes by part, with the names in `PARTS` and `OPTIONAL_PARTS`."""
    before_compression: dict[str, int] | None = None
    """Bytes by part before compression, or None if nothing is compressed."""

    @property
    def size_bytes(self) -> int:
        return sum(self.parts.values())

    def __add__(self, other: Ledger) -> Ledger:
        """Return the sum, with its parts in the order of `PARTS`."""
        before = None
        if self.before_compression is not None or other.before_compression is not None:
            before = _sum_parts(*(ledger.before_compression or ledger.parts for ledger in (self, other)))
        return Ledger(_sum_parts(self.parts, other.parts), before)


@dataclass(frozen=True)
class Inventory:
    """A written store, as passed to `Format.itemise`."""

    location: Location
    schema: Schema
    sizes: Mapping[str, int]
    """The size in bytes of every file, by name."""
    progress: Callable[[], None]
    """Call it every few seconds during a long computation, which would otherwise be treated as a hang."""

    def size_of(self, name: str, written_bytes: int | None = None) -> int:
        """Return the size of the file `name`.

        Raise `DamagedError` if it is missing or not `written_bytes`.
        """
        if name not in self.sizes:
            raise create_missing_file_error(f"{self.location}/{name}")
        if written_bytes is not None:
            check_file_size(f"{self.location}/{name}", self.sizes[name], written_bytes)
        return self.sizes[name]


def check_file_size(path: str, actual_bytes: int, expected_bytes: int) -> None:
    if actual_bytes != expected_bytes:
        cause = f"{path} has {actual_bytes:,} bytes, but {expected_bytes:,} were written"
        raise DamagedError(f"{cause}. Copy or write the store again.")


def get_part_name(field: Field) -> str:
    return {"image": "image", "mask": "masks"}.get(field.role, "annotations")


def compute_values_breakdown(fields: Iterable[Field]) -> Ledger:
    """Return the size breakdown of the values of `fields`, without offsets or encoding."""
    return sum_breakdowns(Ledger({get_part_name(field): field.total * field.value_bytes}) for field in fields)


def sum_breakdowns(breakdowns: Iterable[Ledger]) -> Ledger:
    return sum(breakdowns, Ledger() + Ledger())


def _sum_parts(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    sums = Counter(first)
    sums.update(second)
    return {part: sums[part] for part in (*PARTS, *OPTIONAL_PARTS) if part in PARTS or sums[part]}
