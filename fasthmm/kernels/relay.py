"""Carry one vector through a window's lanes in turn, for chains that cannot be split.

A relay keeps only the vector at each lane's edge. From those the lanes then run side by side.
"""

from fasthmm.kernels.forward import ENTERING, LEAVING
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import INTO, OUT_OF, Moves, move, state_vector
from fasthmm.kernels.semirings import (
    LOG,
    SAFE_MASS,
    Semiring,
    count_states,
    get,
    is_wide,
    one,
    put,
    rescaling,
    rough_sum,
    settled,
    track_underflow,
    zero,
)
from fasthmm.kernels.vectors import LANES, flush_subnormals, load_integer, restore_mode


def baton_shape(n_numbers: int) -> tuple[int, int]:
    """Room for a vector, and for its product with a dense matrix, which is padded."""
    return 2, n_numbers + LANES


@kernel
def relay_forward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    edges: Array,
    first_lane: int,
    end_lane: int,
    cuts: Array,
    baton: Array,
    mass: Array,
) -> bool:
    """Advance α in `baton`, filling `edges` and `mass`. False on underflow."""
    mode, carried, padded = flush_subnormals(), baton[0, : edges.shape[1]], baton[1]
    alpha, prior = state_vector(ring, moves, carried), state_vector(ring, moves, padded)
    n_states = count_states(ring, alpha)
    for k in range(n_states):
        put(alpha, one(ring) if cuts[first_lane] == 0 else get(ring, carried, k), k)
    smallest = 1.0
    for lane in range(first_lane, end_lane):
        evidence = zero(ring)
        for k in range(n_states):
            put(edges, get(ring, alpha, k), ENTERING, k, lane)
            evidence += get(ring, alpha, k)
        put(mass, evidence, 0, 0, lane)
        n_steps = cuts[lane + 1] - cuts[lane]
        for t in range(n_steps):
            move(ring, moves, INTO, t, lane, alpha, prior, None)
            scale = rescaling(evidence)
            if load_integer(restarts, t) >> lane & 1:
                scale = one(ring)
                for k in range(n_states):
                    put(prior, one(ring), k)
            for k in range(n_states):
                arriving = get(ring, prior, k)
                smallest = track_underflow(smallest, arriving)
                joint = settled(arriving * scale * get(ring, emission, t, k, lane))
                put(alpha, joint, k)
                evidence = joint if k == 0 else rough_sum(evidence, joint)
            if is_wide(ring) and (t + 1 == n_steps or load_integer(restarts, t + 1) >> lane & 1):
                evidence = zero(ring)  # Only the last of a stretch is more than a scale.
                for k in range(n_states):
                    evidence += get(ring, alpha, k)
            smallest = track_underflow(smallest, evidence)
            put(mass, evidence, t + 1, 0, lane)
        for t in range(n_steps, len(emission)):
            put(mass, one(ring), t + 1, 0, lane)
        if smallest < SAFE_MASS:
            break
    for k in range(n_states):
        put(carried, get(ring, alpha, k), k)
    restore_mode(mode)
    return smallest >= SAFE_MASS


@kernel
def relay_backward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    edges: Array,
    first_lane: int,
    end_lane: int,
    cuts: Array,
    baton: Array,
    bounds: Array,
) -> bool:
    """Take β in `baton` back, filling `edges`. False on underflow."""
    mode, carried, padded = flush_subnormals(), baton[0, : edges.shape[1]], baton[1]
    pull, beta = state_vector(ring, moves, carried), state_vector(ring, moves, padded)
    n_states = count_states(ring, pull)
    for k in range(n_states):
        put(beta, one(ring) if cuts[end_lane] == bounds[-1] else get(ring, padded, k), k)
    smallest = 1.0
    for lane in range(end_lane - 1, first_lane - 1, -1):
        size = zero(ring)
        for k in range(n_states):
            size += get(ring, beta, k)
        for k in range(n_states):
            put(edges, get(ring, beta, k) * rescaling(size), LEAVING, k, lane)
        for t in range(cuts[lane + 1] - cuts[lane] - 1, -1, -1):
            scale = rescaling(size)
            for k in range(n_states):
                weighted = settled(get(ring, beta, k) * scale * get(ring, emission, t, k, lane))
                put(pull, weighted, k)
                size = weighted if k == 0 else rough_sum(size, weighted)
            move(ring, moves, OUT_OF, t, lane, pull, beta, None)
            if load_integer(restarts, t) >> lane & 1:
                size = one(ring)
                for k in range(n_states):
                    put(beta, one(ring), k)
            for k in range(n_states):
                smallest = track_underflow(smallest, get(ring, beta, k))
        if smallest < SAFE_MASS:
            break
    for k in range(n_states):
        put(padded, get(ring, beta, k), k)
    restore_mode(mode)
    return smallest >= SAFE_MASS


@kernel
def scan_in_logs(
    moves: Moves,
    log_emission: Array,
    restarts: Array,
    cuts: Array,
    backward: bool,
    baton: Array,
    table: Array,
) -> None:
    """The textbook's recursions in logs, with no rescaling, so that no state rounds another.

    For each of the window's rows, `table` receives log (αₜ₋₁ A), which is 0 at a first step, or
    log βₜ if `backward`. `baton` carries the vector between windows, and begins as zeros.
    """
    n_states = table.shape[1]
    joint, moved = baton[0, :n_states], baton[1]
    for turn in range(LANES):
        lane = LANES - 1 - turn if backward else turn
        n_steps = cuts[lane + 1] - cuts[lane]
        for step in range(n_steps):
            t = n_steps - 1 - step if backward else step
            restarting = load_integer(restarts, t) >> lane & 1
            if not backward:
                move(LOG, moves, INTO, t, lane, joint, moved, None)
            for k in range(n_states):
                arriving = 0.0 if restarting and not backward else moved[k]
                joint[k] = arriving + log_emission[t, k, lane]
                table[cuts[lane] - cuts[0] + t, k] = arriving
            if backward:
                move(LOG, moves, OUT_OF, t, lane, joint, moved, None)
                for k in range(n_states if restarting else 0):
                    moved[k] = 0.0
