"""The recursions over the positions of a transcript, where a path stays or advances by one.

    αₜ(n) = (αₜ₋₁(n) stay(n) + αₜ₋₁(n - 1) enter(n)) bₜ(state n)

Each sequence has a chain of its own, so the lanes hold neighbouring positions and not stretches of
rows. Only blocks of positions that lie on some path from the first to the last are visited.

`rows` and `entries` are the sequences' bounds in `table`, which has log-densities by state, and in
`states`, which has the transcripts. `probabilities[STAY]` and `[ENTER]` go with `states`; the first
entry of a transcript is entered by its start probability. `padded` and `work` are scratch memory
for one transcript, with room for a block beyond its end.
"""

import math
from typing import Any

from numba import types

from fasthmm._kernels.semirings import (
    WIDE,
    Semiring,
    from_real,
    get,
    get_run,
    inverse,
    one,
    ones,
    put,
    settled,
    to_log,
    to_real,
    zero,
    zeros,
)
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import Bits, Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import LANES, lanes_where, load, load_run, store
from fasthmm._typing import Array

STAY, ENTER, _VECTOR = range(3)  # The rows of `work`.


@traced
def _emitted(semiring: Any, table: Memory, row: Bits, padded: Memory, n: Bits) -> Any:
    """The emission likelihoods of the positions from `n` on."""
    states = (padded.item([n + lane], types.int64) for lane in range(LANES))
    return semiring.from_log(Real.joined([table.read([row, state], 1) for state in states]))


def _from_pair(low: Any, high: Any, first: int) -> Any:
    pairs = zip(low.parts, high.parts, strict=True)
    return low.from_parts(*(a.followed_by(b).part(first, LANES) for a, b in pairs))


# The neighbours of a block's positions, given the block before or after it.
_previous = traced(lambda before, block: _from_pair(before, block, LANES - 1))
_next = traced(lambda block, after: _from_pair(block, after, 1))


@inline
def _band(t: int, n_rows: int, size: int) -> tuple[int, int]:
    """The first and last block that a path can be in at step `t`."""
    low, high = size - n_rows + t, t if t < size else size - 1
    return (low // LANES if low > 0 else 0), high // LANES


@inline
def _lay_out(
    semiring: Semiring,
    states: Array,
    probabilities: Array,
    first: int,
    size: int,
    padded: Array,
    work: Array,
) -> None:
    for n in range((size // LANES + 2) * LANES):
        padded[n] = states[first + n] if n < size else 0
        for way in range(2):
            put(work, zero(semiring), way, n)
            if n < size:
                put(work, from_real(semiring, load(probabilities, way, first + n)), way, n)
        put(work, zero(semiring), _VECTOR, n)


@kernel
def forward(
    semiring: Semiring,
    table: Array,
    rows: Array,
    states: Array,
    probabilities: Array,
    entries: Array,
    padded: Array,
    work: Array,
    log_likelihood: Array,
    advanced: Array | None,
    path: Array | None,
    alpha: Array | None,
    gamma: Array | None,
    stays: Array | None,
) -> None:
    """Each sequence's log-likelihood, or in `MAX_PLUS` that of its best path.

    `advanced[step, block]` is room for one bit a position, from which `path` is filled. `alpha` is
    room for wide numbers, from which γ by state is added to `gamma`, and Σξ of staying to `stays`.
    """
    for s in range(len(log_likelihood)):
        begin, n_rows = rows[s], rows[s + 1] - rows[s]
        first, size = entries[s], entries[s + 1] - entries[s]
        _lay_out(semiring, states, probabilities, first, size, padded, work)
        for t in range(n_rows):
            low, high = _band(t, n_rows, size)
            before = zeros(semiring) if t else ones(semiring)
            if low:
                before = get_run(semiring, work, _VECTOR, (low - 1) * LANES)
            for block in range(low, high + 1):
                n = block * LANES
                old = get_run(semiring, work, _VECTOR, n)
                staying = old * get_run(semiring, work, STAY, n)
                entering = _previous(before, old) * get_run(semiring, work, ENTER, n)
                new = settled(
                    (staying + entering) * _emitted(semiring, table, begin + t, padded, n)
                )
                put(work, new, _VECTOR, n)
                before = old
                if advanced is not None:
                    advanced[t, block] = lanes_where(to_log(entering) > to_log(staying))
                if alpha is not None:
                    put(alpha, new, t, n)
        log_likelihood[s] = to_log(get(semiring, work, _VECTOR, size - 1))
        if log_likelihood[s] == -math.inf:
            continue
        if advanced is not None:
            n = size - 1
            for t in range(n_rows - 1, -1, -1):
                path[begin + t] = padded[n]  # type: ignore[index]
                n -= (advanced[t, n // LANES] >> n % LANES) & 1
        if alpha is not None:
            _backward(table, begin, n_rows, first, size, padded, work, alpha, gamma, stays)


@inline
def _backward(
    table: Array,
    begin: int,
    n_rows: int,
    first: int,
    size: int,
    padded: Array,
    work: Array,
    alpha: Array,
    gamma: Array,
    stays: Array,
) -> None:
    """The vector is bₜ₊₁ ∘ βₜ₊₁ over the likelihood. It begins one position past the last."""
    scale = inverse(get(WIDE, work, _VECTOR, size - 1))
    for n in range((size // LANES + 2) * LANES):
        put(work, zero(WIDE), _VECTOR, n)
    put(work, scale, _VECTOR, size)
    put(work, one(WIDE), ENTER, size)
    for t in range(n_rows - 1, -1, -1):
        low, high = _band(t, n_rows, size)
        n = (high + 1) * LANES
        after = get_run(WIDE, work, _VECTOR, n) * get_run(WIDE, work, ENTER, n)
        for block in range(high, low - 1, -1):
            n = block * LANES
            old, forward = get_run(WIDE, work, _VECTOR, n), get_run(WIDE, alpha, t, n)
            staying = old * get_run(WIDE, work, STAY, n)
            entering = old * get_run(WIDE, work, ENTER, n)
            beta = staying + _next(entering, after)
            put(work, settled(beta * _emitted(WIDE, table, begin + t, padded, n)), _VECTOR, n)
            after = entering
            store(stays, load_run(stays, first + n) + to_real(forward * staying), first + n)
            store(alpha, to_real(forward * beta), 2 * t, n)
        put(work, zero(WIDE), ENTER, size)
        for n in range(low * LANES, t + 1 if t < size else size):
            gamma[begin + t, padded[n]] += alpha[2 * t, n]
