"""Viterbi's algorithm: the likeliest path of states.

    δₜ(j) = maxᵢ [δₜ₋₁(i) + log A(i, j)] + log bₜ(j)
    zₜ₋₁ = argmaxᵢ [δₜ₋₁(i) + log A(i, zₜ)]

The first line is `forward.forward` in the `MAX_PLUS` semiring, where a sum is a maximum and a
product a sum. The second is `backtrace`. It finds each predecessor from the stored δ, at one sum a
state, where keeping back-pointers would double the work of the forward pass.
"""

import math
from typing import Any

from numba import types

from fasthmm._kernels.semirings import MAX_PLUS, to_log
from fasthmm._kernels.transitions import (
    INTO,
    Edges,
    Small,
    Transitions,
    edge_weight,
    is_small,
    small_matrix,
)
from fasthmm._simd.jit import by_type, inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.rows import indices, take_pair
from fasthmm._simd.symbolic import Bits, Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    lanes_where,
    load,
    load_integer,
    maximum,
    short_loop,
    splat,
    store,
    where,
)
from fasthmm._typing import Array


@inline
def likeliest_states(scores: Array, t: int) -> Any:
    """argmaxₖ scores[t, k] in each lane."""
    best, state = load(scores, t, 0), splat(0.0)
    for k in range(1, scores.shape[1]):
        score = load(scores, t, k)
        state = where(score > best, float(k), state)
        best = maximum(score, best)
    return state


@traced
def _unrolled(
    semiring: Any, transitions: list[Real], delta: Memory, t: Bits, targets: Real
) -> Real:
    matrix = small_matrix(semiring, transitions)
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


def _small_predecessors(
    transitions: Small, delta: Array, t: int, targets: Any, scratch: Array
) -> Any:
    return _unrolled(MAX_PLUS, transitions, delta, t, targets)


def _dense_predecessors(
    transitions: Array, delta: Array, t: int, targets: Any, scratch: Array
) -> Any:
    rows, into = indices(targets), transitions[INTO]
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


def _edge_predecessors(
    transitions: Edges, delta: Array, t: int, targets: Any, scratch: Array
) -> Any:
    offsets, sources, ids, weights = transitions
    store(scratch, targets, 0)
    for lane in range(LANES):
        target, best = int(load(scratch, 0, lane)), -math.inf
        chosen = target
        for edge in range(offsets[INTO, target], offsets[INTO, target + 1]):
            short_loop()
            weight = to_log(edge_weight(MAX_PLUS, weights, t, ids[INTO, edge], lane))
            score = load(delta, t, sources[INTO, edge], lane) + weight
            source = load_integer(sources, INTO, edge)
            chosen, best = source if score > best else chosen, maximum(score, best)
        store(scratch, float(chosen), 0, lane)
    return load(scratch, 0)


@by_type
def best_predecessors(transitions: Any, delta: Any, t: Any, targets: Any, scratch: Any) -> Any:
    """argmaxᵢ [δₜ₋₁(i) + log A(i, target)] in each lane. δₜ₋₁ lies in slot t of `delta`."""
    if is_small(transitions):
        return _small_predecessors
    return _dense_predecessors if isinstance(transitions, types.Array) else _edge_predecessors


@kernel
def backtrace(
    transitions: Transitions,
    delta: Array,
    restarts: Array,
    cuts: Array,
    begin: int,
    end: int,
    last_state: int,
    scratch: Array,
    states: Array,
) -> tuple[int, int]:
    """Walk back along the best predecessors, so that the lanes join into one path.

    Each lane first walks back from its own best guess. Where the next lane then wants another
    state at the chunk boundary, the lane walks again until it meets its earlier path.

    Parameters
    ----------
    transitions, restarts : As for `forward`.
    delta : The `alpha` that `forward` left in `MAX_PLUS`.
    cuts : Lane l holds the rows `cuts[l]` to `cuts[l + 1]`.
    begin, end : The steps of those rows. Later steps only improve the guess.
    last_state : What the last lane must end in, or -1 for any.
    scratch : Room for one vector of lanes.
    states : `states[t + 1, 0, lane]` receives zₜ.

    Returns
    -------
    What the rows before the window must end in, or -1, and the state in which the last lane ends.
    """
    top = len(delta) - 1
    state = likeliest_states(delta, top)
    first_walk = True
    while True:
        store(states, state, top, 0)
        for t in range(top - 1, begin - 1, -1):
            state = best_predecessors(transitions, delta, t, state, scratch)
            if restarts[t]:
                state = where(restarts[t], likeliest_states(delta, t), state)
            if not first_walk and lanes_where(state == load(states, t, 0)) == 2**LANES - 1:
                break
            store(states, state, t, 0)
        top, first_walk, joined = end, False, True
        for lane in range(LANES):
            wanted = states[begin, 0, lane + 1] if lane + 1 < LANES else float(last_state)
            at_boundary = (
                cuts[lane + 1] - cuts[lane] == end - begin and not restarts[end] >> lane & 1
            )
            if at_boundary and wanted >= 0 and wanted != states[end, 0, lane]:
                states[end, 0, lane], joined = wanted, False
        if joined:
            before = -1 if restarts[begin] & 1 else int(states[begin, 0, 0])
            return before, int(states[end, 0, LANES - 1])
        state = load(states, end, 0)


@kernel
def choose_likeliest(posterior: Array, states: Array) -> None:
    """zₜ = argmaxₖ γₜ(k): the likeliest state at each step by itself."""
    for t in range(len(posterior)):
        store(states, likeliest_states(posterior, t), t, 0)
