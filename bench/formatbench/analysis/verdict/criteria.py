"""The constraints that a candidate must satisfy, and the objectives that candidates are sorted by."""

import math
from dataclasses import dataclass
from typing import Literal

from formatbench.results.schema import Goal, Preference
from formatbench.results.search import IDENTICAL_PSNR_DECIBELS, Fidelity, Search

# Re-encoding at 36 dB left 93% of a ResNet's predictions unchanged, and its accuracy as it was.
_DEFAULT_MIN_AGREEMENT = {"scores": 0.9, "embeddings": 0.99}
# A store of unchanged images may be this many times the size of the source, and still count as no larger.
_CONTAINER_ALLOWANCE = 1.05

LOSSLESS = Fidelity(
    samples=0,
    identical=True,
    psnr_median_decibels=IDENTICAL_PSNR_DECIBELS,
    psnr_p5_decibels=IDENTICAL_PSNR_DECIBELS,
)

type Objective = Preference | Literal["fidelity", "speed then size", "speed then fidelity"]

SPEED_OBJECTIVES: tuple[Objective, ...] = ("speed", "speed then size", "speed then fidelity")


@dataclass(frozen=True, kw_only=True, eq=False)
class Metrics:
    """What constraints and objectives read. `tune` also applies them to its preliminary timings."""

    throughput: float
    size_bytes: float
    """Of the measured samples. Infinite if unknown."""
    max_full_bytes: float
    """The upper bound of the whole dataset's size. Infinite if unknown."""
    convert_seconds: float
    fidelity: Fidelity | None
    """None for a lossy store whose loss was not measured."""
    keeps_images: bool = False
    """Whether it is known to hold the source's image bytes."""


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """What a candidate must satisfy. The defaults exclude nothing."""

    target_throughput: float | None = None
    max_full_bytes: float = math.inf
    min_psnr_decibels: float = 0.0
    min_agreement: float = 0.0
    source_bytes: float = math.inf
    """The size of the measured samples, unconverted."""
    is_limited_to_source: bool = False
    """Whether a store must be no larger than `source_bytes`."""

    @classmethod
    def from_goal(cls, goal: Goal, search: Search | None = None) -> Constraints:
        """Return the constraints of `goal`, with those of `search` if the command is `tune`."""
        max_full_bytes = math.inf if goal.max_size_bytes is None else goal.max_size_bytes
        if search is None:
            return cls(target_throughput=goal.need, max_full_bytes=max_full_bytes)
        request = search.request
        default_agreement = _DEFAULT_MIN_AGREEMENT[request.model_output]
        return cls(
            target_throughput=goal.need,
            max_full_bytes=max_full_bytes,
            min_psnr_decibels=request.min_psnr_decibels,
            min_agreement=default_agreement if request.min_agreement is None else request.min_agreement,
            source_bytes=search.source_bytes,
            is_limited_to_source=not (goal.max_size_bytes or goal.need or goal.prefer == "speed"),
        )

    def allows(self, metrics: Metrics) -> bool:
        """Return whether `metrics` satisfies the constraints on fidelity and size."""
        return (not metrics.fidelity or self.allows_fidelity(metrics.fidelity)) and self.allows_size(metrics)

    def allows_fidelity(self, fidelity: Fidelity) -> bool:
        agrees = fidelity.agreement is None or fidelity.agreement >= self.min_agreement
        return fidelity.identical or (agrees and fidelity.psnr_median_decibels >= self.min_psnr_decibels)

    def allows_size(self, metrics: Metrics) -> bool:
        is_small = not self.is_limited_to_source or self.is_within_source(metrics)
        return is_small and metrics.max_full_bytes <= self.max_full_bytes

    def is_within_source(self, metrics: Metrics) -> bool:
        return metrics.size_bytes <= self.source_bytes * (_CONTAINER_ALLOWANCE if metrics.keeps_images else 1)


def get_objective(goal: Goal, search: Search | None = None) -> Objective:
    """Return `goal.prefer`, or else the default objective: that of `tune` if there is a `search`."""
    if goal.prefer:
        return goal.prefer
    if search is None:
        return "speed then size"
    return "fidelity" if goal.need else "speed then fidelity"


def get_sort_key(metrics: Metrics, objective: Objective) -> tuple[float, ...]:
    """Return a key that sorts the best `metrics` under `objective` first, without regard to noise."""
    match objective:
        case "size":
            return metrics.size_bytes, -metrics.throughput
        case "write":
            return metrics.convert_seconds, -metrics.throughput
        case "fidelity":
            return -score_fidelity(metrics.fidelity), not metrics.keeps_images, metrics.size_bytes
        case _:
            return (-metrics.throughput,)


def score_fidelity(fidelity: Fidelity | None) -> float:
    """Return the mean of the median and 5th-percentile PSNR, since a median hides the worst images."""
    if fidelity is None:
        return 0.0
    if fidelity.identical:
        return IDENTICAL_PSNR_DECIBELS + 1
    return (fidelity.psnr_median_decibels + fidelity.psnr_p5_decibels) / 2
