"""Weighted counts, means and scatter, kept centred so that no offset in the data costs digits."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fasthmm._engine import Window
from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.outer import TILE_COLUMNS, TILE_ROWS, add_tile
from fasthmm._simd.symbolic import Bits, Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    REGISTER,
    flush_subnormals,
    load,
    restore_mode,
    splat,
    splat_register,
    store,
    total,
    where,
)
from fasthmm._typing import Array

_CANCELLATION = 0.999  # Sums are redone about a better centre if centring takes off this share.
_MOST_ROUNDS = 3
_STEPS = 256 // LANES  # Of a tile that stays in the first-level cache.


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
        if centres.shape != self.mean.shape:
            raise ValueError(
                f"the sums have shape {self.mean.shape}, but the means {centres.shape}"
            )
        scatter = np.empty(self.scatter.shape)
        _shift_scatter(self.count, self.mean, self.scatter, centres, scatter)
        return scatter

    def as_sums(self, centres: Array | float) -> tuple[Array, Array, Array]:
        """The count, the sum, and the sum of squares about `centres`, as if there were no gaps."""
        count, seen = self.count.max(axis=1), np.where(self.count > 0, self.count, 1)
        scatter = self.scatter * (count[:, None] / seen)[:, :, None]
        return count, count[:, None] * self.mean, scatter + self._squares(count, centres)

    @classmethod
    def of_sums(cls, count: Array, first: Array, second: Array, centres: Array | float) -> Self:
        """The inverse of `as_sums`."""
        moments = cls(*first.shape, full=second.shape[2] > 1)
        moments.count += count[:, None]
        moments.mean += first / np.where(count > 0, count, np.inf)[:, None]
        moments.scatter += second - moments._squares(count, centres)
        return moments

    def _squares(self, count: Array, centres: Array | float) -> Array:
        """What the offsets of the means from `centres` add to the scatter."""
        offsets = self.mean - centres
        others = offsets[:, :, None] if self.scatter.shape[2] == 1 else offsets[:, None]
        return count[:, None, None] * offsets[:, :, None] * others

    def pooled(self, n_states: int) -> "Moments":
        """The moments of `n_states` equal runs of neighbouring states."""
        sums = Moments(n_states, self.mean.shape[1], full=self.scatter.shape[2] > 1)
        _pool(self.count, self.mean, self.scatter, sums.count, sums.mean, sums.scatter)
        return sums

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
        fill: Callable[[int, bool], None] | None = None,
    ) -> None:
        """Add a window's own steps. `centres` guess the means. Only diagonal moments skip NaN.

        With `slopes`, the rows are those of a `LagRegression`, and `x` begins early by its order.
        `fill(k, is_first)` writes what state k expects into the gaps of `x`, for full moments.
        """
        x, weights, mean = (
            x[window.begin :],
            weights[window.begin : window.end],
            recordable.copy(centres),
        )
        count, first, scatter, scratch = window.take_set(_take_sums, *self.scatter.shape)
        for attempt in range(_MOST_ROUNDS):
            window.poll()
            if fill is not None:
                for k in range(len(mean)):
                    fill(k, attempt == 0)
                    _sum_full(x, weights, k, k + 1, mean, slopes, *scratch, count, first, scatter)
            elif scratch:
                _sum_full(x, weights, 0, len(mean), mean, slopes, *scratch, count, first, scatter)
            else:
                _sum_diagonal(x, weights, mean, has_missing or None, count, first, scatter)
            if _centre(count, first, mean, scatter):
                break
        _merge(count, mean, scatter, self.count, self.mean, self.scatter)


@kernel
def _shift_scatter(count: Array, mean: Array, scatter: Array, centres: Array, out: Array) -> None:
    n_states, size, width = scatter.shape
    for k in range(n_states):
        for i in range(size):
            offset = mean[k, i] - centres[k, i]
            if width == 1:
                out[k, i, 0] = scatter[k, i, 0] + count[k, i] * offset * offset
            for j in range(i + 1 if width > 1 else 0):
                shift = count[k, i] * offset * (mean[k, j] - centres[k, j])
                out[k, i, j] = out[k, j, i] = scatter[k, i, j] + shift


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


@kernel
def _pool(
    count: Array, mean: Array, scatter: Array, into_count: Array, into_mean: Array, into: Array
) -> None:
    for n in range(len(count)):
        one, k = slice(n, n + 1), n // (len(count) // len(into))
        _merge(count[one], mean[one], scatter[one], into_count[k:], into_mean[k:], into[k:])


def _take_sums(take: Callable[..., Array], n_states: int, size: int, width: int) -> tuple[Any, ...]:
    scratch = (take(2, _STEPS, size + 1, LANES), take(size + 1, size + 1)) if width > 1 else ()
    return take(n_states, size), take(n_states, size), take(n_states, size, width), scratch


@traced
def _add_offset(
    sums: list[Real],
    x: Memory,
    weights: Memory,
    t: Bits,
    lane: Bits,
    pair: list[Bits],
    centre: Real,
    gaps: Any,
) -> list[Real]:
    """One register's lanes of a state and a column. Negating the offset folds in the load of x."""
    value = x.read([t, pair[1], lane], REGISTER)
    offset = centre - value if gaps is None else (value == value).choose(centre - value, 0.0)
    weighted = weights.read([t, pair[0], lane], REGISTER) * offset
    return [sums[0] - weighted, sums[1] + weighted * offset]


@inline
def _next_pair(pair: tuple[int, int], n_states: int, size: int) -> tuple[int, int]:
    """A state and a column. The fewer of the two go round faster, and so stay in the cache."""
    k, d = pair
    if size < n_states:
        return (k, d + 1) if d + 1 < size else (k + 1 if k + 1 < n_states else 0, 0)
    return (k + 1, d) if k + 1 < n_states else (0, d + 1 if d + 1 < size else 0)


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
    stride = max(8 * _STEPS // min(n_states, size), 16)
    for begin in range(0, len(weights), stride):
        steps, p3 = range(begin, min(begin + stride, len(weights))), (n_states - 1, size - 1)
        for n_done in range(0, centres.size, 4):
            p0 = _next_pair(p3, n_states, size)
            p1 = _next_pair(p0, n_states, size)
            p2 = _next_pair(p1, n_states, size)
            p3 = _next_pair(p2, n_states, size)
            c0, c1, c2, c3 = centres[p0], centres[p1], centres[p2], centres[p3]
            s0 = s1 = s2 = s3 = (splat_register(0.0), splat_register(0.0))
            for t in steps:
                for lane in range(0, LANES, REGISTER):
                    s0 = _add_offset(s0, x, weights, t, lane, p0, c0, gaps)
                    s1 = _add_offset(s1, x, weights, t, lane, p1, c1, gaps)
                    s2 = _add_offset(s2, x, weights, t, lane, p2, c2, gaps)
                    s3 = _add_offset(s3, x, weights, t, lane, p3, c3, gaps)
            for i in range(min(4, centres.size - n_done)):
                (k, d), sums = (p0, p1, p2, p3)[i], (s0, s1, s2, s3)[i]
                first[k, d] = total(sums[0]) + (first[k, d] if begin else 0.0)
                second[k, d, 0] = total(sums[1]) + (second[k, d, 0] if begin else 0.0)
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
    first_state: int,
    end_state: int,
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
    size, weighted, plain = centres.shape[1], tiles[0], tiles[1]
    for k in range(first_state, end_state):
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
