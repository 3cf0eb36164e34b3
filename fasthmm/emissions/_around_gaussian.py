"""What the families that are built around a `Gaussian` have in common."""

from typing import Any, Self

from fasthmm._data import Dataset
from fasthmm._model.emission import Emission
from fasthmm._typing import Array
from fasthmm.emissions.gaussian import Gaussian


class AroundGaussian(Emission):
    """A family that leaves its floors, and the checks of its data, to a `Gaussian` within it."""

    covariance_type: str
    min_covar: float | None
    _floor: Any = None

    def _means_and_covars(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def as_normal(self) -> Gaussian:
        normal = Gaussian(*self._means_and_covars(), self.covariance_type, self.min_covar)
        normal._floor, normal._prior = self._floor, None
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
