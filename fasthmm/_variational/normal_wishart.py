"""Conjugate posteriors over the mean and precision of normal emissions."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array
from fasthmm._variational.dirichlet import read_positive
from fasthmm.emissions._normal import floors, shapes
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions.gaussian import Gaussian

_SHARE_OF_VARIANCE = 1e-3  # The default prior scale.
VALUES_READ = 2**21  # For the default priors.
_LEAST_SPARE_DOF = 1e-9


class Belief(NamedTuple):
    """The mean rests on `beta` rows. The precision rests on `dof` rows of scatter `scale`."""

    means: Array
    beta: Array
    dof: Array
    scale: Array


def per_entry(dof: Array, compact: Array) -> Array:
    """Degrees of freedom, shaped to broadcast against compact covariances."""
    return np.reshape(dof, np.shape(dof) + (1,) * (compact.ndim - np.ndim(dof)))


@dataclass(eq=False)
class NormalWishart(Gaussian):
    """`covars` is the inverse of the expected precision: the scale divided by `dof`.

    Precision matrices are Wishart. A diagonal precision is Gamma(dof / 2, scale / 2) in each
    column, and a spherical one Gamma(D dof / 2, D scale / 2).
    """

    beta: Any = None
    dof: Any = None
    beta_prior: Any = None
    dof_prior: Any = None
    scale_prior: Any = None

    closed_form = False
    _before: Belief = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        dof = Parameter("dof", "c", "positive", () if self.covariance_type == "tied" else (0,))
        return (*super().parameters(), Parameter("beta", "m", "positive"), dof)

    def _dof_limit(self, size: int) -> int:
        return size - 1 if self.has_matrices else 0

    def prepare(self, n_states: int, data: Dataset) -> Self:
        ready, kind, size = super().prepare(n_states, data), self.covariance_type, data.n_columns
        centre = variances = np.ones(size)  # Unused if both priors are given in full.
        if self.means_prior is None or self.scale_prior is None:
            rows = data.values[:: -(-data.values.size // VALUES_READ)]
            centre, variances = floors.mean_and_variance(rows)
        means = centre if self.means_prior is None else self.means_prior
        dof_shape = () if kind == "tied" else (n_states,)
        dof = read_positive(self.dof_prior, "dof_prior", dof_shape, size)
        for name, value in ("dof_prior", dof), ("dof_posterior_", self.dof):
            if value is not None:
                limit = self._dof_limit(size)
                checks.require_between(value, name, f"above {limit} for {size} columns", limit)
        spread = _SHARE_OF_VARIANCE * np.fmax(variances, floors.floor_at(centre, ready._floor))
        prior = Belief(
            checks.broadcast(means, "means_prior", (n_states, size)),
            read_positive(self.beta_prior, "beta_prior", (n_states,), 1.0),
            dof,
            self._read_scale(shapes.compact_shape(kind, n_states, size), spread),
        )
        return ready.replace(_before=prior)

    def _read_scale(self, shape: tuple[int, ...], spread: Array) -> Array:
        scale = self.scale_prior
        if not self.has_matrices:
            default = spread.mean() if self.covariance_type == "spherical" else spread
            return read_positive(scale, "scale_prior", shape, default)
        if scale is None or np.ndim(scale) == 0:
            scale = np.diag(read_positive(scale, "scale_prior", spread.shape, spread))
        scale = checks.broadcast(scale, "scale_prior", shape)
        whiten(scale, "scale_prior")
        return scale

    def _read_prior(self, n_states: int, size: int) -> None:
        return None

    def states_are_alike(self) -> bool:
        own = self._before[: 2 if self.covariance_type == "tied" else 4]
        return not any(np.ptp(setting, axis=0).any() for setting in own)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        prior, family = self._before, super().initialize(n_states, data, rng)
        return family.replace(beta=prior.beta + data.n_rows, dof=np.array(prior.dof + data.n_rows))

    def _valid_dof(self) -> Array:
        """An extrapolated step knows only that `dof` is positive."""
        return np.maximum(self.dof, self._dof_limit(self.means.shape[1]) + _LEAST_SPARE_DOF)

    def _gamma_shapes(self, dof: Array) -> Array:
        """Those of the independent Gamma factors of a precision's determinant, on a last axis."""
        size, dof = self.means.shape[1], np.asarray(dof)[..., None]
        if self.covariance_type == "spherical":
            return size * dof / 2
        return (dof - np.arange(size) * self.has_matrices) / 2

    def likelihoods(self, data: Dataset) -> Likelihoods:  # type: ignore[override]
        size, dof = self.means.shape[1], self._valid_dof()
        pooling = size if self.covariance_type == "spherical" else 1
        log_gap = digamma(self._gamma_shapes(dof)).mean(axis=-1) - np.log(pooling * dof / 2)
        return _Discounted(super().likelihoods(data), size / 2 * (log_gap - 1 / self.beta))

    def penalty(self) -> float:
        prior, dof, (n_states, size) = self._before, self._valid_dof(), self.means.shape
        kind, offsets = self.covariance_type, self.means - prior.means
        # The prior scale in units of `covars`, by its log-determinant and trace.
        if self.has_matrices:
            whiteners, prior_whiteners = whiten(self.covars), whiten(prior.scale)
            ratios = whiteners.diagonal(0, 1, 2) / prior_whiteners.diagonal(0, 1, 2)
            log_determinant = 2 * np.log(ratios).sum(axis=1)
            scaled = np.einsum("kij,kjl->kil", whiteners, prior.scale.reshape(whiteners.shape))
            trace = (scaled * whiteners).sum(axis=(1, 2))
            distances = ((whiteners * offsets[:, None]).sum(axis=2) ** 2).sum(axis=1)
        else:
            ratios = shapes.by_state(prior.scale / self.covars, kind, n_states, size)
            log_determinant, trace = np.log(ratios).sum(axis=1), ratios.sum(axis=1)
            distances = (offsets**2 / self.covars_by_state()).sum(axis=1)
        after, before = self._gamma_shapes(dof), self._gamma_shapes(prior.dof)
        of_shapes = (after - before) * digamma(after) - gammaln(after) + gammaln(before)
        of_scales = prior.dof * (size * np.log(dof) - log_determinant) + trace - size * dof
        share = prior.beta / self.beta
        of_means = size * (share - 1 - np.log(share)) + prior.beta * distances
        return float(of_shapes.sum() + (of_scales.sum() + of_means.sum()) / 2)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        prior, kind, new = self._before, self.covariance_type, self.replace()
        moments = self._completed(sums)
        count = moments.count[:, 0]
        if "means" in free:
            share = count / (prior.beta + count)
            new.means = prior.means + share[:, None] * (moments.mean - prior.means)
        if "beta" in free:
            new.beta = prior.beta + count
        if "covars" not in free:
            return new
        scatter = moments.scatter if self.has_matrices else moments.scatter[:, :, 0]
        for weight, point in (count, moments.mean), (prior.beta, prior.means):
            offsets = np.sqrt(weight)[:, None] * (point - new.means)
            squares = offsets[:, :, None] * offsets[:, None] if self.has_matrices else offsets**2
            scatter = scatter + squares
        if kind == "tied":
            scatter, count = scatter.sum(axis=0), count.sum()
        scale = prior.scale + (scatter.mean(axis=1) if kind == "spherical" else scatter)
        dof = np.array(prior.dof + count)
        new.covars, new.dof = scale / per_entry(dof, scale), dof if "dof" in free else self.dof
        if self.has_matrices:  # Rounding may swallow a prior that is tiny beside collinear data.
            matrices = new.covars.reshape(-1, *scale.shape[-2:])
            new.covars = floors.floor_matrices(matrices, 0 * matrices[:, 0]).reshape(scale.shape)
        return new

    def _completed(self, sums: Statistics) -> Moments:
        """The moments with each gap at its expectation, as those of matrices are already."""
        seen = sums["moments"]
        if self.has_matrices or "gaps" not in sums or not sums["gaps"].any():
            return seen
        whole = Moments(*self.means.shape, full=False)
        whole.count += sums["gaps"]
        whole.mean += np.where(whole.count > 0, self.means, 0)
        whole.scatter[:, :, 0] = whole.count * self.covars_by_state()
        whole += seen
        return whole

    def attributes(self) -> dict[str, Any]:
        """The point estimates, the prior and the posterior."""
        after = Belief(
            self.means, self.beta, self.dof, self.covars * per_entry(self.dof, self.covars)
        )
        return {"means": self.means, "covars": self.covars} | {
            f"{name}_{stage}": value if np.ndim(value) else float(value)
            for stage, belief in (("prior", self._before), ("posterior", after))
            for name, value in belief._asdict().items()
        }


class _Discounted(Likelihoods):
    """Normal densities times a factor for each state's uncertainty, in rows that have a value.

    The statistic "gaps" is the weight of those rows that lack each column.
    """

    def __init__(self, likelihoods: NormalLikelihoods, log_factors: Array) -> None:
        self.likelihoods, self.log_factors = likelihoods, log_factors[:, None].repeat(LANES, axis=1)
        self.width, self.n_statistics = likelihoods.width, likelihoods.n_statistics
        self.cost = likelihoods.cost + 0.3 * len(log_factors)

    def read(self, window: Window) -> Array:
        return self.likelihoods.read(window)

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)
        if self.likelihoods.has_missing:
            out += self.log_factors * ~np.isnan(observed).all(axis=1, keepdims=True)
        else:
            out += self.log_factors

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics() | {"gaps": np.zeros(self.likelihoods.means.shape)}

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        self.likelihoods.accumulate(window, observed, weights, sums)
        if self.likelihoods.has_missing:
            own = slice(window.begin, window.end)
            seen = ~np.isnan(observed[own])
            in_gaps = seen.any(axis=1, keepdims=True) & ~seen
            sums["gaps"] += np.einsum("tkl,tdl->kd", weights[own], in_gaps.astype(np.float64))
