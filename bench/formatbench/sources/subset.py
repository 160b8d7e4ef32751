"""Select the samples to read: a split, a seeded subset, or as many as fit a run's time budget."""

import statistics
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from formatbench.core.columns import Indices
from formatbench.core.splits import resolve_splits
from formatbench.images.forms import get_default_tensor_size
from formatbench.loading.sampler import generate_permutation
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.options import SourceOptions

# Limits that keep a default run to a few minutes. Tensors are written for two formats, three times each.
RUN_SAMPLES = 20_000
RUN_PIXELS = 300_000_000
RUN_TENSOR_BYTES = 400_000_000
# Two batches of photographs, however large they are.
RUN_MIN_SAMPLES = 64

_PROBE_SAMPLE_COUNT = 16

SizeReader = Callable[[Indices], Iterable[tuple[int, int, int, int]]]
"""Returns the frames, height, width and channels of the samples at ascending indices."""


def find_split_indices(splits: Sequence[tuple[str, ...]], requested: str | None, source: str) -> Indices:
    if requested is None:
        return np.arange(len(splits), dtype=np.int64)
    names = sorted({split for row in set(splits) for split in row})
    matches = set(resolve_splits(requested, names, source))
    return np.flatnonzero([not matches.isdisjoint(row) for row in splits]).astype(np.int64)


def select_subset(
    indices: Indices, options: SourceOptions, get_sizes: SizeReader, info: DatasetInfo
) -> Indices:
    """Return the ascending `indices` to read, and update `info`. Larger subsets contain smaller ones."""
    if not (options.samples or options.auto_sample):
        info.samples = len(indices)
        return indices
    order = indices[generate_permutation(len(indices), options.seed, 0)]
    count = options.samples or len(order)
    if options.samples is None and options.auto_sample and len(order) > RUN_MIN_SAMPLES:
        count = _compute_sample_budget(list(get_sizes(np.sort(order[:_PROBE_SAMPLE_COUNT]))))
    info.samples = min(count, len(order))
    if count < len(order):
        info.population = len(order)
        note = f"A random subset of {count:,} of the {len(order):,} samples (seed {options.seed})"
        explanation = f", to keep the run to a few minutes. Pass --samples {len(order)} for all of them."
        info.notes.append(note + ("." if options.samples else explanation))
    elif options.samples and count > len(order):
        plural = "s" * (len(order) != 1)
        info.notes.append(f"The whole source is used: it has only {len(order):,} sample{plural}.")
    return np.sort(order[:count])


def _compute_sample_budget(sizes: Sequence[tuple[int, int, int, int]]) -> int:
    if not sizes:
        return RUN_SAMPLES
    shapes = {size[1:] for size in sizes}
    height, width = get_default_tensor_size(sizes[0][1:] if len(shapes) == 1 else None)
    tensor_bytes = height * width * 4 * statistics.fmean(frames * channels for frames, *_, channels in sizes)
    pixels = statistics.fmean(frames * rows * columns for frames, rows, columns, _ in sizes)
    count = int(min(RUN_SAMPLES, RUN_PIXELS / pixels, RUN_TENSOR_BYTES / tensor_bytes))
    return max(RUN_MIN_SAMPLES, round(count, 2 - len(str(count))))
