"""Conversions between log-densities, semiring numbers and probabilities, a window at a time."""

import sys

import numpy as np

from fasthmm.kernels.elementary import log
from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.semirings import (
    WIDE,
    Semiring,
    from_logs,
    from_real,
    get,
    inverse,
    put,
    to_real,
    zeros,
)
from fasthmm.kernels.vectors import (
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

NO_SHIFTS = np.empty((0, LANES))
_ABOVE_ONE = 2.0  # A checked probability may pass one by its rounding.
_LOWEST = -sys.float_info.max  # Finite, so that a step impossible in all states gives no NaN.


@inline
def apply_start(
    ring: Semiring, start: Array, restarts: Array, scratch: Array, emission: Array
) -> None:
    """Fold the start probabilities into the emission of each sequence's first step."""
    for k in range(len(start)):
        put(scratch, from_real(ring, load(start, k)), 0, k, 0)
    for t in range(len(emission)):
        restarting = load_integer(restarts, t)
        if restarting:
            for k in range(len(start)):
                density = get(ring, emission, t, k)
                started = density * get(ring, scratch, 0, k, 0)
                put(emission, where(restarting, started, density), t, k)


@inline
def widen(probabilities: Array, numbers: Array) -> None:
    for t in range(len(probabilities)):
        for k in range(probabilities.shape[1]):
            put(numbers, from_real(WIDE, load(probabilities, t, k)), t, k)


@kernel
def exponentiate(ring: Semiring, logs: Array, shifts: Array, numbers: Array) -> None:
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
            at_t, at_u = from_logs(ring, load(logs, t, k) - top_t, load(logs, u, k) - top_u)
            put(numbers, at_t, t, k)
            put(numbers, at_u, u, k)
    restore_mode(mode)


@kernel
def normalise(ring: Semiring, numbers: Array, probabilities: Array) -> None:
    """Scale each step's numbers to sum to one. `probabilities` may be `numbers` itself."""
    mode = flush_subnormals()
    n_steps, n_states, _ = probabilities.shape
    for t in range(n_steps):
        mass = zeros(ring)
        for k in range(n_states):
            short_loop()
            mass += get(ring, numbers, t, k)
        scale = inverse(mass)
        for k in range(n_states):
            short_loop()
            store(probabilities, to_real(get(ring, numbers, t, k) * scale), t, k)
    restore_mode(mode)


@kernel
def clamp_probabilities(values: Array, in_logs: bool) -> None:
    """Make `values` finite and non-negative, and take their logarithms if asked."""
    for t in range(len(values)):
        for k in range(values.shape[1]):
            probability = minimum(maximum(load(values, t, k), 0.0), _ABOVE_ONE)
            store(values, log(probability) if in_logs else probability, t, k)
