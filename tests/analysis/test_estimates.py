import numpy as np
import pytest
from scipy import stats

from formatbench.analysis.statistics.estimates import estimate_median, estimate_paired_ratio, estimate_ratio


def test_six_values_are_the_fewest_with_an_interval():
    assert not estimate_median([1, 2, 3, 4, 5]).is_interval
    assert not estimate_paired_ratio([1, 2, 3, 4, 5], [1] * 5).is_interval
    six = estimate_median([6, 1, 2, 3, 4, 5])
    assert (six.value, six.low, six.high, six.is_interval) == (3.5, 1, 6, True)


@pytest.mark.parametrize("count", [6, 9, 12, 25])
def test_the_ratio_interval_is_where_scipy_stops_rejecting(count):
    ratios = np.random.default_rng(count).lognormal(0.2, 0.3, count)
    estimate = estimate_paired_ratio(ratios * 7, [7] * count)

    def is_rejected(ratio):
        return stats.wilcoxon(np.log(ratios / ratio), method="exact").pvalue <= 0.05

    epsilon_factor = 1 + 1e-9
    assert [is_rejected(estimate.low / epsilon_factor), is_rejected(estimate.low * epsilon_factor)] == [
        True,
        False,
    ]
    assert [is_rejected(estimate.high * epsilon_factor), is_rejected(estimate.high / epsilon_factor)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("count", [6, 10, 17, 40])
def test_the_median_interval_is_scipys(count):
    values = np.random.default_rng(count).normal(size=count)
    estimate = estimate_median(values)
    assert (estimate.low, estimate.high) == tuple(stats.quantile_test(values).confidence_interval())


def test_pairing_cancels_drift():
    drift = np.array([1, 1.6, 0.7, 1.2, 0.9, 1.5])
    estimate = estimate_paired_ratio(drift * 1.2, drift)
    assert [estimate.low, estimate.value, estimate.high] == pytest.approx([1.2] * 3)


@pytest.mark.parametrize(("count", "tail"), [(10, 0.00625), (15, 0.004), (32, 0.025)])
def test_a_bound_is_where_scipys_exact_test_changes_its_answer(count, tail):
    logs = np.random.default_rng(count).standard_t(3, count)
    ratio = estimate_ratio(np.exp(logs), tail)
    for bound, inward, side in ((ratio.low, 1e-9, "greater"), (ratio.high, -1e-9, "less")):
        outside, inside = (
            stats.wilcoxon(logs - np.log(bound) - step, alternative=side, method="exact").pvalue
            for step in (-inward, inward)
        )
        assert outside <= tail < inside
