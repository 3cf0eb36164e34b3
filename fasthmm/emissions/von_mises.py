"""Angles in radians."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import cosine_and_sine
from fasthmm._simd.vectors import load, maximum, minimum, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import LEAST_WEIGHT
from fasthmm.emissions._linear import (
    FEATURE_ROUNDING,
    LINEAR_PRECISION,
    CentredLikelihoods,
    Spread,
    add_divergences,
)

_PARAMETERS = (Parameter("means", "e", "angle"), Parameter("concentrations", "e", "non-negative"))
_FULL_TURN = 6.29  # 2π, however it was rounded.
_COSINE, _SINE, _SEEN = range(3)  # The features.


@dataclass(eq=False)
class VonMises(columns.Capped):
    """Angles in radians, with the density exp(κ cos(x - μ)) / (2π I₀(κ)).

    Data may run from -π to π or from 0 to 2π. Fitted means and samples run from -π to π, `mean`
    gives the mean direction, and `cdf` the mass from -π on. The columns are independent given the
    state. A fit keeps the spread of a state above about 1% of the finest spacing in the data.

    Parameters
    ----------
    means : array-like of shape (K, D) or (K,), optional
        μ, the mean direction.
    concentrations : array-like of shape (K, D) or (K,), optional
        κ, from 0 up. At 0 the distribution is uniform.

    Examples
    --------
    >>> from fasthmm.emissions import VonMises
    >>> model = fasthmm.HMM(2, VonMises()).fit([6.2, 0.3, 1.0, 2.0], states=[0, 0, 1, 1])
    >>> model.emission_.means.ravel().round(2)
    array([0.11, 1.5 ])
    """

    means: Values = None
    concentrations: Values = None

    circular = True
    is_recordable = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if max(data.high, -data.low) > _FULL_TURN:
            what = "angles in radians, from -2π to 2π"
            data.require(lambda x: (x >= -_FULL_TURN) & (x <= _FULL_TURN), what)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        total = np.nansum(np.exp(1j * data.values.astype(np.float64)), axis=0, keepdims=True)
        count = (data.values == data.values).sum(axis=0, keepdims=True) + 1.0
        # The extra row has no direction, which keeps the concentration finite.
        points = _spread_of(np.array([total.real, total.imag, count]).reshape(1, 3, -1))
        flat = self.replace(means=np.zeros(count.shape), concentrations=np.zeros(count.shape))
        fitted = flat._fitted(points, self.values().keys()).values()
        return self.with_values({name: np.tile(row, (n_states, 1)) for name, row in fitted.items()})

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _VonMisesLikelihoods(self.means, self.concentrations, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        points = _spread_of(sums["features"])
        points += sums["spread"]
        return self._fitted(points, free)

    def _fitted(self, points: Spread, free: Set[str]) -> Self:
        moments, new = (points.count, points.mean, points.scatter), np.empty((2, *self.means.shape))
        _maximize(*moments, self._cap, "means" in free, self.means, self.concentrations, new)
        return self._with_estimates(new, free)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        from scipy.special import i0e, i1e

        points = _spread_of(sums["features"])
        kappa = self.concentrations
        centres = np.exp(1j * self.means)
        points += sums["spread"]
        count, drop = points.count, points.about(centres) / 2  # Σ weight · (1 - cos(angle - mean)).
        inverse = 1 / np.maximum(kappa, 1e4)
        series = inverse * (4 + inverse + inverse**2) / 8  # Where 1 - I₁ / I₀ would cancel.
        expected_drop = np.where(kappa < 1e4, 1 - i1e(kappa) / i0e(kappa), series)
        return -float((count * np.log(i0e(kappa)) + kappa * drop).sum()), {
            "means": kappa * count * (points.mean / centres).imag,
            "concentrations": count * expected_drop - drop,
        }

    def embed(self, data: Dataset) -> Array:
        """Points on the circle."""
        angles = data.values.astype(np.float64)
        return np.hstack((np.cos(angles), np.sin(angles)))

    def precisions(self) -> Array:
        return self.concentrations

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        means = _wrapped(self.means).take(states, axis=0)
        return rng.vonmises(means, self.concentrations.take(states, axis=0))

    def mean(self) -> Array:
        return self.means.copy()

    def cdf(self, values: Array) -> Array:
        return self._mass_up_to(np.clip(values, -math.pi, math.pi), _wrapped(self.means))

    def mixture_mean(self, weights: Array) -> Array:
        """The mean direction."""
        from scipy.special import i0e, i1e

        lengths = i1e(self.concentrations) / i0e(self.concentrations)
        return np.angle(np.einsum("nk,kd->nd", weights, lengths * np.exp(1j * self.means)))

    def row_cdf(self, data: Dataset, weights: Array) -> Array:
        """The tails of a circle lie opposite the predicted direction, so it is cut there."""
        angles = np.nan_to_num(data.values.astype(np.float64), copy=False)
        centres = self.mixture_mean(weights)
        return self._mass_up_to(_wrapped(angles - centres), _wrapped(self.means - centres[:, None]))

    def _mass_up_to(self, angles: Array, means: Array) -> Array:
        from scipy.stats import vonmises

        concentrations = np.maximum(self.concentrations, 1e-300)
        below = vonmises.cdf(angles[:, None] - means, concentrations)
        return np.clip(below - vonmises.cdf(-math.pi - means, concentrations), 0, 1)


def _wrapped(angles: Array) -> Array:
    return angles - 2 * math.pi * np.round(angles / (2 * math.pi))


class _VonMisesLikelihoods(CentredLikelihoods):
    mean_type = complex

    def __init__(self, means: Array, concentrations: Array, data: Dataset) -> None:
        self.concentrations, self.divergence = concentrations, squared_distance
        self.centres, self.peaks = np.empty(means.shape, complex), np.empty(means.shape)
        terms = np.empty((len(means), 3, data.n_columns))
        self.is_tight = _find_terms(means, concentrations, self.centres, self.peaks, terms)
        super().__init__(terms, data)

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, features)

    def centred_densities(self, values: Array, features: Array, out: Array) -> None:
        _centred_densities(values, features, self.centres, self.concentrations, self.peaks, out)

    def spread_of(self, features: Array) -> Spread:
        return _spread_of(features)

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        _add_scatter(values, features, weights, spread.mean, spread.scatter)


@inline
def _bessel(kappa: float) -> tuple[float, float]:
    """I₀(κ) / exp(κ) and I₁(κ) / I₀(κ): by their power series, or for large κ the asymptotic."""
    i0 = i1 = term = other = n = 1.0
    if kappa < 20:
        square = 0.25 * kappa * kappa
        while term > 1e-17 * i0:
            other *= square / (n * (n + 1))
            term = other * (n + 1)
            i0, i1, n = i0 + term, i1 + other, n + 1
        return i0 * math.exp(-kappa), 0.5 * kappa * i1 / i0
    while term > 1e-17:
        odd, step = 2 * n - 1, 0.125 / n / kappa
        term, other = term * (odd * odd * step), other * ((odd * odd - 4) * step)
        i0, i1, n = i0 + term, i1 + other, n + 1
    return i0 / (math.sqrt(2 * math.pi) * math.sqrt(kappa)), i1 / i0


@kernel
def _find_terms(
    means: Array, concentrations: Array, centres: Array, peaks: Array, terms: Array
) -> bool:
    """Say whether any state is tight. `peaks` is the log-density at the mean."""
    is_tight = False
    for k in range(len(means)):
        for d in range(means.shape[1]):
            cosine, sine = math.cos(load(means, k, d)), math.sin(load(means, k, d))
            kappa = load(concentrations, k, d)
            peak = -math.log(2 * math.pi * _bessel(kappa)[0])
            centres[k, d], is_tight = complex(cosine, sine), is_tight or kappa >= LINEAR_PRECISION
            store(peaks, peak, k, d)
            store(terms, kappa * cosine, k, _COSINE, d)
            store(terms, kappa * sine, k, _SINE, d)
            store(terms, peak - kappa, k, _SEEN, d)
    return is_tight


@kernel
def _fill(values: Array, features: Array) -> None:
    for t in range(len(values)):
        for d in range(values.shape[1]):
            angle = load(values, t, d)
            cosine, sine = cosine_and_sine(angle)
            store(features, where(angle == angle, cosine, 0.0), t, d)
            store(features, where(angle == angle, sine, 0.0), t, values.shape[1] + d)
        store(features, splat(0.0), t, features.shape[1] - 1)


def _spread_of(features: Array) -> Spread:
    shape = features.shape[::2]
    moments = np.empty(shape), np.empty(shape, complex), np.empty(shape)
    _find_spread(features, *moments)
    return Spread(squared_distance, *moments)


@kernel
def _find_spread(features: Array, counts: Array, means: Array, scatters: Array) -> None:
    """Of the angles as complex numbers. No scatter is less than the rounding of the sums."""
    for k in range(len(features)):
        for d in range(features.shape[2]):
            count, x, y = load(features, k, _SEEN, d), 1.0, 0.0
            if count > LEAST_WEIGHT:
                x, y = load(features, k, _COSINE, d) / count, load(features, k, _SINE, d) / count
            means[k, d] = complex(x, y)
            store(counts, count, k, d)
            store(scatters, count * maximum(1 - (x * x + y * y), FEATURE_ROUNDING), k, d)


@kernel
def _maximize(
    counts: Array,
    averages: Array,
    scatters: Array,
    cap: Array,
    fits_means: bool,
    means: Array,
    concentrations: Array,
    new: Array,
) -> None:
    """Write the likeliest means and concentrations to the two rows of `new`."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            count, mean, kappa = load(counts, k, d), load(means, k, d), load(concentrations, k, d)
            if count > LEAST_WEIGHT:
                x, y = averages[k, d].real, averages[k, d].imag
                mean = math.atan2(y, x) if fits_means else mean
                cosine, sine = math.cos(mean), math.sin(mean)
                # Solve I₁(κ) / I₀(κ) = length. `drop` is 1 - length, with its own digits.
                length, dx, dy = x * cosine + y * sine, x - cosine, y - sine
                drop = maximum(0.5 * (load(scatters, k, d) / count + dx * dx + dy * dy), 1e-150)
                if drop < 1e-4:
                    kappa = 1 / (drop * (2 - drop - drop * drop))
                elif length > 1e-150:
                    kappa = length * (2 - length * length) / (1 - length * length)
                    for _ in range(4):  # Newton's method, from within 7%.
                        reached = _bessel(kappa)[1]
                        kappa -= (reached - length) / (1 - reached / kappa - reached * reached)
                else:
                    kappa = 0.0
                kappa = minimum(kappa, load(cap, d))
            store(new, mean, 0, k, d)
            store(new, kappa, 1, k, d)


def squared_distance(points: Array, centres: Array) -> Array:
    _squared_distances(points, centres, out := np.empty(centres.shape))
    return out


@kernel
def _squared_distances(points: Array, centres: Array, out: Array) -> None:
    for k in range(len(out)):
        for d in range(out.shape[1]):
            step = points[k, d] - centres[k, d]
            out[k, d] = step.real * step.real + step.imag * step.imag


@inline
def _squared_chord(values: Array, features: Array, t: int, d: int, centre: complex) -> Any:
    """From `centre` to one step's angles in column d, and 0 for those that are missing."""
    along = load(features, t, d) - centre.real
    across = load(features, t, values.shape[1] + d) - centre.imag
    return where(load(values, t, d) == load(values, t, d), along * along + across * across, 0.0)


@kernel
def _centred_densities(
    values: Array, features: Array, centres: Array, concentrations: Array, peaks: Array, out: Array
) -> None:
    """1 - cos(angle - mean) is half the squared chord between them."""
    for t in range(len(out)):
        for k in range(len(peaks)):
            density = splat(0.0)
            for d in range(peaks.shape[1]):
                angle = load(values, t, d)
                chord = _squared_chord(values, features, t, d, centres[k, d])
                peak = where(angle == angle, load(peaks, k, d), 0.0)
                density += peak - 0.5 * load(concentrations, k, d) * chord
            store(out, density, t, k)


@kernel
def _add_scatter(
    values: Array, features: Array, weights: Array, means: Array, scatter: Array
) -> None:
    add_divergences(_squared_chord, values, features, weights, means, scatter)
