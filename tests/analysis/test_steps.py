import pytest

from formatbench.analysis.statistics.steps import find_change_points


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([5], []),
        ([0, 0, 0, 9, 9, 9], [3]),
        ([0, 0, 0, 0, 9, 9], [4]),
        ([0, 0, 0, 9, 9, 9, 0, 0, 0], [3, 6]),
        ([0, 0, 999, 0, 0], []),
        ([999, 0, 0, 0, 999], []),
        ([0, 0, 99, 0, 0, 9, 9, 9], [5]),
        ([0, 0, 0, 9, 99, 9, 9], [3]),
        ([0, 0, 0, 0.2, 0.2, 0.2], []),
    ],
)
def test_level_changes_are_detected_and_outliers_are_not(values, expected):
    assert find_change_points(values, penalty=1) == expected
