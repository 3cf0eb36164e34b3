"""Viterbi's way back. It finds each predecessor from the stored scores, at one sum a state.

That is cheaper than keeping back-pointers, which would double the work of the forward pass.
"""

import math
from typing import Any

from numba import types

from fasthmm.kernels.jit import Array, by_type, inline, kernel
from fasthmm.kernels.memory import Memory
from fasthmm.kernels.products import INTO, Edges, Moves, Small, edge_weight, is_small, small_matrix
from fasthmm.kernels.rows import indices, take_pair
from fasthmm.kernels.semirings import MAX_PLUS, to_log
from fasthmm.kernels.symbolic import Bits, Real
from fasthmm.kernels.tracing import traced
from fasthmm.kernels.vectors import (
    LANES,
    lanes_where,
    load,
    maximum,
    splat,
    store,
    where,
)


@inline
def likeliest_states(scores: Array, t: int) -> Any:
    best, state = load(scores, t, 0), splat(0.0)
    for k in range(1, scores.shape[1]):
        score = load(scores, t, k)
        state = where(score > best, float(k), state)
        best = maximum(score, best)
    return state


@traced
def _unrolled(ring: Any, moves: list[Real], delta: Memory, t: Bits, targets: Real) -> Real:
    matrix = small_matrix(ring, moves)
    wanted = [targets == float(j) for j in range(1, len(matrix))]
    for i, row in enumerate(matrix):
        weight = row[0].to_log()
        for is_target, other in zip(wanted, row[1:], strict=True):
            weight = is_target.choose(other.to_log(), weight)
        score = delta.read([t, i, 0], LANES) + weight
        if i == 0:
            best, state = score, Real.of(t.builder, 0.0).broadcast(LANES)
        else:
            state, best = (score > best).choose(float(i), state), score.at_least(best)
    return state


def _small_predecessors(moves: Small, delta: Array, t: int, targets: Any, scratch: Array) -> Any:
    return _unrolled(MAX_PLUS, moves, delta, t, targets)


def _dense_predecessors(moves: Array, delta: Array, t: int, targets: Any, scratch: Array) -> Any:
    rows, into = indices(targets), moves[INTO]
    best, state = splat(-math.inf), splat(0.0)
    for i in range(0, len(into), 2):  # The padding of the rows completes an odd count.
        first, second = take_pair(into, rows, i)
        first, second = (
            first + load(delta, t, i),
            second + load(delta, t, min(i + 1, len(into) - 1)),
        )
        score = maximum(second, first)
        state = where(score > best, where(second > first, i + 1.0, float(i)), state)
        best = maximum(score, best)
    return state


def _edge_predecessors(moves: Edges, delta: Array, t: int, targets: Any, scratch: Array) -> Any:
    offsets, sources, ids, weights = moves
    store(scratch, targets, 0)
    for lane in range(LANES):
        target, best = int(scratch[0, lane]), -math.inf
        for edge in range(offsets[INTO, target], offsets[INTO, target + 1]):
            weight = to_log(edge_weight(MAX_PLUS, weights, t, ids[INTO, edge], lane))
            score = load(delta, t, sources[INTO, edge], lane) + weight
            if score > best:
                best, scratch[0, lane] = score, sources[INTO, edge]
    return load(scratch, 0)


@by_type
def _predecessors(moves: Any, delta: Any, t: Any, targets: Any, scratch: Any) -> Any:
    if is_small(moves):
        return _small_predecessors
    return _dense_predecessors if isinstance(moves, types.Array) else _edge_predecessors


@kernel
def backtrace(
    moves: Moves,
    delta: Array,
    restarts: Array,
    cuts: Array,
    begin: int,
    end: int,
    last_state: int,
    scratch: Array,
    states: Array,
) -> tuple[int, int]:
    """Fill `states[slot, 0, lane]`, so that the lanes join into one path.

    Each lane first walks back from its own best guess. Where the next lane then wants another
    state at the seam, the lane walks again until it meets its earlier path. `last_state` is what
    the last lane must end in, or -1. Returns the same for the rows before the window, and the state
    in which the last lane ends.
    """
    top = len(delta) - 1
    state = likeliest_states(delta, top)
    first_walk = True
    while True:
        store(states, state, top, 0)
        for t in range(top - 1, begin - 1, -1):
            state = _predecessors(moves, delta, t, state, scratch)
            if restarts[t]:
                state = where(restarts[t], likeliest_states(delta, t), state)
            if not first_walk and lanes_where(state == load(states, t, 0)) == 2**LANES - 1:
                break
            store(states, state, t, 0)
        top, first_walk, joined = end, False, True
        for lane in range(LANES):
            wanted = states[begin, 0, lane + 1] if lane + 1 < LANES else float(last_state)
            at_seam = cuts[lane + 1] - cuts[lane] == end - begin and not restarts[end] >> lane & 1
            if at_seam and wanted >= 0 and wanted != states[end, 0, lane]:
                states[end, 0, lane], joined = wanted, False
        if joined:
            before = -1 if restarts[begin] & 1 else int(states[begin, 0, 0])
            return before, int(states[end, 0, LANES - 1])
        state = load(states, end, 0)


@kernel
def choose_likeliest(posterior: Array, states: Array) -> None:
    for t in range(len(posterior)):
        store(states, likeliest_states(posterior, t), t, 0)
