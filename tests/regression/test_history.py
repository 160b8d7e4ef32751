from dataclasses import replace

import numpy as np
import pytest

from formatbench.regression.history import build_history
from saved_runs import make_noisy_run


def simulate_runs(get_run_options, seed=0, days=16, **noise):
    rng = np.random.default_rng(seed)
    return {
        f"{day}.json": make_noisy_run(rng, day=day, **noise, **get_run_options(day)) for day in range(days)
    }


def find_steps(runs, threshold=0.1):
    return [(series.case, step) for series in build_history(runs, threshold).series for step in series.steps]


def test_a_step_has_its_commit_and_versions_and_an_outlier_is_ignored():
    def get_run_options(day):
        slower = {"case 0": 1.3 if day >= 9 else 1, "case 1": 3 if day in (4, 15) else 1}
        return {"slowdowns": slower, "versions": {"numpy": "2" if day >= 9 else "1", "h5py": "3"}}

    ((case, step),) = find_steps(simulate_runs(get_run_options))
    assert (case, step.position, step.commit_before, step.commit) == ("case 0", 9, "commit8", "commit9")
    assert (step.change, step.versions_changed) == (pytest.approx(0.3, abs=0.02), ["numpy 1 → 2"])
    assert not find_steps(simulate_runs(get_run_options), threshold=0.4)


def test_a_machine_that_slows_down_with_its_controls_makes_no_step():
    assert not find_steps(simulate_runs(lambda day: {"machine_factor": 1.5 if day >= 8 else 1}))


def test_a_noisy_machine_seldom_makes_a_step_and_does_not_hide_a_large_one():
    noise, false_positives, true_positives = {"noise": 0.1, "drift": 0.05}, 0, 0
    for seed in range(40):
        detected = find_steps(
            simulate_runs(lambda day: {"slowdowns": {"case 0": 1.6 if day >= 8 else 1}}, seed, **noise)
        )
        false_positives += any(case != "case 0" for case, _ in detected)
        true_positives += [(case, step.position) for case, step in detected].count(("case 0", 8))
    assert false_positives <= 2
    assert true_positives >= 36


def test_a_changed_workload_starts_a_new_series_instead_of_a_step():
    runs = simulate_runs(lambda day: {"slowdowns": {"case 0": 0.5 if day >= 8 else 1}})
    for day, run in enumerate(runs.values()):
        run.cases["case 0"] = replace(run.cases["case 0"], identity={"samples": 50 if day >= 8 else 100})
    case_series = [series for series in build_history(runs, 0.1).series if series.case == "case 0"]
    assert [(s.variant, len(s.points), s.steps) for s in case_series] == [
        ("", 8, []),
        ("samples 100 → 50", 8, []),
    ]


def test_any_lasting_change_of_size_is_a_step():
    runs = simulate_runs(lambda day: {})
    for day, run in enumerate(runs.values()):
        run.cases["case 0"] = replace(run.cases["case 0"], sizes={"bytes": 10**9 + (day >= 5)})
    assert [step.position for _, step in find_steps(runs)] == [5]


def test_quick_runs_and_cases_that_ended_are_named():
    runs = simulate_runs(lambda day: {"unreliable_reason": "is a quick run"} if day == 1 else {}, days=3)
    del runs["2.json"].cases["case 5"]
    notes = ["1.json is a quick run, and is left out.", "Not measured in the newest run: case 5."]
    assert build_history(runs, 0.1).notes == notes
