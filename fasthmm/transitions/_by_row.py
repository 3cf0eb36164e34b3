"""What transition models with a matrix for each row share."""

from collections.abc import Callable

import numpy as np

from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_BLOCK_ENTRIES = 2**20  # Of the matrices that exist at once in a pass over many rows.


def stacked(fill: Callable[[Array, Array], None], inputs: Array, n_states: int) -> Array:
    """The `(n, K, K)` matrices that `fill(inputs, out)` makes, both as `[step, column, lane]`."""
    n_rows, width = inputs.shape
    padded = np.zeros((-(-n_rows // LANES), LANES, width))
    padded.reshape(-1, width)[:n_rows] = inputs
    fill(padded.transpose(0, 2, 1).copy(), lanes := np.empty((len(padded), n_states**2, LANES)))
    return lanes.transpose(0, 2, 1).copy().reshape(-1, n_states, n_states)[:n_rows]


def walk(
    matrices: Callable[[Array], Array], n_states: int, inputs: Array, uniforms: Array, path: Array
) -> None:
    """`Transitions.walk`, through the `matrices` of a block of `inputs` at a time."""
    stride = _BLOCK_ENTRIES // n_states**2
    for begin in range(1, len(path), stride):
        _walk(matrices(inputs[begin : begin + stride]), uniforms[begin:], path[begin - 1 :])


@kernel
def _walk(matrices: Array, uniforms: Array, path: Array) -> None:
    """Continue a chain from `path[0]`, with `matrices[t]` for the edge into `path[t + 1]`."""
    for t in range(len(matrices)):
        left = uniforms[t]
        for j in range(matrices.shape[2]):
            chance = matrices[t, path[t], j]
            if chance > 0 and left >= 0:
                path[t + 1] = j
            left -= chance
