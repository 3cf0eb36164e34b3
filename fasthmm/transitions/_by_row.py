"""What transition models with a matrix for each row share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, VaryingChain, Window
from fasthmm._engine.problem import Smoothed
from fasthmm._kernels.semirings import SCALED
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_BLOCK_ENTRIES = 2**20  # Of the matrices that exist at once in a pass over many rows.


class RowMatrices(Likelihoods):
    """The matrix into each row of `inputs`, which a subclass fills in."""

    def __init__(self, n_states: int, inputs: Array, entry_cost: float) -> None:
        self.n_states, self.inputs = n_states, inputs
        self.width, self.cost = inputs.shape[1], n_states**2 * entry_cost

    def scratch(self, take: Callable[..., Array] | None) -> tuple[Array, ...]:
        """The memory that `fill` works in, from `take` if there is a window to take it from."""
        return ()

    def fill(self, inputs: Array, in_logs: bool, scratch: tuple[Array, ...], out: Array) -> None:
        """Write `out[step, i K + j, lane]` from `inputs[step, column, lane]`."""
        raise NotImplementedError

    def read(self, window: Window) -> Array:
        return window.gather(self.inputs)

    def probability(self, window: Window, observed: Array, out: Array) -> bool:
        self._fill_window(window, observed, False, out)
        return True

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self._fill_window(window, observed, True, out)

    def _fill_window(self, window: Window, observed: Array, in_logs: bool, out: Array) -> None:
        scratch = self.scratch(window.take)
        for begin, end in window.slices(self.cost, 0, window.n_steps):
            self.fill(observed[begin:end], in_logs, scratch, out[begin:end])

    def stacked(self) -> Array:
        """All of them, as `(n, K, K)`."""
        n_rows, n_states = len(self.inputs), self.n_states
        padded = np.zeros((-(-n_rows // LANES), LANES, self.width))
        padded.reshape(-1, self.width)[:n_rows] = self.inputs
        lanes = np.empty((len(padded), n_states**2, LANES))
        self.fill(padded.transpose(0, 2, 1).copy(), False, self.scratch(None), lanes)
        return lanes.transpose(0, 2, 1).copy().reshape(-1, n_states, n_states)[:n_rows]


class RowChain(VaryingChain):
    def probabilities(self, smoothed: Smoothed) -> Any:
        """A window's matrices as plain numbers, which in the scaled semiring they are already."""
        if smoothed.semiring is SCALED:
            return smoothed.transitions[-1]
        matrices = smoothed.window.buffer(self.n_edges)
        self.matrices.probability(smoothed.window, smoothed.covariates, matrices)
        return matrices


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
            probability = matrices[t, path[t], j]
            if probability > 0 and left >= 0:
                path[t + 1] = j
            left -= probability
