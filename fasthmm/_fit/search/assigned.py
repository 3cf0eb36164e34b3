"""A family's statistics under given responsibilities, in place of those that an E-step finds."""

from collections.abc import Set

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import Dataset
from fasthmm._engine import Statistics
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_FEW_ROWS = 20


def posteriors(model: Model, sample: Observations) -> Array:
    """γ as `(T, K)`, with zeros for an impossible sequence."""
    table = np.zeros((sample.n_rows, model.n_states))
    if not np.isfinite(engine.smooth(sample.problem(model), table, in_fit=True).sum()):
        np.nan_to_num(table, copy=False)
    return table


def likeliest_states(model: Model, sample: Observations) -> Array:
    """The state with the largest γ at each row."""
    path = np.zeros(sample.n_rows, np.int64)
    engine.smooth(sample.problem(model), None, path, in_fit=True)
    return path


def log_densities(family: Emission, data: Dataset, n_states: int) -> Array:
    """Of each row in each state, as `(T, K)`."""
    return engine.log_densities(family.likelihoods(data), n_states, data.bounds, 0, data.n_rows)


def densest_components(densities: Array, path: Array, n_states: int) -> Array:
    """For each row, the column of the `(T, K M)` `densities` that is largest in its state."""
    by_state = densities.reshape(len(path), n_states, -1)
    return path * by_state.shape[2] + by_state[np.arange(len(path)), path].argmax(axis=1)


def has_free_components(family: Emission, free: Set[str]) -> bool:
    return family.unimodal() is not family and family.values().keys() <= free


def component_labels(mixture: Emission, sample: Observations, path: Array) -> Array:
    """For each row, the densest component of its state, counted through all states."""
    components, n_states = mixture.unimodal(), len(mixture.mean())
    densities = log_densities(components, sample.data, len(components.mean()))
    return densest_components(densities, path, n_states)


def fitted_components(mixture: Emission, sample: Observations, labels: Array) -> Emission:
    """`mixture`, with each component started from the rows that `labels` gives it."""
    components = mixture.unimodal()
    count = len(components.mean())
    sums = assigned_statistics(components, sample, labels, count, starting=True)
    sizes = np.bincount(labels + 1, minlength=count + 1)[1:] + 1.0
    return mixture.with_components(components.m_step(sums, components.values().keys()), sizes)


def assigned_statistics(
    emission: Emission,
    sample: Observations,
    responsibilities: Array,
    n_states: int,
    *,
    starting: bool = False,
) -> Statistics:
    """`responsibilities` is a `(T, K)` table, or one state for each row, with -1 for none.

    When `starting`, a state with few rows also gets a faint copy of the whole sample, so that it
    does not begin on a single point. For the others, far rows would swamp a tight spread.
    """
    if responsibilities.ndim == 2:
        rows = responsibilities.sum(axis=0)
    else:
        rows = np.bincount(responsibilities + 1, minlength=n_states + 1)[1:]
    faint = (rows < _FEW_ROWS) * (0.5 * starting / len(responsibilities))
    bounds, weights = sample.engine_sequences()
    by_row = sample.row_weights() if len(weights) else weights
    likelihoods = emission.likelihoods(sample.data)
    return engine.weighted_statistics(likelihoods, bounds, responsibilities, faint, by_row)
