"""Transition matrices in the forms that the kernels take, and the sums of ξ over them."""

import copy
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from fasthmm._engine.problem import Chain, Likelihoods, Smoothed, Statistics
from fasthmm._engine.window import Window
from fasthmm._engine.workspace import aligned_empty
from fasthmm._kernels.likelihoods import NO_SHIFTS, clamp_probabilities, exponentiate
from fasthmm._kernels.posteriors import add_transition_counts
from fasthmm._kernels.semirings import MAX_PLUS, SCALED, WIDE, Semiring, n_parts
from fasthmm._kernels.transitions import Edges, Transitions, pack_dense, pack_numbers
from fasthmm._simd import recordable
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_EDGE_COST = 4  # An edge in a list costs about as much as this many entries of a dense matrix.
_ENTRY_NANOSECONDS = 0.06
_SMALL_STATES = 4  # Each count up to this compiles on its own.


def find_edges(transmat: Any, *, every_edge: bool = False) -> tuple[Array, Array, Array]:
    """The sources, targets and probabilities of a dense or CSR matrix, sorted by source."""
    if not isinstance(transmat, np.ndarray):
        sources = np.repeat(np.arange(transmat.shape[0]), np.diff(transmat.indptr))
        return sources, transmat.indices, transmat.data
    if not every_edge:
        recordable.rely_on_zeros(transmat)
    sources, targets = np.nonzero(np.ones_like(transmat) if every_edge else transmat)
    return sources, targets, recordable.rearranged(transmat, lambda each: each[sources, targets])


def group_edges(n_states: int, states: Array) -> tuple[Array, Array]:
    """Compressed rows: the edges with `states[edge] == j` are `ids[offsets[j]:offsets[j + 1]]`."""
    ids = states.argsort(kind="stable")
    return states[ids].searchsorted(np.arange(n_states + 1)), ids


def _edge_lists(n_states: int, sources: Array, targets: Array) -> tuple[Array, Array, Array]:
    """The offsets, other states and ids of the kernels' `Edges`, for `INTO` and then `OUT_OF`."""
    (into, by_target), (out_of, by_source) = (
        group_edges(n_states, states) for states in (targets, sources)
    )
    others, ids = [sources[by_target], targets[by_source]], [by_target, by_source]
    return (
        np.array([into, out_of], np.uint32),
        np.array(others, np.uint32),
        np.array(ids, np.uint32),
    )


def history_edges(
    n_states: int, n_substates: int, sources: Array, targets: Array
) -> tuple[Array, Array, Array]:
    """The sources and targets of the edges between histories, and the edge that each repeats."""
    ids, earlier = np.divmod(np.arange(len(sources) * n_substates), n_substates)
    before = sources[ids].astype(np.int64) * n_substates + earlier
    return before, targets[ids].astype(np.int64) * n_substates + before // n_states, ids


def _history_lists(
    n_states: int, n_substates: int, sources: Array, targets: Array
) -> tuple[Array, Array, Array]:
    """`_edge_lists` of the histories, whose edges share the weights and counts of those given."""
    *ends, repeated = history_edges(n_states, n_substates, sources, targets)
    offsets, others, ids = _edge_lists(n_states * n_substates, *ends)
    return offsets, others, repeated[ids].astype(np.uint32)


def _cost_of_edges(semiring: Semiring, n_edges: int) -> float:
    return _ENTRY_NANOSECONDS * _EDGE_COST * n_edges * n_parts(semiring) ** 2


def as_numbers(semiring: Semiring, probabilities: Array) -> Array:
    """A flat array of probabilities as numbers of `semiring`."""
    numbers = np.empty(n_parts(semiring) * len(probabilities))
    pack_numbers(semiring, probabilities, numbers)
    return numbers


class ConstantChain(Chain):
    """One matrix: a writable float64 array in C order, or a canonical SciPy CSR array.

    Its statistic "transitions" is Σξ: a matrix, or one number for each stored CSR entry.
    With `every_edge`, edge i K + j is the transition from i to j, whether it is possible or not.
    """

    dense_semirings: tuple[Semiring, ...] = ()  # In which it is a matrix, not a list of edges.

    def __init__(self, transmat: Any, *, every_edge: bool = False) -> None:
        self.transmat, self._every_edge = transmat, every_edge
        self.n_states = n_states = transmat.shape[0]
        self._packed: dict[Semiring, Transitions] = {}
        self._listed: dict[Semiring, Edges] = {}
        if not isinstance(transmat, np.ndarray):
            self.n_edges = transmat.nnz
            return
        if counted := n_states >= 8 and not every_edge:
            recordable.rely_on_zeros(transmat)
        self.n_edges = int(np.count_nonzero(transmat)) if counted else transmat.size
        if not every_edge and _EDGE_COST * self.n_edges > transmat.size:
            self.dense_semirings = SCALED, MAX_PLUS

    @cached_property
    def _edges(self) -> tuple[Array, Array, Array]:
        return find_edges(self.transmat, every_edge=self._every_edge)

    def of_histories(self, n_substates: int) -> Chain:
        chain, (sources, targets, _) = ConstantChain(self.transmat), self._edges
        chain.n_states, chain.n_substates = self.n_states * n_substates, n_substates
        chain.n_edges, chain.dense_semirings = len(sources) * n_substates, ()
        chain._edges = self._edges
        chain._lists = _history_lists(self.n_states, n_substates, sources, targets)
        return chain

    @cached_property
    def _lists(self) -> tuple[Array, Array, Array]:
        return _edge_lists(self.n_states, *self._edges[:2])

    def cost(self, semiring: Semiring) -> float:
        if semiring in self.dense_semirings:
            return _ENTRY_NANOSECONDS * self.n_states**2
        return _cost_of_edges(semiring, self.n_edges)

    def may_forget(self) -> bool:
        # A recording would have to watch the corner of the matrix, only to save a quick try.
        if self.dense_semirings and (recordable.is_recording() or self.transmat.item(-1, 0)):
            return True
        sources, targets, _ = self._edges
        return self.n_states == 1 or bool((targets < sources).any())

    def may_have_zeros(self) -> bool:
        return bool(np.count_nonzero(self._edges[2]) < self.n_states**2)

    def load(self, semiring: Semiring, window: Window) -> tuple[Transitions, None]:
        transitions = self._packed.get(semiring)
        if transitions is None:
            transitions = self._packed[semiring] = self._pack(semiring)
        return transitions, None

    def _pack(self, semiring: Semiring) -> Transitions:
        if self.dense_semirings and self.n_states <= _SMALL_STATES - (semiring is WIDE):
            values = self.transmat.ravel()
            return recordable.as_tuple(
                values if semiring is SCALED else as_numbers(semiring, values)
            )
        if semiring not in self.dense_semirings:
            return self.edge_form(semiring)
        shape = (2, self.n_states, -(-self.n_states // LANES) * LANES)
        matrices = aligned_empty(2 * shape[1] * shape[2]).reshape(shape)
        pack_dense(semiring, self.transmat, matrices)
        return matrices

    def edge_form(self, semiring: Semiring) -> Edges:
        if semiring not in self._listed:
            self._listed[semiring] = (*self._lists, as_numbers(semiring, self._edges[2]))
        return self._listed[semiring]

    def new_counts(self, semiring: Semiring) -> Statistics:
        # Past the edges lies a zero, which `finish` gives to all other transitions.
        shape = self.transmat.shape if semiring in self.dense_semirings else len(self._edges[0]) + 1
        return {"transitions": recordable.zeros(shape)}

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        semiring, window, sums = smoothed.semiring, smoothed.window, counts["transitions"]
        alpha, weighted_beta, gamma = smoothed.alpha, smoothed.emission, smoothed.gamma
        if semiring in self.dense_semirings:  # `finish` multiplies by the matrix.
            window.add_outer_products(alpha, weighted_beta, sums)
            return
        edges = self.edge_form(semiring)
        for steps in window.slices(self.cost(semiring), window.begin, window.end):
            add_transition_counts(semiring, edges, alpha, weighted_beta, gamma, *steps, sums)

    def finish(self, semiring: Semiring, counts: Statistics) -> Statistics:
        if semiring in self.dense_semirings:
            recordable.multiply(counts["transitions"], self.transmat)
        elif isinstance(self.transmat, np.ndarray):
            sources, targets, _ = self._edges
            edges = np.full(self.transmat.shape, -1)
            edges[sources, targets] = np.arange(len(sources))
            counts["transitions"] = recordable.rearranged(counts["transitions"], itemgetter(edges))
        else:
            counts["transitions"] = counts["transitions"][:-1]
        return counts


class VaryingChain(Chain):
    """A matrix for each row, which describes the transition into it.

    `matrices` treats the transition from i to j as state i K + j, and accumulates ξ as its weights.
    """

    def __init__(self, n_states: int, matrices: Likelihoods) -> None:
        self.n_states, self.n_edges, self.matrices = n_states, n_states**2, matrices
        self._lists = _edge_lists(n_states, *np.divmod(np.arange(self.n_edges), n_states))

    def of_histories(self, n_substates: int) -> Chain:
        chain, ends = copy.copy(self), np.divmod(np.arange(self.n_edges), self.n_states)
        chain.n_states, chain.n_substates = self.n_states * n_substates, n_substates
        chain._lists = _history_lists(self.n_states, n_substates, *ends)
        return chain

    def cost(self, semiring: Semiring) -> float:
        return _cost_of_edges(semiring, self.n_edges * self.n_substates) + self.matrices.cost

    def width(self, semiring: Semiring) -> int:
        return self.n_edges * 2 * n_parts(semiring) + self.matrices.width

    def load(self, semiring: Semiring, window: Window) -> tuple[Transitions, Any]:
        observed = window.read_once(self.matrices.read)
        weights = logs = window.buffer(self.n_edges)
        if semiring is not SCALED or not self.matrices.probability(window, observed, weights):
            self.matrices.log_density(window, observed, logs)
            if semiring is not MAX_PLUS:
                weights = window.buffer(2 * self.n_edges) if semiring is WIDE else logs
                exponentiate(semiring, logs, NO_SHIFTS, weights)
        if semiring is SCALED and self.n_states <= _SMALL_STATES and self.n_substates == 1:
            return (tuple(range(self.n_states)), weights), observed
        return (*self._lists, weights), observed

    def edges(self, transitions: Any) -> Transitions:
        return *self._lists, transitions[-1]

    def new_counts(self, semiring: Semiring) -> Statistics:
        return self.matrices.new_statistics()

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        self.matrices.accumulate(smoothed.window, smoothed.covariates, self.xi(smoothed), counts)


class Stack(Likelihoods):
    """A `(T, K, K)` array for a `VaryingChain`. A sequence's first entry may hold anything."""

    def __init__(self, matrices: Array) -> None:
        self.shape = matrices.shape[1:]
        self.table = matrices.reshape(len(matrices), -1)
        self.table.flags.writeable = False
        self.cost = 1.5 * self.table.shape[1]

    def probability(self, window: Window, observed: None, out: Array) -> bool:
        clamp_probabilities(window.gather(self.table, out=out), False)
        return True

    def log_density(self, window: Window, observed: None, out: Array) -> None:
        clamp_probabilities(window.gather(self.table, out=out), True)

    def new_statistics(self) -> Statistics:
        return {"transitions": np.zeros(self.shape)}

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        by_lane = weights[window.begin : window.end].sum(axis=0)
        sums["transitions"] += by_lane.sum(axis=1).reshape(self.shape)
