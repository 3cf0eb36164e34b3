"""Outcomes that are 0 or 1."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, maximum, splat, store
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import share
from fasthmm.emissions._linear import LinearLikelihoods

_PARAMETERS = (Parameter("probs", "e", "probability"),)
_ONES, _ZEROS, _SEEN = range(3)  # The features.


@dataclass(eq=False)
class Bernoulli(columns.ByColumn):
    """Outcomes that are 0 or 1, Booleans or two labels, with probability pˣ (1 - p)¹⁻ˣ.

    The columns are independent given the state.

    Parameters
    ----------
    probs : array-like of shape (K, D) or (K,), optional
        p, the chance of 1 or True. With labels it is the chance of the second, in sorted order or
        in that of the categories.

    Examples
    --------
    >>> from fasthmm.emissions import Bernoulli
    >>> model = fasthmm.HMM(2, Bernoulli()).fit([0, 0, 0, 1, 1, 1], states=[0, 0, 0, 0, 1, 1])
    >>> model.emission_.probs.ravel()
    array([0.25, 1.  ])
    """

    probs: Values = None

    discrete = True
    takes_labels = True
    is_recordable = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        data.require_counts(2, "0 or 1, or one of two labels")

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        return self.replace(probs=np.tile(columns.column_means(data.values, 0.5), (n_states, 1)))

    def likelihoods(self, data: Dataset) -> Likelihoods:
        _find_terms(self.probs, terms := np.empty((len(self.probs), 3, data.n_columns)))
        return _BernoulliLikelihoods(terms, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "probs" not in free:
            return self
        _maximize(sums["features"], self.probs, probs := np.empty(self.probs.shape))
        return self.replace(probs=probs)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        ones, up = columns.log_terms(sums["features"][:, _ONES], self.probs)
        zeros, down = columns.log_terms(sums["features"][:, _ZEROS], 1 - self.probs)
        return ones + zeros, {"probs": up - down}

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        probs = self.probs.take(states, axis=0)
        return (rng.random(probs.shape) < probs).astype(np.int64)

    def mean(self) -> Array:
        return self.probs.copy()

    def cdf(self, values: Array) -> Array:
        return columns.count_cdf(values[:, None], 1 - self.probs * (values[:, None] < 1))


class _BernoulliLikelihoods(LinearLikelihoods):
    """Ones and zeros are both counted, so that either may be impossible."""

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, features)


@kernel
def _find_terms(probs: Array, terms: Array) -> None:
    for k in range(len(probs)):
        for d in range(probs.shape[1]):
            store(terms, math.log(load(probs, k, d)), k, _ONES, d)
            store(terms, math.log1p(-load(probs, k, d)), k, _ZEROS, d)
            store(terms, 0.0, k, _SEEN, d)


@kernel
def _maximize(features: Array, old: Array, new: Array) -> None:
    for k in range(len(old)):
        for d in range(old.shape[1]):
            ones, zeros = load(features, k, _ONES, d), load(features, k, _ZEROS, d)
            store(new, share(ones, zeros, load(old, k, d)), k, d)


@kernel
def _fill(values: Array, features: Array) -> None:
    for t in range(len(values)):
        for d in range(values.shape[1]):
            store(features, maximum(load(values, t, d), 0.0), t, d)
            store(features, maximum(1.0 - load(values, t, d), 0.0), t, values.shape[1] + d)
        store(features, splat(0.0), t, features.shape[1] - 1)
