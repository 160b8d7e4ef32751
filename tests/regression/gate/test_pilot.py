"""Whether two real loaders do the same work."""

import pytest

from formatbench.regression.gate.loader_process import LoaderSpec
from formatbench.regression.gate.pilot import NotComparableError, run_pilot
from loaders import HERE

HUGE_BATCH_COUNT = 10**12


def run_loader_pilot(name, base, head, count_seconds=0.005):
    return run_pilot(LoaderSpec(HERE + name, base), LoaderSpec(HERE + name, head), 0.005, count_seconds, 60)


@pytest.mark.parametrize(
    ("name", "base", "head", "message"),
    [
        ("make_batches", 30, 15, "base has 120 samples, and one of the head has 60"),
        ("make_batches", 30, 31, "base has 120 samples, and one of the head has 124"),
        ("make_batches", -1, 30, "base has at least .* head has 120"),
        ("SizedLoader", HUGE_BATCH_COUNT, HUGE_BATCH_COUNT // 2, r"By len\(\)"),
    ],
)
@pytest.mark.slow
def test_different_numbers_of_samples_are_not_comparable(name, base, head, message):
    # Even on a busy machine, a short epoch must be seen to end.
    with pytest.raises(NotComparableError, match=message):
        run_loader_pilot(name, {"batches": base}, {"batches": head}, 0.005 if head > 100 else 0.5)


def test_a_slow_loader_is_read_up_to_the_other_loaders_epoch_length():
    result = run_loader_pilot(
        "make_batches", {"batches": 100, "work": 1}, {"batches": 100, "work": 400_000}, 0.2
    )
    assert ([record.epoch_samples for record in result.records], result.notes) == ([400, 400], [])


def test_another_batch_size_is_the_same_work():
    result = run_loader_pilot("make_batches", {"batches": 200, "size": 1}, {"batches": 4, "size": 50}, 0.5)
    assert result.samples >= 16 * 50


@pytest.mark.parametrize(
    ("name", "batches", "message"),
    [("make_batches", -1, "NOT compared"), ("SizedLoader", HUGE_BATCH_COUNT, "by len()")],
)
def test_an_unfinished_epoch_is_reported(name, batches, message):
    assert message in run_loader_pilot(name, {"batches": batches}, {"batches": batches}).notes[0]
