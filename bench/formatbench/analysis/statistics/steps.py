"""Change-point detection in a noisy series."""

from collections.abc import Sequence

import numpy as np

# One value costs at most this fraction of a step's penalty, so a single outlier never makes a step.
_MAX_VALUE_COST_FRACTION = 0.7


def find_change_points(values: Sequence[float], penalty: float) -> list[int]:
    """Return the indices where new levels start, minimizing the capped distance plus `penalty` a step.

    Dynamic programming finds the exact optimum, with `values` as the candidate levels.
    """
    levels = np.array(values)
    costs, starts = np.zeros(len(levels)), np.zeros(len(levels), np.int64)
    segment_starts = []
    for index, value in enumerate(values):
        step_cost = costs.min() + penalty
        starts[costs > step_cost] = index
        distances = np.minimum(np.abs(levels - value), _MAX_VALUE_COST_FRACTION * penalty)
        costs = np.minimum(costs, step_cost) + distances
        segment_starts.append(int(starts[costs.argmin()]))
    indices = [len(values)]
    while indices[-1]:
        indices.append(segment_starts[indices[-1] - 1])
    return indices[-2:0:-1]
