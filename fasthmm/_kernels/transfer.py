"""Transfer matrices: what a stretch of rows does to any vector that enters it.

Row i of a lane's matrix is the unscaled α that leaves the lane if state i entered it. With few
states these are cheap, and give the true vectors at every cut without any forgetting.
Matrices are `[block, row, state, lane]`, in a semiring that cannot underflow.
"""

import math

from fasthmm._kernels.semirings import (
    Semiring,
    count_states,
    get,
    magnitude,
    one,
    ones,
    put,
    rescaling,
    settled,
    to_log,
    widened,
    zero,
)
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, where
from fasthmm._typing import Array


@kernel
def record_row(
    semiring: Semiring, alpha: Array, scales: Array, restarts: Array, row: Array
) -> None:
    """Undo the scaling of a forward pass in its last α."""
    last = len(alpha) - 1
    factor = widened(ones(semiring))
    for t in range(1, last):
        scale = get(semiring, scales, t, 0)
        if restarts[t]:
            factor = settled(factor * where(restarts[t], widened(scale), magnitude(scale)))
        else:
            factor *= magnitude(scale)
    for k in range(count_states(semiring, alpha)):
        put(row, settled(factor * widened(get(semiring, alpha, last, k))), k)


@kernel
def chain_transfers(
    semiring: Semiring, matrices: Array, backward: bool, vectors: Array, ends: Array
) -> bool:
    """Fill `ends[block, state, lane]` with the α that enters, or the β that leaves, each lane.

    False if a sequence is impossible, since its zero would wipe out the sequences after it, or
    if huge densities have overflowed.
    """
    n_chunks, n_states = len(matrices) * LANES, matrices.shape[1]
    before, after = vectors[0], vectors[1]
    for k in range(n_states):
        put(before, one(semiring), k)
    size = one(semiring)
    for turn in range(n_chunks):
        chunk = n_chunks - 1 - turn if backward else turn
        block, lane = chunk // LANES, chunk % LANES
        size = zero(semiring)
        for j in range(n_states):
            put(ends, get(semiring, before, j), block, j, lane)
            arriving = zero(semiring)
            for i in range(n_states):
                row, column = (j, i) if backward else (i, j)
                arriving += get(semiring, before, i) * get(
                    semiring, matrices, block, row, column, lane
                )
            put(after, arriving, j)
            size += arriving
        for k in range(n_states):
            put(before, settled(get(semiring, after, k) * rescaling(size)), k)
    return -math.inf < to_log(size) < math.inf
