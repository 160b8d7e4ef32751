import numpy as np
import pytest

from formatbench.analysis.ranking import find_pareto_front
from formatbench.analysis.scaling import build_scaling_curves, estimate_required_workers, is_oversubscribed
from formatbench.results.schema import Host, Workload
from runs import make_result, make_training_case

DRIFT = np.array([1, 1.6, 0.7, 1, 1, 1.5])


def make_curve(limit=10**6, **rates):
    cases = [
        make_training_case("raw", list(DRIFT * rate), workers=int(name[1:])) for name, rate in rates.items()
    ]
    return build_scaling_curves(make_result(*cases, make_training_case("plain-read", limit)), "cells")[0]


def test_efficiency_is_paired_by_round():
    one_worker, two_workers, four_workers = make_curve(w4=1600, w1=1000, w2=1800).points
    assert one_worker.efficiency is None
    assert [
        two_workers.efficiency.low,
        two_workers.efficiency.high,
        four_workers.efficiency.value,
    ] == pytest.approx([0.9, 0.9, 0.4])
    assert [point.is_oversubscribed for point in (one_worker, two_workers, four_workers)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"w1": 1000}, ("projected", 5)),
        ({"w1": 1000, "w2": 2500}, ("projected", 4)),
        ({"w1": 1000, "w2": 1500}, ("projected", 9)),
        ({"w1": 1000, "w2": 2000, "w8": 1900}, ("projected", 5)),
        ({"w1": 1000, "w2": 2000, "w8": 6900}, ("measured", 8)),
        ({"w1": 1000, "w2": 2000, "w8": 4900}, ("projected", 5)),
        ({"w1": 1000, "w2": 1050}, ("stalled", None)),
        ({"w1": 1000, "limit": 4000}, ("past the limit", None)),
    ],
)
def test_required_worker_estimate(rates, expected):
    worker_estimate = estimate_required_workers(make_curve(**rates), 4800, hosts=1, fits_in_memory=True)
    assert (worker_estimate.basis, worker_estimate.workers) == expected


@pytest.mark.parametrize(("machines", "crowded"), [("ab", False), ("aa", True)])
def test_hosts_on_one_machine_share_its_cores(machines, crowded):
    result = make_result(make_training_case("raw", 1))
    result.hosts = [Host(name="h", machine=name, processor="", cores=2, memory_bytes=1) for name in machines]
    assert is_oversubscribed(result, Workload("shuffled", "warm", "tensor", workers=2, hosts=2)) == crowded


def test_pareto_front_keeps_undominated_points():
    points = [(3, 5), (1, 2), (2, 1), (3, 9), (4, 9), (1, 2)]
    assert find_pareto_front(points, lambda point: point[0], lambda point: point[1]) == [
        (1, 2),
        (1, 2),
        (3, 9),
    ]
