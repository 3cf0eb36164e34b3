"""Forecasts of the rows that follow the last sequence, and of each row from those before it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.covariates import Covariates, transition_inputs
from fasthmm._data.dataset import row_slices
from fasthmm._engine.stays import Runner
from fasthmm._inference import residuals, semi_markov
from fasthmm._inference.edges import TransitionEdges
from fasthmm._inference.filtering import (
    CONTINUES,
    ENDS,
    Chunk,
    ChunkedFilter,
    by_state,
    filter_to_end,
)
from fasthmm._inference.sampling import draw_chunk
from fasthmm._kernels.forward import predict
from fasthmm._kernels.semirings import SCALED
from fasthmm._kernels.transitions import incoming_edges
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

LEVELS = (0.05, 0.5, 0.95)

AtRows = Callable[[Array], Emission]  # A family whose parameters are those of the given rows.

_BATCH_ENTRIES = 2**14
_LARGEST = np.float64(1e300).view(np.int64)
_ROUNDING = 1e-13  # A level that a count's distribution function misses by less counts as met.


class Forecast(NamedTuple):
    """What a model's `forecast` returns, as a named tuple. Row i is i + 1 steps ahead.

    From `one_step_forecasts`, row i is about row i of the data.

    Attributes
    ----------
    states : ndarray of shape (steps, K)
        The probability of each state.
    mean : ndarray of shape (steps, D), or None
        The expected observation, if the emission family has one.
    probabilities : ndarray of shape (steps, M), or None
        The probability of each symbol, if exactly one column is categorical.
    quantiles : ndarray of shape (steps, n_levels, D), or None
        The quantiles of each column by itself, if the family has a distribution function.

    Examples
    --------
    >>> model = fasthmm.GaussianHMM(2)
    >>> model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> model.means_, model.covars_ = [[0.0], [3.0]], [[1.0], [1.0]]
    >>> ahead = model.forecast([[2.5], [3.5]], steps=2)
    >>> ahead.states.round(2).tolist()
    [[0.1, 0.9], [0.18, 0.82]]
    >>> ahead.mean.round(1).tolist()
    [[2.7], [2.5]]
    """

    states: Array
    mean: Array | None
    probabilities: Array | None
    quantiles: Array | None


Forecast.__module__ = "fasthmm"


def read_levels(quantiles: Any) -> Array:
    levels = checks.as_floats(() if quantiles is None else quantiles, "quantiles")
    if levels.ndim > 1:
        raise ValueError(f"quantiles must be a list of levels, but has shape {levels.shape}")
    checks.require_between(levels, "quantiles", "strictly between 0 and 1", 0.0, 1.0)
    return levels.ravel()


def read_future(
    read: Callable[..., Covariates | None], covariates: Any, steps: int, past: Covariates | None
) -> Covariates | None:
    """The covariates of the predicted rows, through the estimator's reader."""
    try:
        return read(covariates, np.array([0, steps]), after=past)
    except ValueError as error:
        raise ValueError(f"future_covariates, one row for each step: {error}") from None


def require_forecast_fits(
    model: Model, data: Dataset, steps: int, levels: Array, n_simulations: int
) -> None:
    width = model.n_states + data.n_columns * (1 + len(levels))
    width += sum(table.shape[1] for table in _symbol_tables(model, data))
    checks.require_result_fits(steps, width, f"a forecast of steps={steps:,}")
    if model.emission.n_lags and steps > 1 and n_simulations:
        what = f"n_simulations={n_simulations:,} runs of steps={steps:,}"
        checks.require_result_fits(n_simulations * steps, 3 * data.n_columns + 2, what)


def last_filter(chunked: ChunkedFilter) -> Array | Runner:
    """What the rows tell of the last state: its probabilities, or a semi-Markov model's stays."""
    if chunked.model.transitions.has_durations:
        return semi_markov.run_to_end(chunked)
    log_likelihood, log_predicted = filter_to_end(chunked.whole)
    chunked.observed.possible(chunked.whole, log_likelihood)
    chunked.add_starts(log_predicted[None], chunked.observed.n_rows - 1)
    return np.exp(chunked.log_filtered_at(chunked.observed.n_rows - 1, log_predicted))


def forecast(
    model: Model,
    data: Dataset,
    last: Array | Runner,
    steps: int,
    levels: Array,
    future: Covariates | None,
    n_simulations: int,
    rng: Any,
) -> Forecast:
    """Propagate the `last_filter`, and mix the states' emissions by the result.

    `model` is the expanded one. Of `data`, only the rows that serve as lags are read.
    """
    paths = np.empty((n_simulations if model.emission.n_lags and steps > 1 else 0, steps), np.int64)
    if isinstance(last, Runner):
        states = semi_markov.forecast_states(model, last, steps, paths, rng)
    else:
        states = _forecast_states(model, last, steps, future)
        if len(paths):
            _simulate_states(model, states, future, rng, paths)
    mixtures = _Mixtures(model, data, states, levels)
    for family, own, _ in model.emission.column_groups(data):
        if not family.n_lags:
            mixtures.fill(family, own, np.arange(steps), _by_covariates(family, future))
            continue
        history = data.values[-family.n_lags :, own].astype(np.float64)
        # Only the first step has a closed form.
        is_known = mixtures.fill(family.given(np.nan_to_num(history)), own, np.arange(1), None)
        if np.isnan(history).any():
            mixtures.mean[:, own] = mixtures.quantiles[..., own] = np.nan
        elif is_known and steps > 1:
            later = family.simulate(paths, history, rng)[:, 1:]
            mixtures.mean[1:, own] = later.mean(axis=0)
            mixtures.quantiles[1:, :, own] = np.quantile(later, levels, axis=0).transpose(1, 0, 2)
    return mixtures.result()


def one_step_forecasts(chunked: ChunkedFilter, levels: Array) -> Forecast:
    """The forecast of each row from the earlier rows of its sequence."""
    model, data, covariates = chunked.model, chunked.observed.data, chunked.observed.covariates
    states = np.empty((data.n_rows, model.n_states))
    for first, table in residuals.state_tables(chunked, "forecast"):
        residuals.normalise(table, states[first : first + len(table)])
    mixtures = _Mixtures(model, data, states, levels)
    position = np.arange(data.n_rows) - data.bounds[:-1].repeat(data.lengths)
    modelled = np.flatnonzero(position >= model.emission.n_lags)
    for family, own, _ in model.emission.column_groups(data):
        rows, at = modelled, _by_covariates(family, covariates)
        if family.n_lags:
            values = data.values[:, own]
            n_gaps = np.append(0, np.isnan(values).any(axis=1).cumsum())
            rows = rows[n_gaps[rows] == n_gaps[rows - family.n_lags]]
            at = partial(_given_lags, family, values)
        for block in row_slices(max(len(rows), 1), model.n_states * len(own)):
            mixtures.fill(family, own, rows[block], at)
    return mixtures.result()


def _by_covariates(family: Emission, covariates: Covariates | None) -> AtRows | None:
    if covariates is None or not family.covariate_keys():
        return None
    return lambda rows: family.at(covariates[rows])


def _given_lags(family: Emission, values: Array, rows: Array) -> Emission:
    return family.given(values[rows[:, None] + np.arange(-family.n_lags, 0)])


class _Mixtures:
    """The distributions of observations whose states have the probabilities `states`."""

    def __init__(self, model: Model, data: Dataset, states: Array, levels: Array) -> None:
        self.model, self.data, self.states, self.levels = model, data, states, levels
        self.mean = np.full((len(states), data.n_columns), np.nan)
        self.quantiles = np.full((len(states), len(levels), data.n_columns), np.nan)
        self.has_mean = self.has_quantiles = False
        self.reason = "symbols have no order"  # Why there are no quantiles.

    def fill(self, family: Emission, own: list[int], rows: Array, at: AtRows | None) -> bool:
        """Work out the columns `own` of some rows, and tell whether they have a mean."""
        weights, is_known = self.states[rows], False
        if not len(rows):
            self.has_mean = self.has_quantiles = True
            return True
        if not self.data.schema.symbols.keys() & own:  # The mean of labels' codes means nothing.
            with suppress(NotImplementedError, ValueError):  # Where the family defines none.
                self.mean[rows[:, None], own] = (at(rows) if at else family).mixture_mean(weights)
                self.has_mean = is_known = True
        if len(self.levels) and family.symbol_probabilities() is None:
            among = None if at is None else lambda some: at(rows[some])
            try:
                found = mixture_quantiles(family, weights, self.levels, len(own), among)
            except ValueError as error:
                self.reason = str(error)
            else:
                self.quantiles[np.ix_(rows, np.arange(len(self.levels)), np.array(own))] = found
                self.has_quantiles = True
        return is_known

    def result(self) -> Forecast:
        if not self.has_quantiles and tuple(self.levels) not in (LEVELS, ()):
            raise ValueError(f"quantiles cannot be given: {self.reason}")
        tables = _symbol_tables(self.model, self.data)
        return Forecast(
            by_state(self.states, self.model.transitions.n_substates),
            self.mean if self.has_mean else None,
            np.einsum("nk,km->nm", self.states, tables[0]) if len(tables) == 1 else None,
            self.quantiles if self.has_quantiles and len(self.levels) else None,
        )


def _symbol_tables(model: Model, data: Dataset) -> list[Array]:
    tables = (group.family.symbol_probabilities() for group in model.emission.column_groups(data))
    return [table for table in tables if table is not None]


def _forecast_states(model: Model, last: Array, steps: int, future: Covariates | None) -> Array:
    states = np.empty((steps + 1, model.n_states))
    states[0], transitions = last, TransitionEdges(model, transition_inputs(future))
    for begin, end in transitions.stretches(0, steps):
        _propagate(*transitions.into(begin, end), states[begin : end + 1])
    return states[1:]


def _simulate_states(
    model: Model, states: Array, future: Covariates | None, rng: Any, paths: Array
) -> None:
    """The forecast states are a filter that has seen nothing, so paths are drawn as from one."""
    roles = np.full(len(states), CONTINUES, np.int8)
    roles[-1] = ENDS
    with np.errstate(divide="ignore"):
        table = np.log(states)
    transitions = TransitionEdges(model, transition_inputs(future), in_logs=True)
    draw_chunk(transitions, Chunk(0, len(states), False, False), table, roles, rng, paths)


@kernel
def _propagate(offsets: Array, sources: Array, weights: Array, states: Array) -> None:
    """Fill each row after the first. No evidence arrives, so what underflows cannot come back."""
    edges = incoming_edges(offsets, sources, weights)
    for t in range(len(states) - 1):
        predict(SCALED, edges, min(t, len(weights) - 1), 0, states[t], states[t + 1], None)
        total = 0.0
        for state in range(states.shape[1]):
            total += states[t + 1, state]
        for state in range(states.shape[1]):
            states[t + 1, state] /= total


def mixture_quantiles(
    family: Emission,
    weights: Array,
    levels: Array,
    n_columns: int,
    at: AtRows | None = None,
) -> Array:
    """The least x with Σₖ weights[n, k] P(column ≤ x | k) ≥ level, as `(n, levels, columns)`."""
    # Far ahead the weights stop changing, and with them the quantiles.
    is_new = np.append(True, (weights[1:] != weights[:-1]).any(axis=1) | bool(at))
    distinct = weights[is_new]
    found = np.empty((len(distinct), len(levels), n_columns))
    targets = np.tile(levels[:, None], n_columns) * (1 - _ROUNDING * family.discrete)
    invert = _invert_on_circle if family.circular else _invert
    size = _BATCH_ENTRIES // (targets.size * weights.shape[1] + 1) + 1
    for first in range(0, len(distinct) if len(levels) else 0, size):
        rows = np.arange(first, min(first + size, len(distinct)))
        own = at(rows.repeat(len(levels))) if at else family
        found[rows] = invert(own, distinct[rows], targets)
    return found[is_new.cumsum() - 1]


def _mixture_cdf(family: Emission, weights: Array, values: Array) -> Array:
    shares = family.cdf(values.reshape(-1, values.shape[2]))
    return np.einsum(
        "nk,nqkd->nqd", weights, shares.reshape(*values.shape[:2], -1, values.shape[2])
    )


def _invert(family: Emission, weights: Array, targets: Array) -> Array:
    """Halve the range of all floats in their order, which needs no scale and lands on jumps."""
    shape = (len(weights), *targets.shape[-2:])
    low, high = np.full(shape, -_LARGEST), np.full(shape, _LARGEST)
    with np.errstate(all="ignore"):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            values = _as_floats(middle)
            shares = _mixture_cdf(family, weights, np.floor(values) if family.discrete else values)
            # A user's formula may give NaN far outside its support.
            reached = np.where(shares == shares, shares >= targets, middle > 0)
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
            if (
                family.discrete
                and (np.floor(_as_floats(high)) - np.floor(_as_floats(low)) <= 1).all()
            ):
                break
    return np.floor(_as_floats(high)) if family.discrete else _as_floats(high)


def _invert_on_circle(family: Emission, weights: Array, targets: Array) -> Array:
    """Cut the circle opposite the mean direction, so that an interval lies around that."""
    centres = family.mixture_mean(weights)[:, None]
    cuts = centres - np.copysign(math.pi, centres)
    turns, targets = np.divmod(targets + _mixture_cdf(family, weights, cuts), 1)
    angles = _invert(family, weights, targets).clip(-math.pi, math.pi)
    return angles + 2 * math.pi * (turns - np.signbit(centres))


def _as_floats(positions: Array) -> Array:
    """The floats at these places in the order of all floats, counted from zero."""
    return np.copysign(np.abs(positions).view(np.float64), positions)
