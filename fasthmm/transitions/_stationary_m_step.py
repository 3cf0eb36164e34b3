"""The M-step of a chain that starts from its stationary distribution π. It maximises

Q(A) = Σ counts[i, j] log A[i, j] + Σ starts[i] log π(A)[i].
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._typing import Array
from fasthmm.transitions._descent import descend
from fasthmm.transitions._stationary import (
    SMALL,
    Envelope,
    Graph,
    closed_classes,
    eliminate,
    full_graph,
    new_entries,
    normalise,
    solve_poisson,
    sparse_graph,
    spread,
    substitute,
    without_zeros,
)

STARTS = "stationary starts"  # Among the statistics of transitions: the counts of first states.
LEAST_SHARE = 1e-300
_LEAST_TRANSITION = 1e-100  # No step goes below it, since a zero could split the chain.
_DEEPEST_CUT = 1e-8  # Of a transition in one step, so that the next can still bring it back.
_SMALLEST_STEP = 0.2
_TOLERANCE = 1e-13  # Of the gain that an M-step leaves, relative to the objective.
_MOST_ROUNDS = 10
_LIFT = 1e-6
_CALL_WORK = 3e6  # Entries of the envelope that one kernel call may visit.
_AT_MAXIMUM, _UNFINISHED, _REDUCIBLE = range(3)


class Task(NamedTuple):
    """A matrix in compressed rows, what the E-step found, and scratch memory."""

    envelope: Envelope
    offsets: Array
    targets: Array
    counts: Array
    starts: Array
    entries: Array
    reals: Array  # (3, K).
    integers: Array  # (K,).

    @classmethod
    def of(cls, graph: Graph, counts: Array, starts: Array) -> "Task":
        scratch = np.empty((3, len(starts))), np.empty(len(starts), np.int64)
        return cls(*graph, counts, starts, new_entries(graph.envelope), *scratch)


def stationary_m_step(transmat: Any, counts: Array, starts: Array) -> Any:
    """The matrix that maximises Q. `counts` is flat, with an entry for each that is stored."""
    dense = isinstance(transmat, np.ndarray)
    matrix: Any = recordable.copy(transmat) if dense else transmat.copy()
    entries = matrix.reshape(-1) if dense else matrix.data
    if dense and len(starts) <= SMALL and _maximize(_dense_task(counts, starts), entries):
        return matrix
    recordable.give_up()
    for task, edges in _tasks_by_class(matrix, counts, starts):
        _maximize(task, own := entries[edges])
        entries[edges] = own
    return matrix


def start_gradient(transmat: Any, starts: Array) -> Array:
    """The gradient of Q's second term in the stored entries, each at the cost of staying."""
    entries = transmat.ravel() if isinstance(transmat, np.ndarray) else transmat.data
    gradient = np.zeros(len(entries))
    if isinstance(transmat, np.ndarray) and len(starts) <= SMALL and entries.all():
        evaluate(_dense_task(np.zeros(len(entries)), starts), entries.copy(), gradient)
        return gradient / entries
    for task, edges in _tasks_by_class(transmat, np.zeros(len(entries)), starts):
        evaluate(task, entries[edges], slopes := np.zeros(len(edges)))
        gradient[edges] = slopes / entries[edges]
    return gradient


def _dense_task(counts: Array, starts: Array) -> Task:
    envelope, offsets, targets = full_graph(len(starts))
    envelope = envelope._replace(rank=np.empty(len(starts), np.int64))
    _put_busiest_last(counts, offsets, starts, envelope.rank)
    return Task.of(Graph(envelope, offsets, targets), counts, starts)


def _tasks_by_class(transmat: Any, counts: Array, starts: Array) -> Iterator[tuple[Task, Array]]:
    """A chain never leaves the closed class that it starts in, so each is a problem of its own.

    With each come the places of its transitions among the stored entries.
    """
    entries = transmat.ravel() if isinstance(transmat, np.ndarray) else transmat.data
    places = without_zeros(transmat)
    classes = closed_classes(places)
    places.data = np.flatnonzero(entries)
    sizes = np.bincount(classes + 1)
    members = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])[1:]
    for states in (states for states in members if len(states) > 1):
        part, rank = places[states][:, states], np.empty(len(states), np.int64)
        edges, part.data = part.data, entries[part.data]
        _put_busiest_last(counts[edges], part.indptr.astype(np.int64), starts[states], rank)
        yield Task.of(sparse_graph(part, int(rank.argmax())), counts[edges], starts[states]), edges


@kernel
def _put_busiest_last(counts: Array, offsets: Array, starts: Array, rank: Array) -> None:
    """Slopes are measured from the state that is removed last, and lose digits if it is rare."""
    busiest, most = 0, 0.0
    for i in range(len(rank)):
        visits = starts[i]
        for edge in range(offsets[i], offsets[i + 1]):
            visits += counts[edge]
        if visits > most:
            busiest, most = i, visits
    for i in range(len(rank)):
        rank[i] = i - busiest - 1 + (len(rank) if i <= busiest else 0)


def _maximize(task: Task, entries: Array) -> bool:
    """Improve `entries` in place. False if some state does not lead to the last."""
    n_steps = min(int(_CALL_WORK / (task.envelope.size + len(entries))) + 2, 200)
    for _ in range(_MOST_ROUNDS):  # Each scales the logits anew, for where the last one ended.
        outcome = climb(task, n_steps, entries, np.empty((3, len(entries))))
        if not (outcome == _UNFINISHED and _descend_on_logits(task, entries)):
            break
    return outcome != _REDUCIBLE


def _descend_on_logits(task: Task, entries: Array) -> bool:
    """For where starts outweigh transitions and simple steps crawl. Says whether it gained much."""
    recordable.give_up()
    firsts, widths, slopes = task.offsets[:-1], np.diff(task.offsets), np.empty_like(entries)
    before = evaluate(task, entries, slopes)
    size = task.counts.sum() + task.starts.sum()
    # Scaled so that the curvature is near one where counts rule, whatever the weights' unit.
    scale = 1 / np.sqrt((task.counts + np.abs(slopes)) / size + 1e-9)
    # A logit that is far down has no slope to come back by, so those that could rise are lifted.
    lifted = np.maximum(entries, _LIFT * (slopes > task.counts))
    origin = np.log(lifted, out=np.full_like(entries, -np.inf), where=entries > 0)
    floor = np.minimum(entries, _LEAST_TRANSITION)

    def shifted(shift: Array) -> Array:
        logits = origin + shift * scale
        odds = np.exp(logits - np.maximum.reduceat(logits, firsts).repeat(widths))
        return np.maximum(odds / np.add.reduceat(odds, firsts).repeat(widths), floor)

    def loss(shift: Array) -> tuple[float, Array]:
        trial = shifted(shift)
        value, slope = evaluate(task, trial, slopes), task.counts + slopes
        slope -= trial * np.add.reduceat(slope, firsts).repeat(widths)
        return (before - value) / size, -slope * scale / size

    if (shift := descend(loss, len(entries), 1e-8)) is None:
        return False
    entries[:] = shifted(shift)
    return evaluate(task, entries, slopes) - before > 1e-10 * size


@kernel
def evaluate(task: Task, transitions: Array, slopes: Array) -> float:
    """Q, or NaN unless all states lead to the last.

    `slopes` becomes that of Q's second term in the log of each transition, at the cost of staying.
    """
    envelope, offsets, targets, counts, starts, entries, reals, integers = task
    rank, n_states = envelope.rank, len(starts)
    exits, potential, shares = reals[0], reals[1], reals[2]
    spread(envelope, offsets, targets, transitions, entries)
    eliminate(envelope, 0, n_states, entries, exits, integers)
    for k in range(n_states - 1):
        if not exits[k] > 0:
            return math.nan
    substitute(envelope, entries, exits, potential, integers)
    normalise(rank, potential, integers, shares)
    value = n_starts = 0.0
    for i in range(n_states):
        n_starts += starts[i] if shares[i] > LEAST_SHARE else 0.0
        value += starts[i] * math.log(max(shares[i], LEAST_SHARE))
    for i in range(n_states):
        potential[rank[i]] = starts[i] / shares[i] - n_starts if shares[i] > LEAST_SHARE else 0.0
    solve_poisson(envelope, entries, exits, potential)
    for i in range(n_states):
        for edge in range(offsets[i], offsets[i + 1]):
            rise = potential[rank[targets[edge]]] - potential[rank[i]]
            slopes[edge] = shares[i] * transitions[edge] * rise
            if counts[edge] > 0 and transitions[edge] > 0:
                value += counts[edge] * math.log(transitions[edge])
    return value


@inline
def _propose(task: Task, transitions: Array, slopes: Array, step: float, trial: Array) -> float:
    """Scale each transition by the positive over the negative part of its slope. Return that."""
    offsets, counts, slope = task.offsets, task.counts, 0.0
    for i in range(len(offsets) - 1):
        edges = range(offsets[i], offsets[i + 1])
        raising = lowering = row_sum = 0.0
        for edge in edges:
            raising += counts[edge] + max(slopes[edge], 0.0)
            lowering += max(-slopes[edge], 0.0)
        for edge in edges:
            trial[edge] = transition = transitions[edge]
            above = counts[edge] + max(slopes[edge], 0.0) + transition * lowering
            below = transition * raising + max(-slopes[edge], 0.0)
            if transition > 0 and below > 0:
                ratio = min(max(above / below, _DEEPEST_CUT), 1e300)
                slope += (above - below) * math.log(ratio)
                trial[edge] = max(transition * ratio**step, min(transition, _LEAST_TRANSITION))
                if slopes[edge] > 1.001 * transition * abs(raising - lowering) > counts[edge]:
                    slope = math.inf  # The start alone would revive a transition too small to show.
            row_sum += trial[edge]
        for edge in edges:
            trial[edge] /= row_sum
    return slope


@kernel
def climb(task: Task, n_steps: int, transitions: Array, scratch: Array) -> int:
    """Raise Q by multiplicative updates of `transitions`, and say how far that got.

    Were there no starts, the first step would give the ordinary M-step. `scratch` is `(3, edges)`.
    """
    slopes, trial, trial_slopes = scratch[0], scratch[1], scratch[2]
    value, step = evaluate(task, transitions, slopes), 1.0
    if math.isnan(value):
        return _REDUCIBLE
    for _ in range(n_steps):
        if _propose(task, transitions, slopes, step, trial) <= _TOLERANCE * abs(value):
            return _AT_MAXIMUM
        trial_value = evaluate(task, trial, trial_slopes)
        if trial_value > value:
            value, step, slopes, trial_slopes = (
                trial_value,
                min(1.5 * step, 1.0),
                trial_slopes,
                slopes,
            )
            for edge in range(len(transitions)):
                transitions[edge] = trial[edge]
        elif step > _SMALLEST_STEP:
            step /= 2
        else:
            break
    return _UNFINISHED
