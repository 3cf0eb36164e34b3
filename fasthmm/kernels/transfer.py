"""Transfer matrices: what a stretch of rows does to any vector that enters it.

Row i of a lane's matrix is the unscaled α that leaves the lane if state i entered it. With few
states these are cheap, and give the true vectors at every cut without any forgetting.
Matrices are `[block, row, state, lane]`, in a semiring that cannot underflow.
"""

import math

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.semirings import (
    Semiring,
    count_states,
    get,
    inverse,
    magnitude,
    one,
    ones,
    put,
    settled,
    to_log,
    widened,
    zero,
)
from fasthmm.kernels.vectors import LANES, where


@kernel
def record_row(ring: Semiring, alpha: Array, mass: Array, restarts: Array, row: Array) -> None:
    """Undo the scaling of a forward pass in its last α."""
    last = len(alpha) - 1
    scale = widened(ones(ring))
    for t in range(1, last):
        evidence = get(ring, mass, t, 0)
        if restarts[t]:
            scale = settled(scale * where(restarts[t], widened(evidence), magnitude(evidence)))
        else:
            scale *= magnitude(evidence)
    for k in range(count_states(ring, alpha)):
        put(row, settled(scale * widened(get(ring, alpha, last, k))), k)


@kernel
def chain_transfers(
    ring: Semiring, matrices: Array, backward: bool, vectors: Array, edges: Array
) -> bool:
    """Fill `edges[block, state, lane]` with the α that enters, or the β that leaves, each lane.

    False if a sequence is impossible, since its zero would wipe out the sequences after it.
    """
    n_chunks, n_states = len(matrices) * LANES, matrices.shape[1]
    before, after = vectors[0], vectors[1]
    for k in range(n_states):
        put(before, one(ring), k)
    for turn in range(n_chunks):
        chunk = n_chunks - 1 - turn if backward else turn
        block, lane = chunk // LANES, chunk % LANES
        size = zero(ring)
        for j in range(n_states):
            put(edges, get(ring, before, j), block, j, lane)
            arriving = zero(ring)
            for i in range(n_states):
                row, column = (j, i) if backward else (i, j)
                arriving += get(ring, before, i) * get(ring, matrices, block, row, column, lane)
            put(after, arriving, j)
            size += arriving
        if to_log(size) == -math.inf:
            return False
        for k in range(n_states):
            put(before, settled(get(ring, after, k) * inverse(size)), k)
    return True
