"""Real vectors, normally distributed in each state."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Statistics
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter, derived
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array, Values
from fasthmm.emissions._normal import covariance_types, floors
from fasthmm.emissions._normal.density import NormalLikelihoods, factorise
from fasthmm.emissions._normal.floors import floor_near
from fasthmm.emissions._normal.matrices import congruent, solve, whiten
from fasthmm.emissions._normal.moments import Moments

Family = TypeVar("Family", bound=Emission)

_MEANS = Parameter("means", "m", "real")
_PARAMETERS = {
    "spherical": (_MEANS, Parameter("covars", "c", "positive")),
    "diag": (_MEANS, Parameter("covars", "c", "positive")),
    "full": (_MEANS, Parameter("covars", "c", "covariance")),
    "tied": (_MEANS, Parameter("covars", "c", "covariance", ())),
}


class Prior(NamedTuple):
    """Pseudo-observations: `weight` rows at `means`, and `n_rows` whose scatter is `scatter`."""

    means: Array  # (K, D)
    weight: Array  # (K, D)
    scatter: Array  # (K, D), or in the compact shape of matrices.
    n_rows: Array  # (K, D), or broadcasts against matrices.


@shared_parameters
@dataclass(eq=False)
class Gaussian(Emission):
    """Real vectors, normally distributed in each state.

    The density in state k is exp(-q / 2) / √det(2π Σ), where q = (x - μ)ᵀ Σ⁻¹ (x - μ) for
    μ = `means[k]` and the state's covariance Σ. A fit initialises the parameters that are None.

    Parameters
    ----------
    means : array-like of shape (K, D), optional
        Each state's mean. Its letter in `params` is m.
    covars : array-like, optional
        The covariances, with the letter c. Their shape is
        (K,) if "spherical", (K, D) if "diag", (K, D, D) if "full" and (D, D) if "tied".
    covariance_type : {"spherical", "diag", "full", "tied"}, default "diag"
        The form of `covars`: one variance, a variance for each column, a full matrix, or one
        full matrix for all states.
    min_covar
    means_prior : float or array-like of shape (K, D), default 0
        The centre of the normal prior on the means.
    means_weight : float or array-like of shape (K,) or (K, D), default 0
        The weight of `means_prior`, as a number of pseudo-observations.
    covars_prior : float or array-like, optional
        A scatter that is added to the data's. By default none is.
    covars_weight : float or array-like, default 1
        What it has over 1, or over D for matrices, is added to the count that divides the scatter.

    Examples
    --------
    >>> from fasthmm.emissions import Gaussian
    >>> X = np.random.default_rng(0).normal(5 * (np.arange(600) // 50 % 2))
    >>> model = fasthmm.HMM(2, Gaussian(), random_state=0).fit(X)
    >>> sorted(round(mean) for mean in model.emission_.means[:, 0])
    [0, 5]
    """

    means: Values = None
    covars: Values = None
    covariance_type: str = "diag"
    min_covar: float | None = None
    means_prior: Values = 0
    means_weight: Values = 0
    covars_prior: Values = None
    covars_weight: Values = 1

    unbounded = reads_plain_rows = True
    is_recordable = True
    _floor: Array = field(init=False, repr=False)
    _prior: Prior | None = field(default=None, init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[covariance_types.read_covariance_type(self.covariance_type)]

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
            covars = covars_parameter.checked(
                covariance_types.compacted(covars, kind, n_states), n_states
            )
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

    def prepare(self, n_states: int, data: Dataset) -> Self:
        if max(data.high, -data.low) > floors.LARGEST_VALUE:
            data.require(lambda x: abs(x) <= floors.LARGEST_VALUE, "numbers of size 1e150 at most")
        size = data.n_columns
        what = f"the covariances of {n_states:,} states and {size:,} columns"
        checks.require_room(n_states * size ** (1 + self.has_matrices), what, "Try 'diag'.")
        floor = floors.variance_floor(data, self.min_covar)
        family = self.replace(_floor=floor, _prior=self._read_prior(n_states, size))
        return with_closed_form(family, data, self.has_matrices)

    def _read_prior(self, n_states: int, size: int) -> Prior | None:
        weights = self.means_weight, self.covars_weight
        if (
            self.covars_prior is None
            and type(weights[0]) is type(weights[1]) is int
            and weights == (0, 1)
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
        compact = covariance_types.compact_shape(kind, n_states, size)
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

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        mean, variance = floors.mean_and_variance(data.values)
        means = np.tile(mean, (n_states, 1))
        covars = np.fmax(variance, floors.floor_at(means, self._floor))
        kind = self.covariance_type
        if self.has_matrices:
            covars = covariance_types.as_matrices(covars, "diag", *means.shape)
        compact = covars.mean(axis=1) if kind == "spherical" else covars
        return self.replace(means=means, covars=compact[0] if kind == "tied" else compact)

    def covars_by_state(self) -> Array:
        return covariance_types.by_state(self.covars, self.covariance_type, *self.means.shape[-2:])

    def variances(self) -> Array:
        """The variance of each column in each state, for any `covariance_type`.

        Returns
        -------
        ndarray of shape (K, D)

        Examples
        --------
        >>> from fasthmm.emissions import Gaussian
        >>> Gaussian([[0, 0]], [[[2, 1], [1, 3]]], "full").checked(1).variances()
        array([[2., 3.]])
        """
        covars = self.covars_by_state()
        return (covars.diagonal(0, 1, 2) if self.has_matrices else covars).copy()

    def likelihoods(self, data: Dataset) -> NormalLikelihoods:
        covars, factors = self._factorised()
        return NormalLikelihoods(self.means, covars, data.values, data.has_missing, factors)

    @derived
    def _factorised(self) -> tuple[Array, Any]:
        covars = self.covars_by_state()
        return covars, factorise(covars)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        moments, prior, means, covars = sums["moments"], self._prior, self.means, self.covars
        if moments.count.shape != means.shape:  # They may have come from a subclass's hooks.
            raise ValueError(f"the sums have shape {moments.count.shape}, but means_ {means.shape}")
        if self.has_matrices and moments.scatter.shape != (*means.shape, means.shape[1]):
            raise ValueError(f"the scatter has shape {moments.scatter.shape}, but needs matrices")
        if "means" in free:
            means = _best_means(moments, prior, means)
        if "covars" in free:
            best = _best_matrices if self.has_matrices else _best_variances
            covars = best(moments, prior, means, self._floor, covars)
        return self.replace(means=means, covars=covars)

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        count, first, second = sums["moments"].as_sums(0.0)
        squares = second[:, :, 0] if second.shape[2] == 1 else second.diagonal(0, 1, 2)
        named = {"post": count, "obs": first, "obs**2": squares.copy()}
        return named | {"obs*obs.T": second} if self.has_matrices else named

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        second = named["obs*obs.T"] if self.has_matrices else named["obs**2"][:, :, None]
        return sums | {"moments": Moments.of_sums(named["post"], named["obs"], second, 0.0)}

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        return self._q_of_moments(sums["moments"], sums["moments"].count)

    def _q_of_moments(self, moments: Moments, counts: Array) -> tuple[float, dict[str, Array]]:
        """Q = -(N log det Σ + tr(Σ⁻¹ S)) / 2, for `(K, D)` `counts` N and the scatter S."""
        means, prior, size = self.means, self._prior, self.means.shape[1]
        scatter, first = moments.scatter_about(means), moments.count * (moments.mean - means)
        if prior is None:
            prior = Prior(means, 0 * means, np.zeros(()), np.zeros(()))
        roots = np.sqrt(prior.weight)
        offsets = roots * (prior.means - means)
        if not self.has_matrices:
            variances, counts = self.covars_by_state(), counts + prior.n_rows
            distances = (scatter[:, :, 0] + offsets**2 + prior.scatter) / variances
            slope = (distances - counts) / (2 * variances)
            return -0.5 * float((counts * np.log(variances) + distances).sum()), {
                "means": (first + roots * offsets) / variances,
                "covars": slope.reshape(*self.covars.shape, -1).sum(axis=-1),
            }
        whiteners = whiten(self.covars)
        n_matrices, scatter = len(whiteners), scatter + offsets[:, :, None] * offsets[:, None]
        scatter = scatter.reshape(n_matrices, -1, size, size).sum(axis=1) + prior.scatter
        counts = counts[:, 0].reshape(n_matrices, -1, 1, 1).sum(axis=1) + prior.n_rows
        whitened, counts = congruent(whiteners, scatter), counts[:, :1, :1]
        log_determinants = -2 * np.log(whiteners.diagonal(0, 1, 2)).sum(axis=1)
        value = (counts.ravel() * log_determinants).sum() + whitened.trace(0, 1, 2).sum()
        slope = congruent(whiteners.swapaxes(1, 2), whitened - counts * np.eye(size)) / 2
        by_state = whiteners.repeat(len(means) // n_matrices, axis=0)
        return -0.5 * float(value), {
            "means": solve(by_state, first) + roots * solve(by_state, offsets),
            "covars": slope.reshape(self.covars.shape),
        }

    def continuous(self, data: Dataset) -> Array | None:
        return None if self.min_covar else data.values.astype(np.float64)

    def floored(self, variances: Array, data: Dataset) -> Self:
        return self.replace(_floor=np.maximum(self._floor, variances))

    def collapsed(self) -> Array:
        floor = floors.floor_at(self.means, self._floor)
        if self.covariance_type == "spherical":
            floor = floor.min(axis=1, keepdims=True)
        on_floor = self.variances() <= 2 * floor
        if self.has_matrices:
            n_oblique = floors.count_floored(self.covars_by_state(), floor) - on_floor.sum(axis=1)
            # A direction that is flat in every state comes from collinear columns.
            on_floor[n_oblique > n_oblique.min()] = True
        return on_floor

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
        return self.means.copy()

    def cdf(self, values: Array) -> Array:
        from scipy.special import ndtr

        return ndtr((values[:, None] - self.means) / np.sqrt(self.variances()))

    def z_scores(self, values: Array, rows: Array) -> Array:
        return (values[rows, None] - self.means) / np.sqrt(self.variances())


def with_closed_form(family: Family, data: Dataset, fills_gaps: bool) -> Family:
    """`family` with `closed_form` set. Filling gaps takes iteration, even on known states."""
    iterates = fills_gaps and data.has_missing and data.n_columns > 1
    return family.replace(closed_form=type(family).closed_form and not iterates)


class AroundGaussian(Emission):
    """A family that leaves its floors, and the checks of its data, to a `Gaussian` within it."""

    covariance_type: str
    min_covar: float | None
    _floor: Any = None

    def _means_and_covars(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def as_normal(self) -> Gaussian:
        normal = Gaussian(*self._means_and_covars(), self.covariance_type, self.min_covar)
        normal._floor = self._floor
        return normal

    def n_columns(self) -> int | None:
        return self.as_normal().n_columns()

    def prepare(self, n_states: int, data: Dataset) -> Self:
        return self.replace(_floor=self.as_normal().prepare(n_states, data)._floor)

    def continuous(self, data: Dataset) -> Array | None:
        return self.as_normal().continuous(data)

    def floored(self, variances: Array, data: Dataset) -> Self:
        return self.replace(_floor=self.as_normal().floored(variances, data)._floor)

    def collapsed(self) -> Array:
        return self.as_normal().collapsed()


def _best_means(moments: Moments, prior: Prior | None, old: Array) -> Array:
    means = recordable.copy(old)
    _move_means(moments.count, moments.mean, prior and prior[:2], means)
    return means


@kernel
def _move_means(count: Array, mean: Array, prior: tuple[Array, Array] | None, means: Array) -> None:
    for k in range(means.shape[0]):
        for d in range(means.shape[1]):
            if count[k, d] > 0:
                means[k, d] = mean[k, d]
            if prior is not None:
                centre, weight = prior[0][k, d], prior[1][k, d]
                if weight > 0:
                    means[k, d] += weight / (weight + count[k, d]) * (centre - means[k, d])


def _best_variances(
    moments: Moments, prior: Prior | None, means: Array, floor: Array, old: Array
) -> Array:
    """`old` is `(K, D)`, or `(K,)` where the columns share a variance."""
    variances = recordable.copy(old)
    by_column = variances if old.ndim == 2 else variances[:, None]
    _move_variances(moments.count, moments.mean, moments.scatter, prior, means, floor, by_column)
    return variances


@kernel
def _move_variances(
    count: Array,
    mean: Array,
    scatter: Array,
    prior: Prior | None,
    means: Array,
    floor: Array,
    variances: Array,
) -> None:
    n_shared = means.shape[1] // variances.shape[1]
    for k in range(variances.shape[0]):
        for group in range(variances.shape[1]):
            squares, n_rows, seen, least = 0.0, 0.0, False, math.inf
            for d in range(group * n_shared, (group + 1) * n_shared):
                offset = mean[k, d] - means[k, d]
                squares += scatter[k, d, 0] + count[k, d] * offset * offset
                n_rows, seen = n_rows + count[k, d], seen or count[k, d] > 0
                least = min(least, floor_near(means[k, d], floor[d]))
                if prior is not None:
                    offset = prior.means[k, d] - means[k, d]
                    squares += prior.scatter[k, d] + prior.weight[k, d] * offset * offset
                    n_rows += prior.n_rows[k, d]
            variance = squares / n_rows if seen and n_rows > 0 else variances[k, group]
            variances[k, group] = max(variance, least)


def _best_matrices(
    moments: Moments, prior: Prior | None, means: Array, floor: Array, old: Array
) -> Array:
    """`old` has a matrix for each state, or one for each run of states that share it."""
    covars = recordable.copy(old).reshape(-1, *old.shape[-2:])
    if prior is not None:
        zeros = np.zeros(covars.shape)
        prior = prior._replace(scatter=prior.scatter + zeros, n_rows=prior.n_rows + zeros)
    _move_matrices(moments.count, moments.scatter_about(means), prior, means, covars)
    least = floors.shared_floors(means, floor, len(covars))
    return floors.floor_matrices(covars, least).reshape(old.shape)


@kernel
def _move_matrices(
    count: Array, scatter: Array, prior: Prior | None, means: Array, covars: Array
) -> None:
    """`scatter` is about `means`. Only the lower triangles are written."""
    n_shared = len(means) // len(covars)
    for group in range(len(covars)):
        for i in range(means.shape[1]):
            for j in range(i + 1):
                squares, n_rows = 0.0, 0.0
                for k in range(group * n_shared, (group + 1) * n_shared):
                    squares, n_rows = squares + scatter[k, i, j], n_rows + count[k, 0]
                    if prior is not None:
                        left = math.sqrt(prior.weight[k, i]) * (means[k, i] - prior.means[k, i])
                        right = math.sqrt(prior.weight[k, j]) * (means[k, j] - prior.means[k, j])
                        squares += left * right
                is_seen = n_rows > 0
                if prior is not None:
                    squares += (prior.scatter[group, i, j] + prior.scatter[group, j, i]) / 2
                    n_rows += prior.n_rows[group, i, j]
                if is_seen and n_rows > 0:
                    covars[group, i, j] = squares / n_rows
