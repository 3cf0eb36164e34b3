"""The forward recursion, αₜ = (αₜ₋₁ A) ∘ bₜ: `predict` the next state, then `condition` on its row.

Buffers are `[step, state, lane]`, where each lane is a stretch of the data. α is rescaled as in
Rabiner's tutorial (1989), but by a power of two, which neither rounds nor waits for a division.
"""

import math
import operator
from typing import Any

from fasthmm._kernels.semirings import (
    HUGE_LOG,
    SAFE_MINIMUM,
    Semiring,
    StateVector,
    Sum,
    copy_states,
    get,
    inverse,
    least_scaled,
    magnitude,
    ones,
    put,
    rescale_states,
    rescaling,
    restart,
    rough_sum,
    sum_states,
    to_log,
    track_huge,
    widened,
)
from fasthmm._kernels.transitions import INTO, Transitions, in_registers, multiply, state_vector
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import Bits, Real, Variable
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    lanes_where,
    least,
    load,
    load_integer,
    restore_mode,
    splat,
    stash,
    store,
    where,
)
from fasthmm._typing import Array

ENTERING, LEAVING = 0, 1  # The vectors in `ends`: α before the window, and β at its end.


@inline
def predict(
    semiring: Semiring,
    transitions: Transitions,
    t: int,
    lane: int | None,
    alpha: Array,
    prior: Array,
    upcoming: Any,
) -> None:
    """prior = αₜ₋₁ A, in one lane or in all. `multiply` explains the arguments."""
    multiply(semiring, transitions, INTO, t, lane, alpha, prior, upcoming)


@traced
def condition(
    semiring: Any,
    prior: Memory,
    rescale: Any,
    emission: Memory,
    t: Bits | None,
    lane: Bits | None,
    alpha: Memory,
    smallest: Real,
) -> list[Any]:
    """αₜ = prior ∘ bₜ, times `rescale`, where bₜ is `emission[t, :, lane]`.

    Returns the scale Σₖ αₜ(k), which for a single lane is only a `rough_sum`, and `smallest`
    lowered to the least scaled number met.
    """
    before, after = StateVector(semiring, prior), StateVector(semiring, alpha)
    likelihood = StateVector(semiring, emission, t, lane)
    scale = Sum(after, rough_sum if after.width == 1 else operator.add)
    lowest = Variable(smallest)
    for k in after.states():
        predicted = before[k]
        after[k] = joint = (predicted * rescale * likelihood[k]).settled()
        scale.add(k, joint)
        lowest.value = least_scaled(lowest.value, predicted)
    return [scale.value, least_scaled(lowest.value, scale.value)]


@kernel
def forward(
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
    predicted: Array,
) -> bool:
    """Run the forward recursion in all lanes. In `MAX_PLUS` it is Viterbi's.

    Parameters
    ----------
    semiring : The arithmetic, from `semirings`.
    transitions : A, in one of the forms of `transitions`.
    emission : bₜ(k), times the start probabilities at a sequence's first step.
    restarts : For each step, a bit for each lane in which a sequence begins there.
    ends : `ends[ENTERING]` is α before step 0.
    begin, end : The steps to take. A later call may go on where an earlier one ended.
    scratch : Room for two `[state, lane]` vectors.
    alpha : Slot t + 1 receives αₜ, and slot 0 what entered. `alpha[1:]` may be `emission`.
    scales : Slot t + 1 receives Σₖ αₜ(k), by whose `magnitude` the next step divides.
    predicted : Receives p(stateₜ | earlier rows), unless it is empty.

    Returns
    -------
    False if scaled numbers may have underflowed.
    """
    mode = flush_subnormals()
    held = state_vector(semiring, transitions, scratch[0])
    prior = state_vector(semiring, transitions, scratch[1])
    unrolled, smallest = in_registers(semiring, transitions), splat(1.0)
    copy_states(semiring, alpha[begin] if begin else ends[ENTERING], held)
    copy_states(semiring, held, alpha[begin])
    scale = sum_states(semiring, held)
    put(scales, scale, begin, 0)
    for t in range(begin, end):
        previous, current = (held, held) if unrolled else (alpha[t], alpha[t + 1])
        predict(semiring, transitions, t, None, previous, prior, (emission[t], alpha[t + 1]))
        restarting = load_integer(restarts, t)
        if restarting:
            scale = where(restarting, ones(semiring), scale)
            restart(semiring, restarting, ones(semiring), prior)
        if len(predicted):
            rescale_states(semiring, prior, inverse(scale), predicted[t])
        scale, smallest = condition(
            semiring, prior, rescaling(scale), emission, t, None, current, smallest
        )
        if unrolled:
            copy_states(semiring, held, alpha[t + 1])
        put(scales, scale, t + 1, 0)
    restore_mode(mode)
    return least(smallest) >= SAFE_MINIMUM


@inline
def _undo_rescaling(semiring: Semiring, scales: Array, restarts: Array, t: int) -> Any:
    """The factor that turns αₜ into p(stateₜ, rowₜ | earlier rows)."""
    before = where(load_integer(restarts, t), ones(semiring), get(semiring, scales, t, 0))
    return magnitude(before) * inverse(widened(before))


@kernel
def add_log_likelihoods(
    semiring: Semiring,
    scales: Array,
    shifts: Array,
    restarts: Array,
    begin: int,
    end: int,
    sequences: Array,
    first_sequence: int,
    log_likelihood: Array,
) -> bool:
    """Undo the rescaling, and add each lane's log-likelihoods to their sequences' entries.

    Parameters
    ----------
    semiring, scales, restarts : As `forward` took and left them.
    shifts : What was taken off each step's log-densities; empty if nothing was.
    begin, end : The steps that count, which leaves out the burn-in.
    sequences : Lane l holds parts of `sequences[0, l]` up to `sequences[1, l]`. It is used up.
    first_sequence : The sequence to which `log_likelihood[0]` belongs.
    log_likelihood : The sums.

    Returns
    -------
    Whether some step took off so much that it may have rounded other states away.
    """
    largest = splat(0.0)
    divided_by, shift, unfinished = (
        _undo_rescaling(semiring, scales, restarts, begin),
        splat(0.0),
        0,
    )
    for lane in range(LANES):
        unfinished |= (sequences[0, lane] < sequences[1, lane]) << lane
    for t in range(begin, end):
        scale = get(semiring, scales, t + 1, 0)
        if len(shifts):
            shift += load(shifts, t)
        largest = track_huge(largest, scale, load(shifts, t) if len(shifts) else shift)
        ending = load_integer(restarts, t + 1) & unfinished if t + 1 < end else unfinished
        if ending:
            logs = stash(to_log(divided_by * widened(scale)) + shift)
            for lane in range(LANES):
                if ending >> lane & 1:
                    log_likelihood[sequences[0, lane] - first_sequence] += logs[lane]
                    sequences[0, lane] += 1
                    unfinished ^= (sequences[0, lane] == sequences[1, lane]) << lane
            scale = where(ending, ones(semiring), scale)
            divided_by = where(ending, widened(ones(semiring)), divided_by)
            shift = where(ending, 0.0, shift)
        divided_by *= magnitude(scale)
    return lanes_where(largest > HUGE_LOG) != 0


@kernel
def weighted_sum(log_likelihood: Array, weights: Array, total: Array) -> None:
    """The log-likelihood of all sequences, with empty `weights` for ones."""
    rounded = lost = 0.0
    for i in range(len(log_likelihood)):
        term = log_likelihood[i] * weights[i] if len(weights) else log_likelihood[i]
        before, rounded = rounded, rounded + term
        lost += (before - rounded) + term
    total[0] = rounded + lost if rounded > -math.inf else rounded


@kernel
def log_predictions(
    semiring: Semiring,
    predicted: Array,
    scales: Array,
    shifts: Array,
    restarts: Array,
    log_prior: Array,
    log_evidence: Array,
) -> None:
    """Take the logarithms of what `forward` left, with its rescaling and the `shifts` undone.

    `log_prior` receives log p(stateₜ | earlier rows), which is 0 at a first step, and
    `log_evidence` log p(rowₜ | earlier rows).
    """
    for t in range(len(log_prior)):
        for k in range(log_prior.shape[1]):
            store(log_prior, to_log(get(semiring, predicted, t, k)), t, k)
        shift = load(shifts, t) if len(shifts) else splat(0.0)
        evidence = widened(get(semiring, scales, t + 1, 0)) * _undo_rescaling(
            semiring, scales, restarts, t
        )
        store(log_evidence, to_log(evidence) + shift, t, 0)


@kernel
def add_earlier_evidence(log_evidence: Array, bounds: Array, table: Array) -> float:
    """table[t] += the sum of `log_evidence` over the earlier steps of the same sequence.

    Returns the largest term.
    """
    largest = -math.inf
    for sequence in range(len(bounds) - 1):
        earlier = lost = 0.0
        for t in range(bounds[sequence], bounds[sequence + 1]):
            for k in range(table.shape[1]):
                table[t, k] += earlier + lost
            term = log_evidence[t, 0]
            total, largest = earlier + term, max(largest, term)
            if total > -math.inf:  # Keep what rounding drops, or it would grow with the length.
                lost += (earlier - total) + term
            earlier = total
    return largest
