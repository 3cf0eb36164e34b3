"""`GMMHMM`."""

from typing import Any

from fasthmm._estimators.columns import Columns
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm.base import BaseHMM
from fasthmm.emissions.mixture import GaussianMixture


class GMMHMM(Columns, BaseHMM):
    """Mixtures of normals, with `weights_` (letter "w"), `means_` ("m") and `covars_` ("c").

    Parameters
    ----------
    n_mix
        Components in each state: `weights_` is `(K, M)` and `means_` is `(K, M, D)`.
    covariance_type
        "spherical", "diag", "full" or "tied", for which `covars_` is `(K, M)`, `(K, M, D)`,
        `(K, M, D, D)` and `(K, D, D)`. "tied" ties the components within each state.
    min_covar
        A floor on every variance. By default the floor follows the data's resolution.
    weights_prior
        A Dirichlet prior; 1 is flat.
    means_prior, means_weight
        The means are pulled to `means_prior` as if by `means_weight` rows for each component.
    covars_prior, covars_weight
        The shape and scale of an inverse gamma prior on variances, or the scale matrix and degrees
        of freedom of an inverse Wishart prior on matrices. None adds nothing.

    `BaseHMM` describes the other settings.
    """

    n_mix: int
    covariance_type: str
    min_covar: float | None
    weights_prior: Any
    means_prior: Any
    means_weight: Any
    covars_prior: Any
    covars_weight: Any

    def __init__(
        self,
        n_components: int = 1,
        n_mix: int = 1,
        min_covar: float | None = None,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        weights_prior: Any = 1.0,
        means_prior: Any = 0.0,
        means_weight: Any = 0.0,
        covars_prior: Any = None,
        covars_weight: Any = None,
        algorithm: str = "viterbi",
        covariance_type: str = "diag",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "stmcw",
        init_params: str = "stmcw",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> GaussianMixture:
        return GaussianMixture(
            getattr(self, "weights_", None),
            getattr(self, "means_", None),
            getattr(self, "covars_", None),
            self.n_mix,
            self.covariance_type,
            self.min_covar,
            self.weights_prior,
            self.means_prior,
            self.means_weight,
            self.covars_prior,
            self.covars_weight,
        )
