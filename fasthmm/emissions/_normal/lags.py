"""Log-densities and sums for rows that are normal about a linear function of the rows before."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, load, maximum, splat, store, where
from fasthmm._typing import Array
from fasthmm.emissions._normal.density import log_peaks
from fasthmm.emissions._normal.factors import whiten
from fasthmm.emissions._normal.gaps import condition
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.regression import Regression
from fasthmm.emissions._normal.rows import count_seen, keep_rows, past_lags


class _Rows(NamedTuple):
    x: Array  # It begins `order` steps early, and has 0 for what is missing.
    whole: Array  # 1 in the rows that have all their lags and columns.
    # The steps and lanes of rows with all their lags but only some columns, and their values.
    partial: tuple[Array, Array, Array] | None


class LagLikelihoods(Likelihoods):
    """`slopes` is as in `Regression`, and `covars` is `(K, D, D)`. Its sum is "regression"."""

    def __init__(self, intercepts: Array, slopes: Array, covars: Array, data: Dataset) -> None:
        self.intercepts, self.slopes, self.covars, self.data = intercepts, slopes, covars, data
        n_states, size, n_lags = slopes.shape
        self.order, whiteners = n_lags // size, whiten(covars)
        self.peaks, self.shifts = (
            log_peaks(whiteners),
            np.einsum("kij,kj->ki", whiteners, intercepts),
        )
        # One product takes (lags, x) to the whitened residual.
        self.filters = np.concatenate([-np.einsum("kij,kjm->kim", whiteners, slopes), whiteners], 2)
        self.width, self.n_statistics = size + n_states + 2, n_states * (n_lags + size + 1) ** 2
        self.cost = n_states + 0.6 * size + 0.03 * self.n_statistics + 0.06 * slopes.size

    def read(self, window: Window) -> _Rows:
        order, size = self.order, self.data.n_columns
        x = window.gather(self.data.values, order, window.take(window.n_steps + order, size, LANES))
        whole, partial = past_lags(window, self.data.bounds, order), None
        if self.data.has_missing:
            seen = count_seen(window, x)
            for lag in range(order):
                whole *= seen[lag : lag + len(whole)] == size
            steps, _, lanes = np.nonzero((whole * seen[order:] > 0) & (seen[order:] < size))
            if len(steps):
                stacked = x[steps[:, None] + np.arange(order + 1), :, lanes[:, None]]
                partial = steps, lanes, stacked.reshape(len(steps), -1)
            whole *= seen[order:] == size
            np.copyto(x, 0.0, where=np.isnan(x))
        return _Rows(x, whole, partial)

    def _by_state(self, rows: Array) -> Iterator[tuple[slice, tuple[Array, Array, Array]]]:
        """Each state, with the arguments of `condition` for its residuals of (lags, x) rows."""
        lags, x = np.hsplit(rows, [self.slopes.shape[2]])
        for k, slopes in enumerate(self.slopes):
            state, residuals = slice(k, k + 1), x - np.einsum("ij,nj->ni", slopes, lags)
            yield state, (residuals, self.intercepts[state], self.covars[state])

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        x, whole, partial = observed
        for begin, end in window.slices(self.cost, 0, len(out)):
            rows = x[begin:].reshape(-1, LANES)
            _densities(rows, whole[begin:], self.filters, self.shifts, self.peaks, out[begin:end])
        if partial is not None:
            steps, lanes, rows = partial
            for state, arguments in self._by_state(rows):
                out[steps, state, lanes] = condition(*arguments)[0]

    def new_statistics(self) -> Statistics:
        return {"regression": Regression(self.slopes)}

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        (x, whole, partial), moments = observed, sums["regression"].moments
        keep_rows(whole, weights, kept := window.buffer(len(self.slopes)))
        centres = np.empty(moments.mean.shape)
        centres[:, : -x.shape[1]] = x[window.begin : window.begin + self.order, :, 0].ravel()
        centres[:, -x.shape[1] :] = self.intercepts
        moments.add_window(window, x, kept, centres, slopes=self.slopes)
        if partial is not None:
            own = (partial[0] >= window.begin) & (partial[0] < window.end)
            steps, lanes, rows = (each[own] for each in partial)
            moments += self._expected(rows, weights[steps, :, lanes])

    def _expected(self, rows: Array, weights: Array) -> Moments:
        """The moments of rows whose gaps are replaced by their expectations."""
        moments, n_lags = Regression(self.slopes).moments, self.slopes.shape[2]
        for state, arguments in self._by_state(rows):
            _, filled, spread = condition(*arguments, weights[:, state].copy())
            own = Moments.of_rows(np.hstack([rows[:, :n_lags], filled[0]])[None], weights[:, state])
            own.scatter[:, n_lags:, n_lags:] += spread
            moments.count[state], moments.mean[state] = own.count, own.mean
            moments.scatter[state] = own.scatter
        return moments


@kernel
def _densities(
    x: Array, whole: Array, filters: Array, shifts: Array, peaks: Array, out: Array
) -> None:
    """`x` is `[step · D + column, lane]`, so that a row and its lags lie together."""
    n_states, size, width = filters.shape
    for k in range(n_states):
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
            store(out, where(load(whole, t, 0) > 0.0, density, 0.0), t, k)


@kernel
def run_recursion(slopes: Array, states: Array, paths: Array) -> None:
    """Each row of `paths` is a history and then shocks, flattened. They become the series."""
    _, size, n_lags = slopes.shape
    for path in range(len(paths)):
        for t in range(states.shape[1]):
            for i in range(size):
                value = paths[path, n_lags + t * size + i]
                for j in range(n_lags):
                    value += load(slopes, states[path, t], i, j) * load(paths, path, t * size + j)
                paths[path, n_lags + t * size + i] = value
