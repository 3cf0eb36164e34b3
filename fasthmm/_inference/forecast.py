"""The states and observations that follow the last sequence."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._data.covariates import Covariates, transition_inputs
from fasthmm._inference import semi_markov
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
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

LEVELS = (0.05, 0.5, 0.95)

_BATCH_ENTRIES = 2**14
_LARGEST = np.float64(1e300).view(np.int64)
_ROUNDING = 1e-13  # A level that a count's distribution function misses by less counts as met.


class Forecast(NamedTuple):
    """What a model's `forecast` returns, as a named tuple. Row i is i + 1 steps ahead.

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


def require_forecast_fits(
    chunked: ChunkedFilter, steps: int, levels: Array, n_simulations: int
) -> None:
    model, data = chunked.model, chunked.observed.data
    width = model.n_states + data.n_columns * (1 + len(levels))
    width += sum(table.shape[1] for table in _symbol_tables(chunked))
    checks.require_result_fits(steps, width, f"a forecast of steps={steps:,}")
    if model.emission.n_lags and steps > 1:
        what = f"n_simulations={n_simulations:,} runs of steps={steps:,}"
        checks.require_result_fits(n_simulations * steps, 3 * data.n_columns + 2, what)


def forecast(
    chunked: ChunkedFilter,
    steps: int,
    levels: Array,
    future: Covariates | None,
    n_simulations: int,
    rng: Any,
) -> Forecast:
    """Propagate the last filtered distribution, and mix the states' emissions by the result."""
    data = chunked.observed.data
    mean = np.full((steps, data.n_columns), np.nan)
    quantiles = np.full((steps, len(levels), data.n_columns), np.nan)
    has_mean = has_quantiles = False
    paths = np.empty(
        (n_simulations if chunked.model.emission.n_lags and steps > 1 else 0, steps), np.int64
    )
    if chunked.model.transitions.has_durations:
        states = semi_markov.forecast_states(chunked, steps, paths, rng)
    else:
        states = _forecast_states(chunked, steps, future)
        if len(paths):
            _simulate_states(chunked, states, future, rng, paths)
    reason = "symbols have no order"
    for emission, own, _ in chunked.model.emission.column_groups(data):
        family, exact = emission, slice(None)
        if emission.n_lags:  # Only the first step has a closed form.
            history = data.values[-emission.n_lags :, own].astype(np.float64)
            family, exact = emission.given(np.nan_to_num(history)), slice(1)
        is_known = False
        if not data.schema.symbols.keys() & own:  # The mean of labels' codes would mean nothing.
            with suppress(NotImplementedError, ValueError):  # Where the family defines none.
                mean[exact, own] = family.at(future).mixture_mean(states[exact])
                has_mean = is_known = True
        if len(levels) and family.symbol_probabilities() is None:
            try:
                quantiles[exact, :, own] = mixture_quantiles(
                    family, states[exact], levels, len(own), future
                )
                has_quantiles = True
            except ValueError as error:
                reason = str(error)
        if emission.n_lags and np.isnan(history).any():
            mean[:, own] = quantiles[..., own] = np.nan
        elif emission.n_lags and is_known and steps > 1:
            later = emission.simulate(paths, history, rng)[:, 1:]
            mean[1:, own] = later.mean(axis=0)
            quantiles[1:, :, own] = np.quantile(later, levels, axis=0).transpose(1, 0, 2)
    if not has_quantiles and tuple(levels) not in (LEVELS, ()):
        raise ValueError(f"quantiles cannot be given: {reason}")
    tables = _symbol_tables(chunked)
    return Forecast(
        by_state(states, chunked.n_substates),
        mean if has_mean else None,
        np.einsum("nk,km->nm", states, tables[0]) if len(tables) == 1 else None,
        quantiles if has_quantiles and len(levels) else None,
    )


def _symbol_tables(chunked: ChunkedFilter) -> list[Array]:
    groups = chunked.model.emission.column_groups(chunked.observed.data)
    tables = (group.family.symbol_probabilities() for group in groups)
    return [table for table in tables if table is not None]


def _forecast_states(chunked: ChunkedFilter, steps: int, future: Covariates | None) -> Array:
    log_likelihood, log_predicted = filter_to_end(chunked.whole)
    chunked.observed.possible(chunked.whole, log_likelihood)
    states, transitions = (
        np.empty((steps + 1, chunked.model.n_states)),
        TransitionEdges(chunked.model, transition_inputs(future)),
    )
    chunked.add_starts(log_predicted[None], chunked.observed.n_rows - 1)
    states[0] = np.exp(chunked.log_filtered_at(chunked.observed.n_rows - 1, log_predicted))
    for begin, end in transitions.stretches(0, steps):
        _propagate(*transitions.into(begin, end), states[begin : end + 1])
    return states[1:]


def _simulate_states(
    chunked: ChunkedFilter, states: Array, future: Covariates | None, rng: Any, paths: Array
) -> None:
    """The forecast states are a filter that has seen nothing, so paths are drawn as from one."""
    roles = np.full(len(states), CONTINUES, np.int8)
    roles[-1] = ENDS
    with np.errstate(divide="ignore"):
        table = np.log(states)
    transitions = TransitionEdges(chunked.model, transition_inputs(future), in_logs=True)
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
    covariates: Covariates | None = None,
) -> Array:
    """The least x with Σₖ weights[n, k] P(column ≤ x | k) ≥ level, as `(n, levels, columns)`."""
    # Far ahead the weights stop changing, and with them the quantiles.
    covariates = covariates if family.covariate_keys() else None
    is_new = np.append(True, (weights[1:] != weights[:-1]).any(axis=1) | bool(covariates))
    distinct = weights[is_new]
    found = np.empty((len(distinct), len(levels), n_columns))
    targets = np.tile(levels[:, None], n_columns) * (1 - _ROUNDING * family.discrete)
    invert = _invert_on_circle if family.circular else _invert
    size = _BATCH_ENTRIES // (targets.size * weights.shape[1] + 1) + 1
    for first in range(0, len(distinct) if len(levels) else 0, size):
        rows = np.arange(first, min(first + size, len(distinct)))
        own = family.at(covariates and covariates[rows.repeat(len(levels))])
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
