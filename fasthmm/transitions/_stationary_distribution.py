"""The long-run share of time in each state."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._kernels import elimination
from fasthmm._kernels.elimination import Envelope
from fasthmm._model import discrete
from fasthmm._typing import Array

SMALL = 32  # States up to which a matrix is not searched for structure.
_CALL_WORK = 5e7  # Multiplications in one kernel call.
_WIDE = 500  # Entries a state in a sparse chain's envelope, above which iteration is tried first.
_MOST_ITERATIONS = 3000


class Graph(NamedTuple):
    """The moves of a matrix as compressed rows, and an order in which to remove its states."""

    envelope: Envelope
    offsets: Array
    targets: Array


def stationary_distribution(
    transmat: Any, startprob: Array | None = None, unseen: Array | None = None
) -> Array:
    """π with π A = π, for a checked dense or CSR matrix.

    Where there are several, it is the one that the chain averages to from `startprob`, or from a
    uniform start. Parts of the chain that only the `unseen` entries join count as separate, since
    the sizes of those entries say no more than when a fit stopped.
    """
    if unseen is not None and unseen.any():
        seen = transmat.copy()
        (seen.data if checks.is_sparse(seen) else seen)[unseen] = 0
        if closed_classes(without_zeros(seen)).max() > 0:
            transmat = seen
    n_states = transmat.shape[0]
    if isinstance(transmat, np.ndarray) and n_states <= SMALL:
        graph = full_graph(n_states, n_states - 1)
        exits, *numbers = _eliminated(graph, transmat.ravel())
        if np.count_nonzero(exits) == n_states - 1:  # Every state leads to the last.
            return _normalised(graph.envelope.rank, *numbers)
    matrix = without_zeros(transmat)
    classes = closed_classes(matrix)
    sizes = np.bincount(classes + 1)
    recurrent = np.argsort(classes, kind="stable")[sizes[0] :]
    shares = np.zeros(n_states)
    shares[recurrent] = _shares_within(matrix[recurrent][:, recurrent], sizes[1:])
    if len(sizes) > 2:
        start = np.full(n_states, 1 / n_states) if startprob is None else startprob
        shares[recurrent] *= _absorption(matrix, classes, start)[classes[recurrent]]
    return shares


def without_zeros(transmat: Any) -> Any:
    """A CSR copy that stores only the possible moves."""
    from scipy.sparse import csr_array

    matrix = csr_array(transmat, copy=True)
    matrix.eliminate_zeros()
    return matrix


def closed_classes(matrix: Any) -> Array:
    """The number of each state's closed class, from 0 up, or -1 for a transient state."""
    from scipy.sparse.csgraph import connected_components

    n_parts, parts = connected_components(matrix, connection="strong")
    sources = np.repeat(parts, np.diff(matrix.indptr))
    closed = np.ones(n_parts, bool)
    closed[sources[sources != parts[matrix.indices]]] = False
    return np.where(closed, closed.cumsum() - 1, -1)[parts]


@lru_cache(maxsize=128)
def full_graph(n_states: int, last: int) -> Graph:
    """Every move of a dense matrix, with the state `last` removed last."""
    states = np.arange(n_states)
    envelope = _envelope((states - last - 1) % n_states, np.zeros(n_states, np.int64))
    return Graph(envelope, discrete.dense_offsets(n_states**2, n_states), np.tile(states, n_states))


def sparse_graph(matrix: Any, last: int | None = None) -> Graph:
    """The moves of a CSR matrix, in an order that keeps neighbours close."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    n_states, links = matrix.shape[0], (matrix + matrix.T).tocsr()
    degrees = np.diff(links.indptr)
    # A state that meets very many would make all of them neighbours, so it goes to the end.
    lateness = (degrees > 4 * degrees.mean() + 16).astype(int)
    if last is not None:
        lateness[last] = 2
    order = np.argsort(lateness, kind="stable")
    if len(early := np.flatnonzero(lateness == 0)):
        order[: len(early)] = early[reverse_cuthill_mckee(links[early][:, early], True)]
    rank, first = np.argsort(order), np.arange(n_states)
    sources, targets = matrix.tocoo().coords
    ends = np.sort([rank[sources], rank[targets]], axis=0)
    np.minimum.at(first, ends[1], ends[0])
    offsets, targets = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    return Graph(_envelope(rank, first), offsets, targets)


def new_entries(envelope: Envelope) -> Array:
    if 2 * envelope.size > checks.MOST_ENTRIES:
        what = f"solving for the stationary distribution of {len(envelope.rank):,} states"
        checks.require_room(2 * envelope.size, what, "The moves of transmat_ form no narrow band.")
    return np.empty((2, envelope.size))


def _envelope(rank: Array, first: Array) -> Envelope:
    states = np.arange(len(rank))
    ends = (states - first).cumsum()
    return Envelope(rank, first, ends - states, np.argsort(first, kind="stable"), int(ends[-1]))


def _eliminated(graph: Graph, probabilities: Array) -> tuple[Array, Array, Array]:
    """The exits, mantissas and exponents that the kernels describe."""
    envelope, n_states = graph.envelope, len(graph.offsets) - 1
    entries, exits, mantissas = new_entries(envelope), np.empty(n_states), np.empty(n_states)
    integers = np.empty(n_states, np.int64)
    elimination.spread(*graph, probabilities, entries)
    stride = int(_CALL_WORK / (4 * (envelope.size / n_states) ** 2 + 1)) + 1
    for begin in range(0, n_states, stride):
        end = min(begin + stride, n_states)
        elimination.eliminate(envelope, begin, end, entries, exits, integers)
    elimination.substitute(envelope, entries, exits, mantissas, integers)
    return exits, mantissas, integers


def _normalised(rank: Array, mantissas: Array, exponents: Array) -> Array:
    shares = np.empty(len(rank))
    elimination.normalise(rank, mantissas, exponents, shares)
    return shares


def _shares_within(matrix: Any, sizes: Array) -> Array:
    """For closed classes that follow each other: each state's share of its own class."""
    n_states, graph = matrix.shape[0], sparse_graph(matrix)
    firsts, rank = sizes.cumsum() - sizes, graph.envelope.rank
    shares = None
    if graph.envelope.size > max(_WIDE * n_states, 20 * matrix.nnz):
        shares = _iterated(matrix)
    if shares is None:
        _, mantissas, exponents = _eliminated(graph, matrix.data)
        tops = np.maximum.reduceat(exponents[rank], firsts).repeat(sizes)
        shares = np.ldexp(mantissas[rank], np.maximum(exponents[rank] - tops, -2000).astype("i"))
    return shares / np.add.reduceat(shares, firsts).repeat(sizes)


def _iterated(matrix: Any) -> Array | None:
    """Shares by repeated moves, if they settle to rounding error.

    Removing states would fill in a chain whose moves go everywhere, but those mix quickly.
    """
    from scipy.sparse import diags_array

    jumps = matrix - diags_array(matrix.diagonal())
    leaving = jumps.sum(axis=1)
    leaving[leaving == 0] = 1.0
    jumps.data /= leaving.repeat(np.diff(jumps.indptr))
    if jumps.data.min() < 1e-9:  # It could join two parts too weakly for any drift to show.
        return None
    absorbing, jumps = np.diff(jumps.indptr) == 0, jumps.T.tocsr()
    visits = np.ones(len(leaving))
    for _ in range(_MOST_ITERATIONS):
        moved = jumps @ visits + absorbing
        if (np.abs(moved - visits) <= 1e-14 * visits).all():
            return moved * (leaving.min() / leaving)
        visits = 0.75 * moved + 0.25 * visits  # Lingering damps a periodic chain.
    return None


def _absorption(matrix: Any, classes: Array, start: Array) -> Array:
    """The chance of ending in each closed class.

    It is the class's share of the visits in a chain that starts afresh whenever it reaches one.
    """
    from scipy.sparse import csr_array

    n_classes, transient = classes.max() + 1, classes < 0
    nodes = np.where(transient, n_classes + transient.cumsum() - 1, classes)
    origin, moves = nodes.max() + 1, matrix[transient].tocoo()
    edges = [
        (moves.data, moves.row + n_classes, nodes[moves.col]),
        (np.ones(n_classes), np.arange(n_classes), np.full(n_classes, origin)),
        (start, np.full(len(start), origin), nodes),
    ]
    values, sources, targets = map(np.concatenate, zip(*edges, strict=True))
    renewing = without_zeros(csr_array((values, (sources, targets)), (origin + 1, origin + 1)))
    graph = sparse_graph(renewing, origin)
    return _normalised(graph.envelope.rank[:n_classes], *_eliminated(graph, renewing.data)[1:])
