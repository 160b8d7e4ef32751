"""Compare two saved runs, case by case. Sizes and counts are compared exactly, and timings by `drift`."""

from dataclasses import dataclass, field
from typing import Any

from formatbench.analysis.statistics.sequential_test import classify_ratio
from formatbench.regression.drift import Drift, estimate_time_ratio, measure_drift
from formatbench.results.loader_gate import EXIT_CODES, Outcome
from formatbench.results.runs import Case, SavedRun, list_version_changes

_MAX_VALUE_LENGTH = 60
_DATA_IDENTITY_KEYS = ("samples", "fingerprint")


@dataclass(frozen=True)
class Check:
    case: str
    figure: str
    """`time`, the name of a size, or `case` for a check of the whole case."""
    outcome: Outcome
    change: float | None = None
    """0.2 is 20% slower or larger. A time's change is net of the controls' shift."""
    low: float | None = None
    high: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Comparison:
    outcome: Outcome
    threshold: float
    checks: list[Check]
    drift: Drift | None = None
    versions_changed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def compare_runs(base: SavedRun, head: SavedRun, threshold: float, drift: float | None = None) -> Comparison:
    """Compare `head` with `base`. `drift` is the run-to-run variation of identical code, if it is known."""
    checks, timed_pairs, notes = list[Check](), dict[str, tuple[Case, Case]](), list[str]()
    for name in {**base.cases, **head.cases}:
        old, new = base.cases.get(name), head.cases.get(name)
        if failed_check := _check_case_comparable(name, old, new):
            checks.append(failed_check)
        elif old and new and not new.problem:
            if old.extras == new.extras:
                checks += _compare_sizes(name, old, new)
            elif (note := _describe_extra_field_mismatch(old, new)) not in notes:
                notes.append(note)
            timed_pairs[name] = old, new
            if old.uncounted or new.uncounted:
                notes.append(
                    f"{name} was not seen to end and has no len(), so its samples were NOT compared."
                )
        elif new:
            notes.append(f"{name} is in neither run: {new.problem}.")
    measured_drift, outcomes = None, {check.outcome for check in checks}
    reasons = {"base": base.unreliable_reason, "head": head.unreliable_reason}
    caveats = [f"the {side} {reason}" for side, reason in reasons.items() if reason]
    if incomparable_reason := _explain_incomparable_runs(base, head, timed_pairs):
        notes.insert(0, incomparable_reason)
        outcomes.add("not comparable")
    elif caveats:
        notes.insert(0, f"Timings are not judged, because {' and '.join(caveats)}.")
        outcomes.add("undecided")
    elif base.cases == head.cases:
        notes.insert(0, "Both files hold identical trials.")
    else:
        measured_drift = measure_drift(list(timed_pairs.values()), drift)
        checks += _compare_times(timed_pairs, measured_drift, threshold)
    outcomes |= {"pass", *(check.outcome for check in checks)}
    outcome = next(outcome for outcome in EXIT_CODES if outcome in outcomes)
    changed_versions = list_version_changes(base.versions, head.versions)
    return Comparison(outcome, threshold, checks, measured_drift, changed_versions, notes)


def format_differences(base: dict[str, Any], head: dict[str, Any]) -> str:
    def format_value(key: str, value: Any) -> str:
        text = "absent" if value is None else str(value)
        return text[-12:] if key == "fingerprint" else text[:_MAX_VALUE_LENGTH]

    keys = [key for key in {**base, **head} if base.get(key) != head.get(key)]
    return ", ".join(
        f"{key} {format_value(key, base.get(key))} → {format_value(key, head.get(key))}" for key in keys
    )


def _explain_incomparable_runs(
    base: SavedRun, head: SavedRun, timed_pairs: dict[str, tuple[Case, Case]]
) -> str | None:
    if base.kind != head.kind:
        return (
            f"The base is a {base.kind} file and the head a {head.kind} file, which measure different things."
        )
    if differences := format_differences(base.machine, head.machine):
        return f"The machines differ, so timings are not compared: {differences}."
    if all(new.is_control for _, new in timed_pairs.values()):
        return "The runs have no measured case in common."
    return None


def _check_case_comparable(name: str, old: Case | None, new: Case | None) -> Check | None:
    if new and new.failed:
        return Check(name, "case", "regression", reason=f"In the head: {new.problem}.")
    if old is None or new is None:
        reason = f"Missing from the {'base' if old is None else 'head'}."
        return Check(name, "case", "not comparable", reason=reason)
    old_work, new_work = ({**case.identity, "unit": case.unit} for case in (old, new))
    old_data, new_data = ({key: case.identity.get(key) for key in _DATA_IDENTITY_KEYS} for case in (old, new))
    if bool(old.problem) != bool(new.problem):
        reason = f"In the {'base' if old.problem else 'head'}: {old.problem or new.problem}."
    elif differences := format_differences(old_data, new_data):
        reason = f"Not the same data: {differences}."
    elif old.extras == new.extras and old.extras_fingerprint != new.extras_fingerprint:
        reason = f"Not the same data: the extra fields differ ({', '.join(new.extras)})."
    elif not new.problem and (differences := format_differences(old_work, new_work)):
        reason = f"Not the same work: {differences}."
    else:
        return None
    return Check(name, "case", "not comparable", reason=reason)


def _describe_extra_field_mismatch(old: Case, new: Case) -> str:
    base, head = (", ".join(case.extras) or "none" for case in (old, new))
    flag = ",".join(old.extras) or "none"
    return (
        f"The stores hold different extra fields (base: {base}; head: {head}), so sizes were NOT compared, "
        f"and times include those fields. For the base's work, run with --fields {flag}."
    )


def _compare_sizes(name: str, old: Case, new: Case) -> list[Check]:
    checks = []
    for metric in {**old.sizes, **new.sizes}:
        before, after = old.sizes.get(metric), new.sizes.get(metric)
        if before is None or after is None:
            checks.append(Check(name, metric, "not comparable", reason=f"Only one run has its {metric}."))
        else:
            outcome: Outcome = "regression" if after > before else "pass"
            reason = None if after == before else f"{before:,} → {after:,} {metric}"
            checks.append(Check(name, metric, outcome, (after - before) / max(before, 1), reason=reason))
    return checks


def _compare_times(timed_pairs: dict[str, tuple[Case, Case]], drift: Drift, threshold: float) -> list[Check]:
    non_control_pairs = {name: pair for name, pair in timed_pairs.items() if not pair[1].is_control}
    checks = []
    for name, (old, new) in non_control_pairs.items():
        ratio = estimate_time_ratio(old, new, drift, len(non_control_pairs))
        outcome = classify_ratio(ratio, threshold)
        checks.append(Check(name, "time", outcome, ratio.value - 1, ratio.low - 1, ratio.high - 1))
    return checks
