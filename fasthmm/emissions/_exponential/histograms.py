"""Weighted histograms of counts, whose size is bounded however large the counts are.

A bin is a sixteenth of a doubling wide, and holds four moments about its lower edge. They fix
two weighted points that stand in for its counts: exactly below 64, and above that to about
eight digits in the sum of any smooth function.
"""

import math
from typing import Self

import numpy as np

from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import add_at, indices
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import load, maximum, where
from fasthmm._typing import Array

MOMENTS = 4
_SINGLES = 32  # Counts below this have a bin each.
_DROPPED_BITS = 48  # Of a float64's 52, which leaves 16 bins for each doubling.
_FIRST_CODE = (1023 + 5) * 16  # The leading bits of 32.0.


class Tally:
    """A table of sums whose rows go on as far as the data needs."""

    def __init__(self, n_rows: int, n_states: int) -> None:
        self.table = np.zeros((n_rows, n_states))

    def __iadd__(self, other: Self) -> Self:
        if len(other.table) > len(self.table):
            self.table = np.pad(self.table, ((0, len(other.table) - len(self.table)), (0, 0)))
        self.table[: len(other.table)] += other.table
        return self

    def __imul__(self, weight: float) -> Self:
        self.table *= weight
        return self


@traced
def _bin_and_offset(count: Real) -> list[Real]:
    code = count.bits() >> _DROPPED_BITS
    number = (code | (1023 + 52) << 52).reinterpreted() - (2.0**52 + _FIRST_CODE - _SINGLES)
    edge, single = (code << _DROPPED_BITS).reinterpreted(), count < _SINGLES
    return [single.choose(count, number), single.choose(0.0, count - edge)]


@kernel
def count_bins(largest: float) -> int:
    return int(_bin_and_offset(largest)[0]) + 1


@kernel
def add_counts(values: Array, weights: Array, table: Array) -> None:
    """Row count · D + d of `table` takes the weights of that count in column d."""
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            count = load(values, t, d)
            rows = indices(maximum(count, 0.0) * size + d)
            for k in range(table.shape[1]):
                add_at(table, rows, k, where(count == count, load(weights, t, k), 0.0))


@kernel
def add_moments(values: Array, weights: Array, table: Array) -> None:
    """Row (bin · D + d) · MOMENTS + power of `table` takes that moment."""
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            count = load(values, t, d)
            number, offset = _bin_and_offset(maximum(count, 0.0))
            factor = where(count == count, 1.0, 0.0)
            for power in range(MOMENTS):
                rows = indices((number * size + d) * MOMENTS + power)
                for k in range(table.shape[1]):
                    add_at(table, rows, k, load(weights, t, k) * factor)
                factor *= offset


@kernel
def _fold(counts: Array, moments: Array) -> None:
    for count in range(len(counts)):
        number, offset = _bin_and_offset(float(count))
        factor = 1.0
        for power in range(MOMENTS):
            for d in range(counts.shape[1]):
                for k in range(counts.shape[2]):
                    moments[int(number), d, power, k] += counts[count, d, k] * factor
            factor *= offset


def binned(counts: Tally, moments: Tally, n_columns: int) -> Array:
    """What `add_counts` and `add_moments` found, together as `(bins, D, MOMENTS, K)`."""
    n_states = counts.table.shape[1]
    by_count = counts.table.reshape(-1, n_columns, n_states)
    both = Tally(count_bins(float(len(by_count))) * n_columns * MOMENTS, n_states)
    both += moments
    _fold(by_count, table := both.table.reshape(-1, n_columns, MOMENTS, n_states))
    return table


@inline
def find_points(moments: Array, k: int, d: int, points: Array, weights: Array) -> int:
    """Write the points that stand in for one state and column, and say how many there are."""
    n_points = 0
    for number in range(len(moments)):
        weight = moments[number, d, 0, k]
        if not weight > 1e-290:
            continue
        width = 1.0 if number < _SINGLES else float(1 << (number // 16 - 1))
        edge = float(number) if number < _SINGLES else (16 + number % 16) * width
        mean = moments[number, d, 1, k] / weight
        variance = moments[number, d, 2, k] / weight - mean * mean
        if variance > 1e-15 * width * width:
            third = moments[number, d, 3, k] / weight - mean * (3 * variance + mean * mean)
            lean = min(max(third / variance, -width), width)
            span = math.sqrt(lean * lean + 4 * variance)
            upper = (span - lean) / (2 * span)
            points[n_points], weights[n_points] = edge + mean + (lean + span) / 2, weight * upper
            mean, weight, n_points = mean + (lean - span) / 2, weight * (1 - upper), n_points + 1
        points[n_points], weights[n_points] = edge + mean, weight
        n_points += 1
    return n_points
