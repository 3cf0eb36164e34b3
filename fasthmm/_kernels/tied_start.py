"""The part of EM's objective that depends on A when the start is its stationary distribution π:

Q(A) = Σ counts[i, j] log A[i, j] + Σ starts[i] log π[i].
"""

import math
from typing import NamedTuple

from fasthmm._kernels import elimination
from fasthmm._kernels.elimination import Envelope
from fasthmm._simd.jit import inline, kernel
from fasthmm._typing import Array

LEAST_SHARE = 1e-300
LEAST_MOVE = 1e-100  # No step takes a transition below it, since a zero could split the chain.
_DEEPEST_CUT = 1e-8  # Of a transition in one step, so that the next can still bring it back.
_SMALLEST_STEP = 0.2


class Task(NamedTuple):
    """A matrix in compressed rows, what the E-step found, and scratch memory."""

    envelope: Envelope
    offsets: Array
    targets: Array
    counts: Array
    starts: Array
    entries: Array
    reals: Array  # (3, K).
    integers: Array  # (K,).


@kernel
def evaluate(task: Task, transitions: Array, slopes: Array) -> float:
    """Q, or NaN unless all states lead to the last.

    `slopes` becomes that of Q's second term in the log of each transition, at the cost of staying.
    """
    envelope, offsets, targets, counts, starts, entries, reals, integers = task
    rank, n_states = envelope.rank, len(starts)
    exits, potential, shares = reals[0], reals[1], reals[2]
    elimination.spread(envelope, offsets, targets, transitions, entries)
    elimination.eliminate(envelope, 0, n_states, entries, exits, integers)
    for k in range(n_states - 1):
        if not exits[k] > 0:
            return math.nan
    elimination.substitute(envelope, entries, exits, potential, integers)
    elimination.normalise(rank, potential, integers, shares)
    value = n_starts = 0.0
    for i in range(n_states):
        n_starts += starts[i] if shares[i] > LEAST_SHARE else 0.0
        value += starts[i] * math.log(max(shares[i], LEAST_SHARE))
    for i in range(n_states):
        potential[rank[i]] = starts[i] / shares[i] - n_starts if shares[i] > LEAST_SHARE else 0.0
    elimination.solve_poisson(envelope, entries, exits, potential)
    for i in range(n_states):
        for edge in range(offsets[i], offsets[i + 1]):
            rise = potential[rank[targets[edge]]] - potential[rank[i]]
            slopes[edge] = shares[i] * transitions[edge] * rise
            if counts[edge] > 0 and transitions[edge] > 0:
                value += counts[edge] * math.log(transitions[edge])
    return value


@inline
def _propose(task: Task, transitions: Array, slopes: Array, step: float, trial: Array) -> float:
    """Scale each transition by the positive over the negative part of its slope. Return that."""
    offsets, counts, slope = task.offsets, task.counts, 0.0
    for i in range(len(offsets) - 1):
        edges = range(offsets[i], offsets[i + 1])
        raising = lowering = row_sum = 0.0
        for edge in edges:
            raising += counts[edge] + max(slopes[edge], 0.0)
            lowering += max(-slopes[edge], 0.0)
        for edge in edges:
            trial[edge] = transition = transitions[edge]
            above = counts[edge] + max(slopes[edge], 0.0) + transition * lowering
            below = transition * raising + max(-slopes[edge], 0.0)
            if transition > 0 and below > 0:
                ratio = min(max(above / below, _DEEPEST_CUT), 1e300)
                slope += (above - below) * math.log(ratio)
                trial[edge] = max(transition * ratio**step, min(transition, LEAST_MOVE))
                if slopes[edge] > 1.001 * transition * abs(raising - lowering) > counts[edge]:
                    slope = math.inf  # The start alone would revive a transition too small to show.
            row_sum += trial[edge]
        for edge in edges:
            trial[edge] /= row_sum
    return slope


@kernel
def climb(task: Task, n_steps: int, tolerance: float, transitions: Array, scratch: Array) -> float:
    """Raise Q in place. Return 0 at the top, 1 short of it, and NaN as `evaluate` does.

    Were there no starts, the first step would give the ordinary M-step. `scratch` is `(3, edges)`.
    """
    slopes, trial, trial_slopes = scratch[0], scratch[1], scratch[2]
    value, step = evaluate(task, transitions, slopes), 1.0
    if math.isnan(value):
        return math.nan
    for _ in range(n_steps):
        if _propose(task, transitions, slopes, step, trial) <= tolerance * abs(value):
            return 0.0
        trial_value = evaluate(task, trial, trial_slopes)
        if trial_value > value:
            value, step, slopes, trial_slopes = (
                trial_value,
                min(1.5 * step, 1.0),
                trial_slopes,
                slopes,
            )
            for edge in range(len(transitions)):
                transitions[edge] = trial[edge]
        elif step > _SMALLEST_STEP:
            step /= 2
        else:
            break
    return 1.0
