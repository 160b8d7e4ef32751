"""Estimate drift, the run-to-run variation of identical code, and the change in time beyond it.

Trials of different runs cannot be paired, and their variance understates the noise, since a whole run can be
slow. So a case's change is net of the controls' shift, and its error includes the scatter (the between-run
standard deviation) of the cases. All arithmetic is on log times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from formatbench.analysis.statistics.estimates import Estimate, compute_critical_t
from formatbench.results.runs import Case

# The between-run standard deviation when it cannot be measured. It is typical of shared machines.
ASSUMED_SCATTER = 0.15
# A lower bound on the measured scatter, since two runs can agree by chance.
_MIN_SCATTER = 0.02
_MIN_CASES_FOR_SCATTER = 6
# Drift has heavier tails than a normal distribution, however many cases have measured it.
_MAX_DEGREES_OF_FREEDOM = 8
_TAIL_PROBABILITY = 0.025
_TRIM_FRACTION = 0.1
# A median absolute deviation times this estimates a standard deviation.
MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class Drift:
    controls: int
    shift: dict[str, float]
    """For each control group, the change in the controls' log time from base to head."""
    shift_variance: dict[str, float]
    scatter: dict[str, float]
    """For each control group, the standard deviation of a case's change beyond its own trials' noise."""
    source: str
    """Whether the scatter is `measured`, `assumed` or `given`."""
    cases: int


@dataclass(frozen=True)
class LogTimeEstimate:
    """A case's typical log time in one run."""

    value: float
    variance: float
    degrees_of_freedom: int


def estimate_log_time(case: Case) -> LogTimeEstimate:
    """Return a trimmed mean with Yuen's variance, which is robust to a few stalled rounds."""
    log_times = sorted(map(math.log, case.seconds))
    trim_count = int(_TRIM_FRACTION * len(log_times))
    trimmed = log_times[trim_count : len(log_times) - trim_count]
    winsorized = [trimmed[0]] * trim_count + trimmed + [trimmed[-1]] * trim_count
    winsorized_mean = fmean(winsorized)
    sum_of_squares = math.fsum((value - winsorized_mean) ** 2 for value in winsorized)
    count = len(trimmed)
    return LogTimeEstimate(fmean(trimmed), sum_of_squares / (count * max(count - 1, 1)), count - 1)


def measure_drift(pairs: Sequence[tuple[Case, Case]], known_scatter: float | None = None) -> Drift:
    changes = [(new, *_compute_log_change(old, new)) for old, new in pairs]
    controls = [row for row in changes if row[0].is_control]
    source = "measured" if controls and len(changes) >= _MIN_CASES_FOR_SCATTER else "assumed"
    min_scatter = _MIN_SCATTER if source == "measured" else ASSUMED_SCATTER
    overall_scatter = _estimate_scatter([row[1:] for row in changes])
    shift, shift_variance, scatter = {}, {}, {}
    for group in sorted({case.control_group for case, _, _ in changes}):
        members = [(change, variance) for case, change, variance in changes if case.control_group == group]
        estimated_scatter = max(min_scatter, overall_scatter, _estimate_scatter(members))
        scatter[group] = estimated_scatter if known_scatter is None else known_scatter
        group_controls = [row for row in controls if row[0].control_group == group] or controls
        shift[group] = shift_variance[group] = 0.0
        if group_controls:
            shift[group] = median(change for _, change, _ in group_controls)
            # The variance of a median is π/2 times that of a mean.
            control_variance = scatter[group] ** 2 + median(variance for _, _, variance in group_controls)
            shift_variance[group] = math.pi / 2 * control_variance / len(group_controls)
    source = source if known_scatter is None else "given"
    return Drift(len(controls), shift, shift_variance, scatter, source, len(changes))


def estimate_time_ratio(old: Case, new: Case, drift: Drift, case_count: int) -> Estimate:
    """Return the ratio of the head's time to the base's, net of the controls.

    The lower bound is Bonferroni-corrected for `case_count`, since any case can report a regression. The
    upper bound is not, since all cases must pass. The bounds hold whether or not the case shifts with its
    controls.
    """
    estimates, shift = (estimate_log_time(old), estimate_log_time(new)), drift.shift[new.control_group]
    scatter, scatter_degrees = drift.scatter[new.control_group], math.inf
    if drift.source != "given" and not all(estimate.degrees_of_freedom for estimate in estimates):
        scatter = max(scatter, ASSUMED_SCATTER)
    elif drift.source == "measured":
        # The MAD has the statistical efficiency of about half as many values.
        scatter_degrees = min(drift.cases / 2, _MAX_DEGREES_OF_FREEDOM)
    components = [(scatter**2 + drift.shift_variance[new.control_group], scatter_degrees)]
    components += [(side.variance, side.degrees_of_freedom) for side in estimates if side.degrees_of_freedom]
    variance = sum(component for component, _ in components)
    denominator = sum(component**2 / degrees for component, degrees in components)
    # Welch and Satterthwaite's degrees of freedom.
    degrees = min(variance**2 / denominator, 1e6) if denominator else 1e6
    lower_margin = compute_critical_t(degrees, _TAIL_PROBABILITY / case_count) * math.sqrt(variance)
    upper_margin = compute_critical_t(degrees, _TAIL_PROBABILITY) * math.sqrt(variance)
    change = estimates[1].value - estimates[0].value
    logs = change - shift, change - max(shift, 0) - lower_margin, change - min(shift, 0) + upper_margin
    value, low, high = (math.exp(min(log, 100)) for log in logs)
    return Estimate(value, low, high, is_interval=True)


def _compute_log_change(old: Case, new: Case) -> tuple[float, float]:
    before, after = estimate_log_time(old), estimate_log_time(new)
    return after.value - before.value, before.variance + after.variance


def _estimate_scatter(changes: Sequence[tuple[float, float]]) -> float:
    """Estimate the scatter from the MAD, so that real changes do not inflate it and mask themselves."""
    if len(changes) < _MIN_CASES_FOR_SCATTER:
        return 0.0
    median_change = median(change for change, _ in changes)
    robust_std = MAD_TO_STD * median(abs(change - median_change) for change, _ in changes)
    return math.sqrt(max(0.0, robust_std**2 - median(variance for _, variance in changes)))
