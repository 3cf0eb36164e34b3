"""Transitions whose start is the stationary distribution of their matrix."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._kernels import tied_start
from fasthmm._model.part import Parameter, derived
from fasthmm._typing import Array
from fasthmm.transitions import _stationary_distribution as long_run
from fasthmm.transitions._descent import descend
from fasthmm.transitions.constant import TRANSMAT, Transitions

_TOLERANCE = 1e-13  # Of the gain that is left, relative to the objective.
_MOST_ROUNDS = 10
_LIFT = 1e-6
_CALL_WORK = 3e6  # Entries of the envelope that one kernel call may visit.


@dataclass(eq=False)
class StationaryTransitions(Transitions):
    """`startprob` is no parameter and stays None. The start's prior applies to `start()`."""

    closed_form = False

    def parameters(self) -> tuple[Parameter, ...]:
        return (TRANSMAT,)

    def prepare(self, n_states: int, covariates: Array | None) -> Transitions:
        if self.max_jump is not None:
            raise ValueError(
                "stationary=True does not suit a left-to-right model, which would start in its "
                "last state and stay there"
            )
        return super().prepare(n_states, covariates)

    def filled(self, startprob: Array, transmat: Array | None) -> Self:
        return self.replace(transmat=transmat if self.transmat is None else self.transmat)

    @derived
    def start(self) -> Array:
        return long_run.stationary_distribution(self.transmat)

    def long_run_shares(self, unseen: Array | None, covariates: Array | None = None) -> Array:
        """Unseen moves count too, since the first rows have decided their ratios."""
        return long_run.stationary_distribution(self.transmat)

    def attributes(self) -> dict[str, Any]:
        return {"startprob": self.start(), "transmat": self.transmat}

    def m_step(self, starts: Array, sums: engine.Statistics, free: Set[str]) -> Self:
        if "transmat" not in free:
            return self
        matrix, (start_prior, prior) = self.transmat.copy(), self._priors
        n_states, dense = len(starts), isinstance(matrix, np.ndarray)
        moves = matrix.reshape(-1) if dense else matrix.data
        offsets = np.arange(0, moves.size + 1, n_states) if dense else matrix.indptr
        counts = _with_prior(sums["transitions"].ravel(), prior, offsets, moves > 0)
        starts = _with_prior(starts, start_prior, np.array([0, n_states]), True)
        if dense and n_states <= long_run.SMALL:
            graph = long_run.full_graph(n_states, _busiest(counts, offsets, starts))
            if _maximize(graph, moves, counts, starts):
                return self.replace(transmat=matrix)
        _maximize_by_class(long_run.without_zeros(matrix), moves, counts, starts)
        return self.replace(transmat=matrix)


def _with_prior(counts: Array, prior: Array, offsets: Array, possible: Any) -> Array:
    """The exponents of the posterior. As elsewhere, a row that the prior would empty ignores it."""
    if prior.size == 1 and prior[0] == 1:
        return counts * possible
    exponents = np.maximum(counts + (prior - 1), 0) * possible
    emptied = np.add.reduceat(exponents, offsets[:-1]) == 0
    return np.where(emptied.repeat(np.diff(offsets)), counts * possible, exponents)


def _busiest(counts: Array, offsets: Array, starts: Array) -> int:
    """The state to remove last: slopes are measured from it, and lose digits if it is rare."""
    return int((np.add.reduceat(counts, offsets[:-1]) + starts).argmax())


def _maximize_by_class(matrix: Any, moves: Array, counts: Array, starts: Array) -> None:
    """A chain never leaves the closed class that it starts in, so each is a problem of its own."""
    classes = long_run.closed_classes(matrix)
    places = matrix.copy()
    places.data = np.flatnonzero(moves)
    sizes = np.bincount(classes + 1)
    members = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])[1:]
    for states in (states for states in members if len(states) > 1):
        part = places[states][:, states]
        edges = part.data
        part.data, own_counts, own_starts = moves[edges], counts[edges], starts[states]
        graph = long_run.sparse_graph(part, _busiest(own_counts, part.indptr, own_starts))
        _maximize(graph, part.data, own_counts, own_starts)
        moves[edges] = part.data


def _maximize(graph: long_run.Graph, moves: Array, counts: Array, starts: Array) -> bool:
    """Improve `moves` in place. False if some state does not lead to the graph's last."""
    envelope, n_states = graph.envelope, len(starts)
    scratch = long_run.new_entries(envelope), np.empty((3, n_states)), np.empty(n_states, np.int64)
    task = tied_start.Task(*graph, counts, starts, *scratch)
    n_steps = min(int(_CALL_WORK / (envelope.size + len(moves))) + 2, 200)
    for _ in range(_MOST_ROUNDS):  # Each scales the logits anew, for where the last one ended.
        left = tied_start.climb(task, n_steps, _TOLERANCE, moves, np.empty((3, len(moves))))
        if not (left > 0 and _descend_on_logits(task, moves)):
            break
    return not math.isnan(left)


def _descend_on_logits(task: tied_start.Task, moves: Array) -> bool:
    """For where starts outweigh moves and simple steps crawl. Says whether it gained much."""
    firsts, widths, pulls = task.offsets[:-1], np.diff(task.offsets), np.empty_like(moves)
    before = tied_start.evaluate(task, moves, pulls)
    size = task.counts.sum() + task.starts.sum()
    # Scaled so that the curvature is near one where counts rule, whatever the weights' unit.
    scale = 1 / np.sqrt((task.counts + np.abs(pulls)) / size + 1e-9)
    # A logit that is far down has no slope to come back by, so those that could rise are lifted.
    lifted = np.maximum(moves, _LIFT * (pulls > task.counts))
    origin = np.log(lifted, out=np.full_like(moves, -np.inf), where=moves > 0)
    floor = np.minimum(moves, tied_start.LEAST_MOVE)

    def moved(shift: Array) -> Array:
        logits = origin + shift * scale
        odds = np.exp(logits - np.maximum.reduceat(logits, firsts).repeat(widths))
        return np.maximum(odds / np.add.reduceat(odds, firsts).repeat(widths), floor)

    def loss(shift: Array) -> tuple[float, Array]:
        trial = moved(shift)
        value, slope = tied_start.evaluate(task, trial, pulls), task.counts + pulls
        slope -= trial * np.add.reduceat(slope, firsts).repeat(widths)
        return (before - value) / size, -slope * scale / size

    if (shift := descend(loss, len(moves), 1e-8)) is None:
        return False
    moves[:] = moved(shift)
    return tied_start.evaluate(task, moves, pulls) - before > 1e-10 * size
