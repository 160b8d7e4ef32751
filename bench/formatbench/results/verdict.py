"""The verdict, as stored in a result file."""

from typing import Any, Literal

from msgspec import Struct

from formatbench.results.workload import Workload

type RankOutcome = Literal["fastest", "tie", "too close to call", "slower", "alone", "unranked"]


class Baseline(Struct, frozen=True, kw_only=True):
    """The unconverted source, read in the same rounds and with the same workers as the best store."""

    samples_per_second: float
    workers: int
    gain: float
    """That store's rate over the baseline's, paired by round."""
    gain_low: float
    gain_high: float
    """A 95% interval or, with fewer than six rounds, their range."""
    keep: bool = False
    """Whether the advice is to keep the files. The verdict then has no choice."""
    driver: str = "baseline"
    """What read the files: a plain dataset, or a peer such as `dali`."""


class Verdict(Struct, frozen=True, kw_only=True):
    """What to use for one dataset. Its figures are those of the choice. docs/verdict.md has the details."""

    dataset: str
    sentences: tuple[str, ...]
    """Plain text. The first says what to use."""
    choice: str | None = None
    """The format that is recommended, if one is. From `Result`, it is ready to pass to `convert`."""
    format: str | None = None
    """The `-f` argument of `command`."""
    command: str | None = None
    """The `convert` command for that choice."""
    workload: Workload | None = None
    """The workload of `samples_per_second`. Through `reader`, that is not an end-to-end throughput."""
    ranked_workload: Workload | None = None
    """What the formats were ranked under. It has more workers than `workload` if fewer met `need`."""
    loader: dict[str, Any] | None = None
    """The keywords for `Loader`, after the store, that gave the rate. None unless it came from `Loader`."""
    splits: tuple[str, ...] = ()
    """Those of the store that `command` writes. `loader` names the training split, if there is just one."""
    baseline: Baseline | None = None
    """Your files' `samples_per_second`, the choice's `gain` over them, and whether to `keep` them."""
    peer: Baseline | None = None
    """The same for the fastest peer, which `driver` names. The peer wins if `gain` is below 1."""
    outcome: RankOutcome = "unranked"
    """Of the choice, among the formats that could be chosen."""
    leaders: tuple[str, ...] = ()
    """The fastest of those, then all that were not shown to be slower. Empty if nothing was ranked."""
    samples_per_second: float | None = None
    """As measured under `workload`."""
    lossy: tuple[str, ...] = ()
    full_size_bytes: int | None = None
    """Of the whole source. It is projected if a subset was measured."""
    fits_in_memory: bool | None = None
    need: float | None = None
    """Samples a second over all hosts, as given or as the step time implies."""
    meets_need: bool | None = None
    """Whether the low end of the measured throughput's interval meets `need`. None if the run cannot tell."""
    workers: int | None = None
    """On each host, to meet `need`: measured or projected."""
    workers_projected: bool = False
    workers_range: tuple[int, int] | None = None
    """The minimum and maximum of a projected `workers`."""
    more_workers_than_cores: bool = False
    """Of the machine that was measured."""
    settling_rounds: int | None = None
    """The estimated rounds that would resolve an outcome of `too close to call`."""
    settling_budget_seconds: float | None = None
    failed: tuple[str, ...] = ()
    """The formats that crashed, hung or returned wrong data."""
