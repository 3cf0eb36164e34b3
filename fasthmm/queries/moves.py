"""Transitions as lists of the moves into each state, so that work follows the non-zeros."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fasthmm.kernels.jit import Array
from fasthmm.model import Model

_CALL_WORK = 2**21  # Edge visits in one kernel call, which also bounds a stack of matrices.


class Moves(NamedTuple):
    """The moves into state j are the edges `offsets[j]` to `offsets[j + 1]`.

    `weights[t, edge]` has a row for each step, or one row that serves them all.
    """

    offsets: Array
    sources: Array
    weights: Array

    def in_logs(self) -> "Moves":
        with np.errstate(divide="ignore"):
            return self._replace(weights=np.log(self.weights))


def list_moves(matrices: Any) -> Moves:
    """From a dense or sparse `(K, K)` matrix, or an `(n, K, K)` stack."""
    n_states = matrices.shape[-1]
    if matrices.ndim == 3:
        offsets = np.arange(0, n_states**2 + 1, n_states)
        sources = np.arange(n_states**2) % n_states
        weights = matrices.transpose(0, 2, 1).reshape(len(matrices), n_states**2)
    elif isinstance(matrices, np.ndarray):
        targets, sources = np.nonzero(matrices.T)
        offsets = targets.searchsorted(np.arange(n_states + 1))
        weights = matrices[sources, targets][None]
    else:
        columns = matrices.tocsc()
        offsets, sources, weights = columns.indptr, columns.indices, columns.data[None]
    return Moves(offsets.astype(np.int64), sources.astype(np.uint32), np.array(weights, order="C"))


class Mover:
    """A model's moves into each row of some data, a short stretch at a time."""

    def __init__(self, model: Model, covariates: Array | None, *, in_logs: bool = False) -> None:
        self._transitions, self._covariates, self._in_logs = model.transitions, covariates, in_logs
        self._constant = self._list(None) if covariates is None else None
        self.n_edges = model.n_states**2 if self._constant is None else len(self._constant.sources)

    def _list(self, covariates: Array | None) -> Moves:
        moves = list_moves(self._transitions.matrices(covariates))
        return moves.in_logs() if self._in_logs else moves

    def into(self, begin: int, end: int) -> Moves:
        """The moves into the rows `begin:end`. A row past the data repeats the last."""
        if self._covariates is None:
            assert self._constant is not None
            return self._constant
        return self._list(self._covariates.take(np.arange(begin, end), axis=0, mode="clip"))

    def stretches(
        self, begin: int, end: int, row_work: int = 0, *, backward: bool = False
    ) -> Iterator[tuple[int, int]]:
        """Cut rows into short kernel calls, if each takes `row_work` besides visiting its edges."""
        size = _CALL_WORK // (self.n_edges + row_work) + 1
        firsts = range(begin, end, size)
        return ((first, min(first + size, end)) for first in firsts[:: -1 if backward else 1])
