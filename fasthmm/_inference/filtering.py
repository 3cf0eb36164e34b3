"""The chunked filter: the forward pass in logs, taken in chunks so that memory stays bounded.

A chunk that continues a sequence repeats the last row of the chunk before. That row's densities
are replaced by the logs carried over, which no underflow can reach.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fasthmm import _engine as engine
from fasthmm._engine import Likelihoods, Problem, Window
from fasthmm._engine.algorithms import Filtering
from fasthmm._engine.job import PartialResult
from fasthmm._engine.lattice import Lattice
from fasthmm._engine.sweep import sweep
from fasthmm._kernels import forward
from fasthmm._kernels.likelihoods import NO_SHIFTS
from fasthmm._model.first_rows import Started
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

CHUNK_ENTRIES = 2**21  # Of a chunk's (rows, states) table.
CONTINUES, ENDS, CONDITIONED_ON = range(3)  # What a row is to its sequence.


class Chunk(NamedTuple):
    """The rows `begin:end`: whole sequences, or a piece of one."""

    begin: int
    end: int
    resumes: bool  # Whether its first row is also the last of the chunk before.
    pauses: bool  # Whether its last row is also the first of the chunk after.


class _Resumed(Likelihoods):
    """`likelihoods` from row `offset` on, with `carried` for that row's log-densities if given."""

    def __init__(
        self, likelihoods: Likelihoods, bounds: Array, offset: int, carried: Array | None
    ) -> None:
        self.likelihoods, self.bounds = likelihoods, bounds
        self.offset, self.carried = offset, carried
        self.width, self.cost = likelihoods.width, likelihoods.cost

    def read(self, window: Window) -> tuple[Window, Any]:
        shifted = object.__new__(Window)
        for name in Window.__slots__:
            setattr(shifted, name, getattr(window, name))
        shifted.bounds, shifted.cuts = self.bounds, window.cuts + self.offset
        return shifted, self.likelihoods.read(shifted)

    def _shows_carried(self, window: Window) -> bool:
        return self.carried is not None and window.cuts[0] <= window.begin

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        shifted, seen = observed
        return not self._shows_carried(window) and self.likelihoods.probability(shifted, seen, out)

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        shifted, seen = observed
        self.likelihoods.log_density(shifted, seen, out)
        if self._shows_carried(window):
            lanes = np.flatnonzero(window.cuts[:-1] <= window.begin)
            out[window.begin - window.cuts[lanes], :, lanes] = self.carried


class ChunkedFilter:
    """The forward pass of a model over its data, a chunk of rows at a time.

    `whole` is the problem of all rows. `carried` is always the log filter at a chunk's first row,
    or None if a sequence begins there. Rows that are only conditioned on count as sequences of
    their own. `model` is the expanded one, and so the tables have all substates.
    """

    def __init__(self, model: Model, observed: Observations) -> None:
        self.model = model = model.expanded()
        self.observed, self.whole = observed, observed.problem(model)
        self.n_substates = model.transitions.n_substates
        self.n_visible = model.n_states // self.n_substates

    def visible(self, paths: Array) -> Array:
        """Turn paths of substates into those of the states that users see, in place."""
        if self.n_substates > 1:
            paths //= self.n_substates
        return paths

    def require_possible(self, log_likelihood: Array) -> None:
        """Given the log-likelihoods of a chunk, refuse impossible data by sequence and step."""
        if log_likelihood.min() == -math.inf:
            self.observed.possible(self.whole, engine.score(self.whole))
            raise engine.ImpossibleSequence("the log-likelihood is below the range of float64")

    def chunks(self, row_entries: int = 0) -> list[Chunk]:
        """Cut the rows, each of which takes `row_entries` numbers, or else K."""
        bounds, n_rows = self.whole.bounds, self.observed.n_rows
        # At least √T rows, so that what is carried between chunks takes no more room than one.
        size = max(CHUNK_ENTRIES // (row_entries or self.model.n_states), math.isqrt(n_rows), 2)
        chunks, begin, resumes = [], 0, False
        while begin < n_rows:
            following, farthest = bounds.searchsorted([begin, begin + size], "right")
            pauses = bool(following == farthest)
            end = begin + size if pauses else bounds.item(following if resumes else farthest - 1)
            chunks.append(Chunk(begin, end, resumes, pauses))
            begin, resumes = end - pauses, pauses
        return chunks

    def bounds(self, chunk: Chunk) -> Array:
        return bounds_within(self.whole.bounds, chunk.begin, chunk.end)

    def roles(self, chunk: Chunk) -> Array:
        """`CONTINUES`, `ENDS` or `CONDITIONED_ON` for each of the chunk's rows."""
        roles = np.full(chunk.end - chunk.begin, CONTINUES, np.int8)
        ends = self.bounds(chunk)[1:] - 1
        roles[ends] = ENDS
        if len(weights := self.whole.weights):
            first = self.whole.bounds.searchsorted(chunk.begin, "right") - 1
            roles[ends[weights[first : first + len(ends)] == 0]] = CONDITIONED_ON
        return roles

    def problem(self, chunk: Chunk, carried: Array | None) -> Problem:
        """The chunk by itself, as the engine takes it."""
        start, chain, likelihoods, _, _, n_jobs = self.whole
        if carried is None and chunk.end - chunk.begin == self.observed.n_rows:
            return self.whole
        if (covariates := self.observed.transition_inputs) is not None:
            chain = self.model.transitions.chain(covariates[chunk.begin : chunk.end])
        likelihoods = _Resumed(likelihoods, self.whole.bounds, chunk.begin, carried)
        start = start if carried is None else np.ones_like(start)
        return Problem(start, chain, likelihoods, self.bounds(chunk), n_jobs=n_jobs)

    def log_densities(self, begin: int, end: int) -> Array:
        """log p(row | state) for the rows `begin:end`."""
        _, _, likelihoods, bounds, _, _ = self.whole
        if isinstance(likelihoods, Started):
            likelihoods = likelihoods.likelihoods
        return engine.log_densities(likelihoods, self.model.n_states, bounds, begin, end)

    def log_predictions(self, chunk: Chunk, carried: Array | None) -> Array:
        """log p(state | the earlier rows). A repeated first row is 0."""
        problem = self.problem(chunk, carried)
        table, log_likelihood = log_predictions(problem)
        self.require_possible(log_likelihood)
        self.add_starts(table[int(carried is not None) :], chunk.begin + (carried is not None))
        return table

    def add_starts(self, log_predictions: Array, begin: int) -> None:
        """Complete the engine's predictions from row `begin` on, if sequences differ in start."""
        if isinstance(started := self.whole.likelihoods, Started):
            rows, sequences = started.find(begin + np.arange(len(log_predictions)))
            log_predictions[rows] = started.log_starts[sequences]

    def log_filtered(self, chunk: Chunk, carried: Array | None) -> Array:
        """log p(state | the rows so far), up to a constant in each row."""
        table = self.log_predictions(chunk, carried)
        add_densities(self.log_densities(chunk.begin, chunk.end), table)
        if carried is not None:
            table[0] = carried
        return table

    def log_filtered_at(self, row: int, log_predicted: Array) -> Array:
        """log p(state | the rows so far) at one row, from its `log_predictions`."""
        logs = log_predicted[None].copy()
        add_densities(self.log_densities(row, row + 1), logs)
        logs -= logs.max()
        return logs[0] - math.log(np.exp(logs).sum())

    def backward(
        self, tabulate: Callable[[Chunk, Array | None], Array]
    ) -> Iterator[tuple[Chunk, Array]]:
        """Each chunk with its table of logs, last first. A table's last row is carried on."""
        chunks = self.chunks()
        for chunk, carried in zip(chunks[::-1], self.carries(chunks, tabulate)[::-1], strict=True):
            yield chunk, tabulate(chunk, carried)

    @staticmethod
    def carries(
        chunks: list[Chunk], tabulate: Callable[[Chunk, Array | None], Array]
    ) -> list[Array | None]:
        """What enters each chunk."""
        carries: list[Array | None] = [None]
        for chunk in chunks[:-1]:
            last = tabulate(chunk, carries[-1])[-1] if chunk.pauses else None
            carries.append(None if last is None else last - last.max())
        return carries


def by_state(probabilities: Array, n_substates: int) -> Array:
    """With the substates on the last axis added up."""
    if n_substates == 1:
        return probabilities
    return np.einsum("...s->...", probabilities.reshape(*probabilities.shape[:-1], -1, n_substates))


def bounds_within(bounds: Array, begin: int, end: int) -> Array:
    """The bounds of the rows `begin:end` by themselves."""
    first, last = bounds.searchsorted([begin + 1, end])
    return np.concatenate(([begin], bounds[first:last], [end])) - begin


def log_predictions(problem: Problem) -> tuple[Array, Array]:
    """log p(state | the earlier rows) for every row, and each sequence's log-likelihood."""
    n_rows = problem.bounds.item(-1)
    table = np.empty((n_rows, len(problem.start)))
    log_likelihood = engine.filter_states(problem, None, (table, np.empty((n_rows, 1))))
    with np.errstate(divide="ignore"):
        table[problem.bounds[:-1]] = np.log(problem.start)
    return table, log_likelihood


@kernel
def add_densities(log_densities: Array, table: Array) -> None:
    """Add each row less its largest relevant entry, so that an outlier rounds nothing away."""
    for t in range(len(table)):
        largest = -math.inf
        for k in range(table.shape[1]):
            if table[t, k] > -math.inf:
                largest = max(largest, log_densities[t, k])
        for k in range(table.shape[1]):
            if table[t, k] > -math.inf:
                table[t, k] += log_densities[t, k] - largest


def filter_to_end(problem: Problem, filtered: Array | None = None) -> tuple[Array, Array]:
    """Each sequence's log-likelihood, and log p(last state | the rows before it)."""
    job = _FilterToEnd(problem, filtered)
    log_likelihood = sweep(job)
    if problem.bounds[-1] - problem.bounds[-2] > 1:
        return log_likelihood, job.log_predicted
    with np.errstate(divide="ignore"):
        return log_likelihood, np.log(problem.start)


class _FilterToEnd(Filtering):
    """Also keeps the last row in logs, from which a stream or a forecast goes on."""

    log_predicted: Array

    def __init__(self, problem: Problem, filtered: Array | None) -> None:
        super().__init__(problem, filtered, None)
        self.last = problem.bounds.item(-1) - 1

    def _owns_last(self, window: Window) -> bool:
        return window.cuts.item(0) <= self.last < window.cuts.item(-1)

    def make_room(self, lattice: Lattice) -> None:
        if self._owns_last(lattice.window):
            lattice.predicted = lattice.window.buffer(lattice.alpha.shape[1])

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        super().collect(lattice, block, partial)
        window = lattice.window
        if self._owns_last(window):
            lane = window.cuts.searchsorted(self.last, "right") - 1
            step = window.begin + self.last - window.cuts[lane]
            inputs = (lattice.predicted[step:], lattice.scales[step:], NO_SHIFTS)
            values = window.buffer(lattice.n_states)[:1]
            forward.log_predictions(
                lattice.semiring, *inputs, lattice.restarts[step:], values, window.buffer(1)
            )
            self.log_predicted = values[0, :, lane].copy()
