"""The engine's algorithms for a chain that must follow each sequence's transcript."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import numpy as np

from fasthmm._engine.problem import Chain, Problem, Statistics, add_statistics
from fasthmm._engine.tables import log_densities, weighted_statistics
from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._engine.workspace import aligned_empty
from fasthmm._kernels import transcripts as kernels
from fasthmm._kernels.semirings import MAX_PLUS, WIDE, Semiring, n_parts
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

# Of one sequence, in rows times transcript entries. Posteriors keep 16 bytes for each, and a path
# keeps one bit.
_MOST_SMOOTHED, _MOST_CELLS = 2**27, 2**33
_GROUP_CELLS, _CELLS_FOR_A_DENSITY, _MOST_TASKS = 2**22, 16, 64
# A log-likelihood beyond this has lost the digits that tell paths apart. Each shift regains 16.
_HUGE_TOTAL, _MOST_SHIFTS = 2.0**30, 20


class TranscribedChain(Chain):
    """A dense or CSR matrix, along `states[entries[s]:entries[s + 1]]` in sequence s.

    Its statistic "transitions" is that of a `ConstantChain`.
    """

    def __init__(self, transmat: Any, states: Array, entries: Array) -> None:
        self.n_states = n_states = transmat.shape[0]
        self.transmat, self.states, self.entries = transmat, states, entries
        # For staying and entering: where each entry's probability is among the stored ones.
        self.places = np.array([states, np.roll(states, 1)]) * n_states + states
        if isinstance(transmat, np.ndarray):
            self.stored, is_stored = transmat.ravel(), True
        else:
            keys = np.arange(n_states).repeat(np.diff(transmat.indptr)) * n_states
            keys, wanted = keys + transmat.indices, self.places
            self.places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            self.stored, is_stored = transmat.data, keys[self.places] == wanted
        self.n_edges, self.probabilities = len(self.stored), self.stored[self.places] * is_stored


def _groups(problem: Problem, chain: TranscribedChain, most_cells: int) -> list[tuple[int, int]]:
    """Ranges of sequences, each worth one call of the kernel."""
    lengths, sizes = np.diff(problem.bounds), np.diff(chain.entries)
    if (cells := lengths * sizes).max() > most_cells:
        raise ValueError(
            f"a sequence has {lengths[cells.argmax()]:,} rows and a transcript of "
            f"{sizes[cells.argmax()]:,} states, and this call takes a product of up to "
            f"{most_cells:,}. Cut the sequence and its transcript into parts"
        )
    costs = cells + lengths * (_CELLS_FOR_A_DENSITY * chain.n_states)
    firsts = np.unique((costs.cumsum() - costs) // _GROUP_CELLS, return_index=True)[1]
    return list(pairwise([*firsts.tolist(), len(lengths)]))


class _Group:
    """The kernel's arguments for the sequences `first:end`."""

    def __init__(self, problem: Problem, probabilities: Array, first: int, end: int) -> None:
        chain, bounds = cast(TranscribedChain, problem.chain), problem.bounds[first : end + 1]
        entries = chain.entries[first : end + 1]
        self.rows, self.entries = slice(bounds[0], bounds[-1]), slice(entries[0], entries[-1])
        self.table = log_densities(
            problem.likelihoods, chain.n_states, problem.bounds, bounds[0], bounds[-1]
        )
        self.bounds, self.lengths = bounds - bounds[0], np.diff(bounds)
        own = chain.states[self.entries], probabilities[:, self.entries].copy()
        self.transcripts = *own, entries - entries[0]
        self.width = (int(np.diff(entries).max()) // LANES + 2) * LANES

    def _forward(self, semiring: Semiring, *results: Array | None) -> Array:
        work = aligned_empty(3 * n_parts(semiring) * self.width).reshape(-1, self.width)
        padded, totals = np.empty(self.width, np.int64), np.empty(len(self.lengths))
        inputs = self.table, self.bounds, *self.transcripts
        kernels.forward(semiring, *inputs, padded, work, totals, *results)
        return totals

    def score(self) -> Array:
        return self._forward(WIDE, None, None, None, None, None)

    def decode(self) -> Array:
        self.path = np.zeros(len(self.table), np.int64)
        advanced = np.empty((self.lengths.max(), self.width // LANES), np.uint16)
        return self._forward(MAX_PLUS, advanced, self.path, None, None, None)

    def smooth(self) -> Array:
        alpha = np.empty((2 * self.lengths.max(), self.width))
        self.gamma = np.zeros(self.table.shape)
        stays = np.zeros(self.entries.stop - self.entries.start + self.width)
        self.stays = stays[: -self.width]
        return self._forward(WIDE, None, None, alpha, self.gamma, stays)

    def run(self, recursion: Callable[["_Group"], Array]) -> Array:
        """The log-likelihoods. If an outlier makes one huge, rows are rescaled by the best path."""
        totals, shifts = recursion(self), np.zeros(len(self.lengths))
        for _ in range(_MOST_SHIFTS):
            if not (is_huge := np.isfinite(totals) & (abs(totals) > _HUGE_TOTAL)).any():
                break
            self.decode()
            on_path = self.table[np.arange(len(self.table)), self.path]
            on_path[~(is_huge.repeat(self.lengths) & np.isfinite(on_path))] = 0.0
            self.table -= on_path[:, None]
            shifts += np.add.reduceat(on_path, self.bounds[:-1])
            totals = recursion(self)
        return totals + shifts


class _Pass:
    """The recursions on all sequences, which fill `posteriors`, `path` and `stays` if asked."""

    def __init__(
        self,
        problem: Problem,
        recursion: Callable[[_Group], Array],
        *,
        counts: bool = False,
        posteriors: Array | None = None,
        path: Array | None = None,
    ) -> None:
        chain = cast(TranscribedChain, problem.chain)
        self.problem, self.chain, self.recursion = problem, chain, recursion
        self.counts, self.posteriors, self.path = counts, posteriors, path
        self.probabilities, firsts = chain.probabilities.copy(), chain.entries[:-1]
        self.probabilities[kernels.ENTER, firsts] = problem.start[chain.states[firsts]]
        self.log_likelihood, self.stays = np.empty(len(firsts)), np.empty(len(chain.states))
        groups = _groups(
            problem, chain, _MOST_SMOOTHED if recursion is _Group.smooth else _MOST_CELLS
        )
        n_tasks = min(len(groups), _MOST_TASKS)

        def task(index: int, poll: Poll) -> Statistics:
            total: Statistics = {}
            for first, end in groups[index::n_tasks]:
                poll()
                sums = self._run(first, end)
                total = add_statistics(total, sums) if total else sums
            return total

        self.emission, *others = run_tasks(task, n_tasks, problem.n_jobs)
        for sums in others:
            add_statistics(self.emission, sums)

    def _run(self, first: int, end: int) -> Statistics:
        _, chain, likelihoods, bounds, weights, _ = self.problem
        group = _Group(self.problem, self.probabilities, first, end)
        self.log_likelihood[first:end] = group.run(self.recursion)
        if self.posteriors is not None:
            self.posteriors[group.rows] = group.gamma
        if self.path is not None:
            is_viterbi = self.recursion is _Group.decode
            self.path[group.rows] = group.path if is_viterbi else group.gamma.argmax(axis=1)
        if not self.counts:
            return {}
        self.stays[group.entries], extra = group.stays, np.zeros(chain.n_states)
        by_row = weights[first:end].repeat(group.lengths) if len(weights) else weights
        return weighted_statistics(likelihoods, bounds, group.gamma, extra, by_row, group.rows)


def score(problem: Problem) -> Array:
    return _Pass(problem, _Group.score).log_likelihood


def decode(problem: Problem, path: Array) -> Array:
    return _Pass(problem, _Group.decode, path=path).log_likelihood


def smooth(problem: Problem, posteriors: Array | None, path: Array | None) -> Array:
    return _Pass(problem, _Group.smooth, posteriors=posteriors, path=path).log_likelihood


def expect(
    problem: Problem, posteriors: Array | None
) -> tuple[Array, Array, Statistics, Statistics]:
    """The fields of `Expectations`. Every path enters each position exactly once."""
    done = _Pass(problem, _Group.smooth, counts=True, posteriors=posteriors)
    chain, firsts = done.chain, done.chain.entries[:-1]
    weights = problem.weights if len(problem.weights) else np.ones(len(firsts))
    counts = np.array([done.stays, np.ones(len(done.stays))]) * weights.repeat(
        np.diff(chain.entries)
    )
    counts[kernels.ENTER, firsts] = 0.0
    transitions = np.bincount(chain.places.ravel(), counts.ravel(), chain.n_edges)
    if isinstance(chain.transmat, np.ndarray):
        transitions = transitions.reshape(chain.transmat.shape)
    starts = np.bincount(chain.states[firsts], weights, chain.n_states)
    return done.log_likelihood, starts, {"transitions": transitions}, done.emission


def why_impossible(problem: Problem, index: int) -> str:
    """For a sequence of probability zero."""
    chain = cast(TranscribedChain, problem.chain)
    own = slice(*chain.entries[index : index + 2])
    states, (staying, entering) = chain.states[own], chain.probabilities[:, own]
    if not problem.start[states[0]]:
        return f"it begins in state {states[0]}, whose start probability is zero"
    if not entering[1:].all():
        at = entering[1:].argmin()
        return f"it goes from state {states[at]} to {states[at + 1]}, which has probability zero"
    if not staying.any() and len(states) < problem.bounds[index + 1] - problem.bounds[index]:
        return "none of its states can last more than one row"
    return "no path along it emits the observations"
