"""The backward recursion, which turns the forward pass into posteriors."""

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import OUT_OF, Moves, move
from fasthmm.kernels.semirings import (
    Semiring,
    count_states,
    from_real,
    get,
    inverse,
    is_wide,
    put,
    settled,
    to_real,
    zeros,
)
from fasthmm.kernels.vectors import flush_subnormals, load, restore_mode, store, where


@kernel
def backward(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    closing: Array,
    begin: int,
    end: int,
    alpha: Array,
    mass: Array,
    beta: Array,
    posterior: Array,
) -> None:
    """βₜ₋₁ = A (bₜ ∘ βₜ) / Σαₜ₋₁ and γₜ = αₜ ∘ βₜ, from step `end` down to `begin`.

    `beta` comes in at any scale. Each γₜ sums to its sequence's weight, which `closing[t]` gives
    for the sequences that end before step t. `emission` is overwritten with the "pull"
    bₜ ∘ βₜ / Σαₜ₋₁, from which ξₜ(i, j) = αₜ₋₁(i) A(i, j) pullₜ(j).
    """
    mode = flush_subnormals()
    n_states = count_states(ring, alpha)
    weight = load(closing, end)
    for t in range(end - 1, begin - 1, -1):
        # The scale holds by itself, except where huge wide exponents get rounded.
        if t == end - 1 or is_wide(ring):
            overlap = zeros(ring)
            for k in range(n_states):
                overlap += get(ring, alpha, t + 1, k) * get(ring, beta, k)
            rescale = where(weight > 0, inverse(overlap) * from_real(ring, weight), zeros(ring))
            for k in range(n_states):
                if is_wide(ring):
                    joint = get(ring, alpha, t + 1, k) * get(ring, beta, k)
                    store(posterior, to_real(joint * rescale), t, k)
                put(beta, get(ring, beta, k) * rescale, k)
        restarting = restarts[t]
        scale = inverse(get(ring, mass, t, 0))
        carried = where(restarting, zeros(ring), scale) if restarting else scale
        for k in range(n_states):
            future = get(ring, beta, k)
            if not is_wide(ring):
                store(posterior, to_real(get(ring, alpha, t + 1, k) * future), t, k)
            put(emission, settled(get(ring, emission, t, k) * carried * future), t, k)
        move(ring, moves, OUT_OF, t, None, emission[t], beta)
        if restarting:
            weight = where(restarting, load(closing, t), weight)
            fresh = from_real(ring, weight) * scale
            for k in range(n_states):
                put(beta, where(restarting, fresh, get(ring, beta, k)), k)
    store(closing, weight, begin)  # For the call that goes on from here.
    restore_mode(mode)
