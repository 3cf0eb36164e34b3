"""Turn a window's log-densities into the emission likelihoods bₜ(k) that the recursions read."""

import sys

import numpy as np

from fasthmm._kernels.semirings import (
    MAX_PLUS,
    WIDE,
    Semiring,
    count_states,
    from_logs,
    from_real,
    get,
    is_wide,
    ones,
    put,
)
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.layout import mark_sequences
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    load,
    load_integer,
    maximum,
    minimum,
    restore_mode,
    short_loop,
    splat,
    store,
    where,
)
from fasthmm._typing import Array

NO_SHIFTS = np.empty((0, LANES))
_ABOVE_ONE = 2.0  # A checked probability may pass one by its rounding.
_LOWEST = -sys.float_info.max  # Finite, so that a step impossible in all states gives no NaN.


@inline
def apply_start(
    semiring: Semiring, start: Array, restarts: Array, scratch: Array, emission: Array
) -> None:
    """Fold the start probabilities into the emission of each sequence's first step."""
    for k in range(len(start)):
        put(scratch, from_real(semiring, load(start, k)), 0, k, 0)
    for t in range(len(emission)):
        restarting = load_integer(restarts, t)
        if restarting:
            for k in range(len(start)):
                density = get(semiring, emission, t, k)
                started = density * get(semiring, scratch, 0, k, 0)
                put(emission, where(restarting, started, density), t, k)


@inline
def widen(probabilities: Array, numbers: Array) -> None:
    for t in range(len(probabilities)):
        for k in range(probabilities.shape[1]):
            put(numbers, from_real(WIDE, load(probabilities, t, k)), t, k)


@kernel
def exponentiate(semiring: Semiring, logs: Array, shifts: Array, numbers: Array) -> None:
    """numbers = exp(logs - shifts), with each step's largest log as its shift.

    With an empty `shifts` nothing is taken off. `numbers` may be `logs` itself.
    """
    mode = flush_subnormals()
    n_steps, n_states, _ = logs.shape
    for t in range(0, n_steps, 2):
        u = min(t + 1, n_steps - 1)
        top_t = top_u = splat(0.0)
        if len(shifts):
            top_t = top_u = splat(_LOWEST)
            for k in range(n_states):
                short_loop()
                top_t, top_u = maximum(load(logs, t, k), top_t), maximum(load(logs, u, k), top_u)
            store(shifts, top_t, t)
            store(shifts, top_u, u)
        for k in range(n_states):
            at_t, at_u = from_logs(semiring, load(logs, t, k) - top_t, load(logs, u, k) - top_u)
            put(numbers, at_t, t, k)
            put(numbers, at_u, u, k)
    restore_mode(mode)


@kernel
def clamp_probabilities(values: Array, in_logs: bool) -> None:
    """Make `values` finite and non-negative, and take their logarithms if asked."""
    for t in range(len(values)):
        for k in range(values.shape[1]):
            probability = minimum(maximum(load(values, t, k), 0.0), _ABOVE_ONE)
            store(values, log(probability) if in_logs else probability, t, k)


@kernel
def prepare_window(
    semiring: Semiring,
    start: Array,
    bounds: Array,
    weights: Array,
    cuts: Array,
    begin: int,
    end: int,
    values: Array,
    shifts: Array | None,
    emission: Array,
    restarts: Array,
    end_weights: Array,
    sequences: Array,
    ends: Array,
) -> None:
    """Do everything between a window's densities and its recursions, in one call.

    Parameters
    ----------
    semiring : The arithmetic of the recursions.
    start : The start probabilities.
    bounds, weights, cuts, begin, end : What `layout.mark_sequences` reads.
    values : Log-densities if there are `shifts` or in `MAX_PLUS`, and else probabilities.
    shifts : Receives what is taken off each step's log-densities, unless it is None.
    emission : Receives bₜ(k). It is `values` itself, unless the numbers are wide.
    restarts, end_weights, sequences : What `layout.mark_sequences` fills.
    ends : Receives ones, as the α that enters and the β that leaves each lane.
    """
    mark_sequences(bounds, weights, cuts, begin, end, restarts, end_weights, sequences)
    if shifts is None:
        if is_wide(semiring):
            widen(values, emission)
        apply_start(semiring, start, restarts, ends, emission)
    else:
        apply_start(MAX_PLUS, start, restarts, ends, values)
        exponentiate(semiring, values, shifts, emission)
    for k in range(count_states(semiring, ends)):
        put(ends, ones(semiring), 0, k)
        put(ends, ones(semiring), 1, k)
