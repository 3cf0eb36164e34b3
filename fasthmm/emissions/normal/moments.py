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

    def __iadd__(self, other: Self) -> Self:
        _merge(other.count, other.mean, other.scatter, self.count, self.mean, self.scatter)
        return self

    def __imul__(self, weight: float) -> Self:
        self.count *= weight
        self.scatter *= weight
        return self

    def add_window(
        self, window: Window, x: Array, weights: Array, centres: Array, has_missing: bool = False
    ) -> None:
        """Add a window's own steps. `centres` guess the means. Only diagonal moments skip NaN."""
        (n_states, size), own = centres.shape, slice(window.begin, window.end)
        x, weights, mean = x[own], weights[own], centres.copy()
        count, first = window.take(n_states, size), window.take(n_states, size)
        scatter = window.take(*self.scatter.shape)
        if scatter.shape[2] == 1:
            kernel, scratch = (
                _sum_diagonal,
                (has_missing or None, window.take(n_states, size, 3, LANES)),
            )
        else:
            tiles, sums = window.take(2, _STEPS, size + 1, LANES), window.take(size + 1, size + 1)
            kernel, scratch = _sum_full, (tiles, sums)  # type: ignore[assignment]
        for _ in range(_MOST_ROUNDS):
            window.poll()
            kernel(x, weights, mean, *scratch, count, first, scatter)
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
    for begin in range(0, len(x), _STEPS):
        steps = range(begin, min(begin + _STEPS, len(x)))
        for k in range(n_states):
            for d in range(0, size, 2):  # Two columns at a time share the loads of the weights.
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


@kernel
def _sum_full(
    x: Array,
    weights: Array,
    centres: Array,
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
        for begin in range(0, len(x), _STEPS):
            n_steps = min(_STEPS, len(x) - begin)
            for t in range(n_steps):
                weight = load(weights, begin + t, k)
                for d in range(size):
                    offset = load(x, begin + t, d) - load(centres, k, d)
                    store(plain, offset, t, d)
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
