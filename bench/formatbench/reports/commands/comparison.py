"""A comparison of two saved runs, as sections."""

import math
from collections import Counter

from formatbench.regression.comparison import Check, Comparison
from formatbench.regression.drift import Drift
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.wording.text import format_signed_percent, pluralize
from formatbench.results.loader_gate import EXIT_CODES

_MAX_NAMED_CASES = 4
_UNDECIDED_NOTE = (
    "Undecided means that two saved runs are too noisy to show or rule out the threshold. More rounds help; "
    "a paired gate (`formatbench loader --base-rev`) sees far more."
)


def build_comparison_sections(comparison: Comparison) -> list[Section]:
    checks = sorted(comparison.checks, key=lambda c: (list(EXIT_CODES).index(c.outcome), -(c.change or 0)))
    time_checks = [check for check in checks if check.figure == "time"]
    size_checks = [check for check in checks if check.figure != "time" and check.change is not None]
    changed = [check for check in size_checks if check.change]
    notes = [*comparison.notes, *_describe_incomparable(checks)]
    tables = []
    if size_checks:
        notes.append(f"Sizes and file counts: {len(changed)} of {len(size_checks)} changed.")
    if changed:
        rows = [
            Row([c.case, c.reason or "", format_signed_percent(c.change or 0), c.outcome]) for c in changed
        ]
        tables.append(Table("Sizes, exact", ["case", "base → head", "change", "outcome"], "lrrl", [rows]))
    if time_checks and comparison.drift:
        outcome_counts = Counter(check.outcome for check in time_checks)
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.items())
        notes.append(f"Timings, against a threshold of {comparison.threshold * 100:g}%: {counts}.")
        remarks = _describe_drift(comparison.drift, len(time_checks))
        remarks += [_UNDECIDED_NOTE] if "undecided" in outcome_counts else []
        headers = ["case", "time", "at least", "at most", "outcome"]
        tables.append(Table("Timings", headers, "lrrrl", [list(map(_build_time_row, time_checks))], remarks))
    notes.append(f"Versions that changed: {', '.join(comparison.versions_changed) or 'none'}.")
    return [Section(f"Comparison: {comparison.outcome}", notes, tables)]


def _describe_incomparable(checks: list[Check]) -> list[str]:
    """Return one note for each reason that a check has no change. The JSON output names every case."""
    cases: dict[str, list[str]] = {}
    for check in checks:
        if check.change is None:
            cases.setdefault((check.reason or "").rstrip("."), []).append(check.case)
    notes = []
    for reason, names in cases.items():
        suffix = f"; and {len(names) - _MAX_NAMED_CASES} more" if len(names) > _MAX_NAMED_CASES else ""
        notes.append(f"{reason} ({'; '.join(names[:_MAX_NAMED_CASES])}{suffix}).")
    return notes


def _build_time_row(check: Check) -> Row:
    fractions = (check.change, check.low, check.high)
    return Row([check.case, *(f"{fraction:+,.0%}" for fraction in fractions), check.outcome])


def _describe_drift(drift: Drift, case_count: int) -> list[str]:
    shifts = ", ".join(
        f"{format_signed_percent(math.expm1(shift))} {group}".strip() for group, shift in drift.shift.items()
    )
    low, high = (f"{pick(drift.scatter.values()):.0%}" for pick in (min, max))
    scatter = low if low == high else f"{low} to {high}"
    sources = {
        "measured": "as measured from these cases",
        "given": "as given by --drift",
        "assumed": "which is assumed; if you know your machine's, give --drift",
    }
    return [
        f"Times are net of the machine's shift, by {pluralize(drift.controls, 'control')}: {shifts}."
        if drift.controls
        else "There are no control workloads, so a slower machine looks like slower code.",
        f"The bounds allow for a drift between runs of {scatter}, {sources[drift.source]}. "
        f"The lower ones are corrected for {pluralize(case_count, 'case')}.",
    ]
