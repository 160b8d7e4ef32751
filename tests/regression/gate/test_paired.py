"""The gate's control flow, with fake processes and a fake clock."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from formatbench.regression.comparison import compare_runs
from formatbench.regression.gate import paired
from formatbench.regression.gate.loader_process import LoaderSpec
from formatbench.regression.gate.paired import GateSettings, run_gate
from formatbench.regression.gate.pilot import Pilot
from formatbench.reports.commands.loader_gate import build_loader_sections
from formatbench.results.loader_gate import LoaderTrial
from formatbench.results.runs import from_loader

BASE, HEAD = LoaderSpec("m:base"), LoaderSpec("m:head")


def make_trial(seconds=1.0, cpu_share=1.0, startup_seconds=0.1):
    latencies = dict.fromkeys(("first_batch_seconds", "stall_p50_seconds", "stall_p99_seconds"), 0.01)
    sizes = {"samples": 100, "batches": 10, "peak_memory_bytes": 1, "processes": 1}
    return LoaderTrial(
        seconds=seconds, cpu_share=cpu_share, startup_seconds=startup_seconds, **latencies, **sizes
    )


@pytest.fixture
def gate(monkeypatch):
    """Runs the gate with processes that take one second.

    `gate.turns` lists each turn's loader and samples.
    """

    def run_fake_gate(head, pilot_cpu=1.0, epoch_samples=None, **settings):
        clock = [0.0]

        @contextmanager
        def start_fake_loader(loader, timeout):
            clock[0] += 1
            yield SimpleNamespace(
                samples_read=10,
                run_turn=lambda samples, timed: run_fake_gate.turns.append((loader.target, samples, timed)),
                finish=lambda: head if loader is HEAD else make_trial(),
            )

        records = BASE.to_record(), HEAD.to_record()
        records[0].batch_samples = records[1].batch_samples = 10
        records[0].epoch_samples = records[1].epoch_samples = epoch_samples
        pilot = Pilot(records, (make_trial(), make_trial(cpu_share=pilot_cpu)), 100, 1.0, [])
        monkeypatch.setattr(paired, "run_pilot", lambda *_: pilot)
        monkeypatch.setattr(paired, "start_loader", start_fake_loader)
        monkeypatch.setattr(paired, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        return run_gate(BASE, HEAD, GateSettings(**settings))

    run_fake_gate.turns = []
    return run_fake_gate


@pytest.mark.parametrize(
    ("seconds", "outcome", "pairs"), [(0.5, "pass", 72), (1.05, "pass", 72), (1.2, "regression", 10)]
)
def test_the_slowdown_is_the_heads_extra_time(gate, seconds, outcome, pairs):
    result = gate(make_trial(seconds))
    assert (result.decision.outcome, result.decision.slowdown) == (outcome, pytest.approx(seconds - 1))
    assert len(result.base.trials) == len(result.head.trials) == result.decision.pairs == pairs


def test_work_moved_before_the_first_batch_is_not_a_pass(gate):
    late = replace(make_trial(), first_batch_seconds=2.0)
    short, long = (gate(late, epoch_samples=samples).decision for samples in (100, 100_000))
    assert (short.outcome, long.outcome) == ("undecided", "pass")
    assert "epoch takes 197% longer" in short.reason


def test_both_sides_read_the_same_samples_in_turns_of_random_order(gate):
    assert gate(make_trial(), min_pairs=10).turns == 5
    one_pair = [(20, False), *((samples, True) for samples in (40, 60, 80, 100, 120))]
    for side in ("m:base", "m:head"):
        assert [turn[1:] for turn in gate.turns if turn[0] == side] == one_pair * 10
    assert {turn[0] for turn in gate.turns[::2]} == {"m:base", "m:head"}


@pytest.mark.parametrize(
    ("declared", "message"), [((50, 25), "samples by len() 500 → 250"), ((None, None), "NOT compared")]
)
def test_unfinished_epochs_are_compared_by_len_or_reported_as_not_compared(gate, declared, message):
    results = gate(make_trial()), gate(make_trial(0.5))
    results[0].head.declared_batches, results[1].head.declared_batches = declared
    comparison = compare_runs(*map(from_loader, results), 0.1)
    assert message in " ".join(comparison.notes + [check.reason or "" for check in comparison.checks])


def test_no_pair_starts_that_would_overrun_the_budget(gate):
    result = gate(make_trial(2.0), budget_seconds=9)
    assert (result.decision.outcome, result.decision.pairs, result.elapsed_seconds) == ("undecided", 4, 8)
    assert "too few to see a slowdown of any size" in build_loader_sections(result)[0].notes[0]


@pytest.mark.parametrize(("pilot_cpu", "processes"), [(0.2, 20), (0.6, 22)])
def test_turns_are_disabled_for_an_io_bound_loader(gate, pilot_cpu, processes):
    result = gate(make_trial(), pilot_cpu, min_pairs=10)
    assert (result.turns, result.elapsed_seconds, len(result.head.trials)) == (1, processes, 10)
    assert "without a pause" in result.notes[0]


def test_an_undecided_gate_reports_the_pair_count_required_to_pass(gate):
    result = gate(make_trial(), budget_seconds=41)
    assert (result.decision.outcome, result.decision.pairs) == ("undecided", 20)
    assert "after 20 pairs, and a pass takes 72" in build_loader_sections(result)[0].notes[0]


def test_turns_can_be_switched_off(gate):
    assert gate(make_trial(), take_turns=False).turns == 1


def test_a_later_first_batch_is_reported(gate):
    (section,) = build_loader_sections(gate(make_trial(0.5, startup_seconds=2.1)))
    assert "first batch comes 2.00 s later" in section.tables[0].notes[0]
