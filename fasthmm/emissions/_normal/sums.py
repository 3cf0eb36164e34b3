"""A window's weighted sums of 1, x - centre and its square, for each state."""

from collections.abc import Callable
from typing import Any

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

_STEPS = 256 // LANES  # Of a tile that stays in the first-level cache.


def take_sums(take: Callable[..., Array], n_states: int, size: int, width: int) -> tuple[Any, ...]:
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
def sum_diagonal(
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
def sum_full(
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
