"""How well an epoch is shuffled."""

from collections.abc import Sequence

import numpy as np

from formatbench.core.columns import Indices
from formatbench.results.schema import Shuffle

# Smaller batches are merged into windows of this size, since a few samples show nothing.
_MIN_WINDOW_SAMPLES = 32


def measure_shuffle_quality(batches: Sequence[Indices]) -> Shuffle:
    """Measure how well `batches` would mix a dataset that is sorted by class, as many are.

    The stored order is split into as many equal bins as a batch has samples, and the bins that each batch
    draws from are counted. Quality is 0 at the count in stored order, and 1 at that expected of a full
    shuffle. Correlation alone is not enough: shuffling whole shards removes it, and mixes nothing.
    """
    order, batch_size = np.concatenate(batches), max(map(len, batches))
    sample_count, stride = len(order), -(-_MIN_WINDOW_SAMPLES // batch_size)
    windows = [np.concatenate(batches[start : start + stride]) for start in range(0, len(batches), stride)]
    bin_count = min(batch_size * stride, max(1, sample_count // 2))
    bin_by_sample = np.arange(sample_count) * bin_count // sample_count
    window_sizes = [len(window) for window in windows]

    def count_covered_bins(groups: Sequence[Indices]) -> int:
        return sum(len(np.unique(bin_by_sample[group])) for group in groups)

    bin_sizes = np.bincount(bin_by_sample)
    size_counts = zip(*np.unique(window_sizes, return_counts=True), strict=True)
    shuffled_coverage = float(sum(_estimate_coverage(bin_sizes, size) * count for size, count in size_counts))
    stored_coverage = count_covered_bins(np.split(np.arange(sample_count), np.cumsum(window_sizes)[:-1]))
    correlation = float(np.corrcoef(order, np.arange(sample_count))[0, 1]) if sample_count > 1 else 1.0
    # If one window holds everything, only a change of order can be detected.
    quality = float((np.diff(order) != 1).any())
    if shuffled_coverage - stored_coverage > 0.5:
        quality = (count_covered_bins(windows) - stored_coverage) / (shuffled_coverage - stored_coverage)
    return Shuffle(quality=round(min(1.0, max(0.0, quality)), 4), correlation=round(correlation, 4))


def _estimate_coverage(bin_sizes: Indices, draw_count: int) -> float:
    """Return the expected number of bins that `draw_count` samples, drawn without replacement, cover."""
    remaining = bin_sizes.sum() - np.arange(draw_count)
    counts = zip(*np.unique(bin_sizes, return_counts=True), strict=True)
    return float(sum(count * (1 - np.prod(np.maximum(0, 1 - size / remaining))) for size, count in counts))
