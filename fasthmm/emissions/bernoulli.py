"""Outcomes that are 0 or 1."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, maximum, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import share
from fasthmm.emissions._linear import LinearLikelihoods, Observed

_PARAMETERS = (Parameter("probs", "e", "probability"),)
_ONES, _ZEROS, _SEEN = range(3)  # The weighted counts in the statistic "features".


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
        return _BernoulliLikelihoods(self.probs, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "probs" not in free:
            return self
        _maximize(sums["features"], self.probs, probs := np.empty(self.probs.shape))
        return self.replace(probs=probs)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        counts = sums["features"]
        value, slopes = columns.binomial_terms(counts[:, _ONES], counts[:, _ZEROS], self.probs)
        return value, {"probs": slopes}

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        probs = self.probs.take(states, axis=0)
        return (rng.random(probs.shape) < probs).astype(np.int64)

    def mean(self) -> Array:
        return self.probs.copy()

    def cdf(self, values: Array) -> Array:
        return columns.count_cdf(values[:, None], 1 - self.probs * (values[:, None] < 1))


class _BernoulliLikelihoods(LinearLikelihoods):
    """log p(x) = x logit p + log(1 - p). For p = 1 it has no such form, and zeros are ruled out."""

    def __init__(self, probs: Array, data: Dataset) -> None:
        _find_terms(probs, terms := np.empty((len(probs), 2, data.n_columns)))
        super().__init__(terms, data)
        self.probs = probs

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, features)

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        super().log_density(window, observed, out)
        _rule_out_zeros(observed.values, self.probs, out)

    def new_statistics(self) -> Statistics:
        return {"features": recordable.zeros((len(self.probs), 3, self.probs.shape[1]))}

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        self.add_features(window, observed, weights, own := recordable.zeros(self.shape))
        _add_counts(own, sums["features"])


@kernel
def _find_terms(probs: Array, terms: Array) -> None:
    for k in range(len(probs)):
        for d in range(probs.shape[1]):
            chance = load(probs, k, d)
            of_zero = math.log1p(-chance) if chance < 1 else 0.0
            store(terms, math.log(chance) - of_zero, k, 0, d)
            store(terms, of_zero, k, 1, d)


@kernel
def _rule_out_zeros(values: Array, probs: Array, out: Array) -> None:
    for k in range(len(probs)):
        for d in range(probs.shape[1]):
            for t in range(0 if load(probs, k, d) < 1 else len(out)):
                store(out, where(load(values, t, d) == 0.0, -math.inf, load(out, t, k)), t, k)


@kernel
def _add_counts(features: Array, counts: Array) -> None:
    for k in range(len(counts)):
        for d in range(counts.shape[2]):
            ones, seen = load(features, k, 0, d), load(features, k, 1, d)
            counts[k, _ONES, d] += ones
            counts[k, _ZEROS, d] += maximum(seen - ones, 0.0)
            counts[k, _SEEN, d] += seen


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
        store(features, splat(0.0), t, features.shape[1] - 1)
