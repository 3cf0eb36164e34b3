"""The forward recursion, which is also Viterbi's when it runs in `MAX_PLUS`.

Buffers are `[step, state, lane]`. Slot t + 1 of `alpha` holds p(state, observation t | earlier
observations) and slot t + 1 of `mass` its sum; slot 0 is what enters the window.
`restarts[t]` has a bit for each lane in which a sequence begins at step t. The start
probabilities are already part of such a step's emission.
"""

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import INTO, Moves, move, state_vector
from fasthmm.kernels.semirings import (
    SAFE_MASS,
    Semiring,
    count_states,
    get,
    inverse,
    ones,
    put,
    settled,
    to_log,
    track_underflow,
    widened,
    zeros,
)
from fasthmm.kernels.vectors import (
    LANES,
    flush_subnormals,
    least,
    load,
    load_integer,
    restore_mode,
    splat,
    store,
    where,
)


@kernel
def forward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    begin: int,
    end: int,
    scratch: Array,
    predicted: Array,
    alpha: Array,
    mass: Array,
) -> bool:
    """αₜ = (αₜ₋₁ / Σαₜ₋₁) A ∘ bₜ for the steps `begin` to `end`. False if it underflowed.

    `predicted` receives the factor before bₜ, unless it is empty. `alpha[1:]` may be `emission`.
    """
    mode = flush_subnormals()
    current, prior = state_vector(ring, moves, scratch[0]), state_vector(ring, moves, scratch[1])
    n_states = count_states(ring, current)
    smallest = splat(1.0)
    evidence = zeros(ring)
    for k in range(n_states):
        put(current, get(ring, alpha, begin, k), k)
        evidence += get(ring, current, k)
    put(mass, evidence, begin, 0)
    for t in range(begin, end):
        move(ring, moves, INTO, t, None, current, prior)
        scale = inverse(evidence)
        restarting = load_integer(restarts, t)
        if restarting:
            scale = where(restarting, ones(ring), scale)
            for k in range(n_states):
                put(prior, where(restarting, ones(ring), get(ring, prior, k)), k)
        if len(predicted):
            for k in range(n_states):
                put(predicted, get(ring, prior, k) * scale, t, k)
        for k in range(n_states):
            arriving = get(ring, prior, k)
            smallest = track_underflow(smallest, arriving)
            joint = settled(arriving * scale * get(ring, emission, t, k))
            put(current, joint, k)
            put(alpha, joint, t + 1, k)
            evidence = joint if k == 0 else evidence + joint
        smallest = track_underflow(smallest, evidence)
        put(mass, evidence, t + 1, 0)
    restore_mode(mode)
    return least(smallest) >= SAFE_MASS


@kernel
def tally(
    ring: Semiring,
    mass: Array,
    shifts: Array,
    restarts: Array,
    begin: int,
    end: int,
    owned: Array,
    scratch: Array,
    first_sequence: int,
    log_likelihood: Array,
) -> None:
    """Add log Πₜ Σαₜ to each sequence's entry, with one logarithm a sequence and lane.

    Lane l holds parts of the sequences `owned[0, l]` up to `owned[1, l]`. `shifts` is what was
    taken off each step's log-densities, and is empty if nothing was.
    """
    product, shift = widened(ones(ring)), splat(0.0)
    for lane in range(LANES):
        scratch[1, lane] = owned[0, lane]
    for t in range(begin, end):
        product = settled(product * widened(get(ring, mass, t + 1, 0)))
        if len(shifts):
            shift += load(shifts, t)
        ending = load_integer(restarts, t + 1) if t + 1 < end else 2**LANES - 1
        if ending:
            store(scratch, to_log(product) + shift, 0)
            for lane in range(LANES):
                sequence = int(scratch[1, lane])
                if ending >> lane & 1 and sequence < owned[1, lane]:
                    log_likelihood[sequence - first_sequence] += scratch[0, lane]
                    scratch[1, lane] += 1
            product = where(ending, widened(ones(ring)), product)
            shift = where(ending, 0.0, shift)


@kernel
def log_predictions(
    ring: Semiring,
    predicted: Array,
    mass: Array,
    shifts: Array,
    log_prior: Array,
    log_evidence: Array,
) -> None:
    """log p(stateₜ | earlier), which is 0 at a first step, and log p(observationₜ | earlier)."""
    for t in range(len(log_prior)):
        for k in range(log_prior.shape[1]):
            store(log_prior, to_log(get(ring, predicted, t, k)), t, k)
        shift = load(shifts, t) if len(shifts) else splat(0.0)
        store(log_evidence, to_log(get(ring, mass, t + 1, 0)) + shift, t, 0)
