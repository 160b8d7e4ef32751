"""Random numbers that are stable across dependency upgrades.

A dataset that changed with a dependency could not be compared across that upgrade. Python promises
a stable stream only for `Random.random`, and NumPy only for raw bits, so nothing else is used.
"""

import math
import random

import numpy as np

from formatbench.core.columns import Array


class StableRandom:
    """One independent stream for each key, such as ("scene", seed, index)."""

    def __init__(self, *key: str | int) -> None:
        self.draw_unit = random.Random("/".join(map(str, key))).random
        self._bits = np.random.PCG64([int(self.draw_unit() * 2**53) for _ in range(2)])

    def draw_uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.draw_unit()

    def draw_log_uniform(self, low: float, high: float) -> float:
        return low * math.pow(high / low, self.draw_unit())

    def draw_integer(self, low: int, high: int) -> int:
        """Return a uniform integer from `low` to `high`, inclusive."""
        return low + int(self.draw_unit() * (high - low + 1))

    def draw_triangular(self, low: int, high: int) -> int:
        """Return an integer from `low` to `high`, from a triangular distribution."""
        return low + int((self.draw_unit() + self.draw_unit()) / 2 * (high - low + 1))

    def draw_noise(self, *shape: int) -> Array:
        """Return a uniform int8 array of `shape`."""
        count = math.prod(shape)
        words: Array = np.asarray(self._bits.random_raw(-(-count // 8)), "<u8")
        return words.view(np.int8)[:count].reshape(shape)

    def draw_signed(self, *shape: int) -> Array:
        """Return a uniform float64 array of `shape`, from -1 to 1."""
        words: Array = np.asarray(self._bits.random_raw(math.prod(shape)))
        return words.view(np.int64).reshape(shape) / 2.0**63
