"""`digits`: randomly distorted pen strokes of 0 to 9, with the pixel statistics of MNIST."""

from functools import cache, partial

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Ragged
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.synthetic.dataset import (
    BLOCK_SAMPLE_COUNT,
    GeneratedDataset,
    build_block,
    stream_blocks,
)
from formatbench.sources.synthetic.stable_random import StableRandom

SIDE = 28
_STROKE_POINT_COUNT = 72

# The stroke of each digit: x and y on a grid of 0 to 9, with y downwards.
_STROKES = (
    "50 20 04 08 39 79 96 92 70 40",
    "41 50 50 55 59",
    "12 20 70 83 46 09 09 48 99",
    "11 40 80 83 34 34 85 98 59 18",
    "30 23 05 05 55 95 95 75 75 70 70 75 79",
    "90 30 30 14 14 53 95 88 49 08",
    "70 31 05 18 49 88 95 54 17",
    "01 30 90 90 64 39",
    "81 50 10 13 55 88 59 18 35 73 81",
    "81 50 11 04 45 83 81 81 85 69",
)


def open_digits(samples: int, seed: int) -> GeneratedDataset:
    info = DatasetInfo(
        "digits",
        "generated",
        "pixels",
        samples,
        label_names=tuple("0123456789"),
        notes=["The images are generated, and tuned to compress like MNIST."],
    )
    return GeneratedDataset(info, partial(stream_blocks, _generate_block, samples, seed))


def _generate_block(seed: int, first_id: int) -> Batch:
    rng = StableRandom("digits", seed, first_id)
    labels = np.array([rng.draw_integer(0, 9) for _ in range(BLOCK_SAMPLE_COUNT)])
    images = _rasterize_strokes(rng, *_distort_paths(rng, _build_stroke_paths()[labels]))
    empty_offsets = np.zeros(BLOCK_SAMPLE_COUNT + 1, np.int64)
    boxes = Ragged(np.empty((0, 4), np.float32), empty_offsets)
    classes = Ragged(np.empty(0, np.int64), empty_offsets)
    return build_block(first_id, images[..., np.newaxis], labels, boxes, classes)


@cache
def _build_stroke_paths() -> Array:
    """Return an array of digit × (x, y) × evenly spaced points, from -1 to 1."""
    paths = []
    for stroke in _STROKES:
        points = np.array([[int(x), int(y)] for x, y in map(tuple, stroke.split())], float)
        for _ in range(3):
            # Cutting corners rounds the path, except where a point is given twice.
            cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], axis=1) / 4
            points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
        arc_lengths = np.append(0, np.sqrt(np.square(np.diff(points, axis=0)).sum(axis=1)).cumsum())
        sample_lengths = np.linspace(0, arc_lengths[-1], _STROKE_POINT_COUNT)
        paths.append([np.interp(sample_lengths, arc_lengths, axis) / 4.5 - 1 for axis in points.T])
    return np.array(paths)


def _distort_paths(rng: StableRandom, paths: Array) -> tuple[Array, Array]:
    """Return the pixel coordinates of `paths`, each with a random width, slant, curvature and offset."""
    x, y = paths[:, 0], paths[:, 1]
    time = np.linspace(-1, 1, _STROKE_POINT_COUNT)
    a, b = rng.draw_signed(2, 9, len(paths), 1)
    bends = (x * y, y * y - 0.5, x * x - 0.5, (y * y - 1) * y * 2, time, (time * time - 1) * time * 2)
    pixel_x = x * (6.2 + 1.6 * a[0]) + y * (2.8 * a[1] - 1.2) + a[2]
    pixel_y = y * (8.8 + 0.6 * b[0]) + x * (1.2 * b[1] - 0.3) + b[2]
    for term, bend in enumerate(bends, 3):
        pixel_x += 1.1 * a[term] * bend
        pixel_y += 0.8 * b[term] * bend
    center = (SIDE - 1) / 2
    return (pixel_x + center).clip(2, SIDE - 3), (pixel_y + center).clip(2, SIDE - 3)


def _rasterize_strokes(rng: StableRandom, x: Array, y: Array) -> Array:
    """Accumulate intensity along the points, blur it, and threshold it to solid strokes with soft edges."""
    count = len(x)
    step = np.sqrt(np.square(np.gradient(x, axis=1)) + np.square(np.gradient(y, axis=1)))
    column, row = x.astype(np.int64), y.astype(np.int64)
    right, below = x - column, y - row
    cell = (np.arange(count)[:, np.newaxis] * SIDE + row) * SIDE + column
    cells = np.stack([cell, cell + 1, cell + SIDE, cell + SIDE + 1])
    weights = np.stack([(1 - right) * (1 - below), right * (1 - below), (1 - right) * below, right * below])
    ink = np.bincount(cells.ravel(), (weights * step).ravel(), count * SIDE * SIDE).astype(np.float32)
    for stride in (1, SIDE):
        # The margin of each image is blank, so nothing spreads into the next row or image.
        ink[stride:-stride] += ink[: -2 * stride] + ink[2 * stride :]
    pen, paper = rng.draw_signed(2, count, 1).astype(np.float32)
    ink = (ink.reshape(count, -1) - (0.75 + 0.6 * pen)) * (128 + 22 * paper)
    # MNIST's solid ink is a little below white, and one level lighter on some rows and columns.
    lighter = rng.draw_noise(2, count, SIDE) > 60
    white = 253 + paper[..., np.newaxis] + (lighter[0, :, :, np.newaxis] | lighter[1, :, np.newaxis])
    solid = np.minimum(ink.reshape(count, SIDE, SIDE), white)
    return np.asarray(np.maximum(solid, 0), np.uint8)
