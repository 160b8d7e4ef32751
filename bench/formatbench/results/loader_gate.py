"""The result of `formatbench loader`: the trials of one loader, or paired trials and the decision."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from formatbench.results.schema import Machine

LOADER_SCHEMA_VERSION = 1

type Outcome = Literal["pass", "regression", "undecided", "not comparable"]
type Measure = Literal["total time", "typical pair"]

# In descending precedence, for combining the outcomes of several cases.
EXIT_CODES: dict[Outcome, int] = {"regression": 1, "not comparable": 4, "undecided": 3, "pass": 0}


class LoaderTrial(Struct, frozen=True, kw_only=True):
    """One new process. `samples`, `batches` and `seconds` exclude the first batch of each epoch."""

    startup_seconds: float
    """From the launch of Python until the factory has returned."""
    first_batch_seconds: float
    samples: Annotated[int, Meta(gt=0)]
    batches: int
    seconds: Annotated[float, Meta(gt=0)]
    stall_p50_seconds: float
    stall_p99_seconds: float
    cpu_share: float
    """CPU seconds of the whole process tree for each second of reading."""
    peak_memory_bytes: int
    """Of the whole process tree, sampled, with shared pages counted once and file-backed ones left out."""
    processes: int

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class LoaderRecord(Struct, kw_only=True):
    target: str
    arguments: dict[str, Any] = {}
    python: str
    commit: str | None = None
    versions: dict[str, str] = {}
    """Of Python, and of the distributions that the loader imported."""
    counted_by: str = ""
    batch_samples: int = 0
    """In the first batch."""
    epoch_samples: int | None = None
    """None if no epoch was seen to end."""
    declared_batches: int | None = None
    """The loader's `len()`, if it has one."""
    checked_out: bool = False
    """It ran from a checkout of `commit`, not from the working tree."""
    trials: list[LoaderTrial] = []
    """In a gate, the base's and the head's trials with the same index are a pair."""


class Decision(Struct, frozen=True, kw_only=True):
    """A slowdown is the head's extra time for a sample: 0.2 is 20% longer."""

    outcome: Outcome
    threshold: float
    measure: Measure = "typical pair"
    """The statistic that `slowdown`, `low` and `high` refer to."""
    pairs: int = 0
    min_pairs: int = 0
    """The minimum number of pairs for a pass."""
    slowdown: float | None = None
    low: float | None = None
    high: float | None = None
    """`low` and `high` are a 95% interval, corrected for all interim analyses."""
    detectable: float | None = None
    """The smallest slowdown that these pairs would have called a regression."""
    reason: str | None = None
    """Why the two are not comparable, or why a passing steady-state throughput is inconclusive."""


class LoaderResult(Struct, kw_only=True):
    schema: int = LOADER_SCHEMA_VERSION
    kind: Literal["loader"] = "loader"
    machine: Machine
    started: str
    elapsed_seconds: float = 0.0
    head: LoaderRecord
    base: LoaderRecord | None = None
    turns: int = 1
    """The number of alternating time slices of each process in a pair."""
    decision: Decision | None = None
    notes: list[str] = []
