"""Transitions as lists of the edges into each state, so that work follows the non-zeros."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fasthmm._engine.chains import find_edges, group_edges, history_edges
from fasthmm._model.chain import Transitions
from fasthmm._model.history import HistoryTransitions
from fasthmm._model.model import Model
from fasthmm._typing import Array

_CALL_WORK = 2**21  # Edge visits in one kernel call, which also bounds a stack of matrices.


class EdgeList(NamedTuple):
    """The transitions into state j are the edges `offsets[j]` to `offsets[j + 1]`.

    `weights[t, edge]` has a row for each step, or one row that serves them all.
    """

    offsets: Array
    sources: Array
    weights: Array

    def in_logs(self) -> "EdgeList":
        with np.errstate(divide="ignore"):
            return self._replace(weights=np.log(self.weights))


def list_edges(matrices: Any) -> EdgeList:
    """From a dense or CSR `(K, K)` matrix, or an `(n, K, K)` stack."""
    n_states = matrices.shape[-1]
    if matrices.ndim == 3:
        offsets, sources, ids = _every_edge(n_states)
        return EdgeList(offsets, sources, matrices.reshape(len(matrices), n_states**2).take(ids, 1))
    sources, targets, probabilities = find_edges(matrices)
    offsets, ids = group_edges(n_states, targets)
    return EdgeList(offsets, sources[ids].astype(np.uint32), probabilities[ids][None])


def edges_of(transitions: Transitions, covariates: Array | None) -> EdgeList:
    """The transitions into each row of `covariates`, or into any row."""
    if not isinstance(transitions, HistoryTransitions):
        return list_edges(transitions.matrices(covariates))
    offsets, sources, weights = edges_of(transitions.visible, covariates)
    n_states, n_substates = len(offsets) - 1, transitions.n_substates
    targets = np.arange(n_states).repeat(np.diff(offsets))
    sources, targets, repeated = history_edges(n_states, n_substates, sources, targets)
    offsets, ids = group_edges(n_states * n_substates, targets)
    return EdgeList(offsets, sources[ids].astype(np.uint32), weights.take(repeated[ids], 1))


@lru_cache(maxsize=1)  # A stream with covariates asks at every row.
def _every_edge(n_states: int) -> tuple[Array, Array, Array]:
    sources, targets = np.divmod(np.arange(n_states**2), n_states)
    offsets, ids = group_edges(n_states, targets)
    return offsets, sources[ids].astype(np.uint32), ids


class TransitionEdges:
    """A model's transitions into each row of some data, a short stretch at a time."""

    def __init__(self, model: Model, covariates: Array | None, *, in_logs: bool = False) -> None:
        self._transitions, self._covariates, self._in_logs = model.transitions, covariates, in_logs
        self._constant = self._list(None) if covariates is None else None
        n_possible = model.n_states**2 // model.transitions.n_substates
        self.n_edges = n_possible if self._constant is None else len(self._constant.sources)

    def _list(self, covariates: Array | None) -> EdgeList:
        edges = edges_of(self._transitions, covariates)
        return edges.in_logs() if self._in_logs else edges

    def into(self, begin: int, end: int) -> EdgeList:
        """The transitions into the rows `begin:end`. A row past the data repeats the last."""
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
