"""The stationary distributions of many irreducible matrices at once, and their derivatives."""

import numpy as np

from fasthmm._typing import Array

_TINY = 1e-300


class Equilibria:
    """`shares[n]` is that of `matrices[n]`, by the elimination of Grassmann, Taksar and Heyman."""

    def __init__(self, matrices: Array) -> None:
        self.matrices, (count, n_states, _) = matrices, matrices.shape
        # With the states above k removed: row k's exits, and the rates into k from those below.
        self._reduced, self._exits = reduced, exits = matrices.copy(), np.ones((count, n_states))
        for k in range(n_states - 1, 0, -1):
            exits[:, k] = np.maximum(reduced[:, k, :k].sum(axis=1), _TINY)
            reduced[:, k, :k] /= exits[:, k, None]
            reduced[:, :k, :k] += reduced[:, :k, k, None] * reduced[:, k, None, :k]
        self.shares = shares = np.ones((count, n_states))
        for k in range(1, n_states):
            shares[:, k] = (shares[:, :k] * reduced[:, :k, k]).sum(axis=1) / exits[:, k]
            shares[:, : k + 1] /= shares[:, : k + 1].sum(axis=1, keepdims=True)

    def q_function(self, weights: Array) -> tuple[float, Array]:
        """Σ weights log shares, and its gradient by the logits of each matrix's entries."""
        shares, reduced, n_states = np.maximum(self.shares, _TINY), self._reduced, weights.shape[1]
        # Poisson's equation, (I - A) v = weights / shares - Σ weights, by the same elimination.
        values = weights / shares - weights.sum(axis=1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            for k in range(n_states - 1, 0, -1):
                values[:, k] /= self._exits[:, k]
                values[:, :k] += reduced[:, :k, k] * values[:, k, None]
            values[:, 0] = 0.0
            for k in range(1, n_states):
                values[:, k] += (reduced[:, k, :k] * values[:, :k]).sum(axis=1)
            gains = self.matrices * (values[:, None, :] - values[:, :, None])
            gains -= self.matrices * gains.sum(axis=2, keepdims=True)
            gradient = np.nan_to_num(shares[:, :, None] * gains, posinf=0.0, neginf=0.0)
        return float((weights * np.log(shares)).sum()), gradient
