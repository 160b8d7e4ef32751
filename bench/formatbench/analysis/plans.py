"""The confirmed plans of a search, as its report shows them, and the alternatives to the selected one."""

from typing import Literal

from formatbench.analysis.verdict.candidates import Candidate, build_candidates
from formatbench.analysis.verdict.criteria import score_fidelity
from formatbench.analysis.verdict.findings import Findings
from formatbench.analysis.verdict.selection import MIN_EQUAL_SPEED_RATIO
from formatbench.results.schema import Result

type Advantage = Literal["identical", "no larger", "any size", "faster", "fidelity", "smaller", "as fast"]

_MAX_ALTERNATIVES = 3


def list_plans(result: Result) -> list[Candidate]:
    """Return the measured plans of a `tune` result and their baseline, fastest first."""
    plans = build_candidates(result, result.datasets[0], result.request.goal) if result.datasets else []
    baselines = [plan.baseline for plan in plans[:1] if plan.baseline]
    return sorted([*plans, *baselines], key=lambda plan: -plan.throughput)


def is_chosen(result: Result, plan: Candidate) -> bool:
    """Return whether the saved verdict of `result` selected `plan`."""
    choice = None if plan.case.is_baseline else plan.case.format
    return any(verdict.workload and verdict.choice == choice for verdict in result.verdict)


def find_alternatives(findings: Findings) -> dict[Candidate, Advantage]:
    """Return up to three plans of `findings`, each the fastest with an advantage over the selected one."""
    constraints, selected = findings.constraints, findings.selection and findings.selection.selected
    plans = [plan for plan in findings.pool if plan.fidelity and constraints.allows_fidelity(plan.fidelity)]
    plans.sort(key=lambda plan: -plan.throughput)

    def list_advantages(plan: Candidate) -> dict[Advantage, bool]:
        is_small = constraints.is_within_source(plan)
        if not selected:
            return {"identical": plan.is_lossless, "smaller": plan.size_bytes < constraints.source_bytes}
        speed_ratio = plan.throughput / selected.throughput
        is_same_data = (plan.size_bytes, plan.fidelity) == (selected.size_bytes, selected.fidelity)
        return {
            "identical": plan.is_lossless and not (selected.finalist and selected.is_lossless),
            "no larger": is_small and not constraints.is_within_source(selected),
            "any size": not plan.case.spec.exact and bool(selected.finalist and selected.case.spec.exact),
            "faster": not is_same_data and speed_ratio > 1 / MIN_EQUAL_SPEED_RATIO,
            "fidelity": is_small and score_fidelity(plan.fidelity) > score_fidelity(selected.fidelity),
            "smaller": plan.size_bytes < 0.9 * selected.size_bytes,
            "as fast": MIN_EQUAL_SPEED_RATIO <= speed_ratio <= 1 / MIN_EQUAL_SPEED_RATIO,
        }

    alternatives: dict[Candidate, Advantage] = {}
    for advantage in list_advantages(plans[0]) if plans else ():
        best = next((p for p in plans if list_advantages(p)[advantage] and p not in alternatives), None)
        if best and best is not selected and len(alternatives) < _MAX_ALTERNATIVES:
            alternatives[best] = advantage
    return alternatives
