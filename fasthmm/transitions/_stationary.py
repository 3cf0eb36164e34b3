"""The stationary distribution of a matrix, and the M-step of a chain that starts from it."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._kernels import elimination, tied_start
from fasthmm._kernels.elimination import Envelope
from fasthmm._model import discrete
from fasthmm._typing import Array
from fasthmm.transitions._descent import descend

STARTS = "stationary starts"  # Among the statistics of transitions: the counts of first states.
SMALL = 32  # States up to which a matrix is not searched for structure.
_CALL_WORK = 5e7  # Multiplications in one kernel call.
_WIDE = 500  # Entries a state in a sparse chain's envelope, above which iteration is tried first.
_MOST_ITERATIONS = 3000
_TOLERANCE = 1e-13  # Of the gain that an M-step leaves, relative to the objective.
_MOST_ROUNDS = 10
_LIFT = 1e-6
_CLIMB_WORK = 3e6  # Entries of the envelope that one kernel call of the M-step may visit.


class Graph(NamedTuple):
    """The transitions of a matrix as compressed rows, and an order of elimination."""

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
    """A CSR copy that stores only the possible transitions."""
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
    """Every transition of a dense matrix, with the state `last` refollowing last."""
    states = np.arange(n_states)
    envelope = _envelope((states - last - 1) % n_states, np.zeros(n_states, np.int64))
    return Graph(envelope, discrete.dense_offsets(n_states**2, n_states), np.tile(states, n_states))


def sparse_graph(matrix: Any, last: int | None = None) -> Graph:
    """The transitions of a CSR matrix, in an order that keeps neighbours close."""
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
        checks.require_room(
            2 * envelope.size, what, "The transitions of transmat_ form no narrow band."
        )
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
    """Shares by power iteration, if they settle to rounding error.

    Removing states would fill in a chain whose transitions go everywhere, but those mix quickly.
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
        following = jumps @ visits + absorbing
        if (np.abs(following - visits) <= 1e-14 * visits).all():
            return following * (leaving.min() / leaving)
        visits = 0.75 * following + 0.25 * visits  # Lingering damps a periodic chain.
    return None


def _absorption(matrix: Any, classes: Array, start: Array) -> Array:
    """The chance of ending in each closed class.

    It is the class's share of the visits in a chain that starts afresh whenever it reaches one.
    """
    from scipy.sparse import csr_array

    n_classes, transient = classes.max() + 1, classes < 0
    nodes = np.where(transient, n_classes + transient.cumsum() - 1, classes)
    origin, exits = nodes.max() + 1, matrix[transient].tocoo()
    edges = [
        (exits.data, exits.row + n_classes, nodes[exits.col]),
        (np.ones(n_classes), np.arange(n_classes), np.full(n_classes, origin)),
        (start, np.full(len(start), origin), nodes),
    ]
    values, sources, targets = map(np.concatenate, zip(*edges, strict=True))
    renewing = without_zeros(csr_array((values, (sources, targets)), (origin + 1, origin + 1)))
    graph = sparse_graph(renewing, origin)
    return _normalised(graph.envelope.rank[:n_classes], *_eliminated(graph, renewing.data)[1:])


def stationary_m_step(transmat: Any, counts: Array, prior: Array, starts: Array) -> Any:
    """The matrix A that maximises Σ counts log A + Σ starts log π(A), under a Dirichlet prior."""
    matrix, n_states, dense = transmat.copy(), len(starts), isinstance(transmat, np.ndarray)
    entries = matrix.reshape(-1) if dense else matrix.data
    offsets = np.arange(0, entries.size + 1, n_states) if dense else matrix.indptr
    counts = with_prior(counts.ravel(), prior, offsets, entries > 0)
    if dense and n_states <= SMALL:
        graph = full_graph(n_states, _busiest(counts, offsets, starts))
        if _maximize(graph, entries, counts, starts):
            return matrix
    _maximize_by_class(without_zeros(matrix), entries, counts, starts)
    return matrix


def with_prior(counts: Array, prior: Array, offsets: Array, possible: Any) -> Array:
    """The exponents of the posterior. As elsewhere, a row that the prior would empty ignores it."""
    if prior.size == 1 and prior[0] == 1:
        return counts * possible
    exponents = np.maximum(counts + (prior - 1), 0) * possible
    emptied = np.add.reduceat(exponents, offsets[:-1]) == 0
    return np.where(emptied.repeat(np.diff(offsets)), counts * possible, exponents)


def _busiest(counts: Array, offsets: Array, starts: Array) -> int:
    """The state to remove last: slopes are measured from it, and lose digits if it is rare."""
    return int((np.add.reduceat(counts, offsets[:-1]) + starts).argmax())


def _maximize_by_class(matrix: Any, entries: Array, counts: Array, starts: Array) -> None:
    """A chain never leaves the closed class that it starts in, so each is a problem of its own."""
    classes = closed_classes(matrix)
    places = matrix.copy()
    places.data = np.flatnonzero(entries)
    sizes = np.bincount(classes + 1)
    members = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])[1:]
    for states in (states for states in members if len(states) > 1):
        part = places[states][:, states]
        edges = part.data
        part.data, own_counts, own_starts = entries[edges], counts[edges], starts[states]
        graph = sparse_graph(part, _busiest(own_counts, part.indptr, own_starts))
        _maximize(graph, part.data, own_counts, own_starts)
        entries[edges] = part.data


def _maximize(graph: Graph, entries: Array, counts: Array, starts: Array) -> bool:
    """Improve `entries` in place. False if some state does not lead to the graph's last."""
    envelope, n_states = graph.envelope, len(starts)
    scratch = new_entries(envelope), np.empty((3, n_states)), np.empty(n_states, np.int64)
    task = tied_start.Task(*graph, counts, starts, *scratch)
    n_steps = min(int(_CLIMB_WORK / (envelope.size + len(entries))) + 2, 200)
    for _ in range(_MOST_ROUNDS):  # Each scales the logits anew, for where the last one ended.
        left = tied_start.climb(task, n_steps, _TOLERANCE, entries, np.empty((3, len(entries))))
        if not (left > 0 and _descend_on_logits(task, entries)):
            break
    return not math.isnan(left)


def _descend_on_logits(task: tied_start.Task, entries: Array) -> bool:
    """For where starts outweigh transitions and simple steps crawl. Says whether it gained much."""
    firsts, widths, slopes = task.offsets[:-1], np.diff(task.offsets), np.empty_like(entries)
    before = tied_start.evaluate(task, entries, slopes)
    size = task.counts.sum() + task.starts.sum()
    # Scaled so that the curvature is near one where counts rule, whatever the weights' unit.
    scale = 1 / np.sqrt((task.counts + np.abs(slopes)) / size + 1e-9)
    # A logit that is far down has no slope to come back by, so those that could rise are lifted.
    lifted = np.maximum(entries, _LIFT * (slopes > task.counts))
    origin = np.log(lifted, out=np.full_like(entries, -np.inf), where=entries > 0)
    floor = np.minimum(entries, tied_start.LEAST_MOVE)

    def shifted(shift: Array) -> Array:
        logits = origin + shift * scale
        odds = np.exp(logits - np.maximum.reduceat(logits, firsts).repeat(widths))
        return np.maximum(odds / np.add.reduceat(odds, firsts).repeat(widths), floor)

    def loss(shift: Array) -> tuple[float, Array]:
        trial = shifted(shift)
        value, slope = tied_start.evaluate(task, trial, slopes), task.counts + slopes
        slope -= trial * np.add.reduceat(slope, firsts).repeat(widths)
        return (before - value) / size, -slope * scale / size

    if (shift := descend(loss, len(entries), 1e-8)) is None:
        return False
    entries[:] = shifted(shift)
    return tied_start.evaluate(task, entries, slopes) - before > 1e-10 * size
