"""The settings of a search's measurements."""

from dataclasses import dataclass

from formatbench.analysis.statistics.estimates import MIN_ROUNDS


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    """The counts and durations of a search's trials."""

    max_rounds: int = 2 * MIN_ROUNDS
    trial_seconds: float = 0.25
    """Of a confirming trial. A short budget shortens it."""
    screening_rounds: int = 2
    screening_seconds: float = 0.06
    """Of a preliminary trial."""
    measures_baseline: bool = True
