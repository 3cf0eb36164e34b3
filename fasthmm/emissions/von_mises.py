"""Angles in radians."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import i0e, i1e

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import cosine_and_sine
from fasthmm._simd.vectors import load, splat, store, total, where
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns, spread
from fasthmm.emissions._exponential.spread import Spread
from fasthmm.emissions._exponential.tight import TightLikelihoods

_PARAMETERS = (Parameter("means", "e", "angle"), Parameter("concentrations", "e", "non-negative"))
_FULL_TURN = 6.29  # 2π, however it was rounded.


@dataclass(eq=False)
class VonMises(columns.ByColumn):
    """The density is proportional to exp(concentration · cos(angle - mean)).

    Data may run from -π to π or from 0 to 2π. Fitted means and samples run from -π to π.
    """

    means: Any = None
    concentrations: Any = None

    closed_form = False  # A very tight state gets its last digits from a second step.
    circular = True
    _cap: Array = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if max(data.high, -data.low) > _FULL_TURN:
            what = "angles in radians, from -2π to 2π"
            data.require(lambda x: (x >= -_FULL_TURN) & (x <= _FULL_TURN), what)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        angles = spread.sample_rows(data.values)
        cap = spread.precision_cap(angles - np.fmin.reduce(angles))
        return super().prepare(n_states, data).replace(_cap=cap)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        mean = np.nansum(np.exp(1j * data.values.astype(np.float64)), axis=0)
        length = abs(mean) / ((data.values == data.values).sum(axis=0) + 1)
        means, concentrations = np.angle(mean), _concentrations(length, 1 - length)
        return self.replace(
            means=np.tile(means, (n_states, 1)),
            concentrations=np.tile(np.minimum(concentrations, self._cap), (n_states, 1)),
        )

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _VonMisesLikelihoods(self.means, self.concentrations, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        points = _spread_of(sums["features"])
        points += sums["spread"]
        seen, means = points.count > columns.LEAST_WEIGHT, self.means
        if "means" in free:
            means = np.where(seen, np.angle(points.mean), means)
        if "concentrations" not in free:
            return self.replace(means=means)
        centre = np.exp(1j * means)
        shortfall = columns.ratio(points.about(centre), 2 * points.count, 1.0)
        fitted = np.minimum(_concentrations((points.mean / centre).real, shortfall), self._cap)
        return self.replace(means=means, concentrations=np.where(seen, fitted, self.concentrations))

    def embed(self, data: Dataset) -> Array:
        """Points on the circle."""
        angles = data.values.astype(np.float64)
        return np.hstack((np.cos(angles), np.sin(angles)))

    def continuous(self, data: Dataset) -> Array:
        return data.values.astype(np.float64)

    def floored(self, variances: Array, data: Dataset) -> Self:
        return self.replace(_cap=1 / np.maximum(1 / self._cap, variances))

    def collapsed(self) -> Array:
        return spread.at_cap(self.concentrations, self._cap)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        means = _wrapped(self.means).take(states, axis=0)
        return rng.vonmises(means, self.concentrations.take(states, axis=0))

    def mean(self) -> Array:
        """The mean direction."""
        return self.means.copy()

    def cdf(self, values: Array) -> Array:
        """The mass from -π up to each angle."""
        return self._mass_up_to(np.clip(values, -math.pi, math.pi), _wrapped(self.means))

    def mixture_mean(self, weights: Array) -> Array:
        """The mean direction."""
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


def _concentrations(length: Array, shortfall: Array) -> Array:
    """Solve I₁(κ) / I₀(κ) = length. `shortfall` is 1 - length, with its own digits."""
    target = np.minimum(np.maximum(length, 1e-150), 1 - 1e-5)
    kappa = target * (2 - target**2) / (1 - target**2)
    for _ in range(4):  # Newton's method, from within 7%.
        reached = i1e(kappa) / i0e(kappa)
        kappa -= (reached - target) / (1 - reached / kappa - reached**2)
    small = np.minimum(np.maximum(shortfall, 1e-150), 1e-4)
    return np.where(shortfall < 1e-4, 1 / (small * (2 - small - small**2)), kappa * (length > 0))


def _squared_distance(points: Array, centres: Array) -> Array:
    return abs(points - centres) ** 2


def _spread_of(features: Array) -> Spread:
    """Of the angles as complex numbers, or the rounding of their sums if that is more."""
    count = features[:, 2].copy()
    mean = columns.ratio(features[:, 0] + 1j * features[:, 1], count, 1.0)
    scatter = count * np.maximum(1 - abs(mean) ** 2, spread.FEATURE_ROUNDING)
    return Spread(_squared_distance, count, mean, scatter)


class _VonMisesLikelihoods(TightLikelihoods):
    def __init__(self, means: Array, concentrations: Array, data: Dataset) -> None:
        self.concentrations, self.divergence = concentrations, _squared_distance
        self.centres = np.empty((len(means), 2, means.shape[1]))
        self.centres[:, 0], self.centres[:, 1] = np.cos(means), np.sin(means)
        self.peaks = -np.log(2 * math.pi * i0e(concentrations))
        self.linear = concentrations.max() < spread.LINEAR_PRECISION
        slopes = self.centres * concentrations[:, None]
        super().__init__(slopes, self.peaks - concentrations * self.linear, data)

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, features)

    def tight_densities(self, values: Array, features: Array, out: Array) -> None:
        _tight_densities(values, features, self.centres, self.concentrations, self.peaks, out)

    def spread_of(self, features: Array) -> Spread:
        return _spread_of(features)

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        centres = np.stack((spread.mean.real, spread.mean.imag), axis=1)
        _add_scatter(values, features, weights, centres, spread.scatter)


@kernel
def _fill(values: Array, features: Array) -> None:
    for t in range(len(values)):
        for d in range(values.shape[1]):
            angle = load(values, t, d)
            cosine, sine = cosine_and_sine(angle)
            store(features, where(angle == angle, cosine, 0.0), t, d)
            store(features, where(angle == angle, sine, 0.0), t, values.shape[1] + d)
        store(features, splat(0.0), t, features.shape[1] - 1)


@inline
def _squared_chord(features: Array, t: int, centres: Array, k: int, d: int) -> Array:
    along = load(features, t, d) - load(centres, k, 0, d)
    across = load(features, t, centres.shape[2] + d) - load(centres, k, 1, d)
    return along * along + across * across


@kernel
def _tight_densities(
    values: Array, features: Array, centres: Array, concentrations: Array, peaks: Array, out: Array
) -> None:
    """1 - cos(angle - mean) is half the squared chord between them."""
    for t in range(len(out)):
        for k in range(len(peaks)):
            density = splat(0.0)
            for d in range(peaks.shape[1]):
                angle = load(values, t, d)
                drop = 0.5 * load(concentrations, k, d) * _squared_chord(features, t, centres, k, d)
                density += where(angle == angle, load(peaks, k, d) - drop, 0.0)
            store(out, density, t, k)


@kernel
def _add_scatter(
    values: Array, features: Array, weights: Array, centres: Array, scatter: Array
) -> None:
    for k in range(len(scatter)):
        for d in range(scatter.shape[1]):
            lanes = splat(0.0)
            for t in range(len(values)):
                angle = load(values, t, d)
                term = load(weights, t, k) * _squared_chord(features, t, centres, k, d)
                lanes += where(angle == angle, term, 0.0)
            scatter[k, d] += total(lanes)
