"""The mean and the spread of a state's values, kept apart so that tight states keep digits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns
from fasthmm.emissions._normal import floors

# Above this shape or concentration, sums of features cancel too far, and states are centred.
LINEAR_PRECISION = 1e5
FEATURE_ROUNDING = 1e-14  # What a mean of features may be off by, relative to their size.
_FINEST = 1e-13


@dataclass
class Spread:
    """`scatter` is Σ weight · divergence(value, mean). All three arrays are `(K, D)`.

    For a Bregman divergence, scatters add up once each is moved to the common mean.
    """

    divergence: Callable[[Array, Array], Array]
    count: Array
    mean: Array  # Any valid value where the count is 0.
    scatter: Array

    @classmethod
    def empty(cls, divergence: Callable[[Array, Array], Array], shape: tuple[int, ...]) -> Self:
        return cls(divergence, np.zeros(shape), np.ones(shape), np.zeros(shape))

    def about(self, centre: Array) -> Array:
        """The scatter about another centre."""
        return self.scatter + self.count * self.divergence(self.mean, centre)

    def __iadd__(self, other: Self) -> Self:
        if not other.count.any():
            return self
        count = self.count + other.count
        mine, theirs = columns.ratio(self.count, count, 1.0), columns.ratio(other.count, count, 0.0)
        mean = mine * self.mean + theirs * other.mean
        self.scatter = self.about(mean) + other.about(mean)
        self.count, self.mean = count, mean
        return self

    def __imul__(self, weight: float) -> Self:
        self.count, self.scatter = self.count * weight, self.scatter * weight
        return self


def sample_rows(values: Array) -> Array:
    """A bounded number of evenly spaced rows, as float64."""
    return values[:: -(-len(values) // floors.SAMPLE_ROWS)].astype(np.float64)


def precision_cap(offsets: Array) -> Array:
    """For each column, the largest 1 / variance that its resolution supports."""
    return np.maximum(floors.resolution(offsets), _FINEST) ** -2


def at_cap(precisions: Array, cap: Array) -> Array:
    """Which states and columns only the cap holds."""
    return precisions >= cap / 2
