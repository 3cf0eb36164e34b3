"""The stationary distribution, by removing states one by one (Grassmann, Taksar and Heyman).

A state's chance of leaving is the sum of its transitions to others, never one less that of staying.
With no subtraction, even the smallest long-run share keeps its digits.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._model import discrete
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import dot
from fasthmm._typing import Array

SMALL = 32  # States up to which a matrix is not searched for structure.
DOWN, UP = 0, 1
_NOTHING = -(2**40)  # The exponent of a share of zero.
_CALL_WORK = 5e7  # Multiplications in one kernel call.
_WIDE = 500  # Entries a state in a sparse chain's envelope, above which iteration is tried first.
_MOST_ITERATIONS = 3000


class Envelope(NamedTuple):
    """Where the transitions lie, with states numbered by when they are removed.

    For `first[j] <= k < j`, `entries[DOWN, base[j] + k]` is the transition from j to k, and
    `entries[UP, base[j] + k]` the transition from k to j. Removals create none outside of these.
    """

    rank: Array  # The new number of each state.
    first: Array
    base: Array
    joining: Array  # The new numbers, sorted by `first`.
    size: int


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
        graph = full_graph(n_states)
        exits, *numbers = _eliminated(graph, transmat.ravel())
        recordable.rely_on_zeros(exits)
        if np.count_nonzero(exits) == n_states - 1:  # Every state leads to the last.
            return _normalised(graph.envelope.rank, *numbers)
    recordable.give_up()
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
def full_graph(n_states: int) -> Graph:
    """Every transition of a dense matrix, whose states may be removed in any order."""
    states = np.arange(n_states)
    envelope = _envelope(states, np.zeros(n_states, np.int64))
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
    spread(*graph, probabilities, entries)
    stride = int(_CALL_WORK / (4 * (envelope.size / n_states) ** 2 + 1)) + 1
    for begin in range(0, n_states, stride):
        end = min(begin + stride, n_states)
        eliminate(envelope, begin, end, entries, exits, integers)
    substitute(envelope, entries, exits, mantissas, integers)
    return exits, mantissas, integers


def _normalised(rank: Array, mantissas: Array, exponents: Array) -> Array:
    shares = np.empty(len(rank))
    normalise(rank, mantissas, exponents, shares)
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


@kernel
def spread(
    envelope: Envelope, offsets: Array, targets: Array, probabilities: Array, entries: Array
) -> None:
    """Copy a matrix in compressed rows into `entries`."""
    rank, base = envelope.rank, envelope.base
    for slot in range(envelope.size):
        entries[DOWN, slot] = entries[UP, slot] = 0.0
    for source in range(len(rank)):
        for edge in range(offsets[source], offsets[source + 1]):
            i, j = rank[source], rank[targets[edge]]
            if i > j:
                entries[DOWN, base[i] + j] = probabilities[edge]
            elif i < j:
                entries[UP, base[j] + i] = probabilities[edge]


@kernel
def eliminate(
    envelope: Envelope, begin: int, end: int, entries: Array, exits: Array, front: Array
) -> None:
    """Remove the states `begin` to `end`. `front` is scratch, an integer a state.

    `exits[k]` becomes the chance that k reaches a later state before it returns, and its
    transitions up become the distribution of that state.
    """
    _, first, base, joining, _ = envelope
    down, up = entries[DOWN], entries[UP]
    n_front = n_joined = 0
    for k in range(begin, end):
        while n_joined < len(joining) and first[joining[n_joined]] <= k:
            front[n_front] = joining[n_joined]
            n_front, n_joined = n_front + 1, n_joined + 1
        leaving, n_kept = 0.0, 0
        for place in range(n_front):
            j = front[place]
            if j > k:
                front[n_kept] = j
                n_kept += 1
                low = max(first[j], first[k])
                down[base[j] + k] += dot(down, base[j] + low, up, base[k] + low, k - low)
                up[base[j] + k] += dot(down, base[k] + low, up, base[j] + low, k - low)
                leaving += up[base[j] + k]
        exits[k], n_front = leaving, n_kept
        if leaving > 0:
            for place in range(n_front):
                up[base[front[place]] + k] /= leaving


@kernel
def substitute(
    envelope: Envelope, entries: Array, exits: Array, mantissas: Array, exponents: Array
) -> None:
    """Each state's share, up to a factor for each closed class, as mantissa · 2^exponent."""
    _, first, base, _, _ = envelope
    for k in range(len(exits)):
        mantissas[k], exponents[k] = 0.0, _NOTHING
    for j in range(len(exits) - 1, -1, -1):
        if exits[j] == 0 and mantissas[j] == 0:
            mantissas[j], exponents[j] = 1.0, 0
        elif mantissas[j] > 0:
            divisor, drop = math.frexp(max(exits[j], 5e-324))
            mantissas[j], gain = math.frexp(mantissas[j] / divisor)
            exponents[j] += gain - drop
        for k in range(first[j], j):
            transition, power = math.frexp(entries[DOWN, base[j] + k])
            if transition > 0 and mantissas[j] > 0:
                top = max(exponents[k], exponents[j] + power)
                arriving = _shrunk(mantissas[j] * transition, exponents[j] + power - top)
                mantissas[k] = _shrunk(mantissas[k], exponents[k] - top) + arriving
                exponents[k] = top


@inline
def _shrunk(mantissa: float, exponent: int) -> float:
    return math.ldexp(mantissa, max(exponent, -2000))


@kernel
def normalise(rank: Array, mantissas: Array, exponents: Array, shares: Array) -> None:
    """Make `shares` the distribution over the states whose new numbers are `rank`."""
    top, whole = _NOTHING, 0.0
    for k in rank:
        top = max(top, exponents[k])
    for state, k in enumerate(rank):
        shares[state] = _shrunk(mantissas[k], exponents[k] - top)
        whole += shares[state]
    for state in range(len(rank)):
        shares[state] /= whole


@inline
def solve_poisson(envelope: Envelope, entries: Array, exits: Array, values: Array) -> None:
    """Turn r with π r = 0 into the h with (I - A) h = r that is 0 at the last state."""
    _, first, base, _, _ = envelope
    last = len(exits) - 1
    for j in range(last):
        for k in range(first[j], j):
            values[j] += entries[DOWN, base[j] + k] * values[k]
        values[j] /= exits[j]
    values[last] = 0.0
    for j in range(last, 0, -1):
        for k in range(first[j], j):
            values[k] += entries[UP, base[j] + k] * values[j]
