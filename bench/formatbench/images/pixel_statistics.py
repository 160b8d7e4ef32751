"""Pixel statistics: a dataset's channel mean and standard deviation, and the error between two images.

The optional C module sums them in one pass. NumPy gives identical integers, more slowly.
"""

import math
import re
from itertools import zip_longest

import msgspec
import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Ragged
from formatbench.core.compiled import native
from formatbench.core.schema import Form, TensorSettings
from formatbench.images.forms import iter_images

# The sum of this many uint8 values fits in 16 bits.
_ROWS_PER_BLOCK = 256
_TRAINING_SPLIT = re.compile(r"(^|,)train(ing)?[-_]?(\d{4})?(,|$)", re.IGNORECASE)
_HELD_OUT_SPLITS = re.compile(r"((val|test|dev|eval|hold)[^,]*,?)+", re.IGNORECASE)


def list_priorities(batch: Batch) -> list[int]:
    """Return each sample's `ChannelStatistics.priority`, from the names of its splits."""
    column = batch.columns.get("split")
    if not isinstance(column, Ragged) or column.values.dtype != np.uint8:
        return [0] * len(batch)
    texts = column.to_text()
    return [1 if _TRAINING_SPLIT.search(text) else -bool(_HELD_OUT_SPLITS.fullmatch(text)) for text in texts]


class ChannelStatistics(msgspec.Struct):
    """The exact mean and standard deviation of each channel, over all pixels at the source size."""

    pixels: int = 0
    sums: tuple[int, ...] = ()
    squares: tuple[int, ...] = ()
    priority: int = 0
    """1 for the training split, -1 for a held-out split, and otherwise 0. `merge` keeps only the highest."""

    @classmethod
    def from_pixels(cls, pixels: Array, priority: int = 0) -> ChannelStatistics:
        """Compute the statistics of `pixels`: one uint8 image, or a stack of them."""
        channels, rows = pixels.shape[-1], pixels.reshape(len(pixels), -1)
        if native and channels in (1, 3):
            channel_totals = native.thirds(np.ascontiguousarray(rows))
            moments = (values if channels == 3 else (sum(values),) for values in channel_totals)
            return cls(pixels.size // channels, next(moments), next(moments), priority)
        sums, squares = np.zeros((2, rows.shape[1]), np.uint64)
        for start in range(0, len(rows), _ROWS_PER_BLOCK):
            block = rows[start : start + _ROWS_PER_BLOCK].astype(np.uint16)
            sums += block.sum(axis=0, dtype=np.uint16)
            block *= block
            squares += block.sum(axis=0, dtype=np.uint32)
        totals = (tuple(values.reshape(-1, channels).sum(axis=0).tolist()) for values in (sums, squares))
        return cls(pixels.size // channels, next(totals), next(totals), priority)

    def add_batch(self, batch: Batch, form: Form) -> None:
        priorities = np.array(list_priorities(batch))
        if (priorities != (priority := int(priorities.max(initial=-1)))).any():
            batch = batch.take(np.flatnonzero(priorities == priority))
        image = batch["image"]
        is_stacked = isinstance(image, np.ndarray)
        for pixels in [image.reshape(-1, *image.shape[2:])] if is_stacked else iter_images(batch, form):
            self.merge(self.from_pixels(pixels, priority))

    def merge(self, other: ChannelStatistics) -> None:
        if not other.pixels or (self.pixels and other.priority < self.priority):
            return
        if other.priority != self.priority:
            self.pixels, self.sums, self.squares, self.priority = 0, (), (), other.priority
        self.pixels += other.pixels
        self.sums = tuple(map(sum, zip_longest(self.sums, other.sums, fillvalue=0)))
        self.squares = tuple(map(sum, zip_longest(self.squares, other.squares, fillvalue=0)))

    def to_tensor_settings(self, height: int, width: int) -> TensorSettings | None:
        if not (count := self.pixels):
            return None
        mean = [total / count for total in self.sums]
        std = [
            math.sqrt(count * square - total**2) / count
            for total, square in zip(self.sums, self.squares, strict=True)
        ]
        # Rounded, so that the last bits of a sum cannot change a tensor from one machine to the next.
        means, deviations = np.round([mean, std], 4).tolist()
        deviations, held_out = [value or 1.0 for value in deviations], self.priority < 0 or msgspec.UNSET
        return TensorSettings(height, width, tuple(means), tuple(deviations), held_out)


def compute_squared_error(expected: Array, actual: Array) -> float:
    """Return the sum of squared differences between two uint8 arrays of the same shape."""
    if native:
        return float(sum(native.thirds(np.ascontiguousarray(expected), np.ascontiguousarray(actual))[1]))
    return float(np.square(np.subtract(expected, actual, dtype=np.int32)).sum(dtype=np.int64))


def compute_psnr_decibels(squared_error: float, value_count: int) -> float:
    """Return the peak signal-to-noise ratio, which is infinite if `squared_error` is 0."""
    return 10 * math.log10(255**2 * value_count / squared_error) if squared_error else math.inf
