"""Weighted histograms of counts, whose size is bounded however large the counts are.

A bin is a sixteenth of a doubling wide, and holds four moments about its lower edge. They fix
two weighted points that stand in for its counts: exactly below 64, and above that to about
eight digits in the sum of any smooth function.
"""

import math
from typing import Self

import numpy as np

from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.rows import add_at, indices
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import load, maximum, minimum, store, where
from fasthmm._typing import Array

MOMENTS = 4
_SINGLES = 32  # Counts below this have a bin each.
_DROPPED_BITS = 48  # Of a float64's 52, which leaves 16 bins for each doubling.
_FIRST_CODE = (1023 + 5) * 16  # The leading bits of 32.0.


class Tally:
    """A table of sums whose rows go on as far as the data needs."""

    def __init__(self, n_rows: int, n_states: int) -> None:
        self.table = recordable.zeros((n_rows, n_states))

    def __iadd__(self, other: Self) -> Self:
        if len(other.table) > len(self.table):
            short, self.table = self.table, recordable.zeros(other.table.shape)
            recordable.assign(self.table[: len(short)], short)
        recordable.add(self.table[: len(other.table)], other.table)
        return self

    def __imul__(self, weight: float) -> Self:
        recordable.scale(self.table, weight)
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


def quadrature(counts: Tally, moments: Tally, n_columns: int) -> tuple[Array, Array, Array]:
    """Points and weights that stand in for what `add_counts` and `add_moments` found.

    Both are `(K, D, n)`. The third result says how many of the n each state and column uses.
    """
    n_states = counts.table.shape[1]
    by_count = counts.table.reshape(-1, n_columns, n_states)
    both = Tally(count_bins(float(len(by_count))) * n_columns * MOMENTS, n_states)
    both += moments
    by_bin = both.table.reshape(-1, n_columns, MOMENTS, n_states)
    points, weights = np.empty((2, n_states, n_columns, 2 * len(by_bin)))
    _find_points(by_count, by_bin, points, weights, used := np.empty(points.shape[:2], np.int64))
    return points, weights, used


@kernel
def _find_points(counts: Array, moments: Array, points: Array, weights: Array, used: Array) -> None:
    """Add `counts` to `moments`, and find the two-point Gaussian quadrature of each bin."""
    for count in range(len(counts)):
        number, offset = _bin_and_offset(1.0 * count)
        factor, row = 1.0, int(number)
        for power in range(1 if count < _SINGLES else MOMENTS):
            for d in range(counts.shape[1]):
                for k in range(counts.shape[2]):
                    more = load(counts, count, d, k) * factor
                    store(moments, load(moments, row, d, power, k) + more, row, d, power, k)
            factor *= offset
    for k in range(len(used)):
        for d in range(used.shape[1]):
            n = 0
            for row in range(len(moments)):
                weight = load(moments, row, d, 0, k)
                if not weight > 1e-290:
                    continue
                width = 1 if row < _SINGLES else 1 << (row // 16 - 1)
                edge = row if row < _SINGLES else (16 + row % 16) * width
                mean = load(moments, row, d, 1, k) / weight
                variance = load(moments, row, d, 2, k) / weight - mean * mean
                if variance > 1e-15 * width * width:
                    third = load(moments, row, d, 3, k) / weight - mean * (
                        3 * variance + mean * mean
                    )
                    lean = minimum(maximum(third / variance, -width), width)
                    span = math.sqrt(lean * lean + 4 * variance)
                    upper = (span - lean) / (2 * span)
                    store(points, edge + mean + (lean + span) / 2, k, d, n)
                    store(weights, weight * upper, k, d, n)
                    mean, weight, n = mean + (lean - span) / 2, weight * (1 - upper), n + 1
                store(points, edge + mean, k, d, n)
                store(weights, weight, k, d, n)
                n += 1
            used[k, d] = n
