"""Outcomes that are 0 or 1."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, maximum, splat, store
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns
from fasthmm.emissions._exponential.linear import LinearLikelihoods

_PARAMETERS = (Parameter("probs", "e", "probability"),)


@dataclass(eq=False)
class Bernoulli(columns.ByColumn):
    """`probs[k, d]` is the chance that column d is 1, true or the second label, in state k."""

    probs: Any = None

    discrete = True
    takes_labels = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        data.require_counts(2, "0 or 1, or one of two labels")

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        return self.replace(probs=np.tile(columns.column_means(data.values, 0.5), (n_states, 1)))

    def likelihoods(self, data: Dataset) -> Likelihoods:
        slopes = np.empty((len(self.probs), 2, data.n_columns))
        with np.errstate(divide="ignore"):
            slopes[:, 0], slopes[:, 1] = np.log(self.probs), np.log1p(-self.probs)
        return _BernoulliLikelihoods(slopes, np.zeros(self.probs.shape), data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "probs" not in free:
            return self
        ones, zeros, _ = sums["features"].transpose(1, 0, 2)
        return self.replace(probs=columns.share(ones, zeros, self.probs))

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
def _fill(values: Array, features: Array) -> None:
    for t in range(len(values)):
        for d in range(values.shape[1]):
            store(features, maximum(load(values, t, d), 0.0), t, d)
            store(features, maximum(1.0 - load(values, t, d), 0.0), t, values.shape[1] + d)
        store(features, splat(0.0), t, features.shape[1] - 1)
