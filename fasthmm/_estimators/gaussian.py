"""`GaussianHMM`."""

import copy
from typing import Any

import numpy as np

from fasthmm._data import Schema, checks
from fasthmm._estimators.columns import Columns
from fasthmm._estimators.named_columns import by_name, labels_in
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._typing import Array
from fasthmm.base import BaseHMM
from fasthmm.emissions._normal import shapes
from fasthmm.emissions.gaussian import Gaussian


class Covariances(Columns):
    """`covars_` is kept in its type's compact shape, and reads as `(K, D, D)`."""

    @property
    def covariance_type(self) -> str:
        if "covariance_type" not in self.__dict__:
            raise AttributeError("covariance_type is not set")
        return self.__dict__["covariance_type"]

    @covariance_type.setter
    def covariance_type(self, kind: str) -> None:
        # With as many states as columns, "tied" and "diag" would misread each other's arrays.
        old = self.__dict__.get("covariance_type")
        shape = np.shape(self.__dict__.get("_covars_", ()))
        if old in ("tied", "diag") and kind != old and shape == (self.n_components,) * 2:
            self._covars_: Array = self.covars_.copy()
        self.__dict__["covariance_type"] = kind

    @property
    def covars_(self) -> Array:
        """Read-only unless "full", since an edit to a copy would be lost. Assign it instead."""
        if "_covars_" not in self.__dict__:
            raise AttributeError(f"this {type(self).__name__} lacks covars_: call fit, or set it")
        kind, compact = self.covariance_type, self._covars_
        if not isinstance(compact, np.ndarray):  # A frame, whose names decide its order.
            ordered = by_name(self._emission(), self._schema)[0].values()["covars"]
            compact = shapes.compacted(ordered, kind, self.n_components)
            compact.flags.writeable = False
        if kind == "full" or compact.ndim == 3:
            return compact
        size = self.n_features if kind == "spherical" else compact.shape[-1]
        matrices = shapes.as_matrices(compact, kind, self.n_components, size)
        matrices.flags.writeable = False
        return matrices

    @covars_.setter
    def covars_(self, covars: Any) -> None:
        if covars is None:
            self.__dict__.pop("_covars_", None)
            return
        family = Gaussian(covars=covars, covariance_type=self.covariance_type)
        n_states = checks.read_count(self.n_components, "n_components")
        checked = by_name(family, Schema(None, {}))[0].checked(n_states).values()["covars"]
        self._covars_ = copy.deepcopy(covars) if labels_in(covars) else checked.copy()

    @covars_.deleter
    def covars_(self) -> None:
        del self._covars_


class GaussianHMM(Covariances, BaseHMM):
    """Normal emissions, with `means_` (letter "m") and `covars_` ("c").

    Parameters
    ----------
    covariance_type
        "spherical", "diag", "full" or "tied". `covars_` may be assigned as `(K,)`, `(K, D)`,
        `(K, D, D)` and `(D, D)` respectively, or as the `(K, D, D)` that it reads as.
    min_covar
        A floor on every variance. By default the floor follows the data's resolution.
    means_prior, means_weight
        The means are pulled to `means_prior` as if by `means_weight` rows for each state.
    covars_prior, covars_weight
        `covars_prior` is added to the scatter, and what `covars_weight` has above 1 (above D for
        matrices) to the count. By default there is no prior, so units do not matter.

    `BaseHMM` describes the other settings.
    """

    min_covar: float | None
    means_prior: Any
    means_weight: Any
    covars_prior: Any
    covars_weight: Any

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "diag",
        min_covar: float | None = None,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        means_prior: Any = 0,
        means_weight: Any = 0,
        covars_prior: Any = None,
        covars_weight: Any = 1,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "stmc",
        init_params: str = "stmc",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Gaussian:
        return Gaussian(
            getattr(self, "means_", None),
            getattr(self, "_covars_", None),
            self.covariance_type,
            self.min_covar,
            self.means_prior,
            self.means_weight,
            self.covars_prior,
            self.covars_weight,
        )
