"""Weighted counts, means and scatter, kept centred so that no offset in the data costs digits."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fasthmm.engine import Window
from fasthmm.kernels.dirichlet import NO_WEIGHT
from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.outer import TILE_COLUMNS, TILE_ROWS, add_tile
from fasthmm.kernels.symbolic import Real
from fasthmm.kernels.tracing import traced
from fasthmm.kernels.vectors import (
    LANES,
    REGISTER,
    flush_subnormals,
    load,
    load_register,
    restore_mode,
    splat,
    splat_register,
    store,
    total,
    where,
)

_STEPS = 256 // LANES  # Of a tile that stays in the first-level cache.
_CANCELLATION = 0.999  # Sums are redone about a better centre if centring takes off this share.
_MOST_ROUNDS = 3


def _take_sums(take: Callable[..., Array], n_states: int, size: int, width: int) -> tuple[Any, ...]:
    scratch = (take(2, _STEPS, size + 1, LANES), take(size + 1, size + 1)) if width > 1 else ()
    return take(n_states, size), take(n_states, size), take(n_states, size, width), scratch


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
        x, weights, mean = x[window.begin :], weights[window.begin : window.end], centres.copy()
        count, first, scatter, scratch = window.take_set(_take_sums, *self.scatter.shape)
        add, how = (_sum_full, slopes) if scratch else (_sum_diagonal, has_missing or None)
        for _ in range(_MOST_ROUNDS):
            window.poll()
            add(x, weights, mean, how, *scratch, count, first, scatter)
            if _centre(count, first, mean, scatter):
                break
        _merge(count, mean, scatter, self.count, self.mean, self.scatter)


@traced
def _add_offset(sums: list[Real], weight: Real, x: Real, centre: Real, gaps: Any) -> list[Real]:
    offset = x - centre if gaps is None else (x == x).choose(x - centre, 0.0)
    weighted = weight * offset
    return [sums[0] + weighted, sums[1] + weighted * offset]


@kernel
def _sum_diagonal(
    x: Array,
    weights: Array,
    centres: Array,
    gaps: bool | None,
    count: Array,
    first: Array,
    second: Array,
) -> None:
    """Four pairs of a state and a column at a time, whose sums stay in registers."""
    mode = flush_subnormals()
    n_states, size = centres.shape
    n_pairs, stride = n_states * size, max(2048 // LANES // min(n_states, size), 16)
    d3 = k3 = 0
    for begin in range(0, len(weights), stride):
        steps = range(begin, min(begin + stride, len(weights)))
        for pair in range(0, n_pairs, 4):
            d0, k0 = (0, 0) if pair == 0 else _next_pair(d3, k3, size, n_states)
            d1, k1 = _next_pair(d0, k0, size, n_states)
            d2, k2 = _next_pair(d1, k1, size, n_states)
            d3, k3 = _next_pair(d2, k2, size, n_states)
            c0, c1, c2, c3 = (
                load(centres, k0, d0),
                load(centres, k1, d1),
                load(centres, k2, d2),
                load(centres, k3, d3),
            )
            s0 = s1 = s2 = s3 = (splat_register(0.0), splat_register(0.0))
            for t in steps:
                for lane in range(0, LANES, REGISTER):
                    s0 = _add_offset(
                        s0,
                        load_register(weights, t, k0, lane),
                        load_register(x, t, d0, lane),
                        c0,
                        gaps,
                    )
                    s1 = _add_offset(
                        s1,
                        load_register(weights, t, k1, lane),
                        load_register(x, t, d1, lane),
                        c1,
                        gaps,
                    )
                    s2 = _add_offset(
                        s2,
                        load_register(weights, t, k2, lane),
                        load_register(x, t, d2, lane),
                        c2,
                        gaps,
                    )
                    s3 = _add_offset(
                        s3,
                        load_register(weights, t, k3, lane),
                        load_register(x, t, d3, lane),
                        c3,
                        gaps,
                    )
            for i in range(min(4, n_pairs - pair)):
                k, d, s = (k0, k1, k2, k3)[i], (d0, d1, d2, d3)[i], (s0, s1, s2, s3)[i]
                first[k, d] = total(s[0]) + (first[k, d] if begin else 0.0)
                second[k, d, 0] = total(s[1]) + (second[k, d, 0] if begin else 0.0)
        for k in range(n_states):
            for d in range(1 if gaps is None else size):
                seen = splat(0.0)
                for t in steps:
                    value, weight = load(x, t, d), load(weights, t, k)
                    seen += weight if gaps is None else where(value == value, weight, 0.0)
                count[k, d] = total(seen) + (count[k, d] if begin else 0.0)
    for k in range(n_states if gaps is None else 0):
        for d in range(size):
            count[k, d] = count[k, 0]
    restore_mode(mode)


@inline
def _next_pair(d: int, k: int, size: int, n_states: int) -> tuple[int, int]:
    if size < n_states:
        return (d + 1, k) if d + 1 < size else (0, min(k + 1, n_states - 1))
    return (d, k + 1) if k + 1 < n_states else (min(d + 1, size - 1), 0)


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
