"""Between a family's lanes and the `(T, K)` tables that hooks speak in."""

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.emission import Emission
from fasthmm._typing import Array


class Replaced(engine.Table):
    """The statistics of `likelihoods`, under log-densities from a table."""

    def __init__(self, likelihoods: Likelihoods, log_densities: Array) -> None:
        super().__init__(log_densities)
        self.likelihoods, self.n_statistics = likelihoods, likelihoods.n_statistics
        self.width = likelihoods.width + log_densities.shape[1]
        self.cost = self.cost + likelihoods.cost

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics()

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        own = self.likelihoods.read(window)
        # A family may keep what it finds on the way to its densities.
        self.likelihoods.log_density(window, own, window.buffer(weights.shape[1]))
        self.likelihoods.accumulate(window, own, weights, sums)


def refuse_state_lags(family: Emission) -> None:
    if family.n_state_lags:
        raise ValueError("hooks see one density for each state, but form='mean' has no such table")


def log_densities(family: Emission, data: Dataset, n_states: int) -> Array:
    refuse_state_lags(family)
    return engine.log_densities(family.likelihoods(data), n_states, data.bounds, 0, data.n_rows)


def weighted_sums(family: Emission, data: Dataset, posteriors: Array) -> Statistics:
    refuse_state_lags(family)
    none = np.zeros(posteriors.shape[1])
    return engine.weighted_statistics(family.likelihoods(data), data.bounds, posteriors, none)
