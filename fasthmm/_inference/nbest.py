"""The n likeliest paths: Viterbi forward, then a beam of n path suffixes backward.

Viterbi's table tells exactly how good the best completion of any suffix is. So the suffixes of
the n best paths are the n best suffixes at every row, and the beam never loses one.
"""

import math

import numpy as np

from fasthmm._data.checks import require_result_fits
from fasthmm._engine import Problem, score
from fasthmm._engine.job import Job, PartialResult
from fasthmm._engine.lattice import Lattice
from fasthmm._engine.sweep import sweep
from fasthmm._inference import semi_markov
from fasthmm._inference.edges import TransitionEdges
from fasthmm._inference.filtering import CONDITIONED_ON, CONTINUES, Chunk, ChunkedFilter
from fasthmm._kernels.semirings import MAX_PLUS
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import load_integer
from fasthmm._typing import Array


class _Viterbi(Job):
    """Keeps the log-probability of the best path to each row and state, up to a row's constant."""

    semirings, needs_lanes = (MAX_PLUS,), True

    def __init__(self, problem: Problem) -> None:
        self.problem, self.table = problem, np.empty((problem.bounds[-1], len(problem.start)))

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        lattice.window.scatter(lattice.alpha[1:], self.table)


def best_paths(chunked: ChunkedFilter, n: int) -> tuple[Array, Array]:
    """log p(x, path) and the `(n, T)` paths, best first; fewer if fewer are possible."""
    if chunked.model.transitions.has_durations:
        return _best_paths_of_stays(chunked, n)
    n_rows, n_states = chunked.observed.n_rows, chunked.model.n_states
    asked, n = n, min(n, chunked.n_visible ** min(n_rows, 64))
    # The beam's own arrays are about as large as eight more rows.
    require_result_fits(n, n_rows + 8, f"the n={asked:,} best paths of {n_rows:,} rows")
    best_of_chunks = {}
    if chunked.n_substates > 1:
        chunked.whole = chunked.whole.with_single_start()

    def tabulate(chunk: Chunk, carried: Array | None) -> Array:
        job = _Viterbi(chunked.problem(chunk, carried))
        log_probs, roles = sweep(job), chunked.roles(chunk)
        chunked.require_possible(log_probs)
        best_of_chunks[chunk] = log_probs[roles[roles != CONTINUES] != CONDITIONED_ON].sum()
        return job.table

    transitions = TransitionEdges(chunked.model, chunked.observed.transition_inputs, in_logs=True)
    paths, parents = np.empty((n, n_rows), np.int64), np.empty((n_rows, n), np.int32)
    losses, states = np.full((2, n), math.inf), np.zeros((2, n), np.int64)
    losses[0, 0] = 0.0
    beam = (losses, states, np.arange(n)[::-1].copy())
    scratch = (np.empty((2, n_states + 1), np.int64), np.empty((2, n_states + 1)))
    work = n * (1 + transitions.n_edges // n_states // 4)
    for chunk, table in chunked.backward(tabulate):
        roles = chunked.roles(chunk)
        for begin, end in transitions.stretches(
            chunk.begin, chunk.end - chunk.pauses, work, backward=True
        ):
            rows, edges = (
                slice(begin - chunk.begin, end - chunk.begin),
                transitions.into(begin + 1, end + 1),
            )
            _extend_back(*edges, table[rows], roles[rows], *beam, *scratch, begin, paths, parents)

    slots = np.argsort(losses[0], kind="stable")[: np.count_nonzero(losses[0] < math.inf)]
    log_probs = math.fsum(best_of_chunks.values()) - losses[0, slots]
    for begin, end in transitions.stretches(0, n_rows, n):
        _backtrack(parents, begin, end, slots, states[0], paths)
    return log_probs, chunked.visible(paths if len(slots) == n else paths[: len(slots)].copy())


def _best_paths_of_stays(chunked: ChunkedFilter, n: int) -> tuple[Array, Array]:
    """Allow for longer stays until none that is left out could be on one of the paths."""
    chunked.observed.possible(chunked.whole, score(chunked.whole))
    margin = 16.0
    while True:
        aged, has_all = semi_markov.for_best_paths(chunked, margin)
        log_probs, paths = best_paths(aged, n)
        gap = log_probs[0] - log_probs[-1] if len(paths) == n else math.inf
        if has_all or gap <= margin:
            return log_probs, paths
        margin = gap


@inline
def _sift_down(heap: Array, losses: Array) -> None:
    """Restore a heap of slots with the largest loss on top, after the top's loss fell."""
    slot, position = heap[0], 0
    while 2 * position + 1 < len(heap):
        child = 2 * position + 1
        if child + 1 < len(heap) and losses[0, heap[child + 1]] > losses[0, heap[child]]:
            child += 1
        if losses[0, heap[child]] <= losses[0, slot]:
            break
        heap[position] = heap[child]
        position = child
    heap[position] = slot


@kernel
def _extend_back(
    offsets: Array,
    sources: Array,
    log_weights: Array,
    table: Array,
    roles: Array,
    losses: Array,
    states: Array,
    heap: Array,
    choices: Array,
    scores: Array,
    first_row: int,
    paths: Array,
    parents: Array,
) -> None:
    """Extend each suffix by its best earlier state, and let other states displace worse suffixes.

    A slot's loss is how far it lies behind the best path, and infinite while it is empty. Row 1
    of `losses` and `states` is the beam before the step. For each later state, `choices` holds
    the row last looked at and the best earlier state, and `scores` the two best scores. The end
    of a sequence acts as an extra state, which every state leads to.
    """
    n_states = table.shape[1]
    for each in range(n_states + 1):
        choices[0, each] = -1
    for t in range(len(table) - 1, -1, -1):
        step, ends, row = min(t, len(log_weights) - 1), roles[t] != CONTINUES, first_row + t
        for slot in range(len(heap)):
            losses[1, slot] = losses[0, slot]
            if losses[0, slot] == math.inf:
                continue
            later = states[1, slot] = n_states if ends else states[0, slot]
            if choices[0, later] != t:
                best = second = -math.inf
                choice, first = 0, load_integer(offsets, later)
                for edge in range(first, first + n_states if ends else offsets[later + 1]):
                    state = edge - first if ends else load_integer(sources, edge)
                    score = table[t, state] + (0.0 if ends else log_weights[step, edge])
                    second = max(second, min(score, best))
                    choice = state if score > best else choice
                    best = max(best, score)
                choices[0, later], choices[1, later] = t, choice
                scores[0, later], scores[1, later] = best, second
            paths[slot, row] = states[0, slot] = choices[1, later]
            parents[row, slot] = slot
        for parent in range(0 if roles[t] == CONDITIONED_ON else len(heap)):
            later, loss = states[1, parent], losses[1, parent]
            if not loss + (scores[0, later] - scores[1, later]) < losses[0, heap[0]]:
                continue
            first = load_integer(offsets, later)
            for edge in range(first, first + n_states if ends else offsets[later + 1]):
                state = edge - first if ends else load_integer(sources, edge)
                score = table[t, state] + (0.0 if ends else log_weights[step, edge])
                slot, behind = heap[0], loss + (scores[0, later] - score)
                if behind < losses[0, slot] and state != choices[1, later]:
                    paths[slot, row] = states[0, slot] = state
                    parents[row, slot], losses[0, slot] = parent, behind
                    _sift_down(heap, losses)


@kernel
def _backtrack(
    parents: Array, begin: int, end: int, slots: Array, column: Array, paths: Array
) -> None:
    """Turn the states of each slot into those of each path, by following `slots` forward."""
    for t in range(begin, end):
        for rank in range(len(slots)):
            column[rank] = paths[slots[rank], t]
            slots[rank] = parents[t, slots[rank]]
        for rank in range(len(slots)):
            paths[rank, t] = column[rank]
