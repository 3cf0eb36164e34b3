"""Real vectors with heavy tails: a multivariate Student's t in each state."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.emissions._around_gaussian import AroundGaussian
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.dofs import best_tails
from fasthmm.emissions._normal.factors import whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.tails import StudentLikelihoods

_LOCATIONS, _DOFS = Parameter("locations", "m", "real"), Parameter("dofs", "d", "positive")
_DISPERSIONS = {
    "diag": Parameter("dispersions", "c", "positive"),
    "full": Parameter("dispersions", "c", "covariance"),
}
_FIRST_DOFS = 8.0


@dataclass(eq=False)
class StudentT(AroundGaussian):
    """`locations` is `(K, D)`, and `dofs` holds each state's degrees of freedom.

    `dispersions` is `(K, D)` squared scales if `covariance_type` is "diag", and `(K, D, D)`
    matrices if it is "full". The covariance is dofs / (dofs - 2) times as large. `min_covar` is
    a floor on them. `dofs` in the thousands mean that the state is as good as normal.
    """

    locations: Any = None
    dispersions: Any = None
    dofs: Any = None
    covariance_type: str = "diag"
    min_covar: float | None = None

    closed_form, unbounded = False, True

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
        tame = Dataset(np.clip(columns, low, high), data.bounds, data.schema)
        normal = self.as_normal().initialize(n_states, tame, rng)
        dofs = np.full(n_states, _FIRST_DOFS)
        return self.replace(locations=normal.means, dispersions=normal.covars, dofs=dofs)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return StudentLikelihoods(self.as_normal().likelihoods(data), self.dofs)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        """Each state takes the step that is sure to gain more: EM's, or that of `best_tails`."""
        moments, counts, old = sums["moments"], sums["counts"], self.dispersions
        locations, dispersions = self.locations, old
        if "locations" in free:
            locations = np.where(moments.count > 0, moments.mean, locations)
        scatter = moments.scatter_about(locations)
        if "dispersions" in free:
            plain = Moments.of(counts, locations, scatter)
            dispersions = self.as_normal().m_step({"moments": plain}, {"means", "covars"}).covars
        before = _misfit(old, counts, moments.scatter_about(self.locations))
        gain = (before - _misfit(dispersions, counts, scatter)) / 2

        off_floor = floors.count_floored(old, floors.floor_at(self.locations, self._floor)) == 0
        resize = off_floor & ("dispersions" in free)
        dofs, factors, tail_gain = best_tails(sums["tails"], old, self.dofs, "dofs" in free, resize)
        chosen = tail_gain > np.maximum(gain, 0)
        resized = (old.T * factors).T
        return self.replace(
            locations=np.where(chosen[:, None], self.locations, locations),
            dispersions=np.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), resized, dispersions),
            dofs=np.where(chosen, dofs, self.dofs),
        )

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        noise = self.as_normal().replace(means=0 * self.locations).sample(states, rng)
        halves = self.dofs.take(states) / 2
        noise *= np.sqrt(halves / rng.standard_gamma(halves))[:, None]
        return noise + self.locations.take(states, axis=0)

    def mean(self) -> Array:
        """The centre, which is the mean wherever there is one: above 1 degree of freedom."""
        return self.locations.copy()

    def cdf(self, values: Array) -> Array:
        from scipy.special import stdtr

        scales = np.sqrt(self.as_normal().variances())
        return stdtr(self.dofs[:, None], (values[:, None] - self.locations) / scales)


def _misfit(dispersions: Array, counts: Array, scatter: Array) -> Array:
    """Minus twice what EM maximises, for each state."""
    if dispersions.ndim == 2:
        return (counts * np.log(dispersions) + scatter[:, :, 0] / dispersions).sum(axis=1)
    whiteners = whiten(dispersions)
    distance = (np.einsum("kij,kjm->kim", whiteners, scatter) * whiteners).sum(axis=(1, 2))
    return distance - 2 * (counts * np.log(whiteners.diagonal(0, 1, 2))).sum(axis=1)
