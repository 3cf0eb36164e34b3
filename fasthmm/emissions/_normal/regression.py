"""Least squares on lags, from centred moments that keep the residuals' digits."""

from typing import Self

import numpy as np

from fasthmm._typing import Array
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.moments import Moments

_COLLINEAR = 1e-12  # An eigenvalue of the lags' correlations below this is taken for rounding.


class Regression:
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
            self.moments, self.slopes = self._under(other.slopes), other.slopes
        self.moments += other.moments
        return self

    def __imul__(self, weight: float) -> Self:
        self.moments *= weight
        return self

    def _under(self, slopes: Array) -> Moments:
        """The moments that other slopes would have given."""
        change, n_lags = slopes - self.slopes, slopes.shape[2]
        mean, scatter = self.moments.mean.copy(), self.moments.scatter.copy()
        mean[:, n_lags:] -= np.einsum("kij,kj->ki", change, mean[:, :n_lags])
        scatter[:, n_lags:] -= np.einsum("kij,kjm->kim", change, scatter[:, :n_lags])
        scatter[:, :, n_lags:] -= np.einsum("kij,kmj->kmi", change, scatter[:, :, :n_lags])
        return Moments.of(self.moments.count, mean, scatter)

    def residuals(self, slopes: Array, *, full: bool) -> Moments:
        """The moments of x - `slopes` · lags."""
        moments, own = self._under(slopes), slice(slopes.shape[2], None)
        scatter = moments.scatter[:, own, own]
        scatter = scatter if full else scatter.diagonal(0, 1, 2)[:, :, None]
        return Moments.of(moments.count[:, own], moments.mean[:, own], scatter)

    def best_slopes(self, old: Array, intercepts: Array | None) -> Array:
        """With `intercepts` held, or else free. What the data leave open stays as in `old`."""
        moments, n_lags = self._under(old), old.shape[2]
        scatter, lags = moments.scatter, slice(n_lags)
        if intercepts is not None:
            scatter = moments.scatter_about(np.hstack([0 * moments.mean[:, lags], intercepts]))
        squares = scatter.diagonal(0, 1, 2)[:, lags]
        rounding = moments.count[:, lags] * floors.floor_at(moments.mean[:, lags], np.zeros(1))
        units = 1 / np.sqrt(np.where(squares > rounding, squares, np.inf))
        correlations = scatter[:, lags, lags] * units[:, :, None] * units[:, None, :]
        eigenvalues, axes = np.linalg.eigh(correlations)
        axes *= units[:, :, None]
        along = np.einsum("kij,kja->kia", scatter[:, n_lags:, lags], axes)
        along /= np.where(eigenvalues > _COLLINEAR, eigenvalues, np.inf)[:, None]
        return old + np.einsum("kia,kja->kij", along, axes)
