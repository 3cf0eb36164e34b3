"""All recursions of a window so small that their separate calls would take longer than they do."""

from fasthmm.kernels.backward import backward
from fasthmm.kernels.forward import forward
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.products import Moves
from fasthmm.kernels.relay import relay_backward, relay_forward
from fasthmm.kernels.semirings import Semiring
from fasthmm.kernels.vectors import LANES


@kernel
def relay_and_smooth(
    ring: Semiring,
    moves: Moves,
    emission: Array,
    restarts: Array,
    edges: Array,
    cuts: Array,
    bounds: Array,
    baton: Array,
    scratch: Array,
    alpha: Array,
    mass: Array,
    predicted: Array,
    closing: Array,
    posterior: Array,
) -> bool:
    """False on underflow."""
    n_steps = len(emission)
    if not (
        relay_forward(ring, moves, emission, restarts, edges, 0, LANES, cuts, baton, mass)
        and relay_backward(ring, moves, emission, restarts, edges, 0, LANES, cuts, baton, bounds)
        and forward(
            ring, moves, emission, restarts, edges, 0, n_steps, scratch, alpha, mass, predicted
        )
    ):
        return False
    backward(
        ring, moves, emission, restarts, edges, 0, n_steps, scratch, alpha, mass, closing, posterior
    )
    return True
