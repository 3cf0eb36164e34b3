"""Log-densities and statistics of gamma distributions, with or without a mass at zero."""

import math
from typing import Any

import numpy as np

from fasthmm._data import Dataset
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, log_peak
from fasthmm._simd.vectors import load, maximum, splat, store, total, where
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns
from fasthmm.emissions._exponential.spread import FEATURE_ROUNDING, LINEAR_PRECISION, Spread
from fasthmm.emissions._exponential.tight import TightLikelihoods

# The features. Without a mass at zero, the weight of what is seen takes the place of POSITIVE.
VALUE, LOG, POSITIVE, ZERO = range(4)


class GammaLikelihoods(TightLikelihoods):
    """Its spread is that of the positive values."""

    def __init__(self, means: Array, shapes: Array, zero_mass: Array | None, data: Dataset) -> None:
        self.means, self.shapes, self.divergence = means, shapes, divergence
        self.linear = shapes.max() < LINEAR_PRECISION
        slopes = np.empty((len(means), 2 if zero_mass is None else 4, means.shape[1]))
        self.peaks, constants = np.empty(means.shape), np.empty(means.shape)
        _terms(means, shapes, self.peaks, constants, slopes)
        self.log_zero_mass = self.peaks  # Without the mass there is no zero to read it.
        if zero_mass is not None:
            self.log_zero_mass = slopes[:, ZERO] = columns.log_or_never(zero_mass)
            positive = columns.log_or_never(1 - zero_mass)
            self.peaks, slopes[:, POSITIVE] = self.peaks + positive, constants + positive
            constants[:] = 0
        super().__init__(slopes, constants, data)
        self.cost += 0 if self.linear else 1.5 * means.size

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, self.shape[1] > ZERO, features)

    def tight_densities(self, values: Array, features: Array, out: Array) -> None:
        _tight_densities(
            values, features, self.means, self.shapes, self.peaks, self.log_zero_mass, out
        )

    def spread_of(self, features: Array) -> Spread:
        return spread_of(features)

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        _add_scatter(values, features, weights, spread.mean, spread.scatter)


def spread_of(features: Array) -> Spread:
    """The spread that sums of features show, or their rounding if that is more."""
    count = features[:, POSITIVE].copy()
    mean = np.maximum(columns.ratio(features[:, VALUE], count, 1.0), 1e-300)
    logs = np.log(mean)
    rounding = count * FEATURE_ROUNDING * (1 + abs(logs))
    return Spread(divergence, count, mean, np.maximum(count * logs - features[:, LOG], rounding))


def divergence(values: Array, means: Array) -> Array:
    """r - 1 - log r, for r = values / means."""
    _divergences(values, means, out := np.empty(means.shape))
    return out


@inline
def _divergence(value: Any, log_value: Any, mean: float, log_mean: float) -> Any:
    return deviance(1.0, (value - mean) * (1 / mean), log_value - log_mean)


@kernel
def _divergences(values: Array, means: Array, out: Array) -> None:
    for k in range(len(out)):
        for d in range(out.shape[1]):
            value, mean = values[k, d], means[k, d]
            out[k, d] = min(_divergence(value, math.log(value), mean, math.log(mean)), 1e300)


@kernel
def _terms(means: Array, shapes: Array, peaks: Array, constants: Array, slopes: Array) -> None:
    """`peaks` is the log-density of log x, at the mean."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            shape, mean = shapes[k, d], means[k, d]
            peaks[k, d] = log_peak(shape) + math.log(shape)
            constants[k, d] = peaks[k, d] + shape * (1 - math.log(mean))
            slopes[k, VALUE, d], slopes[k, LOG, d] = -shape / mean, shape - 1


@kernel
def _fill(values: Array, with_zeros: bool, features: Array) -> None:
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            value = load(values, t, d)
            store(features, maximum(value, 0.0), t, VALUE * size + d)
            store(features, where(value > 0.0, log(value), 0.0), t, LOG * size + d)
            if with_zeros:
                store(features, where(value > 0.0, 1.0, 0.0), t, POSITIVE * size + d)
                store(features, where(value == 0.0, 1.0, 0.0), t, ZERO * size + d)
        store(features, splat(0.0), t, features.shape[1] - 1)


@kernel
def _tight_densities(
    values: Array,
    features: Array,
    means: Array,
    shapes: Array,
    peaks: Array,
    log_zero_mass: Array,
    out: Array,
) -> None:
    n_states, size = means.shape
    for k in range(n_states):
        for d in range(size):
            mean, log_mean = means[k, d], math.log(means[k, d])
            for t in range(len(out)):
                value, log_value = load(values, t, d), load(features, t, LOG * size + d)
                misfit = load(shapes, k, d) * _divergence(value, log_value, mean, log_mean)
                other = where(value == 0.0, load(log_zero_mass, k, d), 0.0)
                density = where(value > 0.0, load(peaks, k, d) - log_value - misfit, other)
                store(out, density + (load(out, t, k) if d else splat(0.0)), t, k)


@kernel
def _add_scatter(
    values: Array, features: Array, weights: Array, means: Array, scatter: Array
) -> None:
    n_states, size = means.shape
    for k in range(n_states):
        for d in range(size):
            mean, log_mean, lanes = means[k, d], math.log(means[k, d]), splat(0.0)
            for t in range(len(values)):
                value, weight = load(values, t, d), load(weights, t, k)
                term = _divergence(value, load(features, t, LOG * size + d), mean, log_mean)
                lanes += where((value > 0.0) & (weight > 0.0), weight * term, 0.0)
            scatter[k, d] += total(lanes)
