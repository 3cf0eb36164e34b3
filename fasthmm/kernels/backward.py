"""The backward recursion, which turns the forward pass into posteriors."""

from fasthmm.kernels.forward import LEAVING
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import OUT_OF, Moves, move, state_vector
from fasthmm.kernels.semirings import (
    Semiring,
    count_states,
    from_real,
    get,
    inverse,
    is_wide,
    ones,
    put,
    rescaling,
    settled,
    to_real,
    zeros,
)
from fasthmm.kernels.vectors import (
    flush_subnormals,
    load,
    load_integer,
    restore_mode,
    short_loop,
    store,
    where,
)


@kernel
def backward(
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
    closing: Array,
    posterior: Array,
) -> None:
    """βₜ₋₁ = A (bₜ ∘ βₜ), rescaled like αₜ, and γₜ = αₜ ∘ βₜ, from step `end` down to `begin`.

    β comes and goes in `edges`, at any scale. Each γₜ sums to its sequence's weight, which
    `closing[t]` gives for the sequences that end before step t. `emission` is overwritten with
    the "pull", the rescaled bₜ ∘ βₜ, from which ξₜ(i, j) = αₜ₋₁(i) A(i, j) pullₜ(j). Where that is
    not wanted and the numbers are not wide, `posterior` may be `emission`.
    """
    mode = flush_subnormals()
    beta, pull = state_vector(ring, moves, scratch[0]), state_vector(ring, moves, scratch[1])
    n_states = count_states(ring, beta)
    for k in range(n_states):
        short_loop()
        put(beta, get(ring, edges, LEAVING, k), k)
    weight = load(closing, end)
    for t in range(end - 1, begin - 1, -1):
        # The scale holds by itself, except where huge wide exponents get rounded.
        if t == end - 1 or is_wide(ring):
            overlap = zeros(ring)
            for k in range(n_states):
                short_loop()
                overlap += get(ring, alpha, t + 1, k) * get(ring, beta, k)
            rescale = where(weight > 0, inverse(overlap) * from_real(ring, weight), zeros(ring))
            for k in range(n_states):
                short_loop()
                if is_wide(ring):
                    joint = get(ring, alpha, t + 1, k) * get(ring, beta, k)
                    store(posterior, to_real(joint * rescale), t, k)
                put(beta, get(ring, beta, k) * rescale, k)
        restarting = load_integer(restarts, t)
        scale = rescaling(get(ring, mass, t, 0))
        if restarting:
            scale = where(restarting, zeros(ring), scale)
        for k in range(n_states):
            short_loop()
            future = get(ring, beta, k)
            pulled = settled(get(ring, emission, t, k) * scale * future)
            put(pull, pulled, k)
            put(emission, pulled, t, k)
            if not is_wide(ring):
                store(posterior, to_real(get(ring, alpha, t + 1, k) * future), t, k)
        u = max(t - 1, 0)
        move(ring, moves, OUT_OF, t, None, pull, beta, (emission[u], alpha[t], posterior[u]))
        if restarting:
            weight = where(restarting, load(closing, t), weight)
            fresh = from_real(ring, weight) * inverse(get(ring, mass, t, 0))
            for k in range(n_states):
                short_loop()
                put(beta, where(restarting, fresh, get(ring, beta, k)), k)
    store(closing, weight, begin)  # For the call that goes on from here.
    for k in range(n_states):
        short_loop()
        put(edges, get(ring, beta, k), LEAVING, k)
    restore_mode(mode)


@kernel
def cross_margin(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    edges: Array,
    begin: int,
    end: int,
    scratch: Array,
) -> None:
    """Take β in `edges` from step `end` down to `begin`, rescaled by itself and not by α."""
    mode = flush_subnormals()
    beta, pull = state_vector(ring, moves, scratch[0]), state_vector(ring, moves, scratch[1])
    n_states = count_states(ring, beta)
    for k in range(n_states):
        put(beta, get(ring, edges, LEAVING, k), k)
    for t in range(end - 1, begin - 1, -1):
        size = zeros(ring)
        for k in range(n_states):
            short_loop()
            put(pull, settled(get(ring, emission, t, k) * get(ring, beta, k)), k)
            size += get(ring, pull, k)
        move(ring, moves, OUT_OF, t, None, pull, beta, (emission[max(t - 1, 0)],))
        scale, restarting = rescaling(size), load_integer(restarts, t)
        for k in range(n_states):
            short_loop()
            put(beta, where(restarting, ones(ring), get(ring, beta, k) * scale), k)
    for k in range(n_states):
        put(edges, get(ring, beta, k), LEAVING, k)
    restore_mode(mode)
