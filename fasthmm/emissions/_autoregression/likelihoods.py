"""The log-densities of an autoregression, and the moments that its E-step sums."""

import math
from typing import NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, load, maximum, splat, store, where
from fasthmm._typing import Array
from fasthmm.emissions._autoregression.least_squares import LagRegression, after_zeros
from fasthmm.emissions._normal.gaps import Conditionals, Gaps, find_gaps
from fasthmm.emissions._normal.matrices import whiteners_and_peaks
from fasthmm.emissions._normal.rows import count_seen, keep_rows, past_lags


class _Rows(NamedTuple):
    x: Array  # It begins `order` steps early, and has 0 for what is missing.
    usable: Array  # 1 in the rows that have a value and all their lags.
    gaps: Gaps | None  # Those of the usable rows.


class LagLikelihoods(Likelihoods):
    """`slopes` is as in `LagRegression`, and `covars` is `(K, D, D)`. Its sum is "regression"."""

    def __init__(self, intercepts: Array, slopes: Array, covars: Array, data: Dataset) -> None:
        self.intercepts, self.slopes, self.data = intercepts, slopes, data
        n_states, size, n_lags = slopes.shape
        self.order, (whiteners, self.peaks) = n_lags // size, whiteners_and_peaks(covars)
        self.filters = np.empty((n_states, size, n_lags + size))
        self.shifts = np.empty((n_states, size))
        _find_filters(whiteners, intercepts, slopes, self.filters, self.shifts)
        if data.has_missing and size > 1:
            self.conditionals = Conditionals(intercepts, covars, whiteners, slopes)
        self.width, self.n_statistics = size + n_states + 2, n_states * (n_lags + size + 1) ** 2
        self.cost = n_states + 0.6 * size + 0.03 * self.n_statistics + 0.06 * slopes.size

    def read(self, window: Window) -> _Rows:
        order, size = self.order, self.data.n_columns
        x = window.gather(self.data.values, order, window.take(window.n_steps + order, size, LANES))
        usable, gaps = past_lags(window, self.data.bounds, order), None
        if self.data.has_missing:
            seen = count_seen(window, x)
            for lag in range(order):
                usable *= seen[lag : lag + len(usable)] == size
            usable *= seen[order:] > 0
            if size > 1 and len((found := find_gaps(x, order, usable)).steps):
                gaps = found
            np.copyto(x, 0.0, where=np.isnan(x))
        return _Rows(x, usable, gaps)

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        x, usable, gaps = observed
        model = self.filters, self.shifts, self.peaks

        def of_whole_rows(x: Array, *states: int) -> None:
            for begin, end in window.slices(self.cost, 0, len(out)):
                rows = x[begin:].reshape(-1, LANES)
                _densities(rows, usable[begin:], *states, *model, out[begin:end])

        if gaps is None:
            of_whole_rows(x, 0, len(self.slopes))
        else:
            self.conditionals.log_density(window, x, gaps, of_whole_rows, out)

    def new_statistics(self) -> Statistics:
        return {"regression": LagRegression(self.slopes)}

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        (x, usable, gaps), moments = observed, sums["regression"].moments
        keep_rows(usable, weights, kept := window.buffer(len(self.slopes)))
        centres = after_zeros(self.intercepts, n_lags := self.slopes.shape[2])
        centres[:, :n_lags] = x[window.begin : window.begin + self.order, :, 0].ravel()
        if gaps is None:
            moments.add_window(window, x, kept, centres, slopes=self.slopes)
        else:
            self.conditionals.accumulate(window, x, gaps, kept, kept, centres, moments)


@kernel
def _find_filters(
    whiteners: Array, intercepts: Array, slopes: Array, filters: Array, shifts: Array
) -> None:
    """With these, filters @ (lags, x) - shifts is the whitened residual."""
    n_states, size, n_lags = slopes.shape
    for k in range(n_states):
        for i in range(size):
            row, shifts[k, i] = filters[k, i], 0.0
            for j in range(n_lags):
                row[j] = 0.0
            for m in range(size):
                row[n_lags + m] = factor = whiteners[k, i, m]
                shifts[k, i] += factor * intercepts[k, m]
                for j in range(n_lags if m <= i else 0):
                    row[j] -= factor * slopes[k, m, j]


@kernel
def _densities(
    x: Array,
    usable: Array,
    first_state: int,
    end_state: int,
    filters: Array,
    shifts: Array,
    peaks: Array,
    out: Array,
) -> None:
    """`x` is `[step · D + column, lane]`, so that a row and its lags lie together."""
    _, size, width = filters.shape
    for k in range(first_state, end_state):
        for t in range(len(out)):
            distance = splat(0.0)
            for i in range(size % 4):
                a = splat(-load(shifts, k, i))
                for j in range(width - size + i + 1):
                    a += load(x, t * size + j) * load(filters, k, i, j)
                distance += a * a
            for i in range(size % 4, size, 4):
                a, b = splat(-load(shifts, k, i)), splat(-load(shifts, k, i + 1))
                c, e = splat(-load(shifts, k, i + 2)), splat(-load(shifts, k, i + 3))
                for j in range(width - size + i + 4):
                    value = load(x, t * size + j)
                    a += value * load(filters, k, i, j)
                    b += value * load(filters, k, i + 1, j)
                    c += value * load(filters, k, i + 2, j)
                    e += value * load(filters, k, i + 3, j)
                distance += (a * a + b * b) + (c * c + e * e)
            density = maximum(load(peaks, k) - 0.5 * distance, -math.inf)  # Overflow gives NaN.
            store(out, where(load(usable, t, 0) > 0.0, density, 0.0), t, k)
