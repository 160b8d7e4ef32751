import pytest

from formatbench.benchmark.runner.simulated_accelerator import Delivery, simulate_utilization


@pytest.mark.parametrize(("workers", "expected"), [(1, 0.25), (2, 0.5), (4, 1), (8, 1)])
def test_utilization_is_proportional_to_worker_count(workers, expected):
    deliveries = [Delivery(worker, 4, 1) for worker in range(workers)]
    assert simulate_utilization(deliveries) == pytest.approx(expected, abs=0.002)


def test_prefetching_hides_a_short_stall_but_not_a_long_one():
    fast_deliveries = [Delivery(0, 0.01, 1)] * 19
    assert simulate_utilization([*fast_deliveries, Delivery(0, 1.9, 1)]) == 1
    # On average the worker keeps up, but it can only be two batches ahead when the stall comes.
    assert simulate_utilization([*fast_deliveries, Delivery(0, 12, 1)]) == pytest.approx(20 / 30, abs=0.005)
