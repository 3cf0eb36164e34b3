"""Exponential families: log-densities that are linear in a few features of the data.

Densities and statistics are then two matrix products. A very tight state would lose its digits in
them, so `CentredLikelihoods` can also measure each value from the state's mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, log_factorial, log_peak
from fasthmm._simd.vectors import REGISTER, load, load_register, maximum, splat, store, total, where
from fasthmm._typing import Array
from fasthmm.emissions._by_column import LEAST_WEIGHT

# Above this shape or concentration, sums of features cancel too far, and states are centred.
LINEAR_PRECISION = 1e5
FEATURE_ROUNDING = 1e-14  # What a mean of features may be off by, relative to their size.
# Stands for a slope of -inf, whose product with a feature of zero has to be zero.
_NEVER = -1e308


class Observed(NamedTuple):
    values: Array  # NaN where missing.
    features: Array  # Each feature for all columns, then 1 where a value is seen, then the base.


class LinearLikelihoods(Likelihoods):
    """log p = base(x) + Σ terms[k, f, d] feature_f(x_d), over the features f and the seen d.

    `terms` is `(K, F + 1, D)`. Its last feature is the constant 1, and a term may be -inf if its
    feature is a count. The statistic "features" has the same shape: each feature's weighted sum.
    """

    def __init__(self, terms: Array, data: Dataset, with_gaps: bool = False) -> None:
        n_states, n_features, n_columns = self.shape = terms.shape
        self.values, self.has_missing = data.values, data.has_missing or with_gaps
        self.n_varying = (n_features - 1) * n_columns
        # Without gaps, all columns share one constant feature.
        self.slopes = np.empty((n_states, self.n_varying + (n_columns if self.has_missing else 1)))
        _pack(terms.reshape(n_states, -1), self.slopes)
        self.width, self.n_statistics = n_columns + self.slopes.shape[1] + 1, terms.size
        self.cost = 0.8 * n_states + 2.0 * n_columns + 0.1 * self.slopes.size

    def fill(self, values: Array, features: Array) -> None:
        """Write the features, as 0 where a value is missing, and the base in the last column."""
        raise NotImplementedError

    def read(self, window: Window) -> Observed:
        return self.observe(window, window.gather(self.values))

    def observe(self, window: Window, values: Array) -> Observed:
        features = window.buffer(self.slopes.shape[1] + 1)
        features[:, self.n_varying : -1] = values == values if self.has_missing else 1.0
        self.fill(values, features)
        return Observed(values, features)

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, len(out)):
            _products(observed.features[begin:end], self.slopes, out[begin:end])

    def new_statistics(self) -> Statistics:
        return {"features": recordable.zeros(self.shape)}

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        self.add_features(window, observed, weights, sums["features"])

    def add_features(self, window: Window, observed: Observed, weights: Array, out: Array) -> None:
        packed = recordable.zeros(self.slopes.shape)
        window.add_outer_products(weights, observed.features, packed)
        _add_unpacked(packed, out.reshape(len(out), -1))


@kernel
def _pack(terms: Array, slopes: Array) -> None:
    """Copy each row, and add the terms for which there is no room into its last slope."""
    last = slopes.shape[1] - 1
    for k in range(len(terms)):
        for i in range(last):
            store(slopes, maximum(load(terms, k, i), _NEVER), k, i)
        slope = 0.0
        for i in range(last, terms.shape[1]):
            slope += load(terms, k, i)
        store(slopes, maximum(slope, _NEVER), k, last)


@kernel
def _add_unpacked(packed: Array, sums: Array) -> None:
    last = packed.shape[1] - 1
    for k in range(len(sums)):
        for i in range(sums.shape[1]):
            store(sums, load(sums, k, i) + load(packed, k, i if i < last else last), k, i)


@kernel
def _products(features: Array, slopes: Array, out: Array) -> None:
    """out[t, k] = features[t, -1] + Σ slopes[k, f] features[t, f], for four states at a time."""
    last = len(slopes) - 1
    for t in range(len(out)):
        for k in range(0, len(slopes), 4):
            k1 = k + 1 if k < last else last
            k2 = k1 + 1 if k1 < last else last
            k3 = k2 + 1 if k2 < last else last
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


@kernel
def find_count_terms(rates: Array, exposure: float, terms: Array) -> None:
    """The terms of count · log rate - exposure · rate."""
    size = rates.shape[1]
    for k in range(len(rates)):
        for d in range(0, size - REGISTER + 1, REGISTER):
            store(terms, log(load_register(rates, k, d)), k, 0, d)
        for d in range(size - size % REGISTER, size):
            store(terms, log(load(rates, k, d)), k, 0, d)
        for d in range(size):
            store(terms, -exposure * load(rates, k, d), k, 1, d)


@inline
def put_counts(values: Array, t: int, base: Any, log_factorials: Array, features: Array) -> None:
    """One step's features for counts: themselves, and `base` - Σ log count!."""
    for d in range(values.shape[1]):
        count = maximum(load(values, t, d), 0.0)
        store(features, count, t, d)
        base -= log_factorial(count, log_factorials)
    store(features, base, t, features.shape[1] - 1)


@inline
def add_poisson_densities(
    values: Array, t: int, exposure: Any, rates: Array, terms: Array, out: Array
) -> None:
    """Add one step's log-probabilities, for counts of any size whose means are exposure · rates.

    `terms[:, 0]` holds the logs of the rates.
    """
    log_exposure = log(exposure)
    for d in range(values.shape[1]):
        count = load(values, t, d)
        peak, log_scale = log_peak(count), log_exposure - log(count)
        for k in range(len(rates)):
            shortfall = exposure * load(rates, k, d) - count
            misfit = deviance(count, shortfall, load(terms, k, 0, d) + log_scale)
            store(out, load(out, t, k) + where(count == count, peak - misfit, 0.0), t, k)


@dataclass
class Spread:
    """The weight, mean and scatter of each state's values. All three arrays are `(K, D)`.

    `scatter` is Σ weight · divergence(value, mean). For a Bregman divergence, scatters add up once
    each is moved to the common mean, and nothing cancels.
    """

    divergence: Callable[[Array, Array], Array]
    count: Array
    mean: Array  # Any valid value where the count is 0. Angles are complex numbers.
    scatter: Array

    def about(self, centre: Array) -> Array:
        """The scatter about another centre."""
        scatter = self.divergence(self.mean, centre)
        recordable.multiply(scatter, self.count)
        recordable.add(scatter, self.scatter)
        return scatter

    def __iadd__(self, other: Self) -> Self:
        count = np.empty(self.count.shape)
        mean = np.empty(count.shape, np.promote_types(self.mean.dtype, other.mean.dtype))
        if _pool_means(self.count, self.mean, other.count, other.mean, count, mean):
            recordable.add(scatter := self.about(mean), other.about(mean))
            self.count, self.mean, self.scatter = count, mean, scatter
        return self

    def __imul__(self, weight: float) -> Self:
        recordable.scale(self.count, weight)
        recordable.scale(self.scatter, weight)
        return self


@kernel
def _pool_means(
    count: Array, mean: Array, other_count: Array, other_mean: Array, counts: Array, means: Array
) -> bool:
    """Write the joint counts and means, and say whether the other side has any weight."""
    has_weight = False
    for k in range(len(count)):
        for d in range(count.shape[1]):
            mine, theirs = load(count, k, d), load(other_count, k, d)
            both, has_weight = mine + theirs, has_weight or theirs != 0
            store(counts, both, k, d)
            mine, theirs = (mine / both, theirs / both) if both > LEAST_WEIGHT else (1.0, 0.0)
            means[k, d] = mine * mean[k, d] + theirs * other_mean[k, d]
    return has_weight


class CentredLikelihoods(LinearLikelihoods):
    """Values go to the statistic "features", or to "spread" if any state `is_tight`."""

    is_tight: bool
    divergence: Callable[[Array, Array], Array]
    mean_type: type = float

    def centred_densities(self, values: Array, features: Array, out: Array) -> None:
        raise NotImplementedError

    def spread_of(self, features: Array) -> Spread:
        """The spread that sums of features show."""
        raise NotImplementedError

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        """`add_divergences` from the spread's own mean to its scatter."""
        raise NotImplementedError

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        if not self.is_tight:
            super().log_density(window, observed, out)
            return
        for begin, end in window.slices(self.cost, 0, len(out)):
            steps = slice(begin, end)
            self.centred_densities(observed.values[steps], observed.features[steps], out[steps])

    def new_statistics(self) -> Statistics:
        shape = self.shape[::2]
        # A sum replaces these arrays and does not add to them, so a replay finds them empty.
        empty: list[Array] = [np.zeros(shape), np.ones(shape, self.mean_type), np.zeros(shape)]
        return super().new_statistics() | {"spread": Spread(self.divergence, *empty)}

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        if not self.is_tight:
            super().accumulate(window, observed, weights, sums)
            return
        self.add_features(window, observed, weights, features := recordable.zeros(self.shape))
        spread = self.spread_of(features)
        spread.scatter = recordable.zeros(spread.scatter.shape)
        for begin, end in window.slices(self.cost, window.begin, window.end):
            steps = slice(begin, end)
            self.add_scatter(
                observed.values[steps], observed.features[steps], weights[steps], spread
            )
        sums["spread"] += spread
        if self.shape[1] > 3:  # A spread stands for two features and their weight, and no more.
            is_kept = np.zeros(self.shape)
            is_kept[:, 3:] = 1
            recordable.multiply(features, is_kept)
            recordable.add(sums["features"], features)


@inline
def add_divergences(
    divergence: Any, values: Array, features: Array, weights: Array, means: Array, scatter: Array
) -> None:
    """scatter[k, d] += Σₜ weights[t, k] · divergence(values, features, t, d, means[k, d])."""
    for k in range(len(scatter)):
        for d in range(scatter.shape[1]):
            mean, lanes = means[k, d], splat(0.0)
            for t in range(len(values)):
                weight = load(weights, t, k)
                lanes += where(weight > 0.0, weight * divergence(values, features, t, d, mean), 0.0)
            scatter[k, d] += total(lanes)
