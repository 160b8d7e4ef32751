"""Build a time series for each case over many runs, and detect step changes in it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from formatbench.analysis.statistics.steps import find_change_points
from formatbench.regression.comparison import format_differences
from formatbench.regression.drift import MAD_TO_STD, estimate_log_time
from formatbench.results.runs import Case, SavedRun, list_version_changes

# A step's penalty, in units of the noise, is this times the log of the number of candidate positions.
_STEP_PENALTY = 1.5
_MIN_NOISE = 0.01
# Sizes are exact, so any persistent change exceeds this penalty.
_SIZE_STEP_PENALTY = 1e-13


@dataclass(frozen=True)
class Point:
    file: str
    started: str
    commit: str | None
    value: float


@dataclass(frozen=True)
class Step:
    position: int
    """The index of the first point after the change."""
    change: float
    """0.2 is 20% slower or larger."""
    commit_before: str | None
    commit: str | None
    versions_changed: list[str]


@dataclass(frozen=True)
class Series:
    case: str
    unit: str
    """`bytes`, or the unit of work that each value times in seconds."""
    points: list[Point]
    control: bool = False
    variant: str = ""
    """How its machine or work differs from that of the case's first series."""
    steps: list[Step] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    threshold: float
    runs: int
    series: list[Series]
    notes: list[str]


@dataclass(frozen=True)
class _CaseHistory:
    """One case's results on one machine and workload, by file name."""

    name: str
    variant: str
    cases: dict[str, Case]

    @property
    def first_case(self) -> Case:
        return next(iter(self.cases.values()))


def build_history(runs: Mapping[str, SavedRun], threshold: float, notes: Sequence[str] = ()) -> History:
    """Return each case's series and step changes. `runs` maps file names to runs, oldest first."""
    reasons = {file: run.unreliable_reason for file, run in runs.items()}
    exclusion_notes = [f"{file} {reason}, and is left out." for file, reason in reasons.items() if reason]
    runs = {file: run for file, run in runs.items() if not run.unreliable_reason}
    histories = _group_cases(runs)
    log_values = [
        {file: estimate_log_time(case).value for file, case in history.cases.items()} for history in histories
    ]
    noises = [_estimate_noise(list(values.values())) for values in log_values]
    median_noise = median([noise for noise in noises if noise is not None] or [0.0])
    penalty = _STEP_PENALTY * math.log(max(sum(map(len, log_values)), 20))
    control_shifts = _compute_control_shifts(histories, log_values)
    series = []
    for history, values, noise in zip(histories, log_values, noises, strict=True):
        cases, first_case = history.cases, history.first_case
        standard_error = median(math.sqrt(estimate_log_time(case).variance) for case in cases.values())
        steps = []
        if not first_case.is_control:
            shifts = control_shifts.get(first_case.control_group) or control_shifts.get(None, {})
            noise = max(noise or 0.0, median_noise, standard_error, _MIN_NOISE)
            steps = _find_steps(values, shifts, penalty * noise, math.log1p(threshold), runs)
        points = _build_points({file: math.exp(value) for file, value in values.items()}, runs)
        series.append(
            Series(history.name, first_case.unit, points, first_case.is_control, history.variant, steps)
        )
        if sizes := {file: case.sizes["bytes"] for file, case in cases.items() if case.sizes.get("bytes")}:
            log_sizes = {file: math.log(size) for file, size in sizes.items()}
            steps = _find_steps(log_sizes, {}, _SIZE_STEP_PENALTY, 0, runs)
            points = _build_points(sizes, runs)
            series.append(Series(history.name, "bytes", points, False, history.variant, steps))
    return History(threshold, len(runs), series, [*notes, *exclusion_notes, *_describe_dropped_cases(runs)])


def _group_cases(runs: Mapping[str, SavedRun]) -> list[_CaseHistory]:
    histories: dict[tuple[str, str], _CaseHistory] = {}
    first_settings: dict[str, dict[str, object]] = {}
    for file, run in runs.items():
        for name, case in run.cases.items():
            if case.seconds:
                setting = {"kind": run.kind, "unit": case.unit, **run.machine, **case.identity}
                variant = format_differences(first_settings.setdefault(name, setting), setting)
                key = name, json.dumps(setting, sort_keys=True)
                histories.setdefault(key, _CaseHistory(name, variant, {})).cases[file] = case
    return list(histories.values())


def _describe_dropped_cases(runs: Mapping[str, SavedRun]) -> list[str]:
    """Return a note that lists the cases which the newest run of their kind no longer measures."""
    newest = {run.kind: run for run in runs.values()}
    names = dict.fromkeys(
        name
        for run in runs.values()
        for name, case in run.cases.items()
        if case.seconds and not newest[run.kind].cases.get(name, Case()).seconds
    )
    return [f"Not measured in the newest run: {'; '.join(names)}."] if names else []


def _estimate_noise(values: Sequence[float]) -> float | None:
    """Estimate the standard deviation from successive differences, which is robust to steps and outliers."""
    deltas = [abs(after - before) for before, after in pairwise(values)]
    return MAD_TO_STD * median(deltas) / math.sqrt(2) if len(deltas) > 1 else None


def _compute_control_shifts(
    histories: Sequence[_CaseHistory], log_values: Sequence[dict[str, float]]
) -> dict[str | None, dict[str, float]]:
    """Return each run's control log time minus the median, by control group (None for all groups)."""
    deltas: dict[str | None, dict[str, list[float]]] = {}
    for history, values in zip(histories, log_values, strict=True):
        if history.first_case.is_control:
            median_value = median(values.values())
            for file, value in values.items():
                for group in (history.first_case.control_group, None):
                    deltas.setdefault(group, {}).setdefault(file, []).append(value - median_value)
    return {
        group: {file: median(values) for file, values in files.items()} for group, files in deltas.items()
    }


def _find_steps(
    log_values: dict[str, float],
    shifts: Mapping[str, float],
    penalty: float,
    min_change: float,
    runs: Mapping[str, SavedRun],
) -> list[Step]:
    """Return the step changes that keep their direction after subtracting the controls' `shifts`."""
    files, values = list(log_values), list(log_values.values())
    net_values = [value - shifts.get(file, 0.0) for file, value in log_values.items()]
    edges, steps = [0, *find_change_points(values, penalty), len(values)], []
    for start, position, stop in zip(edges, edges[1:], edges[2:], strict=False):
        raw_change = median(values[position:stop]) - median(values[start:position])
        net_change = median(net_values[position:stop]) - median(net_values[start:position])
        threshold = max(min_change, abs(raw_change) / 2)
        if raw_change * net_change > 0 and min(abs(raw_change), abs(net_change)) >= threshold:
            before, after = runs[files[position - 1]], runs[files[position]]
            versions = list_version_changes(before.versions, after.versions)
            steps.append(Step(position, math.expm1(raw_change), before.commit, after.commit, versions))
    return steps


def _build_points(values: Mapping[str, float], runs: Mapping[str, SavedRun]) -> list[Point]:
    return [
        Point(file, runs[file].started.isoformat(), runs[file].commit, value)
        for file, value in values.items()
    ]
