"""Checked data with all that comes with it, ready for any model of its family."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import Dataset, Schema
from fasthmm._data.covariates import Covariates, transition_inputs
from fasthmm._data.dataset import row_slices
from fasthmm._data.symbols import preview
from fasthmm._engine.problem import UNWEIGHTED
from fasthmm._kernels.forward import weighted_sum
from fasthmm._model.emission import Emission
from fasthmm._model.first_rows import FIRST_STATES, Started
from fasthmm._model.labels import Labelled, as_path
from fasthmm._model.model import Model, Sums
from fasthmm._simd import recordable
from fasthmm._typing import Array

_PIECE_ROWS = 2048  # Of the pieces that a sample takes from long sequences.
_CHUNK_ROWS, _CHUNK_VALUES = 2**18, 2**22

Result = TypeVar("Result")


def is_bag(X: Any) -> bool:
    return "dask.bag" in sys.modules and isinstance(X, sys.modules["dask.bag"].Bag)


def refuse_bag(X: Any) -> None:
    if is_bag(X):
        raise ValueError("only fit, score, aic, predict and uncertainty take a Dask bag")


def read_data(
    emission: Emission, X: Any, lengths: Any, schema: Schema | None, n_jobs: int | None
) -> Dataset:
    """Read the user's data, and check it for `emission`. Without a `schema`, one is learnt."""
    if type(X) is not np.ndarray:
        refuse_bag(X)
    data = emission.read(X, lengths, schema, n_jobs)
    if data.schema.symbols and not emission.takes_labels:
        data.refuse_stray_text()
    emission.check_data(data)
    if emission.n_state_lags:
        _require_lags(data, emission.n_lags)
    return data


def _require_lags(data: Dataset, n_lags: int) -> None:
    if data.lengths.min() <= n_lags:
        raise ValueError(
            f"sequence {data.lengths.argmin()} has {data.lengths.min()} rows, but the model "
            f"conditions on the first {n_lags} and needs one more"
        )


def add_up(by_sequence: Array) -> float:
    return by_sequence.item() if len(by_sequence) == 1 else float(np.add.reduce(by_sequence))


class Observations:
    """Data in this process. Fitting reaches its rows only by `expect`, `map` and `take_ranges`.

    The first `n_lags` rows of a sequence are conditioned on. The engine sees each as a sequence
    of its own that weighs nothing, so that the start probabilities apply at the row after them.
    That number is a family's `n_stateless`.
    """

    __slots__ = ("covariates", "data", "labels", "n_jobs", "n_lags", "names", "spans", "weights")

    def __init__(
        self,
        data: Dataset,
        labels: Array | None = None,
        weights: Array | None = None,
        covariates: Covariates | None = None,
        n_lags: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        if covariates is not None and covariates.values is not None:
            data = data.with_covariates(covariates)
        self.data, self.labels, self.weights, self.covariates = data, labels, weights, covariates
        self.n_lags, self.n_jobs = n_lags, n_jobs
        # Of pieces: the shares of their sequences that lie before their beginnings and ends.
        self.spans: Array | None = None
        self.names: Array | None = None  # Of the states, if a fit has read new ones.
        if n_lags:
            _require_lags(data, n_lags)
        if n_lags and labels is not None:  # The chain has no state at a row that is conditioned on.
            self.labels = labels.astype(np.int64 if labels.ndim == 1 else bool)
            self.labels[data.bounds[:-1, None] + np.arange(n_lags)] = -1  # In a mask, True.

    @property
    def n_rows(self) -> int:
        return self.data.n_rows

    @property
    def transition_inputs(self) -> Array | None:
        """What the transition into each row depends on, if anything."""
        return transition_inputs(self.covariates)

    @property
    def tells_states_apart(self) -> bool:
        """Whether something is known of the path, so that the states may not be renamed."""
        return self.labels is not None and bool(self.labels.ndim == 2 or self.labels.max() >= 0)

    @property
    def all_labelled(self) -> bool:
        if self.labels is None or self.labels.ndim == 2:
            return False
        return bool(np.count_nonzero(self.labels < 0) == self.n_lags * self.data.n_sequences)

    @property
    def mean_weight(self) -> float:
        """Weights scale the log-likelihood, but not how much the data can tell."""
        return 1.0 if self.weights is None else float(self.weights.mean())

    def count_modelled_rows(self, n_lags: int) -> int:
        """The rows that have a value and are not just conditioned on."""
        blocks = self.data.blocks() if self.data.has_missing else ()
        n_blank = sum(int(np.isnan(block).all(axis=1).sum()) for block in blocks)
        return self.n_rows - n_blank - n_lags * self.data.n_sequences

    def problem(self, model: Model) -> engine.Problem:
        if model.emission.n_state_lags:
            model = model.expanded()
        likelihoods = model.emission.likelihoods(self.data)
        if self.labels is not None:
            likelihoods = Labelled(likelihoods, self.labels, model.transitions.n_substates)
        transitions, is_piece = model.transitions, self.spans is not None and self.spans[0].any()
        if is_piece or model.start.follows_transitions:
            transitions = transitions.midway()
        chain = transitions.chain(inputs := self.transition_inputs)
        bounds, weights = self.engine_sequences()
        if is_piece:  # A piece may begin in any state.
            start = np.full(model.n_states, 1 / model.n_states)
        elif inputs is not None and model.start.follows_transitions:
            # Rows that are conditioned on show the start of their sequence.
            inputs = inputs[self.by_sequence(bounds[:-1])].repeat(self.n_lags + 1, axis=0)
            starts = model.start.by_sequence(model.transitions, inputs)
            likelihoods = Started(likelihoods, bounds[:-1], starts, inputs)
            start = np.ones(model.n_states)
        else:
            start = model.start_weights()
        return engine.Problem(start, chain, likelihoods, bounds, weights, self.n_jobs)

    def engine_sequences(self) -> tuple[Array, Array]:
        """The bounds and weights of the sequences as the engine sees them."""
        bounds = self.data.bounds
        if not self.n_lags:
            return bounds, UNWEIGHTED if self.weights is None else self.weights
        bounds = np.append(bounds[:-1, None] + np.arange(self.n_lags + 1), bounds[-1])
        weights = np.zeros(len(bounds) - 1)
        self.by_sequence(weights)[:] = 1.0 if self.weights is None else self.weights
        return bounds, weights

    def row_weights(self) -> Array:
        bounds, weights = self.engine_sequences()
        return weights.repeat(np.diff(bounds)) if len(weights) else np.ones(self.n_rows)

    def by_sequence(self, values: Array) -> Array:
        """Of the engine's values for each of its sequences, those of the user's sequences."""
        return values[self.n_lags :: self.n_lags + 1] if self.n_lags else values

    def possible(self, problem: engine.Problem, log_likelihood: Array) -> Array:
        """`by_sequence`, and refuse a sequence of probability zero."""
        try:
            engine.require_possible(problem, log_likelihood, self.data.bounds)
        except engine.ImpossibleSequence as error:
            if self.labels is not None and str(error).endswith(("observation", "observations")):
                error.args = (f"{error} and agrees with the known states (states= or must_end)",)
            if self.names is not None:
                order = preview(self.names)
                error.add_note(f"The states were numbered {order}. Set state_names_ to choose.")
            raise
        return self.by_sequence(log_likelihood)

    def total(self, log_likelihood: Array) -> float:
        if len(log_likelihood) == 1 and self.weights is None:
            return recordable.as_float(log_likelihood)
        weights = UNWEIGHTED if self.weights is None else self.weights
        weighted_sum(log_likelihood, weights, total := np.empty(1))
        return recordable.as_float(total)

    def expect(self, model: Model) -> Sums:
        problem = self.problem(model)
        log_likelihood, starts, transitions, emission = engine.expect(problem)
        total = self.total(self.possible(problem, log_likelihood))
        if FIRST_STATES in emission:
            transitions[FIRST_STATES] = emission.pop(FIRST_STATES)
        return Sums(total, starts, transitions, emission)

    def map(self, work: Callable[[Observations], Result]) -> list[tuple[int, Result]]:
        """The first row of each part of the data, and `work` of that part, done where it lies."""
        return [(0, work(self))]

    def sample(
        self, n_rows: int, rng: np.random.Generator, including: tuple[Array, Array] | None = None
    ) -> Observations:
        """About `n_rows` rows: whole sequences where they are short, and pieces of long ones.

        `including` holds the starts and stops of more row ranges, each within one sequence.
        """
        if self.n_rows <= n_rows:
            return self
        bounds = self.data.bounds
        piece = min(_PIECE_ROWS, max(n_rows // 16, self.n_lags + 2))
        n_draws = -(-n_rows // min(piece, self.n_rows // self.data.n_sequences))
        rows = ((np.arange(n_draws) + rng.random(n_draws)) * self.n_rows / n_draws).astype(np.int64)
        examples = self._labelled_examples()[:n_draws]
        rows = np.append(examples, rows)
        sequences = bounds.searchsorted(rows, "right") - 1
        first, end = bounds[sequences], bounds[sequences + 1]
        starts = np.maximum(np.minimum(rows - (rows - first) % piece, end - piece), first)
        starts, distinct = np.unique(starts, return_index=True)
        stops = np.minimum(starts + piece, end[distinct])
        n_kept = max(n_rows * len(starts) // (stops - starts).sum(), 1)
        kept = (rng.permutation(len(starts)) < n_kept) | (distinct < len(examples))
        starts, stops = starts[kept], stops[kept]
        if including is not None:
            starts, stops = np.append(starts, including[0]), np.append(stops, including[1])
            starts, stops = np.sort(starts), np.sort(stops)
            # Ranges that meet within a sequence become one.
            begins_sequence = bounds[bounds.searchsorted(starts[1:])] == starts[1:]
            apart = (starts[1:] > stops[:-1]) | ((starts[1:] == stops[:-1]) & begins_sequence)
            starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
        return self.take_ranges(starts, stops)

    def cut(self, n_rows: int) -> tuple[Array, Array]:
        """Starts and stops that cut each sequence evenly, into pieces of `n_rows` to twice that."""
        return self.cut_into(np.maximum(self.data.lengths // max(n_rows, self.n_lags + 1), 1))

    def cut_into(self, counts: Array) -> tuple[Array, Array]:
        """Starts and stops that cut each sequence evenly, into its count of pieces."""
        lengths = self.data.lengths
        sequences = np.arange(len(lengths)).repeat(counts)
        ranks = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
        starts = self.data.bounds[sequences] + ranks * lengths[sequences] // counts[sequences]
        return starts, np.append(starts[1:], self.n_rows)

    def chunks(self) -> Iterator[tuple[int, Observations]]:
        """First rows, and from each a view of bounded size, unweighted and free to start anyhow."""
        size = max(min(_CHUNK_ROWS, _CHUNK_VALUES // self.data.n_columns), 1)
        bounds = np.append(self.cut(size)[0], self.n_rows)
        firsts = np.unique(bounds.searchsorted(np.arange(0, self.n_rows + size, size)))
        for first, last in pairwise(np.unique(firsts.clip(max=len(bounds) - 1)).tolist()):
            own = bounds[first : last + 1]
            rows = slice(own[0], own[-1])
            data = Dataset(self.data.values[rows], own - own[0], self.data.schema, self.data.origin)
            labels = None if self.labels is None else self.labels[rows]
            covariates = None if self.covariates is None else self.covariates[rows]
            chunk = Observations(data, labels, None, covariates, self.n_lags, self.n_jobs)
            chunk.spans = np.ones((2, 1))
            yield int(own[0]), chunk

    def with_data(self, data: Dataset) -> Observations:
        """Other columns for the same rows."""
        twin = Observations(
            data, self.labels, self.weights, self.covariates, self.n_lags, self.n_jobs
        )
        twin.spans = self.spans
        return twin

    def _labelled_examples(self) -> Array:
        """The first row of each known state, without which a sample could not name that state."""
        if self.labels is None or self.all_labelled:
            return np.empty(0, np.int64)
        labels = as_path(self.labels)
        firsts = np.full(max(int(labels.max()) + 1, 0), self.n_rows)
        for block in row_slices(self.n_rows):
            rows = block.start + np.flatnonzero(labels[block] >= 0)
            np.minimum.at(firsts, labels[rows].astype(np.int64), rows)
        return firsts[firsts < self.n_rows]

    def without_weightless(self) -> Observations:
        """Without the sequences of weight zero, which a fit is free to make impossible."""
        if self.weights is None or self.weights.all():
            return self
        bounds, kept = self.data.bounds, self.weights > 0
        return self.take_ranges(bounds[:-1][kept], bounds[1:][kept])

    def take_ranges(self, starts: Array, stops: Array) -> Observations:
        """A copy of the rows `starts[i]:stops[i]`, each of which lies within one sequence."""
        data = self.data.take_ranges(starts, stops)
        rows = np.arange(data.n_rows) + np.repeat(starts - data.bounds[:-1], data.lengths)
        sequences = self.data.bounds.searchsorted(starts, "right") - 1
        taken = Observations(
            data,
            labels=None if self.labels is None else self.labels[rows],
            weights=None if self.weights is None else self.weights[sequences],
            covariates=None if self.covariates is None else self.covariates[rows],
            n_lags=self.n_lags,
            n_jobs=self.n_jobs,
        )
        first, end = self.data.bounds[sequences], self.data.bounds[sequences + 1]
        taken.spans = (np.array([starts, stops]) - first) / (end - first)
        return taken

    def progress(self) -> Array:
        """How far through its sequence each row lies, from 0 to 1; for a piece, the uncut one."""
        lengths = self.data.lengths
        steps = np.arange(self.n_rows) - self.data.bounds[:-1].repeat(lengths)
        within = (steps + 0.5) / lengths.repeat(lengths)
        if self.spans is None:
            return within
        begin, end = self.spans.repeat(lengths, axis=1)
        return begin + within * (end - begin)
