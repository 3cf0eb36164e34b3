"""Real vectors, from a mixture of normal distributions in each state."""

import math
import sys
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.named_columns import n_axes
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model import discrete
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    load,
    maximum,
    restore_mode,
    splat,
    store,
    total,
)
from fasthmm._typing import Array, Values
from fasthmm.emissions._normal import covariance_types
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.rows import count_seen, keep_rows
from fasthmm.emissions.gaussian import AroundGaussian, Gaussian, Prior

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
_LOWEST = -sys.float_info.max


@shared_parameters
@dataclass(eq=False)
class GaussianMixture(AroundGaussian):
    """Real vectors, from a mixture of M normal distributions in each state.

    The density in state k is the sum over m of `weights[k, m]` times the normal density with the
    mean `means[k, m]` and that component's covariance.

    Parameters
    ----------
    weights : array-like of shape (K, M), optional
        The probabilities of each state's components. Their letter in `params` is w.
    means : array-like of shape (K, M, D), optional
        The components' means, with the letter m.
    covars : array-like, optional
        The components' covariances, with the letter c. Their shape is (K, M) if "spherical",
        (K, M, D) if "diag", (K, M, D, D) if "full" and (K, D, D) if "tied".
    n_mix : int, optional
        The number of components, M. By default it follows the parameters that are set, or is 1.
    covariance_type : {"spherical", "diag", "full", "tied"}, default "diag"
        The form of `covars`: one variance, a variance for each column, a full matrix, or one
        full matrix for all components of a state.
    min_covar
    weights_prior : float or array-like of shape (K, M), default 1
        The Dirichlet prior on each state's weights; 1 is flat.
    means_prior : float or array-like of shape (K, M, D), default 0
        The centre of the normal prior on the means.
    means_weight : float or array-like of shape (K, M), default 0
        The weight of `means_prior`, as a number of pseudo-observations.
    covars_prior : float or array-like, optional
        The scale of the inverse-Wishart prior on matrices, or the shape of the inverse-gamma
        prior on variances. By default there is no prior.
    covars_weight : float or array-like, optional
        The degrees of freedom of the inverse Wishart, or the scale of the inverse gamma.

    Examples
    --------
    >>> from fasthmm.emissions import GaussianMixture
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(20 * (np.arange(1000) // 50 % 2) + 6 * rng.integers(2, size=1000))
    >>> model = fasthmm.HMM(2, GaussianMixture(n_mix=2), random_state=0).fit(X)
    >>> sorted(round(mean) for mean in model.emission_.means.ravel())
    [0, 6, 20, 26]
    """

    weights: Values = None
    means: Values = None
    covars: Values = None
    n_mix: int | None = None
    covariance_type: str = "diag"
    min_covar: float | None = None
    weights_prior: Values = 1.0
    means_prior: Values = 0.0
    means_weight: Values = 0.0
    covars_prior: Values = None
    covars_weight: Values = None

    closed_form, unbounded, is_recordable = False, True, True
    _prior: Prior | None = field(default=None, init=False, repr=False)
    _weights_prior: Any = field(default=None, init=False, repr=False)
    _drawn: Any = field(default=None, init=False, repr=False)  # The means that `initialize` drew.

    def parameters(self) -> tuple[Parameter, ...]:
        return (
            _WEIGHTS,
            _MEANS,
            _COVARS[covariance_types.read_covariance_type(self.covariance_type)][0],
        )

    def _count_components(self) -> int:
        if self.n_mix is not None:
            return checks.read_count(self.n_mix, "n_mix")
        covars: Any = None if self.covariance_type == "tied" else self.covars
        shown = map(np.shape, [self.weights, self.means, covars])
        return next((shape[1] for shape in shown if len(shape) > 1), 1)

    def _covars_shape(self, n_states: int, size: int) -> tuple[int, ...]:
        return n_states, *covariance_types.compact_shape(
            self.covariance_type, self._count_components(), size
        )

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

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        value, slopes = self._components().q_function(sums)
        of_weights, slope = discrete.q_function(self.weights, sums["weights"], self._weights_prior)
        return value + of_weights, {
            "weights": slope,
            "means": slopes["means"].reshape(self.means.shape),
            "covars": slopes["covars"].reshape(self.covars.shape),
        }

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

    def with_components(self, components: Emission, sizes: Array) -> Self:
        sizes, own = sizes.reshape(self.weights.shape), self.values()
        values = {name: x.reshape(own[name].shape) for name, x in components.values().items()}
        return self.with_values(values | {"weights": sizes / sizes.sum(axis=1, keepdims=True)})

    def ends_in_columns(self, value: Values) -> bool:
        return n_axes(value) > 2  # Weights and spherical variances end in components.

    def ends_in_matrices(self, value: Values) -> bool:
        return False  # A third axis is that of the components.

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        shape, kind = self.means.shape, self.covariance_type
        count, first, _ = sums["moments"].as_sums(0.0)
        second = sums["moments"].as_sums(self.means.reshape(first.shape))[2].reshape(*shape, -1)
        if kind in ("tied", "spherical"):
            second = second.sum(axis=1 if kind == "tied" else 2)
        return {
            "post_mix_sum": count.reshape(shape[:2]),
            "post_sum": count.reshape(shape[:2]).sum(axis=1),
            "m_n": first.reshape(shape),
            "c_n": second.reshape(self.covars.shape),
        }

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        (n_states, n_mix, size), second = self.means.shape, named["c_n"]
        # Only the total over what shares a covariance counts, so it is shared out evenly.
        if self.covariance_type == "tied":
            second = second.repeat(n_mix, axis=0) / n_mix
        elif self.covariance_type == "spherical":
            second = second.repeat(size) / size
        count, centres = named["post_mix_sum"], self.means.reshape(-1, size)
        first, second = named["m_n"].reshape(-1, size), second.reshape(n_states * n_mix, size, -1)
        moments = Moments.of_sums(count.ravel(), first, second, centres)
        return sums | {"moments": moments, "weights": np.array(count, np.float64)}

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


@dataclass(slots=True)
class _Rows:
    x: Array
    terms: Array | None = None  # Weighted densities, over the largest of their state.


class MixtureLikelihoods(Likelihoods):
    """`weights` is `(K, M)` and `normal` has the K · M components. It adds the sum "weights"."""

    def __init__(self, weights: Array, normal: NormalLikelihoods) -> None:
        self.normal, self.log_weights = normal, np.empty(weights.shape)
        _take_logs(weights, self.log_weights)
        self.width = normal.width + 2 * weights.size + 1
        self.cost = normal.cost + weights.size + len(weights)
        self.n_statistics = normal.n_statistics + weights.size

    def read(self, window: Window) -> _Rows:
        return _Rows(self.normal.read(window))

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        observed.terms = terms = window.buffer(self.log_weights.size)
        self.normal.log_density(window, observed.x, terms)
        _mix(self.log_weights, terms, out)
        if self.normal.has_missing:  # A blank row says nothing of the weights.
            seen = count_seen(window, observed.x)
            keep_rows(seen, terms, terms)
            keep_rows(seen, out, out)

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {"weights": recordable.zeros(self.log_weights.shape)}

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        if observed.terms is None:
            self.log_density(window, observed, window.buffer(len(self.log_weights)))
        own, size = slice(window.begin, window.end), self.log_weights.size
        joint, counts = window.buffer(size), window.take(size, LANES)
        _split_weights(weights[own], observed.terms[own], joint[own], counts, sums["weights"])
        self.normal.accumulate(window, observed.x, joint, sums)


@kernel
def _take_logs(weights: Array, logs: Array) -> None:
    for k in range(len(weights)):
        for m in range(weights.shape[1]):
            logs[k, m] = math.log(weights[k, m])


@kernel
def _mix(log_weights: Array, terms: Array, out: Array) -> None:
    """`terms` comes in as the components' log-densities."""
    mode = flush_subnormals()
    n_states, n_mix = log_weights.shape
    for t in range(len(out)):
        for k in range(n_states):
            first, peak, summed = k * n_mix, splat(_LOWEST), splat(0.0)
            for m in range(n_mix):
                peak = maximum(load(terms, t, first + m) + load(log_weights, k, m), peak)
            for m in range(n_mix):
                term = exp(load(terms, t, first + m) + load(log_weights, k, m) - peak)
                store(terms, term, t, first + m)
                summed += term
            store(out, peak + log(summed), t, k)
    restore_mode(mode)


@kernel
def _split_weights(
    weights: Array, terms: Array, joint: Array, by_lane: Array, counts: Array
) -> None:
    mode = flush_subnormals()
    n_states, n_mix = counts.shape
    for j in range(len(by_lane)):
        store(by_lane, splat(0.0), j)
    for t in range(len(joint)):
        for k in range(n_states):
            components, summed = range(k * n_mix, (k + 1) * n_mix), splat(0.0)
            for j in components:
                summed += load(terms, t, j)
            scale = load(weights, t, k) / maximum(summed, 0.5)  # The sum is 0, or at least 1.
            for j in components:
                weight = scale * load(terms, t, j)
                store(joint, weight, t, j)
                store(by_lane, load(by_lane, j) + weight, j)
    for k in range(n_states):
        for m in range(n_mix):
            counts[k, m] += total(load(by_lane, k * n_mix + m))
    restore_mode(mode)
