"""Real vectors with heavy tails: a multivariate Student's t in each state."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._typing import Array, Values
from fasthmm.emissions._by_column import gamma_terms
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._student.likelihoods import StudentLikelihoods
from fasthmm.emissions._student.m_step import (
    best_tails,
    find_deviances,
    take_better_step,
    with_three_axes,
)
from fasthmm.emissions.gaussian import AroundGaussian

_LOCATIONS, _DOFS = Parameter("locations", "m", "real"), Parameter("dofs", "d", "positive")
_DISPERSIONS = {
    "diag": Parameter("dispersions", "c", "positive"),
    "full": Parameter("dispersions", "c", "covariance"),
}
_FIRST_DOFS = 8.0


@shared_parameters
@dataclass(eq=False)
class StudentT(AroundGaussian):
    """Real vectors with heavy tails: a multivariate Student's t in each state.

    With n degrees of freedom, the density is Γ((n + D) / 2) / (Γ(n / 2) √det(n π Σ)) times
    (1 + q / n)^(-(n + D) / 2), where q = (x - μ)ᵀ Σ⁻¹ (x - μ) for the location μ and the
    dispersion Σ. The covariance is n / (n - 2) times Σ.

    Parameters
    ----------
    locations : array-like of shape (K, D), optional
        Each state's centre. Its letter in `params` is m.
    dispersions : array-like of shape (K, D) or (K, D, D), optional
        Squared scales if "diag", and matrices if "full", with the letter c.
    dofs : array-like of shape (K,), optional
        The degrees of freedom, with the letter d. In the thousands, a state is as good as normal.
    covariance_type : {"diag", "full"}, default "diag"
        The form of `dispersions`.
    min_covar : float, optional
        A fixed floor on the dispersions. By default the floor follows the data.

    Examples
    --------
    >>> from fasthmm.emissions import StudentT
    >>> X = np.random.default_rng(0).standard_t(3, 2000) + 10 * (np.arange(2000) // 50 % 2)
    >>> model = fasthmm.HMM(2, StudentT(), random_state=0).fit(X)
    >>> sorted(round(centre) for centre in model.emission_.locations[:, 0])
    [0, 10]
    >>> bool(model.emission_.dofs.max() < 5)
    True
    """

    locations: Values = None
    dispersions: Values = None
    dofs: Values = None
    covariance_type: str = "diag"
    min_covar: float | None = None

    closed_form, unbounded, is_recordable = False, True, True

    def parameters(self) -> tuple[Parameter, ...]:
        if self.covariance_type not in ("diag", "full"):
            raise ValueError(
                f"covariance_type must be 'diag' or 'full', but is {self.covariance_type!r}"
            )
        return _LOCATIONS, _DISPERSIONS[self.covariance_type], _DOFS

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self.locations, self.dispersions

    def checked(self, n_states: int) -> Self:
        family = super().checked(n_states)
        size, n_axes = family.n_columns() or 0, 1 + (self.covariance_type == "full")
        for name, n_features in (("locations", 1), ("dispersions", n_axes), ("dofs", 0)):
            if (value := getattr(family, name)) is not None:
                meaning = f"(n_components{', n_features' * n_features or ','})"
                checks.require_shape(value, name + "_", (n_states, *[size] * n_features), meaning)
        if family.dispersions is not None and self.covariance_type == "full":
            whiten(family.dispersions, "dispersions_")
        return family

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        # Outliers can be far enough to leave the mean and variance saying nothing of the rest.
        columns = np.sort(data.values.astype(np.float64), axis=0)
        last = (columns == columns).sum(axis=0, keepdims=True) - 1
        low, high = (np.take_along_axis(columns, i, 0) for i in (last // 50, last - last // 50))
        winsorised = Dataset(np.clip(columns, low, high), data.bounds, data.schema)
        normal = self.as_normal().initialize(n_states, winsorised, rng)
        dofs = np.full(n_states, _FIRST_DOFS)
        return self.replace(locations=normal.means, dispersions=normal.covars, dofs=dofs)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return StudentLikelihoods(self.as_normal().likelihoods(data), self.dofs)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        moments, old = sums["moments"], self.locations
        normal = self.as_normal().m_step(sums, {"means"} if "locations" in free else set())
        scatters = moments.scatter_about(old), moments.scatter_about(normal.means)
        new = recordable.copy(normal.means)
        family = self._better_step(sums, free, normal.means, *scatters, old, new)
        return family.replace(locations=new)

    def _better_step(
        self,
        sums: Statistics,
        free: Set[str],
        centres: Array,
        old_scatter: Array,
        scatter: Array,
        old_locations: Array,
        locations: Array,
    ) -> Self:
        """Each state takes the step that is sure to gain more: EM's, or that of `best_tails`.

        EM's has moved whatever gives the `locations`, which leaves `scatter` about the `centres`.
        States that take the other step get their `old_locations` back, in place.
        """
        counts, old = sums["counts"], self.dispersions
        normal, resize = self.as_normal().replace(means=centres), np.zeros(len(old), bool)
        may_stay = np.ones(len(old), bool)
        if "dispersions" in free:
            normal = normal.m_step({"moments": Moments.of(counts, centres, scatter)}, {"covars"})
            floor = floors.shared_floors(self.locations, self._floor, len(old))
            resize = floors.clear_of_floor(with_three_axes(old), floor)
            # A start or an extrapolation may lie under the floor, and only EM's step lifts it.
            may_stay = floors.clear_of_floor(with_three_axes(old), floor, times=1 - 1e-6)
        before = find_deviances(old, counts, old_scatter)
        after = find_deviances(normal.covars, counts, scatter)
        tails = best_tails(sums["tails"], old, self.dofs, "dofs" in free, resize)
        dispersions, dofs = recordable.copy(normal.covars), recordable.copy(self.dofs)
        take_better_step(
            before,
            after,
            tails,
            may_stay,
            old_locations.reshape(len(old), -1),
            with_three_axes(old),
            locations.reshape(len(old), -1),
            with_three_axes(dispersions),
            dofs,
        )
        return self.replace(dispersions=dispersions, dofs=dofs)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        """That of EM on a row's hidden precision u. `m_step` may find a step that gains more."""
        value, slopes = self.as_normal()._q_of_moments(sums["moments"], sums["counts"])
        counts, first, _, _, logs, _ = np.moveaxis(sums["tails"], 2, 0)
        sizes, damped = np.arange(counts.shape[1]), counts - first
        # With s columns, u has the mean (1 + s / dofs)(1 - b). The moments have summed that up,
        # and so tell under which dofs the sums were taken.
        n_columns = sizes[-1] if self.covariance_type == "full" else sizes
        added = sums["moments"].count.sum(axis=1) - (n_columns * damped).sum(axis=1)
        inverse = added / np.maximum((n_columns * sizes * damped).sum(axis=1), NO_WEIGHT)
        inverse = np.maximum(inverse, NO_WEIGHT)[:, None]
        shapes, boosts = (1 / inverse + sizes) / 2, sizes * inverse
        jensen = gamma_terms(shapes)[1] - np.log1p(boosts)
        spread = (boosts * damped - first + logs + counts * jensen).sum(axis=1)  # Σ u - log u - 1
        n_rows, halves = counts.sum(axis=1), self.dofs / 2
        normalizers, by_half = gamma_terms(halves)
        of_dofs = n_rows * normalizers - halves * spread
        return value + float(of_dofs.sum()), {
            "locations": slopes["means"],
            "dispersions": slopes["covars"],
            "dofs": (n_rows * by_half - spread) / 2,
        }

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        noise = self.as_normal().replace(means=0 * self.locations).sample(states, rng)
        halves = self.dofs.take(states) / 2
        noise *= np.sqrt(halves / rng.standard_gamma(halves))[:, None]
        return noise + self.locations.take(states, axis=0)

    def mean(self) -> Array:
        """The locations, which are the means wherever there are any: above 1 degree of freedom.

        Returns
        -------
        ndarray of shape (K, D)

        Examples
        --------
        >>> from fasthmm.emissions import StudentT
        >>> StudentT([[2.0]], [[1.0]], [0.5]).checked(1).mean()
        array([[2.]])
        """
        return self.locations.copy()

    def cdf(self, values: Array) -> Array:
        from scipy.special import stdtr

        scales = np.sqrt(self.as_normal().variances())
        return stdtr(self.dofs[:, None], (values[:, None] - self.locations) / scales)
