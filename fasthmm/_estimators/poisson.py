"""`PoissonHMM`."""

from typing import Any

from fasthmm._estimators.columns import Columns, as_rows
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm.base import BaseHMM
from fasthmm.emissions.poisson import Poisson


class PoissonHMM(Columns, BaseHMM):
    """Independent Poisson counts, whose means `lambdas_` (letter "l") are `(K, n_features)`.

    A state's rate is estimated as (`lambdas_prior` + its events) / (`lambdas_weight` + its rows).
    Each of the two is a number, `(K,)` or `(K, n_features)`. `BaseHMM` describes the other
    settings.
    """

    lambdas_prior: Any
    lambdas_weight: Any

    _widest_parameter = "lambdas_"

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        lambdas_prior: Any = 0.0,
        lambdas_weight: Any = 0.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "stl",
        init_params: str = "stl",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Poisson:
        lambdas = getattr(self, "lambdas_", None)
        if lambdas is not None and self.n_components == 1:
            lambdas = as_rows(lambdas)
        return Poisson(lambdas, self.lambdas_prior, self.lambdas_weight)
