"""Placements: the mapping from source to output coordinates of a resize, crop, padding or flip.

Coordinates are continuous, in pixels, from the top left corner: pixel (0, 0) covers 0 to 1 on both axes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from formatbench.core.columns import Array, Indices


@dataclass(frozen=True, slots=True)
class Placement:
    """A window of each source image is resized into a rectangle of its output, which may then be mirrored."""

    source: Array
    """N × 2 integers: the height and width of the source."""
    window: Array
    """N × 4 floats: xmin, ymin, xmax, ymax of the part of the source that is kept."""
    target: Array
    """N × 4 integers: xmin, ymin, xmax, ymax of the window in the output. The rest is padding."""
    size: Array
    """N × 2 integers: the height and width of the output."""
    flip: Array
    """N booleans: whether the whole output, padding included, is mirrored left to right."""

    @classmethod
    def from_sizes(
        cls,
        source: Array,
        size: ArrayLike,
        window: ArrayLike | None = None,
        target: ArrayLike | None = None,
        flip: ArrayLike = False,
    ) -> Placement:
        """Create the placement of images of the sizes in `source`. By default they are stretched to `size`.

        `source` is like `batch["size"]`. Each other argument is one row for all samples, or one per sample.
        """
        count = len(source)
        source, size = source[:, :2].astype(np.int64), np.full((count, 2), size, np.int64)
        return cls(
            source,
            np.full((count, 4), _sizes_to_rectangles(source) if window is None else window, np.float64),
            np.full((count, 4), _sizes_to_rectangles(size) if target is None else target, np.int64),
            size,
            np.full(count, flip, bool),
        )

    def __len__(self) -> int:
        return len(self.flip)

    @property
    def scale(self) -> Array:
        """N × 2: output pixels for each source pixel, along x and y."""
        scale: Array = (self.target[:, 2:] - self.target[:, :2]) / (self.window[:, 2:] - self.window[:, :2])
        return scale

    @property
    def is_cropped(self) -> Array:
        """Whether each sample's window excludes a part of its source."""
        return np.asarray((self.window != _sizes_to_rectangles(self.source)).any(axis=1))

    @property
    def is_padded(self) -> Array:
        """Whether each sample's target excludes a part of its output."""
        return np.asarray((self.target != _sizes_to_rectangles(self.size)).any(axis=1))

    @property
    def is_unchanged(self) -> Array:
        """Whether each sample's output equals its source."""
        is_same_size = (self.source == self.size).all(axis=1) & ~self.is_padded
        return np.asarray(is_same_size & ~self.is_cropped & ~self.flip)

    def take(self, rows: Indices | slice) -> Placement:
        return Placement(
            self.source[rows], self.window[rows], self.target[rows], self.size[rows], self.flip[rows]
        )

    def transform_points(self, points: Array, sample_rows: Indices) -> Array:
        """Map `points` (M × K × 2, as x and y) to the output.

        `sample_rows` has the sample of each of the M.
        """
        scale = self.scale
        shift = self.window[:, :2] * scale - self.target[:, :2]
        if self.flip.any():
            scale[self.flip, 0] *= -1
            shift[self.flip, 0] = -shift[self.flip, 0] - self.size[self.flip, 1]
        transformed: Array = points * scale[sample_rows, np.newaxis] - shift[sample_rows, np.newaxis]
        return transformed

    def find_source_pixels(self, row: int) -> tuple[Indices, Indices]:
        """Return the nearest source row and column for each row and column of the target of sample `row`."""
        (x0, y0, x1, y1), (height, width) = self.window[row].tolist(), self.source[row].tolist()
        left, top, right, bottom = self.target[row].tolist()
        rows, columns = _find_nearest(y0, y1, bottom - top), _find_nearest(x0, x1, right - left)
        return rows.clip(0, height - 1), columns.clip(0, width - 1)

    def resample_mask(self, row: int, values: Array, fill: float = 0) -> Array:
        """Resample the height × width `values` of sample `row` by nearest neighbor, padding with `fill`."""
        left, top, right, bottom = self.target[row].tolist()
        rows, columns = self.find_source_pixels(row)
        out = np.full(self.size[row], fill, values.dtype)
        out[top:bottom, left:right] = values.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
        return out[:, ::-1] if self.flip[row] else out


def _sizes_to_rectangles(sizes: Array) -> Array:
    rectangles = np.zeros((len(sizes), 4), sizes.dtype)
    rectangles[:, 2:] = sizes[:, ::-1]
    return rectangles


def _find_nearest(start: float, stop: float, count: int) -> Indices:
    """Return the index of the source pixel under the center of each of `count` output pixels."""
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(np.int64)


def clip_outlines(points: Array, outlines: Indices, windows: Array) -> tuple[Array, Indices]:
    """Clip closed outlines to `windows` with the Sutherland-Hodgman algorithm.

    `outlines` has the ascending outline index of each of the M × 2 `points`, and `windows` has one row per
    outline. Return the new points and their outline indices. An outline outside its window has no points.
    """
    for side, sign in enumerate((1, 1, -1, -1)):
        distance = sign * (points[:, side % 2] - windows[outlines, side])
        is_inside = distance >= 0
        if is_inside.all():
            continue
        next_indices = np.arange(1, len(points) + 1)
        first_indices = np.flatnonzero(np.diff(outlines, prepend=-1))
        next_indices[np.append(first_indices[1:], len(points)) - 1] = first_indices
        crosses = is_inside != is_inside[next_indices]
        edge_spans = distance - distance[next_indices]
        fraction = np.divide(distance, edge_spans, out=np.zeros(len(distance)), where=crosses)
        crossings = points + fraction[:, np.newaxis] * (points[next_indices] - points)
        is_emitted = np.stack([is_inside, crosses], axis=1)
        points = np.stack([points, crossings], axis=1)[is_emitted]
        outlines = outlines.repeat(is_emitted.sum(axis=1))
    return points, outlines
