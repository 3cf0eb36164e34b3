"""The backward recursion, βₜ₋₁ = A (bₜ ∘ βₜ): `weigh` β by its row, then `step_back`."""

from typing import Any

from fasthmm._kernels.forward import LEAVING
from fasthmm._kernels.posteriors import write_gamma
from fasthmm._kernels.semirings import (
    Semiring,
    StateVector,
    Sum,
    copy_states,
    from_real,
    get,
    inverse,
    is_wide,
    ones,
    rescale_states,
    rescaling,
    restart,
    rough_sum,
    zeros,
)
from fasthmm._kernels.transitions import OUT_OF, Transitions, in_registers, multiply, state_vector
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import Bits, Variable
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    load,
    load_integer,
    restore_mode,
    same_memory,
    store,
    where,
)
from fasthmm._typing import Array


@traced
def weigh(
    semiring: Any,
    beta: Memory,
    rescale: Any,
    emission: Memory,
    t: Bits,
    lane: Bits | None,
    weighted: Memory,
) -> Any:
    """weighted = bₜ ∘ βₜ, times `rescale`, where bₜ is `emission[t, :, lane]`.

    Returns its `rough_sum`.
    """
    before, after = StateVector(semiring, beta), StateVector(semiring, weighted)
    likelihood = StateVector(semiring, emission, t, lane)
    scale = Sum(after, rough_sum)
    for k in after.states():
        # β may be as large as `rescale`, so their product could overflow.
        after[k] = product = (likelihood[k] * rescale * before[k]).settled()
        scale.add(k, product)
    return scale.value


@inline
def step_back(
    semiring: Semiring,
    transitions: Transitions,
    t: int,
    lane: int | None,
    weighted: Array,
    beta: Array,
    upcoming: Any,
) -> None:
    """βₜ₋₁ = A weighted, in one lane or in all. `multiply` explains the arguments."""
    multiply(semiring, transitions, OUT_OF, t, lane, weighted, beta, upcoming)


@traced
def _overlap(semiring: Any, alpha: Memory, beta: Memory) -> Any:
    """Σₖ α(k) β(k)."""
    left, right = StateVector(semiring, alpha), StateVector(semiring, beta)
    overlap = Variable(semiring.constant(semiring.builder, semiring.ZERO, LANES))
    for k in right.states():
        overlap.value += left[k] * right[k]
    return overlap.value


@kernel
def backward(
    semiring: Semiring,
    transitions: Transitions,
    emission: Array,
    restarts: Array,
    ends: Array,
    begin: int,
    end: int,
    scratch: Array,
    alpha: Array,
    scales: Array,
    end_weights: Array,
    gamma: Array,
) -> None:
    """Run the backward recursion in all lanes, rescaled like α, and find γₜ = αₜ ∘ βₜ on the way.

    Parameters
    ----------
    semiring, transitions, restarts, scratch : As for `forward`.
    emission : bₜ(k). It is overwritten with the weighted β, bₜ ∘ βₜ rescaled, from which ξ follows.
    ends : `ends[LEAVING]` is β at step `end` - 1, at any scale. It becomes β before step `begin`.
    begin, end : The steps to take, last first. A later call may go on where an earlier one ended.
    alpha, scales : As `forward` left them.
    end_weights : At slot t, the weight of the sequence that ends before step t.
    gamma : Receives γₜ, which sums to its sequence's weight. If ξ is not wanted and the numbers
        are not wide, it may be `emission`.
    """
    mode = flush_subnormals()
    beta = state_vector(semiring, transitions, scratch[0])
    held = state_vector(semiring, transitions, scratch[1])
    unrolled, keeps_weighted = in_registers(semiring, transitions), not same_memory(gamma, emission)
    copy_states(semiring, ends[LEAVING], beta)
    weight = load(end_weights, end)
    for t in range(end - 1, begin - 1, -1):
        # Σ αβ stays at the weight by itself, except where huge wide exponents get rounded.
        if t == end - 1 or is_wide(semiring):
            factor = inverse(_overlap(semiring, alpha[t + 1], beta)) * from_real(semiring, weight)
            factor = where(weight > 0, factor, zeros(semiring))
            if is_wide(semiring):
                write_gamma(semiring, alpha[t + 1], beta, factor, gamma[t])
            rescale_states(semiring, beta, factor, beta)
        restarting, rescale = load_integer(restarts, t), rescaling(get(semiring, scales, t, 0))
        if restarting:  # No transition leads into a first step, so its ξ is zero.
            rescale = where(restarting, zeros(semiring), rescale)
        weighted = emission[t] if keeps_weighted and not unrolled else held
        weigh(semiring, beta, rescale, emission, t, None, weighted)
        if unrolled:
            copy_states(semiring, held, emission[t])
        if not is_wide(semiring):
            write_gamma(semiring, alpha[t + 1], beta, None, gamma[t])
        u = max(t - 1, 0)
        step_back(semiring, transitions, t, None, weighted, beta, (emission[u], alpha[t], gamma[u]))
        if restarting:
            weight = where(restarting, load(end_weights, t), weight)
            last_beta = from_real(semiring, weight) * inverse(get(semiring, scales, t, 0))
            restart(semiring, restarting, last_beta, beta)
    store(end_weights, weight, begin)
    copy_states(semiring, beta, ends[LEAVING])
    restore_mode(mode)


@kernel
def burn_in_backward(
    semiring: Semiring,
    transitions: Transitions,
    emission: Array,
    restarts: Array,
    ends: Array,
    begin: int,
    end: int,
    scratch: Array,
) -> None:
    """Like `backward`, for steps that have no α. It keeps only `ends`, and rescales β by itself."""
    mode = flush_subnormals()
    beta = state_vector(semiring, transitions, scratch[0])
    weighted = state_vector(semiring, transitions, scratch[1])
    copy_states(semiring, ends[LEAVING], beta)
    scale = ones(semiring)
    for t in range(end - 1, begin - 1, -1):
        scale = weigh(semiring, beta, rescaling(scale), emission, t, None, weighted)
        step_back(semiring, transitions, t, None, weighted, beta, (emission[max(t - 1, 0)],))
        restarting = load_integer(restarts, t)
        if restarting:
            scale = where(restarting, ones(semiring), scale)
            restart(semiring, restarting, ones(semiring), beta)
    rescale_states(semiring, beta, rescaling(scale), ends[LEAVING])
    restore_mode(mode)
