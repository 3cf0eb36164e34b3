"""Conjugate posteriors over the mean and precision of normal emissions."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter, Part
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import LANES, load, store
from fasthmm._typing import Array
from fasthmm._variational.dirichlet import digamma, read_positive
from fasthmm.emissions._normal import covariance_types, floors
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions.gaussian import Gaussian

_SHARE_OF_VARIANCE = 1e-3  # The default prior scale.
_LEAST_SPARE_DOF = 1e-9


class Conjugate(NamedTuple):
    """A prior or posterior: `means` rests on `beta` rows, and `scale` is the scatter of `dof`."""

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

    closed_form, is_recordable = False, True
    n_values_averaged = 2**21
    _before: Conjugate = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        dof = Parameter("dof", "c", "positive", () if self.covariance_type == "tied" else (0,))
        return (*super().parameters(), Parameter("beta", "m", "positive"), dof)

    def _dof_limit(self, size: int) -> int:
        return size - 1 if self.has_matrices else 0

    def prepare(self, n_states: int, data: Dataset) -> Self:
        ready, kind, size = super().prepare(n_states, data), self.covariance_type, data.n_columns
        centre = variances = np.ones(size)  # Unused if both priors are given in full.
        if self.means_prior is None or self.scale_prior is None:
            rows = data.values[:: -(-data.values.size // self.n_values_averaged)]
            centre, variances = floors.mean_and_variance(rows)
        means = centre if self.means_prior is None else self.means_prior
        dof_shape = () if kind == "tied" else (n_states,)
        dof = read_positive(self.dof_prior, "dof_prior", dof_shape, size)
        for name, value in ("dof_prior", dof), ("dof_posterior_", self.dof):
            if value is not None:
                limit = self._dof_limit(size)
                checks.require_between(value, name, f"above {limit} for {size} columns", limit)
        spread = _SHARE_OF_VARIANCE * np.fmax(variances, floors.floor_at(centre, ready._floor))
        prior = Conjugate(
            checks.broadcast(means, "means_prior", (n_states, size)),
            read_positive(self.beta_prior, "beta_prior", (n_states,), 1.0),
            dof,
            self._read_scale(covariance_types.compact_shape(kind, n_states, size), spread),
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

    def _flat(self, distribution: Conjugate) -> Conjugate:
        """As the kernels take it, with a `dof` and a 2-D `scale` for each distinct precision."""
        checks.require_shape(distribution.means, "means_prior", self.means.shape, "that of means_")
        size = self.means.shape[1]
        rows = 1 if self.covariance_type == "spherical" else size
        means, beta, dof, scale = (np.ascontiguousarray(each, np.float64) for each in distribution)
        return Conjugate(
            means, beta, dof, scale.reshape(len(dof), rows, size if self.has_matrices else 1)
        )

    def _current(self) -> Conjugate:
        """With `covars` in place of the scale."""
        return self._flat(Conjugate(self.means, self.beta, self.dof, self.covars))

    def likelihoods(self, data: Dataset) -> Likelihoods:  # type: ignore[override]
        _log_factors(self._current(), log_factors := np.empty(len(self.means)))
        return _Discounted(super().likelihoods(data), log_factors)

    q_function: ClassVar[Any] = Part.q_function  # Its M-step maximises no likelihood.

    def penalty(self) -> float:
        prior, current = self._flat(self._before), self._current()
        roots = current.scale, prior.scale
        if current.scale.shape[2] > 1:
            roots = whiten(self.covars), recordable.once(whiten, prior.scale)
        _divergence(current, prior, *roots, out := np.empty(1))
        return recordable.as_float(out)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        moments, prior, old = sums["moments"], self._flat(self._before), self._current()
        if moments.scatter.shape != (*old.means.shape, old.scale.shape[2]):  # Hooks may make them.
            raise ValueError(
                f"the sums have shape {moments.count.shape}, but means_ {old.means.shape}"
            )
        # The moments of matrices have their gaps at their expectations already.
        gaps = (
            sums["gaps"] if "gaps" in sums and not self.has_matrices else np.zeros(old.means.shape)
        )
        new = Conjugate(*(np.empty(each.shape) for each in old))
        _update(
            moments.count, moments.mean, moments.scatter, gaps, prior, old, "means" in free, new
        )
        covars = new.scale
        if self.has_matrices:  # Rounding may swallow a prior that is tiny beside collinear data.
            covars = floors.floor_matrices(covars, np.zeros(covars.shape[:2]))
        values = {"means": new.means, "beta": new.beta}
        if "covars" in free:
            values["covars"] = covars.reshape(self.covars.shape)
            values["dof"] = new.dof.reshape(np.shape(self.dof))
        return self.replace(**{name: value for name, value in values.items() if name in free})

    def attributes(self) -> dict[str, Any]:
        """The point estimates, the prior and the posterior."""
        after = Conjugate(
            self.means, self.beta, self.dof, self.covars * per_entry(self.dof, self.covars)
        )
        return {"means": self.means, "covars": self.covars} | {
            f"{name}_{stage}": value if np.ndim(value) else float(value)
            for stage, distribution in (("prior", self._before), ("posterior", after))
            for name, value in distribution._asdict().items()
        }


@inline
def _valid_dof(distribution: Conjugate, g: int) -> float:
    """An extrapolated step knows only that `dof` is positive."""
    least = distribution.scale.shape[2] - 1 + _LEAST_SPARE_DOF
    return distribution.dof[g] if distribution.dof[g] > least else least


@inline
def _gamma_shape(distribution: Conjugate, dof: float, r: int) -> float:
    """That of the r-th independent Gamma factor of a precision's determinant."""
    _, n_rows, width = distribution.scale.shape
    return distribution.means.shape[1] / n_rows * (dof - (r if width > 1 else 0)) / 2


@kernel
def _log_factors(distribution: Conjugate, out: Array) -> None:
    """E[log density], less the log-density under the expected mean and precision."""
    size, n_rows = distribution.means.shape[1], distribution.scale.shape[1]
    for k in range(len(out)):
        dof, mean_log = _valid_dof(distribution, k % len(distribution.dof)), 0.0
        for r in range(n_rows):
            mean_log += digamma(_gamma_shape(distribution, dof, r)) / n_rows
        out[k] = (
            size
            / 2
            * (mean_log - math.log(_gamma_shape(distribution, dof, 0)) - 1 / distribution.beta[k])
        )


@kernel
def _divergence(
    now: Conjugate, prior: Conjugate, roots: Array, prior_roots: Array, out: Array
) -> None:
    """From the prior. `now` has `covars` for its scale. Of matrices, `roots` are the whiteners."""
    (n_states, size), (n_precisions, n_rows, width) = now.means.shape, now.scale.shape
    value = 0.0
    for g in range(n_precisions):
        # The prior scale in units of `covars`, by its log-determinant and trace.
        dof, log_determinant, trace = _valid_dof(now, g), 0.0, 0.0
        for r in range(n_rows):
            after, before = _gamma_shape(now, dof, r), _gamma_shape(now, prior.dof[g], r)
            value += (after - before) * digamma(after) - math.lgamma(after) + math.lgamma(before)
            if width == 1:
                ratio = prior.scale[g, r, 0] / now.scale[g, r, 0]
                log_determinant += size / n_rows * math.log(ratio)
                trace += size / n_rows * ratio
                continue
            log_determinant += 2 * math.log(roots[g, r, r] / prior_roots[g, r, r])
            for a in range(r + 1):
                scaled = 0.0
                for b in range(r + 1):
                    scaled += roots[g, r, b] * prior.scale[g, a, b]
                trace += scaled * roots[g, r, a]
        value += (prior.dof[g] * (size * math.log(dof) - log_determinant) + trace - size * dof) / 2
    for k in range(n_states):
        g, share, distance = k % n_precisions, prior.beta[k] / now.beta[k], 0.0
        for d in range(size):
            z = (
                (now.means[k, d] - prior.means[k, d]) / math.sqrt(now.scale[g, d % n_rows, 0])
                if width == 1
                else 0.0
            )
            for e in range(d + 1 if width > 1 else 0):
                z += roots[g, d, e] * (now.means[k, e] - prior.means[k, e])
            distance += z * z
        value += (size * (share - 1 - math.log(share)) + prior.beta[k] * distance) / 2
    out[0] = value


@kernel
def _update(
    count: Array,
    mean: Array,
    scatter: Array,
    gaps: Array,
    prior: Conjugate,
    old: Conjugate,
    moves_means: bool,
    new: Conjugate,
) -> None:
    """The conjugate update, with `covars` for the scales of `old` and `new`.

    `gaps` is the weight of the values that are missing, which count at their expectations.
    """
    (n_states, size), (n_precisions, n_rows, width) = mean.shape, new.scale.shape
    for g in range(n_precisions):
        new.dof[g] = prior.dof[g]
        for k in range(g, n_states, n_precisions):
            new.dof[g] += count[k, 0] + gaps[k, 0]
        for r in range(n_rows):
            for e in range(width):
                new.scale[g, r, e] = prior.scale[g, r, e] / new.dof[g]
    for k in range(n_states):
        g, means = k % n_precisions, new.means[k]
        new.beta[k] = prior.beta[k] + count[k, 0] + gaps[k, 0]
        for d in range(size):
            centre = prior.means[k, d]
            shift = count[k, d] * (mean[k, d] - centre) + gaps[k, d] * (old.means[k, d] - centre)
            means[d] = centre + shift / new.beta[k] if moves_means else old.means[k, d]
        for d in range(size):
            for column in range(width):
                e, r = column if width > 1 else d, d % n_rows
                squares = scatter[k, d, column] + gaps[k, d] * old.scale[g, r, column]
                squares += count[k, d] * (mean[k, d] - means[d]) * (mean[k, e] - means[e])
                squares += gaps[k, d] * (old.means[k, d] - means[d]) * (old.means[k, d] - means[d])
                squares += (
                    prior.beta[k] * (prior.means[k, d] - means[d]) * (prior.means[k, e] - means[e])
                )
                new.scale[g, r, column] += squares * (n_rows / size) / new.dof[g]


@kernel
def _discount(log_factors: Array, has_value: Array, out: Array) -> None:
    """Add each state's factor in the rows that have a value: all, if `has_value` is empty."""
    for t in range(len(out)):
        for k in range(len(log_factors)):
            if len(has_value):
                store(out, load(out, t, k) + load(has_value, t) * load(log_factors, k), t, k)
            else:
                store(out, load(out, t, k) + load(log_factors, k), t, k)


def _has_value(observed: Array) -> Array:
    return np.where(np.isnan(observed).all(axis=1), 0.0, 1.0)


def _in_gaps(observed: Array) -> Array:
    return np.isnan(observed) * _has_value(observed)[:, None]


class _Discounted(Likelihoods):
    """Normal densities times a factor for each state's uncertainty, in rows that have a value.

    The statistic "gaps" is the weight of those rows that lack each column.
    """

    def __init__(self, likelihoods: NormalLikelihoods, log_factors: Array) -> None:
        self.likelihoods, self.log_factors = likelihoods, log_factors
        self.width, self.n_statistics = likelihoods.width, likelihoods.n_statistics
        self.cost = likelihoods.cost + 0.3 * len(log_factors)

    def read(self, window: Window) -> Array:
        return self.likelihoods.read(window)

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)
        has_missing = self.likelihoods.has_missing
        has_value = recordable.once(_has_value, observed) if has_missing else np.empty((0, LANES))
        _discount(self.log_factors, has_value, out)

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics() | {
            "gaps": recordable.zeros(self.likelihoods.means.shape)
        }

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        self.likelihoods.accumulate(window, observed, weights, sums)
        if self.likelihoods.has_missing:
            window.add_outer_products(weights, recordable.once(_in_gaps, observed), sums["gaps"])
