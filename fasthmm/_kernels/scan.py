"""The sequential scan: one vector is carried through all rows, for chains that cannot be split.

It keeps only the vector at each lane's ends. From those the lanes then run side by side.
"""

from fasthmm._kernels.backward import backward, step_back, weigh
from fasthmm._kernels.forward import ENTERING, LEAVING, condition, forward, predict
from fasthmm._kernels.semirings import (
    LOG,
    SAFE_MINIMUM,
    Semiring,
    copy_states,
    count_states,
    first_states,
    get,
    is_wide,
    one,
    put,
    rescaling,
    restart,
    sum_states,
    track_underflow,
)
from fasthmm._kernels.transitions import Transitions, state_vector
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, flush_subnormals, load_integer, restore_mode
from fasthmm._typing import Array


def carry_shape(n_numbers: int) -> tuple[int, int]:
    """Room for a vector, and for its product with a dense matrix, which is padded."""
    return 2, n_numbers + LANES


@kernel
def scan_forward(
    semiring: Semiring,
    transitions: Transitions,
    emission: Array,
    restarts: Array,
    ends: Array,
    first_lane: int,
    end_lane: int,
    cuts: Array,
    carry: Array,
    scales: Array,
) -> bool:
    """Run the forward recursion through one lane after another.

    Parameters
    ----------
    semiring, transitions, emission, restarts, scales : As for `forward`.
    ends : `ends[ENTERING]` receives the α that enters each lane.
    first_lane, end_lane : The lanes to go through.
    cuts : Lane l holds the rows `cuts[l]` to `cuts[l + 1]`.
    carry : Holds α from one call to the next, in the shape `carry_shape`.

    Returns
    -------
    False if scaled numbers may have underflowed.
    """
    mode, carried = flush_subnormals(), carry[0, : ends.shape[1]]
    alpha = state_vector(semiring, transitions, carried)
    prior = state_vector(semiring, transitions, carry[1])
    n_states, smallest = count_states(semiring, alpha), 1.0
    copy_states(semiring, carried, alpha)
    if cuts[first_lane] == 0:
        restart(semiring, None, one(semiring), alpha)
    for lane in range(first_lane, end_lane):
        for k in range(n_states):
            put(ends, get(semiring, alpha, k), ENTERING, k, lane)
        scale, n_steps = sum_states(semiring, alpha), cuts[lane + 1] - cuts[lane]
        put(scales, scale, 0, 0, lane)
        for t in range(n_steps):
            predict(semiring, transitions, t, lane, alpha, prior, None)
            rescale = rescaling(scale)
            if load_integer(restarts, t) >> lane & 1:
                rescale = one(semiring)
                restart(semiring, None, one(semiring), prior)
            scale, smallest = condition(
                semiring, prior, rescale, emission, t, lane, alpha, smallest
            )
            is_last = t + 1 == n_steps or load_integer(restarts, t + 1) >> lane & 1
            if is_wide(semiring) and is_last:  # The log-likelihood needs more than a rough sum.
                scale = sum_states(semiring, alpha)
            put(scales, scale, t + 1, 0, lane)
        for t in range(n_steps, len(emission)):
            put(scales, one(semiring), t + 1, 0, lane)
        if smallest < SAFE_MINIMUM:
            break
    copy_states(semiring, alpha, carried)
    restore_mode(mode)
    return smallest >= SAFE_MINIMUM


@kernel
def scan_backward(
    semiring: Semiring,
    transitions: Transitions,
    emission: Array,
    restarts: Array,
    ends: Array,
    first_lane: int,
    end_lane: int,
    cuts: Array,
    carry: Array,
    bounds: Array,
) -> bool:
    """Like `scan_forward`, for the β in `ends[LEAVING]`. `bounds[-1]` is the number of rows."""
    mode, carried = flush_subnormals(), carry[1, : ends.shape[1]]
    weighted = state_vector(semiring, transitions, carry[0, : ends.shape[1]])
    padded = state_vector(semiring, transitions, carry[1])
    beta = first_states(padded, weighted)
    n_states, smallest = count_states(semiring, weighted), 1.0
    copy_states(semiring, carried, beta)
    if cuts[end_lane] == bounds[-1]:
        restart(semiring, None, one(semiring), beta)
    for lane in range(end_lane - 1, first_lane - 1, -1):
        scale = sum_states(semiring, beta)
        for k in range(n_states):
            put(ends, get(semiring, beta, k) * rescaling(scale), LEAVING, k, lane)
        for t in range(cuts[lane + 1] - cuts[lane] - 1, -1, -1):
            scale = weigh(semiring, beta, rescaling(scale), emission, t, lane, weighted)
            step_back(semiring, transitions, t, lane, weighted, padded, None)
            if load_integer(restarts, t) >> lane & 1:
                scale = one(semiring)
                restart(semiring, None, one(semiring), beta)
            for k in range(n_states):
                smallest = track_underflow(smallest, get(semiring, beta, k))
        if smallest < SAFE_MINIMUM:
            break
    copy_states(semiring, beta, carried)
    restore_mode(mode)
    return smallest >= SAFE_MINIMUM


@kernel
def scan_and_smooth(
    semiring: Semiring,
    transitions: Transitions,
    emission: Array,
    restarts: Array,
    ends: Array,
    cuts: Array,
    bounds: Array,
    carry: Array,
    scratch: Array,
    alpha: Array,
    scales: Array,
    predicted: Array,
    end_weights: Array,
    gamma: Array,
) -> bool:
    """Both scans and both recursions, where four calls would take longer than their work."""
    n_steps = len(emission)
    if not (
        scan_forward(semiring, transitions, emission, restarts, ends, 0, LANES, cuts, carry, scales)
        and scan_backward(
            semiring, transitions, emission, restarts, ends, 0, LANES, cuts, carry, bounds
        )
        and forward(
            semiring,
            transitions,
            emission,
            restarts,
            ends,
            0,
            n_steps,
            scratch,
            alpha,
            scales,
            predicted,
        )
    ):
        return False
    backward(
        semiring,
        transitions,
        emission,
        restarts,
        ends,
        0,
        n_steps,
        scratch,
        alpha,
        scales,
        end_weights,
        gamma,
    )
    return True


@kernel
def scan_in_logs(
    transitions: Transitions,
    log_emission: Array,
    restarts: Array,
    cuts: Array,
    is_backward: bool,
    carry: Array,
    table: Array,
) -> None:
    """Run either recursion in logs, with no rescaling, so that no state rounds another.

    For each of the window's rows, `table` receives log (αₜ₋₁ A), which is 0 at a first step, or
    log βₜ. `carry` begins as zeros. The other arguments are as for `scan_forward`.
    """
    n_states = table.shape[1]
    joint, product = carry[0, :n_states], carry[1, :n_states]
    for turn in range(LANES):
        lane = LANES - 1 - turn if is_backward else turn
        first_row, n_steps = cuts[lane] - cuts[0], cuts[lane + 1] - cuts[lane]
        for step in range(n_steps):
            t = n_steps - 1 - step if is_backward else step
            restarting = load_integer(restarts, t) >> lane & 1
            if is_backward:
                copy_states(LOG, product, table[first_row + t])
                weigh(LOG, product, one(LOG), log_emission, t, lane, joint)
                step_back(LOG, transitions, t, lane, joint, carry[1], None)
            else:
                predict(LOG, transitions, t, lane, joint, carry[1], None)
            if restarting:
                restart(LOG, None, one(LOG), product)
            if not is_backward:
                copy_states(LOG, product, table[first_row + t])
                condition(LOG, product, one(LOG), log_emission, t, lane, joint, 1.0)
