"""Positive sizes, such as step lengths or rainfall, which may also be exactly zero."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, digamma_gap, log_peak
from fasthmm._simd.vectors import load, maximum, minimum, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import LEAST_WEIGHT, share
from fasthmm.emissions._linear import (
    FEATURE_ROUNDING,
    LINEAR_PRECISION,
    CentredLikelihoods,
    Spread,
    add_divergences,
)
from fasthmm.emissions._zeros import ZERO_MASS, WithZeroMass

_PARAMETERS = (
    Parameter("means", "e", "positive"),
    Parameter("sds", "e", "positive"),
    ZERO_MASS,
)
_LARGEST_VALUE = 1e150
# The features. Without a mass at zero, the weight of what is seen takes the place of _POSITIVE.
_VALUE, _LOG, _POSITIVE, _ZERO = range(4)


@dataclass(eq=False)
class Gamma(WithZeroMass, columns.Capped):
    """Positive sizes, such as step lengths or rainfall, which may also be exactly zero.

    With the shape a = (μ / sd)², the density is (1 - p₀) (a / μ)ᵃ xᵃ⁻¹ exp(-a x / μ) / Γ(a). The
    columns are independent given the state. A fit keeps the spread of a state above about 1% of the
    finest spacing in the data.

    Parameters
    ----------
    means : array-like of shape (K, D) or (K,), optional
        μ, the mean of the positive values.
    sds : array-like of shape (K, D) or (K,), optional
        The standard deviation of the positive values.
    zero_mass : bool or array-like of shape (K, D) or (K,), default False
        p₀, the chance of an exact zero. False refuses zeros, and True has their chance fitted.

    Examples
    --------
    >>> from fasthmm.emissions import Gamma
    >>> X, states = [0, 0.2, 0.4, 0, 3, 5], [0, 0, 0, 0, 1, 1]
    >>> family = fasthmm.HMM(2, Gamma(zero_mass=True)).fit(X, states=states).emission_
    >>> family.means.ravel(), family.zero_mass.ravel()
    (array([0.3, 4. ]), array([0.5, 0. ]))
    """

    means: Values = None
    sds: Values = None
    zero_mass: Values = False

    log_scale = True
    is_recordable = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[: 2 + self.has_zeros]

    def shapes(self) -> Array:
        """The shape parameters, (mean / sd)².

        Returns
        -------
        ndarray of shape (K, D)
            What SciPy calls a.

        Examples
        --------
        >>> from fasthmm.emissions import Gamma
        >>> Gamma(means=[6.0], sds=[2.0]).checked(1).shapes()
        array([[9.]])
        """
        with np.errstate(over="ignore"):
            return np.minimum(np.maximum((self.means / self.sds) ** 2, 1e-300), 1e300)

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if data.low < 0 and self.has_zeros:
            data.require(lambda x: x >= 0, "numbers from 0 up")
        if data.low <= 0 and not self.has_zeros:
            data.require(lambda x: x > 0, "positive numbers (zeros need zero_mass=True)")

    def prepare(self, n_states: int, data: Dataset) -> Self:
        if data.high > _LARGEST_VALUE:
            data.require(lambda x: x <= _LARGEST_VALUE, "numbers of size 1e150 at most")
        return super().prepare(n_states, data)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        positive = data.values > 0
        count = positive.sum(axis=0)
        total = np.where(positive, data.values, 0).astype(np.float64).sum(axis=0)
        means = columns.ratio(total, count, 1.0)
        squares = (np.where(positive, data.values / means - 1, 0) ** 2).sum(axis=0)
        sds = means * np.sqrt(np.maximum(columns.ratio(squares, count, 1.0), 1 / self._cap))
        family = self.replace(means=np.tile(means, (n_states, 1)), sds=np.tile(sds, (n_states, 1)))
        return family._with_first_mass(n_states, data, 1.0)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _GammaLikelihoods(self, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        positive, new = _spread_of(sums["features"]), np.empty((3, *self.means.shape))
        positive += sums["spread"]
        old = self.means, self.sds, self.zero_mass if self.has_zeros else self.sds
        moments = positive.count, positive.mean, positive.scatter
        _maximize(sums["features"], *moments, self._cap, "means" in free, *old, new)
        if "means" in free and "sds" not in free:
            _maximize_means(*moments, self.means, self.sds, new[0])
        return self._with_estimates(new, free)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        positive, shapes = _spread_of(sums["features"]), self.shapes()
        positive += sums["spread"]
        count, scatter = positive.count, positive.about(self.means)
        normalizers, slopes = columns.gamma_terms(shapes)
        value = float((count * normalizers - shapes * scatter).sum())
        by_log_shape = shapes * (count * slopes - scatter)
        by_log_mean = shapes * count * ((positive.mean - self.means) / self.means)
        gradient = {
            "means": (by_log_mean + 2 * by_log_shape) / self.means,
            "sds": -2 * by_log_shape / self.sds,
        }
        if not self.has_zeros:
            return value, gradient
        more, by_mass = columns.binomial_terms(sums["features"][:, _ZERO], count, self.zero_mass)
        return value + more, gradient | {"zero_mass": by_mass}

    def embed(self, data: Dataset) -> Array:
        """Logarithms, with zeros at half the least positive value."""
        values = data.values.astype(np.float64)
        least = np.fmin.reduce(np.where(values > 0, values, np.nan))
        return np.log(np.where(values == 0, np.maximum(least / 2, 5e-324), values))

    def precisions(self) -> Array:
        return self.shapes()

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        shapes = self.shapes()
        draws = rng.standard_gamma(shapes.take(states, axis=0))
        draws *= (self.means / shapes).take(states, axis=0)
        np.maximum(draws, 5e-324, out=draws)  # A small shape underflows to zero.
        return self._zeroed(draws, states, rng)

    def mean(self) -> Array:
        return self.means * (1 - self.zero_mass)

    def cdf(self, values: Array) -> Array:
        from scipy.special import gammainc

        shapes = self.shapes()
        positive = gammainc(shapes, np.maximum(values[:, None], 0) / self.means * shapes)
        return self._cdf_with_mass(values, positive)


class _GammaLikelihoods(CentredLikelihoods):
    """Its spread is that of the positive values."""

    def __init__(self, family: Gamma, data: Dataset) -> None:
        means, has_zeros, self.divergence = family.means, family.has_zeros, divergence
        self.terms = np.empty((len(means), 5 if has_zeros else 3, data.n_columns))
        self.means, self.shapes, self.peaks = means, np.empty(means.shape), np.empty(means.shape)
        given = means, family.sds, family.zero_mass if has_zeros else means
        self.is_tight = _find_terms(*given, self.shapes, self.peaks, self.terms)
        super().__init__(self.terms, data)
        self.cost += 1.5 * means.size * self.is_tight

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, self.shape[1] > _ZERO, features)

    def centred_densities(self, values: Array, features: Array, out: Array) -> None:
        _centred_densities(values, features, self.means, self.shapes, self.peaks, self.terms, out)

    def spread_of(self, features: Array) -> Spread:
        return _spread_of(features)

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        _add_scatter(values, features, weights, spread.mean, spread.scatter)


@kernel
def _find_terms(
    means: Array, sds: Array, zero_mass: Array, shapes: Array, peaks: Array, terms: Array
) -> bool:
    """Say whether any state is tight. `peaks` is the log-density of log x, at the mean."""
    is_tight = False
    for k in range(len(means)):
        for d in range(means.shape[1]):
            mean, ratio = load(means, k, d), load(means, k, d) / load(sds, k, d)
            shape = minimum(maximum(ratio * ratio, 1e-300), 1e300)
            peak = log_peak(shape) + math.log(shape)
            is_tight = is_tight or shape >= LINEAR_PRECISION
            if terms.shape[1] > _ZERO:
                peak += math.log1p(-load(zero_mass, k, d))
                store(terms, math.log(load(zero_mass, k, d)), k, _ZERO, d)
                store(terms, 0.0, k, _ZERO + 1, d)
            store(terms, -shape / mean, k, _VALUE, d)
            store(terms, shape - 1, k, _LOG, d)
            store(terms, peak + shape * (1 - math.log(mean)), k, _POSITIVE, d)
            store(shapes, shape, k, d)
            store(peaks, peak, k, d)
    return is_tight


@kernel
def _fill(values: Array, with_zeros: bool, features: Array) -> None:
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            value = load(values, t, d)
            store(features, maximum(value, 0.0), t, _VALUE * size + d)
            store(features, where(value > 0.0, log(value), 0.0), t, _LOG * size + d)
            if with_zeros:
                store(features, where(value > 0.0, 1.0, 0.0), t, _POSITIVE * size + d)
                store(features, where(value == 0.0, 1.0, 0.0), t, _ZERO * size + d)
        store(features, splat(0.0), t, features.shape[1] - 1)


def _spread_of(features: Array) -> Spread:
    _find_spread(features, moments := np.empty((3, *features.shape[::2])))
    return Spread(divergence, *moments)


@kernel
def _find_spread(features: Array, moments: Array) -> None:
    """The count, mean and scatter. A scatter below the rounding of the sums is raised to it."""
    for k in range(len(features)):
        for d in range(features.shape[2]):
            count = load(features, k, _POSITIVE, d)
            mean = load(features, k, _VALUE, d) / count if count > LEAST_WEIGHT else 1.0
            mean = maximum(mean, 1e-300)
            log_mean = math.log(mean)
            rounding = count * FEATURE_ROUNDING * (1 + math.fabs(log_mean))
            store(moments, count, 0, k, d)
            store(moments, mean, 1, k, d)
            scatter = count * log_mean - load(features, k, _LOG, d)
            store(moments, maximum(scatter, rounding), 2, k, d)


@kernel
def _maximize(
    features: Array,
    counts: Array,
    averages: Array,
    scatters: Array,
    cap: Array,
    fits_means: bool,
    means: Array,
    sds: Array,
    zero_mass: Array,
    new: Array,
) -> None:
    """Write the likeliest means, sds and masses at zero to the three rows of `new`."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            count, mean, sd = load(counts, k, d), load(means, k, d), load(sds, k, d)
            if count > LEAST_WEIGHT:
                average = load(averages, k, d)
                mean = average if fits_means else mean
                offset = _divergence(average, math.log(average), mean, math.log(mean))
                gap = load(scatters, k, d) / count + offset
                gap = minimum(maximum(gap, 0.25 / load(cap, d)), 1e100)
                # Solve log a - ψ(a) = gap. That is nearly 1 / a, so scaling by the miss converges.
                shape = 0.5 / gap
                for _ in range(40):
                    miss = digamma_gap(shape) / gap
                    shape *= miss
                    if math.fabs(miss - 1) < 1e-14:
                        break
                sd = mean / math.sqrt(minimum(shape, load(cap, d)))
            store(new, mean, 0, k, d)
            store(new, sd, 1, k, d)
            if features.shape[1] > _ZERO:
                mass = share(load(features, k, _ZERO, d), count, load(zero_mass, k, d))
                store(new, mass, 2, k, d)


@kernel
def _maximize_means(
    counts: Array, averages: Array, scatters: Array, means: Array, sds: Array, new: Array
) -> None:
    """With the sd held, the shape moves with the mean, so the average is not the best mean."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            count, mean, sd = load(counts, k, d), load(means, k, d), load(sds, k, d)
            average, step, growth = load(averages, k, d), minimum(sd / mean, 0.25), 2.0
            # Go uphill in log mean by steps that double until the slope turns, and then bisect.
            for turn in range(200 if count > LEAST_WEIGHT else 0):
                gap = load(scatters, k, d) / count
                gap += _divergence(average, math.log(average), mean, math.log(mean))
                shape = minimum(maximum((mean / sd) * (mean / sd), 1e-300), 1e300)
                slope = (average - mean) / mean + 2 * (digamma_gap(shape) - gap)
                if turn and (slope > 0) != (step > 0):
                    growth = 0.5
                step = math.copysign(minimum(math.fabs(step) * growth, 8.0), slope)
                if math.fabs(step) < 1e-16:
                    break
                mean *= math.exp(step)
            store(new, mean, k, d)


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
            out[k, d] = minimum(_divergence(value, math.log(value), mean, math.log(mean)), 1e300)


@inline
def _divergence_at(values: Array, features: Array, t: int, d: int, mean: float) -> Any:
    """Of one step's values in column d, and 0 for those that are not positive."""
    value, log_value = load(values, t, d), load(features, t, _LOG * values.shape[1] + d)
    return where(value > 0.0, _divergence(value, log_value, mean, math.log(mean)), 0.0)


@kernel
def _centred_densities(
    values: Array,
    features: Array,
    means: Array,
    shapes: Array,
    peaks: Array,
    terms: Array,
    out: Array,
) -> None:
    n_states, size = means.shape
    for k in range(n_states):
        for d in range(size):
            mean, shape = load(means, k, d), load(shapes, k, d)
            at_zero = load(terms, k, _ZERO, d) if terms.shape[1] > _ZERO else 0.0
            for t in range(len(out)):
                value, log_value = load(values, t, d), load(features, t, _LOG * size + d)
                misfit = shape * _divergence_at(values, features, t, d, mean)
                other = where(value == 0.0, at_zero, 0.0)
                density = where(value > 0.0, load(peaks, k, d) - log_value - misfit, other)
                store(out, density + (load(out, t, k) if d else splat(0.0)), t, k)


@kernel
def _add_scatter(
    values: Array, features: Array, weights: Array, means: Array, scatter: Array
) -> None:
    add_divergences(_divergence_at, values, features, weights, means, scatter)
