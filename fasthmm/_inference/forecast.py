"""The states and observations that follow the last sequence."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._inference.columns import families
from fasthmm._inference.course import CONTINUES, ENDS, Course, Part
from fasthmm._inference.ending import filter_to_end
from fasthmm._inference.limits import require_result_fits
from fasthmm._inference.mixtures import mixture_mean, mixture_quantiles
from fasthmm._inference.moves import Mover
from fasthmm._inference.sampling import draw_part
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions.autoregressive import Autoregressive
from fasthmm.emissions.categorical import Categorical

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


def require_forecast_fits(course: Course, steps: int, levels: Array, n_simulations: int) -> None:
    model, data = course.model, course.observed.data
    width = model.n_states + data.n_columns * (1 + len(levels))
    width += sum(table.shape[1] for table in _symbol_tables(course))
    require_result_fits(steps, width, f"a forecast of steps={steps:,}")
    if model.emission.n_lags and steps > 1:
        what = f"n_simulations={n_simulations:,} runs of steps={steps:,}"
        require_result_fits(n_simulations * steps, 3 * data.n_columns + 2, what)


def forecast(
    course: Course, steps: int, levels: Array, future: Array | None, n_simulations: int, rng: Any
) -> Forecast:
    data, states = course.observed.data, _forecast_states(course, steps, future)
    mean = np.full((steps, data.n_columns), np.nan)
    quantiles = np.full((steps, len(levels), data.n_columns), np.nan)
    has_mean = has_quantiles = False
    paths = np.empty(
        (n_simulations if course.observed.n_lags and steps > 1 else 0, steps), np.int64
    )
    if len(paths):
        _simulate_states(course, states, future, rng, paths)
    reason = "symbols have no order"
    for family, own in families(course.model.emission, data):
        if isinstance(family, Autoregressive):
            history = data.values[-family.n_lags :, own].astype(np.float64)
            if not np.isnan(history).any():
                found = _from_history(family, history, states, levels, paths, rng)
                mean[:, own], quantiles[..., own] = found
            has_mean = has_quantiles = True
            continue
        if not data.schema.symbols.keys() & own:  # The mean of labels' codes would mean nothing.
            with suppress(NotImplementedError, ValueError):  # Where the family defines none.
                mean[:, own], has_mean = mixture_mean(family, states), True
        if len(levels) and not isinstance(family, Categorical):
            try:
                quantiles[..., own] = mixture_quantiles(family, states, levels, len(own))
                has_quantiles = True
            except ValueError as error:
                reason = str(error)
    if not has_quantiles and tuple(levels) not in (LEVELS, ()):
        raise ValueError(f"quantiles cannot be given: {reason}")
    tables = _symbol_tables(course)
    return Forecast(
        states,
        mean if has_mean else None,
        np.einsum("nk,km->nm", states, tables[0]) if len(tables) == 1 else None,
        quantiles if has_quantiles and len(levels) else None,
    )


def _symbol_tables(course: Course) -> list[Array]:
    parts = families(course.model.emission, course.observed.data)
    return [family.emissionprob for family, _ in parts if isinstance(family, Categorical)]


def _from_history(
    family: Any, history: Array, states: Array, levels: Array, paths: Array, rng: Any
) -> tuple[Array, Array]:
    """The mean and quantiles of an autoregression: exact for one step, and then simulated."""
    first, n_columns = family.given(history), history.shape[1]
    mean = mixture_mean(first, states[:1])
    quantiles = mixture_quantiles(first, states[:1], levels, n_columns)
    if len(states) == 1:
        return mean, quantiles
    later = family.simulate(paths, history, rng)[:, 1:]
    found = np.quantile(later, levels, axis=0).transpose(1, 0, 2)
    return np.concatenate([mean, later.mean(axis=0)]), np.concatenate([quantiles, found])


def _forecast_states(course: Course, steps: int, future: Array | None) -> Array:
    log_likelihood, log_predicted = filter_to_end(course.whole)
    course.observed.possible(course.whole, log_likelihood)
    states, mover = np.empty((steps + 1, course.model.n_states)), Mover(course.model, future)
    states[0] = np.exp(course.log_filtered_at(course.observed.n_rows - 1, log_predicted))
    for begin, end in mover.stretches(0, steps):
        _propagate(*mover.into(begin, end), states[begin : end + 1])
    return states[1:]


def _simulate_states(
    course: Course, states: Array, future: Array | None, rng: Any, paths: Array
) -> None:
    """The forecast states are a filter that has seen nothing, so paths are drawn as from one."""
    roles = np.full(len(states), CONTINUES, np.int8)
    roles[-1] = ENDS
    with np.errstate(divide="ignore"):
        table = np.log(states)
    mover = Mover(course.model, future, in_logs=True)
    draw_part(mover, Part(0, len(states), False, False), table, roles, rng, paths)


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
