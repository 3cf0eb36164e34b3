"""Transition matrices in the forms that the kernels take, and the sums of ξ over them."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fasthmm.engine.problem import Frames, Statistics
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import aligned_empty
from fasthmm.kernels import flows, frames, products
from fasthmm.kernels.jit import Array
from fasthmm.kernels.products import Edges, Moves
from fasthmm.kernels.semirings import MAX_PLUS, SCALED, WIDE, Semiring, n_parts
from fasthmm.kernels.vectors import LANES

if TYPE_CHECKING:
    from fasthmm.engine.lattice import Lattice

_EDGE_COST = 4  # An edge in a list costs about as much as this many entries of a dense matrix.
_ENTRY_NANOSECONDS = 0.06
_SMALL_STATES = 4  # Each count up to this compiles on its own.


def _edge_lists(n_states: int, sources: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Compressed rows for both directions, from edges that are sorted by source."""
    by_target = np.argsort(targets, kind="stable")
    offsets = np.zeros((2, n_states + 1), np.uint32)
    offsets[products.INTO, 1:] = np.bincount(targets, minlength=n_states).cumsum()
    offsets[products.OUT_OF, 1:] = np.bincount(sources, minlength=n_states).cumsum()
    others = np.array([sources[by_target], targets], np.uint32)
    return offsets, others, np.array([by_target, np.arange(len(sources))], np.uint32)


def as_numbers(ring: Semiring, probabilities: Array) -> Array:
    numbers = np.empty(n_parts(ring) * len(probabilities))
    products.pack_numbers(ring, probabilities, numbers)
    return numbers


class Chain:
    """The transitions of a `Problem`."""

    n_states: int
    n_edges: int

    dense_rings: tuple[Semiring, ...] = ()  # In which moves are a matrix, not a list of edges.

    def cost(self, ring: Semiring) -> float:
        """Rough nanoseconds for one move of one lane."""
        if ring in self.dense_rings:
            return _ENTRY_NANOSECONDS * self.n_states**2
        return _ENTRY_NANOSECONDS * _EDGE_COST * self.n_edges * n_parts(ring) ** 2

    def width(self, ring: Semiring) -> int:
        """Floats of scratch memory a row."""
        return 0

    def may_forget(self) -> bool:
        """False if the chain is known to remember its start for ever."""
        return True

    def may_have_zeros(self) -> bool:
        """False if every state is known to lead to every other."""
        return True

    def load(self, ring: Semiring, window: Window) -> tuple[Moves, Any]:
        """The moves for a window, and whatever `count` needs besides."""
        raise NotImplementedError

    def new_counts(self, ring: Semiring) -> Statistics:
        raise NotImplementedError

    def count(self, lattice: Lattice, counts: Statistics) -> None:
        """Add the ξ of a lattice that has been through the backward pass."""
        raise NotImplementedError

    def finish(self, ring: Semiring, counts: Statistics) -> Statistics:
        """Turn the sums over all windows into the chain's statistics."""
        return counts


class ConstantChain(Chain):
    """One matrix: a writable float64 array in C order, or a canonical SciPy CSR array.

    Its statistic "transitions" is Σξ: a matrix, or one number for each stored CSR entry.
    With `every_edge`, edge i K + j is the move from i to j, whether it is possible or not.
    """

    def __init__(self, transmat: Any, *, every_edge: bool = False) -> None:
        self.transmat, self._every_edge = transmat, every_edge
        self.n_states = n_states = transmat.shape[0]
        self._moves: dict[Semiring, Moves] = {}
        self._listed: dict[Semiring, Edges] = {}
        if not isinstance(transmat, np.ndarray):
            self.n_edges = transmat.nnz
            return
        counted = n_states >= 8 and not every_edge
        self.n_edges = int(np.count_nonzero(transmat)) if counted else transmat.size
        if not every_edge and _EDGE_COST * self.n_edges > transmat.size:
            self.dense_rings = SCALED, MAX_PLUS

    @cached_property
    def _edges(self) -> tuple[Array, Array, Array]:
        """Sources, targets and probabilities."""
        matrix = self.transmat
        if not isinstance(matrix, np.ndarray):
            sources = np.repeat(np.arange(self.n_states), np.diff(matrix.indptr))
            return sources, matrix.indices, matrix.data
        sources, targets = np.nonzero(np.ones_like(matrix) if self._every_edge else matrix)
        return sources, targets, matrix[sources, targets]

    def may_forget(self) -> bool:
        if self.n_states == 1 or (self.dense_rings and self.transmat.item(-1, 0)):
            return True
        sources, targets, _ = self._edges
        return bool((targets < sources).any())

    def may_have_zeros(self) -> bool:
        return bool(np.count_nonzero(self._edges[2]) < self.n_states**2)

    def load(self, ring: Semiring, window: Window) -> tuple[Moves, None]:
        moves = self._moves.get(ring)
        if moves is None:
            moves = self._moves[ring] = self._pack(ring)
        return moves, None

    def _pack(self, ring: Semiring) -> Moves:
        if self.dense_rings and self.n_states <= _SMALL_STATES - (ring is WIDE):
            values = self.transmat.ravel()
            return tuple((values if ring is SCALED else as_numbers(ring, values)).tolist())
        if ring not in self.dense_rings:
            return self._edge_moves(ring)
        shape = (2, self.n_states, -(-self.n_states // LANES) * LANES)
        matrices = aligned_empty(2 * shape[1] * shape[2]).reshape(shape)
        products.pack_dense(ring, self.transmat, matrices)
        return matrices

    def _edge_moves(self, ring: Semiring) -> Edges:
        if ring not in self._listed:
            sources, targets, probabilities = self._edges
            lists = _edge_lists(self.n_states, sources, targets)
            self._listed[ring] = (*lists, as_numbers(ring, probabilities))
        return self._listed[ring]

    def new_counts(self, ring: Semiring) -> Statistics:
        shape = self.transmat.shape if ring in self.dense_rings else len(self._edges[0])
        return {"transitions": np.zeros(shape)}

    def count(self, lattice: Lattice, counts: Statistics) -> None:
        window, sums = lattice.window, counts["transitions"]
        if lattice.ring in self.dense_rings:
            window.add_outer_products(lattice.alpha, lattice.emission, sums)
        else:
            lattice.follow_edges(flows.add_flows, self._edge_moves(lattice.ring), sums)

    def finish(self, ring: Semiring, counts: Statistics) -> Statistics:
        if ring in self.dense_rings:
            counts["transitions"] *= self.transmat
        elif isinstance(self.transmat, np.ndarray):
            sources, targets, _ = self._edges
            matrix = np.zeros_like(self.transmat)
            matrix[sources, targets] = counts["transitions"]
            counts["transitions"] = matrix
        return counts


class VaryingChain(Chain):
    """A matrix for each row, which describes the move into it.

    `matrices` treats the move from i to j as state i K + j, and accumulates ξ as its weights.
    """

    def __init__(self, n_states: int, matrices: Frames) -> None:
        self.n_states, self.n_edges, self.matrices = n_states, n_states**2, matrices
        self._lists = _edge_lists(n_states, *np.divmod(np.arange(self.n_edges), n_states))

    def cost(self, ring: Semiring) -> float:
        return super().cost(ring) + self.matrices.cost

    def width(self, ring: Semiring) -> int:
        return self.n_edges * 2 * n_parts(ring) + self.matrices.width

    def load(self, ring: Semiring, window: Window) -> tuple[Moves, Any]:
        observed = self.matrices.read(window)
        weights = logs = window.buffer(self.n_edges)
        if ring is not SCALED or not self.matrices.probability(window, observed, weights):
            self.matrices.log_density(window, observed, logs)
            if ring is not MAX_PLUS:
                weights = window.buffer(2 * self.n_edges) if ring is WIDE else logs
                frames.exponentiate(ring, logs, frames.NO_SHIFTS, weights)
        return (*self._lists, weights), observed

    def new_counts(self, ring: Semiring) -> Statistics:
        return self.matrices.new_statistics()

    def count(self, lattice: Lattice, counts: Statistics) -> None:
        self.matrices.accumulate(
            lattice.window, lattice.covariates, lattice.pairwise(self.n_edges), counts
        )
