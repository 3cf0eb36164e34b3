"""Log-densities that are linear in a few features of the data."""

import math
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import log_factorial
from fasthmm._simd.vectors import load, maximum, store, where
from fasthmm._typing import Array

# Stands for a slope of -inf, whose product with a feature of zero has to be zero.
_NEVER = -1e308


class Observed(NamedTuple):
    values: Array  # NaN where missing.
    features: Array  # Each feature for all columns, then 1 where a value is seen, then the base.


class LinearLikelihoods(Likelihoods):
    """log p = base(x) + Σ constants[k, d] + Σ slopes[k, f, d] feature_f(x_d), over the seen d.

    A slope may be -inf if its feature is a count. The statistic "features" is `(K, F + 1, D)`:
    the weighted sum of each feature, and last the weight of the values that were seen.
    """

    def __init__(self, slopes: Array, constants: Array, data: Dataset) -> None:
        n_states, n_features, n_columns = slopes.shape
        self.values, self.has_missing = data.values, data.has_missing
        self.shape = (n_states, n_features + 1, n_columns)
        self.n_varying = n_features * n_columns
        if not self.has_missing:
            constants = constants.sum(axis=1, keepdims=True)
        self.slopes = np.concatenate((slopes.reshape(n_states, -1), constants), axis=1)
        np.maximum(self.slopes, _NEVER, out=self.slopes)
        self.width, self.n_statistics = n_columns + self.slopes.shape[1] + 1, math.prod(self.shape)
        self.cost = 0.8 * n_states + 2.0 * n_columns + 0.1 * self.slopes.size

    def fill(self, values: Array, features: Array) -> None:
        """Write the features, as 0 where a value is missing, and the base in the last column."""
        raise NotImplementedError

    def read(self, window: Window) -> Observed:
        values, features = window.gather(self.values), window.buffer(self.slopes.shape[1] + 1)
        features[:, self.n_varying : -1] = values == values if self.has_missing else 1.0
        self.fill(values, features)
        return Observed(values, features)

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, len(out)):
            products(observed.features[begin:end], self.slopes, out[begin:end])

    def new_statistics(self) -> Statistics:
        return {"features": np.zeros(self.shape)}

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        self.add_features(window, observed, weights, sums["features"])

    def add_features(self, window: Window, observed: Observed, weights: Array, out: Array) -> None:
        flat = np.zeros(self.slopes.shape)
        window.add_outer_products(weights, observed.features, flat)
        out[:, :-1] += flat[:, : self.n_varying].reshape(len(flat), -1, self.shape[2])
        out[:, -1] += flat[:, self.n_varying :]


@inline
def put_counts(values: Array, t: int, base: Any, log_factorials: Array, features: Array) -> None:
    """One step's features for counts: themselves, and `base` - Σ log count!."""
    for d in range(values.shape[1]):
        count = maximum(load(values, t, d), 0.0)
        store(features, count, t, d)
        base -= log_factorial(count, log_factorials)
    store(features, base, t, features.shape[1] - 1)


@kernel
def products(features: Array, slopes: Array, out: Array) -> None:
    """out[t, k] = features[t, -1] + Σ slopes[k, f] features[t, f], for four states at a time."""
    last = len(slopes) - 1
    for t in range(len(out)):
        for k in range(0, len(slopes), 4):
            k1, k2, k3 = min(k + 1, last), min(k + 2, last), min(k + 3, last)
            a = b = c = d = load(features, t, features.shape[1] - 1)
            for f in range(slopes.shape[1]):
                feature = load(features, t, f)
                a += feature * load(slopes, k, f)
                b += feature * load(slopes, k1, f)
                c += feature * load(slopes, k2, f)
                d += feature * load(slopes, k3, f)
            store(out, where(d > _NEVER / 2, d, -math.inf), t, k3)
            store(out, where(c > _NEVER / 2, c, -math.inf), t, k2)
            store(out, where(b > _NEVER / 2, b, -math.inf), t, k1)
            store(out, where(a > _NEVER / 2, a, -math.inf), t, k)
