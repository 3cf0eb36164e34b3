"""Weighted counts, means and scatter, kept centred so that no offset in the data costs digits."""

from typing import Self

import numpy as np

from fasthmm._engine import Window
from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions._normal.sums import sum_diagonal, sum_full, take_sums

_CANCELLATION = 0.999  # Sums are redone about a better centre if centring takes off this share.
_MOST_ROUNDS = 3


class Moments:
    """`count` and `mean` are `(K, D)`. `scatter` is `(K, D, D)`, or `(K, D, 1)` if diagonal.

    The scatter is Σ weight (x - mean)(x - mean)ᵀ. Where the count is 0, so are the others.
    """

    __slots__ = ("count", "mean", "scatter")

    def __init__(self, n_states: int, n_columns: int, *, full: bool) -> None:
        self.count, self.mean = (recordable.zeros((n_states, n_columns)) for _ in range(2))
        self.scatter = recordable.zeros((n_states, n_columns, n_columns if full else 1))

    @classmethod
    def of(cls, count: Array, mean: Array, scatter: Array) -> Self:
        moments = object.__new__(cls)
        moments.count, moments.mean, moments.scatter = count, mean, scatter
        return moments

    @classmethod
    def of_rows(cls, rows: Array, weights: Array) -> Self:
        """Full moments of each state's own `(K, n, D)` rows, under `(n, K)` weights."""
        count = weights.sum(axis=0)[:, None]
        count[count <= NO_WEIGHT] = 0.0
        shares, mean = weights / np.where(count > 0, count, np.inf).T, np.zeros(rows.shape[::2])
        for _ in range(2):  # The second pass mends the rounding of the first.
            # einsum, since the bits of a BLAS product may depend on its threads.
            mean += np.einsum("nk,knd->kd", shares, rows - mean[:, None])
        offsets = (rows - mean[:, None]) * np.sqrt(weights.T)[:, :, None]
        scatter = np.einsum("kni,knj->kij", offsets, offsets, order="C")
        return cls.of(count.repeat(rows.shape[2], axis=1), mean, scatter)

    def scatter_about(self, centres: Array) -> Array:
        """Σ weight (x - centre)(x - centre)ᵀ, in the shape of `scatter`."""
        offsets = (np.sqrt(self.count) * (self.mean - centres))[:, :, None]
        full = self.scatter.shape[2] > 1
        return self.scatter + offsets * (offsets.transpose(0, 2, 1) if full else offsets)

    def __iadd__(self, other: Self) -> Self:
        if other.scatter.shape != self.scatter.shape:  # They may have come from a file.
            raise ValueError(f"cannot add moments of {other.scatter.shape} to {self.scatter.shape}")
        _merge(other.count, other.mean, other.scatter, self.count, self.mean, self.scatter)
        return self

    def __imul__(self, weight: float) -> Self:
        recordable.scale(self.count, weight)
        recordable.scale(self.scatter, weight)
        return self

    def add_window(
        self,
        window: Window,
        x: Array,
        weights: Array,
        centres: Array,
        has_missing: bool = False,
        *,
        slopes: Array | None = None,
    ) -> None:
        """Add a window's own steps. `centres` guess the means. Only diagonal moments skip NaN.

        With `slopes`, the rows are those of a `Regression`, and `x` begins early by its order.
        """
        x, weights, mean = (
            x[window.begin :],
            weights[window.begin : window.end],
            recordable.copy(centres),
        )
        count, first, scatter, scratch = window.take_set(take_sums, *self.scatter.shape)
        add, how = (sum_full, slopes) if scratch else (sum_diagonal, has_missing or None)
        for _ in range(_MOST_ROUNDS):
            window.poll()
            add(x, weights, mean, how, *scratch, count, first, scatter)
            if _centre(count, first, mean, scatter):
                break
        _merge(count, mean, scatter, self.count, self.mean, self.scatter)


@kernel
def _centre(count: Array, first: Array, mean: Array, scatter: Array) -> bool:
    """Turn sums about `mean` into the true mean and scatter. False if that cancelled digits."""
    n_states, size, width = scatter.shape
    precise = True
    for k in range(n_states):
        for i in range(size):
            if not count[k, i] > NO_WEIGHT:
                count[k, i] = 0.0
                continue
            shift, diagonal = first[k, i] / count[k, i], min(i, width - 1)
            moved = mean[k, i] + shift != mean[k, i]
            if moved and shift * first[k, i] >= _CANCELLATION * scatter[k, i, diagonal]:
                precise = False
            mean[k, i] += shift
            scatter[k, i, diagonal] = max(scatter[k, i, diagonal] - shift * first[k, i], 0.0)
            for j in range(diagonal):
                scatter[k, j, i] = scatter[k, i, j] = scatter[k, i, j] - shift * first[k, j]
    return precise


@kernel
def _merge(
    count: Array, mean: Array, scatter: Array, into_count: Array, into_mean: Array, into: Array
) -> None:
    """Chan's update for the moments of two samples together."""
    n_states, size, width = scatter.shape
    for k in range(n_states):
        for i in range(size):
            if count[k, i] > 0:
                overlap = into_count[k, i] * (count[k, i] / (count[k, i] + into_count[k, i]))
                gap = mean[k, i] - into_mean[k, i]
                for j in range(min(i + 1, width)):
                    other = mean[k, j] - into_mean[k, j] if width > 1 else gap
                    into[k, i, j] += scatter[k, i, j] + overlap * gap * other
                    if width > 1:
                        into[k, j, i] = into[k, i, j]
        for i in range(size):
            if count[k, i] > 0:
                both, gap = count[k, i] + into_count[k, i], mean[k, i] - into_mean[k, i]
                if count[k, i] > into_count[k, i]:  # From the heavier side, which rounds less.
                    into_mean[k, i] = mean[k, i] - gap * (into_count[k, i] / both)
                else:
                    into_mean[k, i] += gap * (count[k, i] / both)
                into_count[k, i] = both
