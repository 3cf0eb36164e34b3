"""Real vectors, normally distributed in each state."""

import warnings
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from fasthmm import checks
from fasthmm.data import Dataset
from fasthmm.emissions.base import Emission
from fasthmm.emissions.normal import floors, shapes
from fasthmm.emissions.normal.density import NormalFrames
from fasthmm.emissions.normal.factors import whiten
from fasthmm.emissions.normal.moments import Moments
from fasthmm.engine import Statistics
from fasthmm.kernels.jit import Array
from fasthmm.parameters import Parameter

Family = TypeVar("Family", bound=Emission)

_MEANS = Parameter("means", "m", "real")
_PARAMETERS = {
    "spherical": (_MEANS, Parameter("covars", "c", "positive")),
    "diag": (_MEANS, Parameter("covars", "c", "positive")),
    "full": (_MEANS, Parameter("covars", "c", "covariance")),
    "tied": (_MEANS, Parameter("covars", "c", "covariance", ())),
}


class Prior(NamedTuple):
    """Imagined data: `weight` rows at `means`, and `n_rows` whose scatter is `scatter`."""

    means: Array
    weight: Array  # (K, D)
    scatter: Array  # (K, D), or in the compact shape of matrices.
    n_rows: Array  # Broadcasts against `scatter`.


@dataclass(eq=False)
class Gaussian(Emission):
    """`means` is `(K, D)`, and `covars` has the compact shape of its `covariance_type`.

    `min_covar` is a floor on variances; by default one follows the data's resolution.
    The priors are those of `GaussianHMM`.
    """

    means: Any = None
    covars: Any = None
    covariance_type: str = "diag"
    min_covar: float | None = None
    means_prior: Any = 0
    means_weight: Any = 0
    covars_prior: Any = None
    covars_weight: Any = 1

    _floor: Array = field(init=False, repr=False)
    _prior: Prior | None = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[shapes.read_covariance_type(self.covariance_type)]

    @property
    def has_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    def checked(self, n_states: int) -> Self:
        means, covars, kind = self.means, self.covars, self.covariance_type
        covars_parameter = self.parameters()[1]
        if means is not None:
            means = _MEANS.checked(means, n_states)
            shape = (n_states, means.shape[-1])
            checks.require_shape(means, "means_", shape, "(n_components, n_features)")
        if covars is not None:
            covars = covars_parameter.checked(shapes.compacted(covars, kind, n_states), n_states)
            if self.has_matrices:
                whiten(covars)
            if means is not None and kind != "spherical" and covars.shape[-1] != means.shape[1]:
                raise ValueError(
                    f"means_ has {means.shape[1]} columns, but covars_ is for {covars.shape[-1]}"
                )
        return self.replace(means=means, covars=covars)

    def n_columns(self) -> int | None:
        if self.means is not None:
            return self.means.shape[-1]
        known = self.covars is not None and self.covariance_type != "spherical"
        return self.covars.shape[-1] if known else None

    def adapted(self, n_states: int, data: Dataset) -> Self:
        if max(data.high, -data.low) > floors.LARGEST_VALUE:
            data.require(lambda x: abs(x) <= floors.LARGEST_VALUE, "numbers of size 1e150 at most")
        size = data.n_columns
        what = f"the covariances of {n_states:,} states and {size:,} columns"
        checks.require_room(n_states * size ** (1 + self.has_matrices), what, "Try 'diag'.")
        floor = floors.variance_floor(data.values, self.min_covar)
        family = self.replace(_floor=floor, _prior=self._read_prior(n_states, size))
        return minding_gaps(family, data, self.has_matrices)

    def _read_prior(self, n_states: int, size: int) -> Prior | None:
        plain = all(type(each) is int for each in (self.means_weight, self.covars_weight))
        if (
            plain
            and self.covars_prior is None
            and (self.means_weight, self.covars_weight) == (0, 1)
        ):
            return None

        def by_state(name: str, value: Any, shape: tuple[int, ...]) -> Array:
            shared = self.covariance_type == "tied" and name.startswith("covars")
            is_row = name == "means_prior" and n_states == size
            if np.shape(value) == (n_states,) and not shared and not is_row:
                value = np.reshape(value, (-1,) + (1,) * (len(shape) - 1))
            return checks.broadcast(value, name, shape)

        shape = (n_states, size)
        kind = self.covariance_type if self.has_matrices else "diag"
        compact = shapes.compact_shape(kind, n_states, size)
        weight = by_state("means_weight", self.means_weight, shape)
        checks.require_non_negative(weight, "means_weight")
        scatter = 0.0 if self.covars_prior is None else self.covars_prior
        count = by_state("covars_weight", self.covars_weight, compact)
        return Prior(
            by_state("means_prior", self.means_prior, shape),
            weight,
            by_state("covars_prior", scatter, compact),
            np.maximum(count - (size if self.has_matrices else 1), 0),
        )

    def states_are_alike(self) -> bool:
        own = (self._prior or ())[: 2 if self.covariance_type == "tied" else 4]
        return not any(np.ptp(setting, axis=0).any() for setting in own)

    def pooled(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        values = data.values.astype(np.float64, copy=False)
        with warnings.catch_warnings(action="ignore"):  # A column may be missing throughout.
            mean, variance = np.nanmean(values, axis=0), np.nanvar(values, axis=0)
        means = np.tile(np.nan_to_num(mean), (n_states, 1))
        covars = np.fmax(variance, floors.floor_at(means, self._floor))
        kind = self.covariance_type
        if self.has_matrices:
            covars = shapes.as_matrices(covars, "diag", *means.shape)
        compact = covars.mean(axis=1) if kind == "spherical" else covars
        return self.replace(means=means, covars=compact[0] if kind == "tied" else compact)

    def covars_by_state(self) -> Array:
        return shapes.by_state(self.covars, self.covariance_type, *self.means.shape)

    def variances(self) -> Array:
        covars = self.covars_by_state()
        return covars.diagonal(0, 1, 2) if self.has_matrices else covars

    def frames(self, data: Dataset) -> NormalFrames:
        return NormalFrames(self.means, self.covars_by_state(), data.values, data.has_missing)

    def maximized(self, sums: Statistics, free: Set[str]) -> Self:
        moments, prior, means = sums["moments"], self._prior, self.means
        if "means" in free:
            means = np.where(moments.count > 0, moments.mean, means)
            if prior is not None:
                pull = _ratio(prior.weight, prior.weight + moments.count, 0.0)
                means = means + pull * (prior.means - means)
        if "covars" not in free:
            return self.replace(means=means)
        about_own_means = "means" in free and prior is None
        return self.replace(means=means, covars=self._covars(moments, means, about_own_means))

    def _covars(self, moments: Moments, means: Array, about_own_means: bool) -> Array:
        kind, prior, count = self.covariance_type, self._prior, moments.count
        scatter = moments.scatter if about_own_means else moments.scatter_about(means)
        if self.has_matrices:
            count = count[:, :1, None]
        else:
            scatter = scatter[:, :, 0]
        if prior is not None:
            scatter = scatter + self._squares(prior.weight, means - prior.means)
        floor = floors.floor_at(means, self._floor)
        if kind == "tied":
            n_matrices = self.covars.size // scatter[0].size
            scatter, count, floor = (
                each.reshape(n_matrices, -1, *each.shape[1:]) for each in (scatter, count, floor)
            )
            scatter, count, floor = scatter.sum(axis=1), count.sum(axis=1), floor.min(axis=1)
        seen: Any = count > 0
        if prior is not None:
            scatter, count = scatter + prior.scatter, count + prior.n_rows
        if kind == "spherical":
            scatter, count, seen = scatter.sum(axis=1), count.sum(axis=1), seen.any(axis=1)
            floor = floor.min(axis=1)
        covars = _ratio(scatter, count * seen, self.covars)
        if not self.has_matrices:
            return np.maximum(covars, floor)
        covars = floors.floor_matrices(covars, floor)
        return covars.reshape(self.covars.shape) if kind == "tied" else covars

    def _squares(self, weight: Array, offsets: Array) -> Array:
        scaled = np.sqrt(weight) * offsets
        return scaled[:, :, None] * scaled[:, None, :] if self.has_matrices else scaled**2

    def collapsed(self) -> Array | None:
        if self.min_covar:
            return None
        floor = floors.floor_at(self.means, self._floor)
        if self.covariance_type == "spherical":
            floor = floor.min(axis=1, keepdims=True)
        n_floored = floors.count_floored(self.covars_by_state(), floor)
        # What is flat in every state, such as a constant column, is the data's doing.
        return n_floored > (n_floored.min() if self.means.shape[1] > 1 else 0)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        covars = self.covars_by_state()
        noise = rng.standard_normal((len(states), self.means.shape[1]))
        if self.has_matrices:
            order = states.astype(np.min_scalar_type(len(covars))).argsort(kind="stable")
            groups = np.split(order, np.bincount(states, minlength=len(covars)).cumsum()[:-1])
            for rows, factor in zip(groups, np.linalg.cholesky(covars), strict=True):
                noise[rows] = noise.take(rows, axis=0) @ factor.T
        else:
            noise *= np.sqrt(covars).take(states, axis=0)
        noise += self.means.take(states, axis=0)
        return noise

    def mean(self) -> Array:
        return self.means

    def cdf(self, values: Array) -> Array:
        from scipy.special import ndtr

        return ndtr((values[:, None] - self.means) / np.sqrt(self.variances()))


def minding_gaps(family: Family, data: Dataset, fills_gaps: bool) -> Family:
    """An M-step that fills gaps with their expectations takes iteration, even on known states."""
    iterates = fills_gaps and data.has_missing and data.n_columns > 1
    return family.replace(closed_form=type(family).closed_form and not iterates)


def _ratio(numerator: Array, denominator: Array, otherwise: Any) -> Array:
    if denominator.min() > 0:
        return numerator / denominator
    return np.where(
        denominator > 0, numerator / np.where(denominator > 0, denominator, 1), otherwise
    )
