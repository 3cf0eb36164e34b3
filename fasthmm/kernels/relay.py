"""Carry one vector through a window's lanes in turn, for chains that cannot be split.

A relay keeps only the vector at each lane's edge. From those the lanes then run side by side.
"""

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import INTO, OUT_OF, Moves, move
from fasthmm.kernels.semirings import (
    SAFE_MASS,
    Semiring,
    count_states,
    get,
    inverse,
    one,
    put,
    settled,
    track_underflow,
    zero,
)
from fasthmm.kernels.vectors import flush_subnormals, restore_mode


@kernel
def relay_forward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    cuts: Array,
    first_lane: int,
    end_lane: int,
    alpha: Array,
    prior: Array,
    entering: Array,
    mass: Array,
) -> bool:
    """Advance `alpha`, filling `entering[state, lane]` and `mass`. False if it underflowed."""
    mode = flush_subnormals()
    n_states = count_states(ring, alpha)
    smallest = 1.0
    for lane in range(first_lane, end_lane):
        evidence = zero(ring)
        for k in range(n_states):
            put(entering, get(ring, alpha, k), k, lane)
            evidence += get(ring, alpha, k)
        n_steps = cuts[lane + 1] - cuts[lane]
        for t in range(n_steps):
            move(ring, moves, INTO, t, lane, alpha, prior)
            scale = inverse(evidence)
            if restarts[t] >> lane & 1:
                scale = one(ring)
                for k in range(n_states):
                    put(prior, one(ring), k)
            evidence = zero(ring)
            for k in range(n_states):
                arriving = get(ring, prior, k)
                smallest = track_underflow(smallest, arriving)
                joint = settled(arriving * scale * get(ring, emission, t, k, lane))
                put(alpha, joint, k)
                evidence = joint if k == 0 else evidence + joint
            smallest = track_underflow(smallest, evidence)
            put(mass, evidence, t + 1, 0, lane)
        for t in range(n_steps, len(emission)):
            put(mass, one(ring), t + 1, 0, lane)
        if smallest < SAFE_MASS:
            break
    restore_mode(mode)
    return smallest >= SAFE_MASS


@kernel
def relay_backward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    cuts: Array,
    first_lane: int,
    end_lane: int,
    pull: Array,
    beta: Array,
    leaving: Array,
) -> bool:
    """Take `beta` back, filling `leaving[state, lane]`. False if it underflowed."""
    mode = flush_subnormals()
    n_states = count_states(ring, pull)
    smallest = 1.0
    for lane in range(end_lane - 1, first_lane - 1, -1):
        size = zero(ring)
        for k in range(n_states):
            size += get(ring, beta, k)
        for k in range(n_states):
            put(beta, get(ring, beta, k) * inverse(size), k)
            put(leaving, get(ring, beta, k), k, lane)
        size = one(ring)
        for t in range(cuts[lane + 1] - cuts[lane] - 1, -1, -1):
            if restarts[t] >> lane & 1:
                size = one(ring)
                for k in range(n_states):
                    put(beta, one(ring), k)
                continue
            scale = inverse(size)
            for k in range(n_states):
                future = get(ring, beta, k)
                smallest = track_underflow(smallest, future)
                weighted = settled(future * scale * get(ring, emission, t, k, lane))
                put(pull, weighted, k)
                size = weighted if k == 0 else size + weighted
            move(ring, moves, OUT_OF, t, lane, pull, beta)
        for k in range(n_states):
            smallest = track_underflow(smallest, get(ring, beta, k))
        if smallest < SAFE_MASS:
            break
    restore_mode(mode)
    return smallest >= SAFE_MASS
