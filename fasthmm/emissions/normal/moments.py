"""Weighted counts, means and scatter, kept centred so that no offset in the data costs digits."""

from typing import Any, Self

import numpy as np

from fasthmm.engine import Window
from fasthmm.kernels.dirichlet import NO_WEIGHT
from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.outer import TILE_COLUMNS, TILE_ROWS, add_tile
from fasthmm.kernels.vectors import (
    LANES,
    flush_subnormals,
    load,
    restore_mode,
    splat,
    store,
    total,
    where,
)

_STEPS = 256 // LANES  # Of a tile that stays in the first-level cache.
_CANCELLATION = 0.999  # Sums are redone about a better centre if centring takes off this share.
_MOST_ROUNDS = 3


class Moments:
    """`count` and `mean` are `(K, D)`. `scatter` is `(K, D, D)`, or `(K, D, 1)` if diagonal.

    The scatter is Σ weight (x - mean)(x - mean)ᵀ. Where the count is 0, so are the others.
    """

    __slots__ = ("count", "mean", "scatter")

    def __init__(self, n_states: int, n_columns: int, *, full: bool) -> None:
        self.count, self.mean = np.zeros((n_states, n_columns)), np.zeros((n_states, n_columns))
        self.scatter = np.zeros((n_states, n_columns, n_columns if full else 1))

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
        self.count *= weight
        self.scatter *= weight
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
        (n_states, size), mean = centres.shape, centres.copy()
        x, weights = x[window.begin :], weights[window.begin : window.end]
        count, first = window.take(n_states, size), window.take(n_states, size)
        scatter = window.take(*self.scatter.shape)
        scratch: tuple[Any, ...]
        if scatter.shape[2] == 1:
            sums = window.take(n_states, size, 3, LANES)
            add, scratch = _sum_diagonal, (has_missing or None, sums)
        else:
            tiles, sums = window.take(2, _STEPS, size + 1, LANES), window.take(size + 1, size + 1)
            add, scratch = _sum_full, (slopes, tiles, sums)
        for _ in range(_MOST_ROUNDS):
            window.poll()
            add(x, weights, mean, *scratch, count, first, scatter)
            if _centre(count, first, mean, scatter):
                break
        _merge(count, mean, scatter, self.count, self.mean, self.scatter)


@inline
def _add_sums(sums: Array, k: int, d: int, fresh: bool, s0: Any, s1: Any, s2: Any) -> None:
    store(sums, s0 if fresh else s0 + load(sums, k, d, 0), k, d, 0)
    store(sums, s1 if fresh else s1 + load(sums, k, d, 1), k, d, 1)
    store(sums, s2 if fresh else s2 + load(sums, k, d, 2), k, d, 2)


@kernel
def _sum_diagonal(
    x: Array,
    weights: Array,
    centres: Array,
    gaps: bool | None,
    sums: Array,
    count: Array,
    first: Array,
    second: Array,
) -> None:
    mode = flush_subnormals()
    n_states, size = centres.shape
    n_pairs = (size + 1) // 2  # Two columns at a time share the loads of the weights.
    for begin in range(0, len(weights), _STEPS):
        steps = range(begin, min(begin + _STEPS, len(weights)))
        for outer in range(max(n_states, n_pairs)):  # The inner loop's operands stay in the cache.
            for inner in range(min(n_states, n_pairs)):
                k, d = (outer, 2 * inner) if n_states >= n_pairs else (inner, 2 * outer)
                e = min(d + 1, size - 1)
                centre_d, centre_e = splat(load(centres, k, d)), splat(load(centres, k, e))
                d0 = d1 = d2 = e0 = e1 = e2 = splat(0.0)
                for t in steps:
                    weight_d = weight_e = load(weights, t, k)
                    y, z = load(x, t, d) - centre_d, load(x, t, e) - centre_e
                    if gaps is not None:
                        weight_d, y = where(y == y, weight_d, 0.0), where(y == y, y, 0.0)
                        weight_e, z = where(z == z, weight_e, 0.0), where(z == z, z, 0.0)
                        e0 += weight_e
                    d0, d1, d2 = d0 + weight_d, d1 + weight_d * y, d2 + weight_d * y * y
                    e1, e2 = e1 + weight_e * z, e2 + weight_e * z * z
                _add_sums(sums, k, d, begin == 0, d0, d1, d2)
                if e > d:
                    _add_sums(sums, k, e, begin == 0, d0 if gaps is None else e0, e1, e2)
    for k in range(n_states):
        for d in range(size):
            count[k, d], first[k, d] = total(load(sums, k, d, 0)), total(load(sums, k, d, 1))
            second[k, d, 0] = total(load(sums, k, d, 2))
    restore_mode(mode)


@inline
def _lag_offsets(x: Array, step: int, centres: Array, slopes: Array, out: Array) -> None:
    """The lags from `step` on and the residual of the row after them, less their centres."""
    size, n_lags = slopes.shape
    order = n_lags // size
    for lag in range(order):
        for d in range(size):
            store(out, load(x, step + lag, d) - load(centres, lag * size + d), lag * size + d)
    for i in range(0, size, 2):
        j = min(i + 1, size - 1)
        a = load(x, step + order, i) - load(centres, n_lags + i)
        b = load(x, step + order, j) - load(centres, n_lags + j)
        for lag in range(order):
            for d in range(size):
                value = load(x, step + lag, d)
                a -= value * load(slopes, i, lag * size + d)
                b -= value * load(slopes, j, lag * size + d)
        store(out, b, n_lags + j)
        store(out, a, n_lags + i)


@kernel
def _sum_full(
    x: Array,
    weights: Array,
    centres: Array,
    slopes: Array | None,
    tiles: Array,
    sums: Array,
    count: Array,
    first: Array,
    second: Array,
) -> None:
    """The lower triangle of Σ weight (x - centre, 1)(x - centre, 1)ᵀ holds all three sums."""
    mode = flush_subnormals()
    n_states, size = centres.shape
    weighted, plain = tiles[0], tiles[1]
    for k in range(n_states):
        for i in range(size + 1):
            for j in range(size + 1):
                store(sums, 0.0, i, j)
        for begin in range(0, len(weights), _STEPS):
            n_steps = min(_STEPS, len(weights) - begin)
            for t in range(n_steps):
                weight = load(weights, begin + t, k)
                if slopes is not None:
                    _lag_offsets(x, begin + t, centres[k], slopes[k], plain[t])
                for d in range(size):
                    if slopes is None:
                        store(plain, load(x, begin + t, d) - load(centres, k, d), t, d)
                    offset = load(plain, t, d)
                    store(weighted, weight * offset, t, d)
                store(plain, splat(1.0), t, size)
                store(weighted, weight, t, size)
            for i in range(0, size + 1, TILE_ROWS):
                for j in range(0, min(i + TILE_ROWS, size + 1), TILE_COLUMNS):
                    add_tile(weighted, i, plain, j, n_steps, sums, i, j)
        for i in range(size):
            count[k, i], first[k, i] = sums[size, size], sums[size, i]
            for j in range(size):
                store(second, load(sums, max(i, j), min(i, j)), k, i, j)
    restore_mode(mode)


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
