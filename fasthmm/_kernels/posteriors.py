"""The posteriors γₜ(k) = p(stateₜ = k | all rows) and ξₜ(i, j), the same for a transition.

Where A is a dense matrix, Σₜ ξₜ is A times a sum of outer products, which `outer` computes.
"""

from typing import Any

from fasthmm._kernels.semirings import Semiring, StateVector, get, inverse, to_real, zeros
from fasthmm._kernels.transitions import INTO, Edges, edge_weight
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    flush_subnormals,
    load,
    minimum,
    restore_mode,
    short_loop,
    splat,
    store,
    total,
    where,
)
from fasthmm._typing import Array

_STEPS = 16  # Few enough for their buffers to stay in the cache from edge to edge.


@traced
def write_gamma(semiring: Any, alpha: Memory, beta: Memory, factor: Any, gamma: Memory) -> None:
    """γ = α ∘ β at one step, as plain probabilities, times `factor` unless that is None."""
    past, future = StateVector(semiring, alpha), StateVector(semiring, beta)
    for k in future.states():
        joint = past[k] * future[k]
        gamma.write([k, 0], (joint if factor is None else joint * factor).to_real())


@inline
def xi(
    semiring: Semiring,
    transitions: Edges,
    alpha: Array,
    weighted_beta: Array,
    gamma: Array,
    t: int,
    j: int,
    edge: int,
) -> Any:
    """ξₜ(i, j) = αₜ₋₁(i) A(i, j) bₜ(j) βₜ(j), for the `edge` from i into j.

    `alpha` comes from `forward`, and `weighted_beta` and `gamma` from `backward`.
    """
    _, sources, ids, weights = transitions
    before = get(semiring, alpha, t, sources[INTO, edge])
    transition = edge_weight(semiring, weights, t, ids[INTO, edge], None)
    after = get(semiring, weighted_beta, t, j)
    # The bound matters only where huge wide exponents got rounded.
    return minimum(to_real(before * (transition * after)), load(gamma, t, j))


@kernel
def add_transition_counts(
    semiring: Semiring,
    transitions: Edges,
    alpha: Array,
    weighted_beta: Array,
    gamma: Array,
    begin: int,
    end: int,
    counts: Array,
) -> None:
    """counts[edge] += Σ ξₜ(edge), over the lanes and the steps `begin` to `end`."""
    mode = flush_subnormals()
    offsets, _, ids, _ = transitions
    for first in range(begin, end, _STEPS):
        for j in range(gamma.shape[1]):
            for edge in range(offsets[INTO, j], offsets[INTO, j + 1]):
                sums = splat(0.0)
                for t in range(first, min(first + _STEPS, end)):
                    sums += xi(semiring, transitions, alpha, weighted_beta, gamma, t, j, edge)
                counts[ids[INTO, edge]] += total(sums)
    restore_mode(mode)


@kernel
def write_xi(
    semiring: Semiring,
    transitions: Edges,
    alpha: Array,
    weighted_beta: Array,
    gamma: Array,
    begin: int,
    end: int,
    out: Array,
) -> None:
    """out[t, edge, lane] = ξₜ(edge), for the steps `begin` to `end`."""
    mode = flush_subnormals()
    offsets, _, ids, _ = transitions
    for t in range(begin, end):
        for j in range(gamma.shape[1]):
            for edge in range(offsets[INTO, j], offsets[INTO, j + 1]):
                value = xi(semiring, transitions, alpha, weighted_beta, gamma, t, j, edge)
                store(out, value, t, ids[INTO, edge])
    restore_mode(mode)


@kernel
def add_start_counts(gamma: Array, restarts: Array, begin: int, end: int, counts: Array) -> None:
    """counts[k] += γₜ(k) at the first step of each sequence."""
    for t in range(begin, end):
        if restarts[t]:
            for k in range(len(counts)):
                counts[k] += total(where(restarts[t], load(gamma, t, k), 0.0))


@kernel
def assign_gamma(
    cuts: Array, path: Array, table: Array, extra: Array, weights: Array, gamma: Array
) -> None:
    """γ from a given `path`, or if that is empty a `(T, K)` `table`, plus `extra` for each state.

    It is multiplied by the rows' `weights` unless they are empty, and is zero outside the lanes.
    """
    for t in range(len(gamma)):
        for lane in range(gamma.shape[2]):
            row = cuts[lane] + t
            for k in range(len(extra)):
                share = 0.0
                if row < cuts[lane + 1]:
                    share = (1.0 * (path[row] == k) if len(path) else table[row, k]) + extra[k]
                    share *= weights[row] if len(weights) else 1.0
                gamma[t, k, lane] = share


@kernel
def normalise(semiring: Semiring, numbers: Array, probabilities: Array) -> None:
    """Scale each step's numbers to sum to one. `probabilities` may be `numbers` itself."""
    mode = flush_subnormals()
    n_steps, n_states, _ = probabilities.shape
    for t in range(n_steps):
        row_sum = zeros(semiring)
        for k in range(n_states):
            short_loop()
            row_sum += get(semiring, numbers, t, k)
        scale = inverse(row_sum)
        for k in range(n_states):
            short_loop()
            store(probabilities, to_real(get(semiring, numbers, t, k) * scale), t, k)
    restore_mode(mode)
