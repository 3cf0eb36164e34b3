"""The chunked filter: the forward pass in logs, taken in parts so that memory stays bounded.

A part that continues a sequence repeats the last row of the part before. That row's densities
are replaced by the logs carried over, which no underflow can reach.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fasthmm import _engine as engine
from fasthmm._engine import Likelihoods, Problem, Window
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

PART_ENTRIES = 2**21  # Of a part's (rows, states) table.
CONTINUES, ENDS, CONDITIONED_ON = range(3)  # What a row is to its sequence.


class Part(NamedTuple):
    """The rows `begin:end`: whole sequences, or a piece of one."""

    begin: int
    end: int
    resumes: bool  # Whether its first row is also the last of the part before.
    pauses: bool  # Whether its last row is also the first of the part after.


class _Resumed(Likelihoods):
    """`likelihoods` from row `offset` on, with `carried` for that row's log-densities if given."""

    def __init__(
        self, likelihoods: Likelihoods, bounds: Array, offset: int, carried: Array | None
    ) -> None:
        self.likelihoods, self.bounds, self.offset, self.carried = (
            likelihoods,
            bounds,
            offset,
            carried,
        )
        self.width, self.cost = likelihoods.width, likelihoods.cost

    def read(self, window: Window) -> tuple[Window, Any]:
        moved = object.__new__(Window)
        for name in Window.__slots__:
            setattr(moved, name, getattr(window, name))
        moved.bounds, moved.cuts = self.bounds, window.cuts + self.offset
        return moved, self.likelihoods.read(moved)

    def _shows_carried(self, window: Window) -> bool:
        return self.carried is not None and window.cuts[0] <= window.begin

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        moved, seen = observed
        return not self._shows_carried(window) and self.likelihoods.probability(moved, seen, out)

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        moved, seen = observed
        self.likelihoods.log_density(moved, seen, out)
        if self._shows_carried(window):
            lanes = np.flatnonzero(window.cuts[:-1] <= window.begin)
            out[window.begin - window.cuts[lanes], :, lanes] = self.carried


class Course:
    """The chunked filter of a model and its data.

    Rows that are only conditioned on count as sequences of their own.
    """

    def __init__(self, model: Model, observed: Observations) -> None:
        self.model, self.observed, self.whole = model, observed, observed.problem(model)

    def require_possible(self, log_likelihood: Array) -> None:
        """Given the log-likelihoods of a part, refuse impossible data by sequence and step."""
        if log_likelihood.min() == -math.inf:
            self.observed.possible(self.whole, engine.score(self.whole))
            raise engine.ImpossibleSequence("the log-likelihood is below the range of float64")

    def parts(self, row_entries: int = 0) -> list[Part]:
        bounds, n_rows = self.whole.bounds, self.observed.n_rows
        # At least √T rows, so that what is carried between parts takes no more room than one.
        size = max(PART_ENTRIES // (row_entries or self.model.n_states), math.isqrt(n_rows), 2)
        parts, begin, resumes = [], 0, False
        while begin < n_rows:
            following, farthest = bounds.searchsorted([begin, begin + size], "right")
            pauses = bool(following == farthest)
            end = begin + size if pauses else bounds.item(following if resumes else farthest - 1)
            parts.append(Part(begin, end, resumes, pauses))
            begin, resumes = end - pauses, pauses
        return parts

    def bounds(self, part: Part) -> Array:
        return bounds_within(self.whole.bounds, part.begin, part.end)

    def roles(self, part: Part) -> Array:
        """`CONTINUES`, `ENDS` or `CONDITIONED_ON` for each of the part's rows."""
        roles, ends = np.full(part.end - part.begin, CONTINUES, np.int8), self.bounds(part)[1:] - 1
        roles[ends] = ENDS
        if len(weights := self.whole.weights):
            first = self.whole.bounds.searchsorted(part.begin, "right") - 1
            roles[ends[weights[first : first + len(ends)] == 0]] = CONDITIONED_ON
        return roles

    def problem(self, part: Part, carried: Array | None) -> Problem:
        start, chain, likelihoods, _, _, n_jobs = self.whole
        if carried is None and part.end - part.begin == self.observed.n_rows:
            return self.whole
        if (covariates := self.observed.covariates) is not None:
            chain = self.model.transitions.chain(covariates[part.begin : part.end])
        likelihoods = _Resumed(likelihoods, self.whole.bounds, part.begin, carried)
        start = start if carried is None else np.ones_like(start)
        return Problem(start, chain, likelihoods, self.bounds(part), n_jobs=n_jobs)

    def log_densities(self, begin: int, end: int) -> Array:
        """log p(row | state) for the rows `begin:end`."""
        _, _, likelihoods, bounds, _, _ = self.whole
        return engine.log_densities(likelihoods, self.model.n_states, bounds, begin, end)

    def log_predictions(self, part: Part, carried: Array | None) -> Array:
        """log p(state | the earlier rows). A repeated first row is 0."""
        problem = self.problem(part, carried)
        table, log_likelihood = log_predictions(problem)
        self.require_possible(log_likelihood)
        return table

    def log_filtered(self, part: Part, carried: Array | None) -> Array:
        """log p(state | the rows so far), up to a constant in each row."""
        table = self.log_predictions(part, carried)
        add_densities(self.log_densities(part.begin, part.end), table)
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
        self, tabulate: Callable[[Part, Array | None], Array]
    ) -> Iterator[tuple[Part, Array]]:
        """Each part with its table of logs, last first. A table's last row is carried on."""
        parts = self.parts()
        for part, carried in zip(parts[::-1], self.carries(parts, tabulate)[::-1], strict=True):
            yield part, tabulate(part, carried)

    @staticmethod
    def carries(
        parts: list[Part], tabulate: Callable[[Part, Array | None], Array]
    ) -> list[Array | None]:
        """What enters each part."""
        carries: list[Array | None] = [None]
        for part in parts[:-1]:
            last = tabulate(part, carries[-1])[-1] if part.pauses else None
            carries.append(None if last is None else last - last.max())
        return carries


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
