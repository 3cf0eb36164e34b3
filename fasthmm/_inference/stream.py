"""Filtering and fixed-lag smoothing of observations as they arrive."""

import copy
import math
from collections import deque
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fasthmm import _engine as engine
from fasthmm._data import Dataset, Schema, checks
from fasthmm._data.covariates import Covariates, transition_inputs
from fasthmm._data.tables import Table, as_one_row, as_table, column_names, is_block
from fasthmm._inference import forecast
from fasthmm._inference.edges import EdgeList, edges_of
from fasthmm._inference.filtering import Chunk, ChunkedFilter, by_state, filter_to_end
from fasthmm._inference.forecast import LEVELS, Forecast
from fasthmm._inference.semi_markov import StayFilter
from fasthmm._inference.single_rows import FastPath, choose_fast_path
from fasthmm._kernels.forward import condition, predict
from fasthmm._kernels.semirings import LOG, SAFE_MINIMUM, SCALED, one, to_log
from fasthmm._kernels.transitions import INTO, incoming_edges, sum_over_edges
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array, Data, Seed

Rows = ArrayLike | Mapping[str, object]

LOGS, PROBABILITIES, _JOINT = range(3)  # The rows of a stream's belief about its latest state.
_NO_FAST_PATH = FastPath()


class Stream:
    """The filter of one sequence whose rows arrive over time, made by a model's `stream`.

    It takes constant memory, holds its own copy of the model, and can be pickled. Use it from one
    thread at a time.

    Attributes
    ----------
    log_likelihood : float
        The log-likelihood of all observations so far.
    n_steps : int
        How many observations it has taken in.
    lag : int
        How many steps back `smoothed` looks.

    Examples
    --------
    >>> model = fasthmm.GaussianHMM(2)
    >>> model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> model.means_, model.covars_ = [[0.0], [3.0]], [[1.0], [1.0]]
    >>> stream = model.stream(lag=1)
    >>> stream.update(1.5).round(2).tolist()
    [0.5, 0.5]
    >>> stream.update(3.0).round(2).tolist()
    [0.01, 0.99]
    >>> stream.smoothed.round(2).tolist()
    [0.11, 0.89]
    """

    def __init__(
        self,
        model: Model,
        schema: Schema,
        read_covariates: Callable[..., Covariates | None],
        lag: int,
        n_jobs: int | None,
    ) -> None:
        self.log_likelihood, self.n_steps, self.lag = 0.0, 0, lag
        self._n_states, self._n_stateless = model.n_states, model.emission.n_stateless
        self._visible, model = model, model.expanded()
        self._model, self._schema, self._n_jobs = model, schema, n_jobs
        self._read_covariates = read_covariates
        self._covariates: Covariates | None = None  # Of the last row.
        self._belief = np.zeros((3, model.n_states))
        self._belief[PROBABILITIES] = model.start_weights()
        self._history: Array | None = None  # The last `n_lags` rows.
        # For each of the last rows: its log filter, its log-densities and its covariates.
        self._recent: deque[tuple[Array, Array, Any]] = deque(maxlen=lag + 1)
        # A semi-Markov model keeps its stays in place of those rows and of the logs.
        self._stays = StayFilter(model, lag) if model.transitions.has_durations else None
        self._forget_fast_path()

    def _forget_fast_path(self) -> None:
        self._fast_path, self._probabilities = _NO_FAST_PATH, self._belief[PROBABILITIES]
        self._edges: EdgeList | None = None
        self._arguments: tuple[Array, ...] = ()  # Of `step`, for a row that the fast path finds.

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_fast_path", "_probabilities", "_edges", "_arguments")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _belief=state["_belief"].copy(), _recent=state["_recent"].copy())
        self._stays = copy.copy(self._stays)
        self._forget_fast_path()

    @property
    def probabilities(self) -> Array:
        """p(latest state | all observations so far). Before any, the start probabilities."""
        return self._by_state(self._probabilities.copy())

    @property
    def smoothed(self) -> Array | None:
        """p(state `lag` steps ago | all observations so far); None until there is such a step."""
        recent = self.recent
        return recent[0] if len(recent) > self.lag else None

    @property
    def recent(self) -> Array:
        """p(state | all observations so far) for up to `lag + 1` last steps, oldest first."""
        if self._stays is not None and len(self._stays.densities):
            return self._stays.smoothed()
        if len(self._recent) < 2:
            return np.tile(self.probabilities, (int(self._has_begun()), 1))
        log_filtered, densities, covariates = zip(*self._recent, strict=True)
        table = np.array([log_filtered[0], *densities[1:]])
        chain = self._model.transitions.chain(
            None if covariates[0] is None else np.array(covariates)
        )
        start, bounds = np.ones(table.shape[1]), np.array([0, len(table)])
        problem = engine.Problem(start, chain, engine.Table(table), bounds, n_jobs=self._n_jobs)
        engine.smooth(problem, posteriors := np.empty((len(table), self._n_states)))
        return posteriors

    def update(self, observation: Rows | None, covariates: Rows | None = None) -> Array:
        """Take in one observation or a block of them, and return the filtered probabilities.

        Input that is refused leaves the stream as it was.

        Parameters
        ----------
        observation : scalar, array-like, dict or data frame
            A scalar, a 1-D input or a dict is one observation, and a 2-D input is a block of n
            rows. None or NaN is a missing value.
        covariates : array-like, dict or data frame, optional
            The covariates of that row or those rows, if the model has any.

        Returns
        -------
        ndarray of shape (K,), or (n, K) for a block
            p(state | all observations up to that row).

        Examples
        --------
        >>> model = fasthmm.GaussianHMM(2)
        >>> model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
        >>> model.means_, model.covars_ = [[0.0], [3.0]], [[1.0], [1.0]]
        >>> model.stream().update([[1.5], [3.0]]).round(2).tolist()
        [[0.5, 0.5], [0.01, 0.99]]
        """
        row = self._fast_path.find(observation)
        if row is not None and covariates is None:
            evidence = step(*self._arguments, row)
            if evidence > -math.inf:
                self.log_likelihood += evidence
                self.n_steps += 1
                if self.lag:
                    densities = self._fast_path.table[row].copy()
                    self._recent.append((self._belief[LOGS].copy(), densities, None))
                return self._probabilities.copy()
        if is_block(observation):
            rows: Any = observation
            if column_names(observation) is not None:  # A lazy table has no length yet.
                rows = as_table(observation, "X")
            if _is_empty(rows):
                return np.empty((0, self._n_states))
            return self._take_in(self._read(rows), covariates)[0]
        block = as_one_row(observation, "X")
        width = 1 if isinstance(block, Table) else len(block[0])
        if width > 1 and self._model.emission.n_columns() == 1:
            raise ValueError(
                f"a 1-D input is one observation, but this has {width} values and the model has "
                "one column. For a block, pass np.reshape(observation, (-1, 1))"
            )
        data = self._read(block)
        filtered, densities = self._take_in(
            data, None if covariates is None else as_one_row(covariates, "covariates")
        )
        if densities is not None and covariates is None:
            if self._fast_path is _NO_FAST_PATH:
                self._fast_path = choose_fast_path(
                    self._model, self._schema, self._read, data.n_columns
                )
                if hasattr(self._fast_path, "table"):
                    self._arguments = (*self._edges_into(None), self._belief, self._fast_path.table)
            self._fast_path.learn(observation, densities[0])
        return filtered[0]

    def forecast(
        self,
        steps: int = 1,
        *,
        quantiles: ArrayLike | None = LEVELS,
        future_covariates: Data | None = None,
        n_simulations: int = 10_000,
        random_state: Seed = None,
    ) -> Forecast:
        """Predict the next rows, as the model's `forecast` would from all rows so far.

        Parameters
        ----------
        steps : int
            How many rows to predict.
        quantiles : array-like of float or None
            The levels of the quantiles to find.
        future_covariates : array-like of shape (steps, C), optional
            The covariates of the predicted rows, for a model that has covariates.
        n_simulations : int
            How many continuations of an autoregression to simulate, beyond the first step.
        random_state : int, RandomState or Generator, optional
            The seed or source of random numbers for those.

        Returns
        -------
        Forecast
            The distribution of the state and of the observation at each step.

        Examples
        --------
        >>> stream = fasthmm.PoissonHMM(1).fit([3, 5, 4]).stream()
        >>> now = stream.update(6)
        >>> stream.forecast().mean.round(1).tolist()
        [[4.0]]
        """
        steps, levels = checks.read_count(steps, "steps"), forecast.read_levels(quantiles)
        n_simulations, model = checks.read_count(n_simulations, "n_simulations"), self._model
        if self.n_steps <= (n_lags := model.emission.n_lags):
            raise ValueError(
                f"a stream can forecast from its row {n_lags + 1} on, but has had {self.n_steps}"
            )
        rows = self._history
        rows = np.zeros((1, model.emission.n_columns() or 1)) if rows is None else rows
        data = Dataset(rows, np.array([0, len(rows)]), self._schema)
        forecast.require_forecast_fits(model, data, steps, levels, n_simulations)
        read = partial(self._read_covariates, self._visible)
        future = forecast.read_future(read, future_covariates, steps, self._covariates)
        rng = checks.read_random_state(random_state) if n_lags else None
        last = self._probabilities if self._stays is None else self._stays.resumed()
        with np.errstate(under="ignore"):
            return forecast.forecast(model, data, last, steps, levels, future, n_simulations, rng)

    def _has_begun(self) -> bool:
        return self.n_steps > self._n_stateless

    def _by_state(self, probabilities: Array) -> Array:
        return by_state(probabilities, self._model.transitions.n_substates)

    def _read(self, block: Any) -> Dataset:
        data = self._model.emission.read(block, None, self._schema)
        if data.n_sequences > 1:
            raise ValueError(f"a stream is one sequence, but this block has {data.n_sequences}")
        self._model.emission.check_data(data)
        self._model.emission.check_streamed(data)
        return data

    def _edges_into(self, covariates: Array | None) -> EdgeList:
        if covariates is not None:
            return edges_of(self._model.transitions, covariates)
        if self._edges is None:
            self._edges = edges_of(self._model.transitions, None)
        return self._edges

    def _take_in(self, data: Dataset, covariates: Any) -> tuple[Array, Array | None]:
        """The filtered rows, and the log-densities of the first row that is modelled."""
        model, n_new, n_lags = self._model, data.n_rows, self._model.emission.n_lags
        after = self._covariates if self._has_begun() else None
        covariates = self._read_covariates(self._visible, covariates, data, after=after)
        if self._history is not None:
            values = np.concatenate([self._history, data.values])
            data = Dataset(values, np.array([0, len(values)]), data.schema, data.origin)
            if covariates is not None:  # Those of the history are never used.
                covariates = covariates[np.arange(-len(self._history), n_new).clip(0)]
        if after is None and (inputs := transition_inputs(covariates)) is not None:
            first = min(self._n_stateless, data.n_rows - 1)
            model = self._model = self._visible.given_first_row(inputs[first:]).expanded()
            self._belief[PROBABILITIES] = model.start_weights()
        filtered, densities = np.empty((data.n_rows, self._n_states)), None
        filtered[:n_lags] = self._by_state(model.start_weights())
        if data.n_rows > self._n_stateless:
            observed = Observations(data, None, None, covariates, self._n_stateless, self._n_jobs)
            densities = self._filter(ChunkedFilter(model, observed), filtered, data.n_rows - n_new)
        if n_lags:
            self._history = data.values[-n_lags:].astype(np.float64)
        self._covariates = None if covariates is None else covariates[np.array([-1])]
        self.n_steps += n_new
        return filtered[-n_new:], densities

    def _filter(self, chunked: ChunkedFilter, filtered: Array, n_old: int) -> Array | None:
        """The first row takes a single step, whose logs the engine carries on through the rest."""
        first, end = max(self._n_stateless, n_old), len(filtered)
        if self._stays is not None:
            filtered[first:], by_row = self._stays.take_in(chunked.log_densities(first, end))
            if by_row.min() == -math.inf:
                raise self._impossible(first + int(by_row.argmin()) - n_old)
            self._probabilities[:] = filtered[-1]
            self.log_likelihood += float(by_row.sum())
            return None
        covariates = chunked.observed.transition_inputs
        belief, densities = self._belief.copy(), chunked.log_densities(first, first + 1)
        if self._has_begun():
            edges = self._edges_into(None if covariates is None else covariates[first : first + 1])
        else:  # From one certain state, by the start probabilities.
            offsets, start = np.arange(len(belief[0]) + 1), belief[PROBABILITIES, None].copy()
            edges, belief[PROBABILITIES] = (
                EdgeList(offsets, np.zeros(start.size, np.uint32), start),
                1,
            )
        evidence = step(*edges, belief, densities, 0)
        if evidence == -math.inf:
            raise self._impossible(first - n_old)
        filtered[first] = self._by_state(belief[PROBABILITIES])

        oldest = max(end - 1 - self.lag, first)  # Of the rows that fixed-lag smoothing will need.
        evidence += self._carry(
            chunked, Chunk(first, oldest + 1, True, True), belief, filtered, n_old
        )
        tail, entering = Chunk(oldest, end, True, False), belief[LOGS].copy()
        evidence += self._carry(chunked, tail, belief, filtered, n_old)
        if self.lag:
            logs = chunked.log_filtered(tail, entering) if end - oldest > 1 else [entering]
            rows = [None] * len(logs) if covariates is None else covariates[oldest:].copy()
            self._recent.extend(zip(logs, chunked.log_densities(oldest, end), rows, strict=True))
        self._belief[LOGS] = belief[LOGS]
        self._belief[PROBABILITIES] = np.exp(belief[LOGS])
        filtered[-1] = self._by_state(self._probabilities)
        self.log_likelihood += evidence
        return densities

    def _carry(
        self, chunked: ChunkedFilter, chunk: Chunk, belief: Array, filtered: Array, n_old: int
    ) -> float:
        """Take the logs of `belief` from the chunk's first row to its last."""
        if chunk.end - chunk.begin == 1:
            return 0.0
        problem, rows = (
            chunked.problem(chunk, belief[LOGS].copy()),
            filtered[chunk.begin : chunk.end],
        )
        log_likelihood, log_predicted = filter_to_end(problem, rows)
        if log_likelihood[0] == -math.inf:
            raise self._impossible(chunk.begin + int(rows.any(axis=1).argmin()) - n_old)
        belief[LOGS] = chunked.log_filtered_at(chunk.end - 1, log_predicted)
        return log_likelihood.item()

    def _impossible(self, row: int) -> engine.ImpossibleSequence:
        return engine.ImpossibleSequence(
            f"the stream would become impossible at step {self.n_steps + row} (row {row} of this "
            "update), where no state that the chain can be in emits that observation. The update "
            "was not applied"
        )


Stream.__module__ = "fasthmm"


def _is_empty(block: Any) -> bool:
    return isinstance(block, Sized) and len(block) == 0


@kernel
def step(
    offsets: Array, sources: Array, weights: Array, belief: Array, log_densities: Array, row: int
) -> float:
    """Take the filter in `belief` one step on, and return log p(observation | earlier ones).

    `offsets`, `sources` and `weights` are the fields of an `EdgeList`, and `log_densities[row]` is
    log bₜ. If the result is -inf, the logs and the probabilities stay as they were.
    """
    edges, n_states = incoming_edges(offsets, sources, weights), belief.shape[1]
    logs, probabilities, joint = belief[LOGS], belief[PROBABILITIES], belief[_JOINT]
    predict(SCALED, edges, 0, 0, probabilities, joint, None)
    shift = -math.inf
    for k in range(n_states):
        if joint[k] >= SAFE_MINIMUM:
            joint[k] = math.log(joint[k])
        else:  # Terms may have underflowed, which their logarithms have not.
            joint[k] = to_log(sum_over_edges(LOG, edges, INTO, 0, 0, logs, k))
        if joint[k] > -math.inf:
            shift = max(shift, log_densities[row, k])
    if shift == -math.inf:
        return shift

    # The shift goes first, or an outlier's huge log-density would round the prediction away.
    for k in range(n_states):
        logs[k] = min(log_densities[row, k] - shift, 0.0)
    largest = to_log(condition(LOG, joint, one(LOG), logs, None, None, joint, 1.0)[0])
    total = 0.0
    for k in range(n_states):
        probabilities[k] = math.exp(joint[k] - largest)
        total += probabilities[k]
    log_total = math.log(total)
    for k in range(n_states):
        probabilities[k] /= total
        logs[k] = (joint[k] - largest) - log_total
    return shift + (largest + log_total)
