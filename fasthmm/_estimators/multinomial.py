"""`MultinomialHMM`."""

from typing import Any

from fasthmm._estimators.columns import Columns, as_rows
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._model.model import Model
from fasthmm.base import BaseHMM
from fasthmm.emissions.multinomial import Multinomial


class MultinomialHMM(Columns, BaseHMM):
    """Counts of trials by column, whose chances `emissionprob_` (letter "e") are `(K, n_features)`.

    `n_trials` is the total of every row, or an array with the total of each. By default a row has
    as many trials as it shows, and `sample` uses the total that all rows had in the fit.
    For one symbol a step use `CategoricalHMM`. `BaseHMM` describes the other settings.
    """

    n_trials: Any

    _widest_parameter = "emissionprob_"
    _fitted_trials: int | None = None

    def __init__(
        self,
        n_components: int = 1,
        n_trials: Any = None,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Multinomial:
        table = getattr(self, "emissionprob_", None)
        if table is not None and self.n_components == 1:
            table = as_rows(table)
        return Multinomial(table, self.n_trials).replace(_fitted_trials=self._fitted_trials)

    def _store(self, model: Model) -> None:
        super()._store(model)
        self._fitted_trials = getattr(model.emission, "_fitted_trials", None)
