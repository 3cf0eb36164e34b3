"""The states and observations that follow the last sequence."""

from typing import Any, NamedTuple

import numpy as np

from fasthmm import checks
from fasthmm.emissions.base import Emission
from fasthmm.emissions.categorical import Categorical
from fasthmm.kernels.jit import Array, kernel
from fasthmm.queries.course import Course
from fasthmm.queries.ending import filter_to_end
from fasthmm.queries.limits import require_result_fits
from fasthmm.queries.moves import Mover
from fasthmm.queries.quantiles import mixture_quantiles

LEVELS = (0.05, 0.5, 0.95)


class Forecast(NamedTuple):
    """Row i is i + 1 steps ahead. What the family does not define is None."""

    states: Array
    """p(state), as `(steps, K)`."""
    mean: Array | None
    """The expected observation, as `(steps, columns)`."""
    probabilities: Array | None
    """p(symbol), as `(steps, symbols)`."""
    quantiles: Array | None
    """Of each column by itself, as `(steps, levels, columns)`."""


def read_levels(quantiles: Any) -> Array:
    levels = checks.as_floats(() if quantiles is None else quantiles, "quantiles")
    if levels.ndim > 1:
        raise ValueError(f"quantiles must be a list of levels, but has shape {levels.shape}")
    checks.require_between(levels, "quantiles", "strictly between 0 and 1", 0.0, 1.0)
    return levels.ravel()


def require_forecast_fits(course: Course, steps: int, levels: Array) -> None:
    emission, n_columns = course.model.emission, course.observed.data.n_columns
    is_symbol = isinstance(emission, Categorical)
    width = emission.emissionprob.shape[1] if is_symbol else n_columns * (1 + len(levels))
    require_result_fits(steps, course.model.n_states + width, f"a forecast of steps={steps:,}")


def forecast(course: Course, steps: int, levels: Array, future: Array | None) -> Forecast:
    emission, data = course.model.emission, course.observed.data
    states = _forecast_states(course, steps, future)
    if isinstance(emission, Categorical):
        # The mean of the codes of labels would mean nothing.
        mean = None if data.schema.symbols else _mean(emission, states)
        return Forecast(states, mean, np.einsum("nk,km->nm", states, emission.emissionprob), None)
    return Forecast(
        states, _mean(emission, states), None, _quantiles(emission, states, levels, data.n_columns)
    )


def _mean(emission: Emission, states: Array) -> Array | None:
    try:
        means = emission.mean()
    except (NotImplementedError, ValueError):
        return None
    return np.einsum("nk,kd->nd", states, means)


def _quantiles(emission: Emission, states: Array, levels: Array, n_columns: int) -> Array | None:
    if not len(levels):
        return None
    try:
        emission.cdf(np.zeros((1, n_columns)))
    except ValueError as error:
        if tuple(levels) == LEVELS:
            return None
        raise ValueError(f"quantiles cannot be given: {error}") from None
    return mixture_quantiles(emission, states, levels, n_columns)


def _forecast_states(course: Course, steps: int, future: Array | None) -> Array:
    log_likelihood, log_predicted = filter_to_end(course.whole)
    course.observed.possible(course.whole, log_likelihood)
    states, mover = np.empty((steps + 1, course.model.n_states)), Mover(course.model, future)
    states[0] = np.exp(course.log_filtered_at(course.observed.n_rows - 1, log_predicted))
    for begin, end in mover.stretches(0, steps):
        _propagate(*mover.into(begin, end), states[begin : end + 1])
    return states[1:]


@kernel
def _propagate(offsets: Array, sources: Array, weights: Array, states: Array) -> None:
    """Fill each row after the first. No evidence arrives, so what underflows cannot come back."""
    for t in range(len(states) - 1):
        step, total = min(t, len(weights) - 1), 0.0
        for state in range(states.shape[1]):
            arriving = 0.0
            for edge in range(offsets[state], offsets[state + 1]):
                arriving += states[t, sources[edge]] * weights[step, edge]
            states[t + 1, state] = arriving
            total += arriving
        for state in range(states.shape[1]):
            states[t + 1, state] /= total
