"""The forward recursion, which is also Viterbi's when it runs in `MAX_PLUS`.

Buffers are `[step, state, lane]`. Slot t + 1 of `alpha` holds αₜ and slot t + 1 of `mass` its sum;
slot 0 is what enters the window. Each step divides by the `magnitude` of the mass before it, a
power of two, which neither rounds nor waits for a division.
`restarts[t]` has a bit for each lane in which a sequence begins at step t. The start
probabilities are already part of such a step's emission.
"""

from typing import Any

from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.products import INTO, Moves, in_registers, move, state_vector
from fasthmm.kernels.semirings import (
    HUGE_LOG,
    SAFE_MASS,
    Semiring,
    count_states,
    get,
    inverse,
    magnitude,
    ones,
    put,
    rescaling,
    settled,
    to_log,
    track_huge,
    track_underflow,
    widened,
    zeros,
)
from fasthmm.kernels.vectors import (
    LANES,
    flush_subnormals,
    lanes_where,
    least,
    load,
    load_integer,
    restore_mode,
    short_loop,
    splat,
    stash,
    store,
    where,
)

ENTERING, LEAVING = 0, 1  # The vectors in `edges`: α before the window, and β at its end.


@kernel
def forward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    edges: Array,
    begin: int,
    end: int,
    scratch: Array,
    alpha: Array,
    mass: Array,
    predicted: Array,
) -> bool:
    """αₜ = αₜ₋₁ A ∘ bₜ, rescaled, for the steps `begin` to `end`. False if it underflowed.

    `predicted` receives p(stateₜ | earlier), unless it is empty. `alpha[1:]` may be `emission`.
    """
    mode = flush_subnormals()
    current, prior = state_vector(ring, moves, scratch[0]), state_vector(ring, moves, scratch[1])
    n_states = count_states(ring, current)
    smallest = splat(1.0)
    evidence = zeros(ring)
    for k in range(n_states):
        short_loop()
        put(current, get(ring, alpha, begin, k) if begin else get(ring, edges, ENTERING, k), k)
        put(alpha, get(ring, current, k), begin, k)
        evidence += get(ring, current, k)
    put(mass, evidence, begin, 0)
    for t in range(begin, end):
        before = current if in_registers(ring, moves) else alpha[t]
        move(ring, moves, INTO, t, None, before, prior, (emission[t], alpha[t + 1]))
        restarting = load_integer(restarts, t)
        if restarting:
            evidence = where(restarting, ones(ring), evidence)
            for k in range(n_states):
                short_loop()
                put(prior, where(restarting, ones(ring), get(ring, prior, k)), k)
        if len(predicted):
            for k in range(n_states):
                short_loop()
                put(predicted, get(ring, prior, k) * inverse(evidence), t, k)
        scale = rescaling(evidence)
        for k in range(n_states):
            short_loop()
            arriving = get(ring, prior, k)
            smallest = track_underflow(smallest, arriving)
            joint = settled(arriving * scale * get(ring, emission, t, k))
            if in_registers(ring, moves):
                put(current, joint, k)
            put(alpha, joint, t + 1, k)
            evidence = joint if k == 0 else evidence + joint
        smallest = track_underflow(smallest, evidence)
        put(mass, evidence, t + 1, 0)
    restore_mode(mode)
    return least(smallest) >= SAFE_MASS


@inline
def _kept_back(ring: Semiring, mass: Array, restarts: Array, t: int) -> Any:
    """The factor by which αₜ exceeds p(stateₜ, observationₜ | earlier), inverted."""
    before = where(load_integer(restarts, t), ones(ring), get(ring, mass, t, 0))
    return magnitude(before) * inverse(widened(before))


@kernel
def tally(
    ring: Semiring,
    mass: Array,
    shifts: Array,
    restarts: Array,
    begin: int,
    end: int,
    owned: Array,
    first_sequence: int,
    log_likelihood: Array,
) -> bool:
    """Undo the rescaling, and add each lane's log-likelihoods to their sequences' entries.

    Lane l holds parts of the sequences `owned[0, l]` up to `owned[1, l]`, and counts them off.
    `shifts` is what was taken off each step's log-densities, and is empty if nothing was.
    Returns whether some step took off so much that it may have rounded other states away.
    """
    largest = splat(0.0)
    taken_off, shift, unfinished = _kept_back(ring, mass, restarts, begin), splat(0.0), 0
    for lane in range(LANES):
        unfinished |= (owned[0, lane] < owned[1, lane]) << lane
    for t in range(begin, end):
        evidence = get(ring, mass, t + 1, 0)
        if len(shifts):
            shift += load(shifts, t)
        largest = track_huge(largest, evidence, load(shifts, t) if len(shifts) else shift)
        ending = load_integer(restarts, t + 1) & unfinished if t + 1 < end else unfinished
        if ending:
            logs = stash(to_log(taken_off * widened(evidence)) + shift)
            for lane in range(LANES):
                if ending >> lane & 1:
                    log_likelihood[owned[0, lane] - first_sequence] += logs[lane]
                    owned[0, lane] += 1
                    unfinished ^= (owned[0, lane] == owned[1, lane]) << lane
            evidence = where(ending, ones(ring), evidence)
            taken_off = where(ending, widened(ones(ring)), taken_off)
            shift = where(ending, 0.0, shift)
        taken_off *= magnitude(evidence)
    return lanes_where(largest > HUGE_LOG) != 0


@kernel
def log_predictions(
    ring: Semiring,
    predicted: Array,
    mass: Array,
    shifts: Array,
    restarts: Array,
    log_prior: Array,
    log_evidence: Array,
) -> None:
    """log p(stateₜ | earlier), which is 0 at a first step, and log p(observationₜ | earlier)."""
    for t in range(len(log_prior)):
        for k in range(log_prior.shape[1]):
            store(log_prior, to_log(get(ring, predicted, t, k)), t, k)
        shift = load(shifts, t) if len(shifts) else splat(0.0)
        evidence = widened(get(ring, mass, t + 1, 0)) * _kept_back(ring, mass, restarts, t)
        store(log_evidence, to_log(evidence) + shift, t, 0)
