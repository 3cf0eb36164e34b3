"""The statistic of an autoregression, and the weighted least squares of its M-step."""

import math
from typing import Self

import numpy as np

from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import dot, load, store
from fasthmm._typing import Array
from fasthmm.emissions._normal.floors import floor_near
from fasthmm.emissions._normal.matrices import diagonalise
from fasthmm.emissions._normal.moments import Moments

_COLLINEAR = 1e-12  # An eigenvalue of the lags' correlations below this is taken for rounding.


class LagRegression:
    """The `moments` of rows (lags, residual), where residual = x - `slopes` · lags.

    `slopes` is `(K, D, L)`, for L = order · D lags with the oldest first. Moments of x itself
    would lose the residuals' variance by cancellation when the lags explain nearly all of it.
    """

    __slots__ = ("moments", "slopes")

    def __init__(self, slopes: Array, moments: Moments | None = None) -> None:
        n_states, size, n_lags = slopes.shape
        self.slopes, self.moments = slopes, moments or Moments(n_states, n_lags + size, full=True)

    def __iadd__(self, other: Self) -> Self:
        if other.slopes is not self.slopes:
            self.moments, self.slopes = self.under(other.slopes), other.slopes
        self.moments += other.moments
        return self

    def __imul__(self, weight: float) -> Self:
        self.moments *= weight
        return self

    def under(self, slopes: Array) -> Moments:
        """The moments that other slopes would have given."""
        (n_states, size, n_lags), moments = slopes.shape, self.moments
        width = n_lags + size  # The sums may have come from a file.
        if (self.slopes.shape, moments.scatter.shape) != (slopes.shape, (n_states, width, width)):
            raise ValueError(f"the sums are for slopes of {self.slopes.shape}, not {slopes.shape}")
        mean, scatter = recordable.copy(moments.mean), recordable.copy(moments.scatter)
        _change_slopes(self.slopes, slopes, mean, scatter)
        return Moments.of(moments.count, mean, scatter)

    def residuals(self, slopes: Array, *, full: bool) -> Moments:
        """The moments of x - `slopes` · lags."""
        moments, own = self.under(slopes), slice(slopes.shape[2], None)
        return Moments.of(
            recordable.rearranged(moments.count, lambda each: each[:, own]),
            recordable.rearranged(moments.mean, lambda each: each[:, own]),
            recordable.rearranged(
                moments.scatter,
                lambda each: each[:, own, own] if full else each.diagonal(0, 1, 2)[:, own, None],
            ),
        )

    def best_slopes(self, old: Array, intercepts: Array | None) -> Array:
        """With `intercepts` held, or else free. What the data leave open stays as in `old`."""
        moments, slopes, n_lags = self.under(old), recordable.copy(old), old.shape[2]
        scatter = moments.scatter
        if intercepts is not None:
            scatter = moments.scatter_about(after_zeros(intercepts, n_lags))
        regress(moments.count, moments.mean, scatter, slopes)
        return slopes


def regress(count: Array, mean: Array, scatter: Array, slopes: Array) -> None:
    n_lags = slopes.shape[2]
    scratch = np.empty((2, n_lags, n_lags)), np.empty((4, n_lags)), np.empty(n_lags)
    _add_least_squares(count, mean, scatter, *scratch, slopes)


def after_zeros(intercepts: Array, n_lags: int) -> Array:
    """The point (lags, residual) through which each state's regression passes."""
    points = np.zeros((len(intercepts), n_lags + intercepts.shape[1]))
    for k in range(len(points)):
        recordable.assign(points[k, n_lags:], intercepts[k])
    return points


@kernel
def _change_slopes(old: Array, new: Array, mean: Array, scatter: Array) -> None:
    """Take (new - old) · lags off the residuals: in the mean, the scatter's rows, its columns."""
    n_states, size, n_lags = new.shape
    for k in range(n_states):
        for i in range(size):
            for j in range(n_lags):
                change = new[k, i, j] - old[k, i, j]
                mean[k, n_lags + i] -= change * mean[k, j]
                for m in range(n_lags + size if change else 0):
                    moved = load(scatter, k, n_lags + i, m) - change * load(scatter, k, j, m)
                    store(scatter, moved, k, n_lags + i, m)
        for i in range(size):
            for j in range(n_lags):
                scatter[k, j, n_lags + i] = scatter[k, n_lags + i, j]
                change = new[k, i, j] - old[k, i, j]
                for m in range(n_lags, n_lags + size):
                    scatter[k, m, n_lags + i] -= change * scatter[k, m, j]


@kernel
def _add_least_squares(
    count: Array,
    mean: Array,
    scatter: Array,
    scratch: Array,
    work: Array,
    units: Array,
    slopes: Array,
) -> None:
    """Add the residuals' regression on the lags, along each axis on which the lags vary."""
    n_states, size, n_lags = slopes.shape
    correlations, axes = scratch[0], scratch[1]
    for k in range(n_states):
        for i in range(n_lags):
            varies = scatter[k, i, i] > count[k, i] * floor_near(mean[k, i], 0.0)
            units[i] = 1 / math.sqrt(scatter[k, i, i]) if varies else 0.0
            for j in range(i + 1):
                correlations[i, j] = correlations[j, i] = scatter[k, i, j] * units[i] * units[j]
        diagonalise(correlations, axes, work)
        for a in range(n_lags):
            for j in range(n_lags):
                axes[a, j] *= units[j]
            for i in range(size if work[0, a] > _COLLINEAR else 0):
                along = dot(scatter[k, n_lags + i], 0, axes[a], 0, n_lags) / work[0, a]
                for j in range(n_lags):
                    slopes[k, i, j] += along * axes[a, j]
