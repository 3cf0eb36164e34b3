"""Real vectors, from a mixture of normal distributions in each state."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model import discrete
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.emissions._around_gaussian import AroundGaussian
from fasthmm.emissions._normal import shapes
from fasthmm.emissions._normal.estimates import Prior
from fasthmm.emissions._normal.factors import whiten
from fasthmm.emissions._normal.mixing import MixtureLikelihoods
from fasthmm.emissions.gaussian import Gaussian

_WEIGHTS, _MEANS = Parameter("weights", "w", "simplex"), Parameter("means", "m", "real")
_COVARS = {
    "spherical": (Parameter("covars", "c", "positive"), "(n_components, n_mix)"),
    "diag": (Parameter("covars", "c", "positive"), "(n_components, n_mix, n_features)"),
    "full": (
        Parameter("covars", "c", "covariance"),
        "(n_components, n_mix, n_features, n_features)",
    ),
    "tied": (Parameter("covars", "c", "covariance"), "(n_components, n_features, n_features)"),
}
_SPREAD = 0.8  # Of new components about their state's mean, in its standard deviations.


@dataclass(eq=False)
class GaussianMixture(AroundGaussian):
    """`weights` is `(K, M)` and `means` is `(K, M, D)`, for `n_mix` = M components in a state.

    `covars` is `(K, M)` if "spherical", `(K, M, D)` if "diag", `(K, M, D, D)` if "full", and
    `(K, D, D)` if "tied" within each state. By default `n_mix` follows the parameters that are
    set, or is 1. The other settings are those of `GMMHMM`.
    """

    weights: Any = None
    means: Any = None
    covars: Any = None
    n_mix: int | None = None
    covariance_type: str = "diag"
    min_covar: float | None = None
    weights_prior: Any = 1.0
    means_prior: Any = 0.0
    means_weight: Any = 0.0
    covars_prior: Any = None
    covars_weight: Any = None

    closed_form, unbounded = False, True
    _prior: Prior | None = field(default=None, init=False, repr=False)
    _weights_prior: Any = field(default=None, init=False, repr=False)
    _drawn: Any = field(default=None, init=False, repr=False)  # The means that `initialize` drew.

    def parameters(self) -> tuple[Parameter, ...]:
        return _WEIGHTS, _MEANS, _COVARS[shapes.read_covariance_type(self.covariance_type)][0]

    def _count_components(self) -> int:
        if self.n_mix is not None:
            return checks.read_count(self.n_mix, "n_mix")
        covars: Any = None if self.covariance_type == "tied" else self.covars
        shown = map(np.shape, [self.weights, self.means, covars])
        return next((shape[1] for shape in shown if len(shape) > 1), 1)

    def _covars_shape(self, n_states: int, size: int) -> tuple[int, ...]:
        return n_states, *shapes.compact_shape(self.covariance_type, self._count_components(), size)

    def checked(self, n_states: int) -> Self:
        family = super().checked(n_states)
        shape, size = (n_states, family._count_components()), family.n_columns() or 0
        if family.weights is not None:
            checks.require_shape(family.weights, "weights_", shape, "(n_components, n_mix)")
        if family.means is not None:
            checks.require_shape(family.means, "means_", (*shape, size), _COVARS["diag"][1])
        if family.covars is not None:
            parameter, meaning = _COVARS[self.covariance_type]
            shape_of_covars = family._covars_shape(n_states, size)
            checks.require_shape(family.covars, "covars_", shape_of_covars, meaning)
            if parameter.domain == "covariance":
                whiten(family.covars)
        return family

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self.means, self.covars

    def _components(self) -> Gaussian:
        """One family whose states are all the K · M components."""
        covars = self.covars if self.covariance_type == "tied" else _flat(self.covars)
        return self.as_normal().replace(means=_flat(self.means), covars=covars, _prior=self._prior)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        shape = (n_states, self._count_components())
        family = super().prepare(n_states * shape[1], data)
        return family.replace(
            _prior=self._read_prior((*shape, data.n_columns)),
            _weights_prior=discrete.read_prior(self.weights_prior, "weights_prior", shape),
        )

    def _read_prior(self, shape: tuple[int, int, int]) -> Prior | None:
        (n_states, n_mix, size), kind = shape, self.covariance_type

        def read(name: str, shape: tuple[int, ...], shift: float = 0.0) -> Array:
            if (value := getattr(self, name)) is None:
                return np.zeros(shape)
            if np.shape(value) == (n_mix,) and shape[1:2] == (n_mix,) and n_mix != shape[-1]:
                value = np.reshape(value, (-1,) + (1,) * (len(shape) - 2))  # One a component.
            return checks.broadcast(value, name, shape) + shift

        centres, weight = read("means_prior", shape), read("means_weight", shape[:2])
        checks.require_non_negative(weight, "means_weight")
        if self.covars_prior is None and self.covars_weight is None and not weight.any():
            return None
        compact = self._covars_shape(n_states, size)
        if kind in ("full", "tied"):  # Inverse Wishart, and a term for each mean's prior.
            scatter = read("covars_prior", compact).reshape(-1, size, size)
            count = read("covars_weight", compact[:-2], size + 1 + (n_mix if kind == "tied" else 1))
            count = count.reshape(-1, 1, 1)
        else:  # Inverse gamma, whose part is spread over the columns that share a variance.
            n_shared = size if kind == "spherical" else 1
            scatter, count = (
                2 * each.reshape(n_states * n_mix, -1).repeat(n_shared, axis=1) / n_shared
                for each in (
                    read("covars_weight", compact),
                    read("covars_prior", compact, 1 + n_shared / 2),
                )
            )
        return Prior(_flat(centres), weight.reshape(-1, 1).repeat(size, axis=1), scatter, count)

    def states_are_alike(self) -> bool:
        settings = ("weights_prior", "means_weight", "means_prior", "covars_prior", "covars_weight")
        n_axes = len(self._covars_shape(1, 1))
        n_count_axes = n_axes - 2 * (self.covariance_type in ("full", "tied"))
        return not any(
            np.ndim(value := getattr(self, name)) == full and np.ptp(value, axis=0).any()
            for name, full in zip(settings, (2, 2, 3, n_axes, n_count_axes), strict=True)
        )

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        n_mix, size = self._count_components(), data.n_columns
        normal = self.as_normal().initialize(n_mix, data, rng)
        offsets = _standardised(rng.standard_normal((n_states, n_mix, size))) / np.sqrt(size)
        means = normal.means + _SPREAD * offsets * np.sqrt(normal.variances())
        covars = normal.covars[None].repeat(n_states, axis=0)
        weights = np.full((n_states, n_mix), 1 / n_mix)
        return self.replace(weights=weights, means=means, covars=covars, _drawn=means)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return MixtureLikelihoods(self.weights, self._components().likelihoods(data))

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        normal, weights = self._components().m_step(sums, free), self.weights
        if "weights" in free:
            weights = discrete.estimate(weights, sums["weights"], self._weights_prior)
        family = self.replace(
            weights=weights,
            means=normal.means.reshape(self.means.shape),
            covars=normal.covars.reshape(self.covars.shape),
            _drawn=None,
        )
        if self.means is self._drawn and "means" in free:
            spread = family._spread_out(self._drawn)
            seen = sums["weights"].any(axis=1)[:, None, None]
            return family.replace(weights=self.weights, means=np.where(seen, spread, self.means))
        return family

    def _spread_out(self, drawn: Array) -> Array:
        """Means that span each state, for the first M-step after `initialize`.

        That step leaves a tight state's components almost on one spot, a saddle that EM is slow
        to leave. They do lean along the state's widest direction, so the lean is magnified.
        """
        centres, weights = self.mean()[:, None], self.weights[:, :, None]
        variances = self._components().variances().reshape(self.means.shape)
        deviations = np.sqrt((weights * (variances + (self.means - centres) ** 2)).sum(axis=1))
        lean = _standardised((self.means - centres) / deviations[:, None])
        # In a state that is very tight, the lean is lost in rounding.
        chance = _standardised((drawn - drawn[:, :1]) / np.sqrt(_flat(drawn).var(axis=0) + 1e-300))
        return centres + _SPREAD * _standardised(lean + 0.1 * chance) * deviations[:, None]

    def unimodal(self) -> Emission:
        return self._components()

    def ends_in_columns(self, value: Array) -> bool:
        return value.ndim > 2  # Weights and spherical variances end in components.

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        components = states * self.weights.shape[1] + discrete.draw(self.weights, states, rng)
        return self._components().sample(components, rng)

    def mean(self) -> Array:
        return (self.weights[:, :, None] * self.means).sum(axis=1)

    def cdf(self, values: Array) -> Array:
        by_component = self._components().cdf(values).reshape(len(values), *self.means.shape)
        return np.minimum(np.einsum("km,nkmd->nkd", self.weights, by_component), 1.0)


def _flat(by_state: Array) -> Array:
    return by_state.reshape(-1, *by_state.shape[2:])


def _standardised(offsets: Array) -> Array:
    """`(K, M, D)` offsets, centred in each state and of deviation 1 in its widest column."""
    widest = offsets.std(axis=1, keepdims=True).max(axis=2, keepdims=True)
    return (offsets - offsets.mean(axis=1, keepdims=True)) / np.where(widest > 0, widest, 1)
