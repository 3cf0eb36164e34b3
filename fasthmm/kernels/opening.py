"""Everything between a window's densities and its recursions, in one call."""

from fasthmm.kernels.frames import apply_start, exponentiate, widen
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.layout import mark_sequences
from fasthmm.kernels.semirings import MAX_PLUS, Semiring, count_states, is_wide, ones, put


@kernel
def open_window(
    ring: Semiring,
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
    closing: Array,
    owned: Array,
    edges: Array,
) -> None:
    """Mark the sequences, turn `values` into `emission` and make the `edges` flat.

    With `shifts`, the values are logarithms that the ring does not take as they are.
    """
    mark_sequences(bounds, weights, cuts, begin, end, restarts, closing, owned)
    if shifts is None:
        if is_wide(ring):
            widen(values, emission)
        apply_start(ring, start, restarts, edges, emission)
    else:
        apply_start(MAX_PLUS, start, restarts, edges, values)
        exponentiate(ring, values, shifts, emission)
    for k in range(count_states(ring, edges)):
        put(edges, ones(ring), 0, k)
        put(edges, ones(ring), 1, k)
