"""`CategoricalHMM`."""

from typing import Any

import numpy as np

from fasthmm._estimators.symbols import Symbols
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm.base import BaseHMM
from fasthmm.emissions.categorical import Categorical


class Alphabet(Symbols):
    """`n_features` reads as the size of the alphabet, yet a fit never changes the setting."""

    _n_features: int | None

    @property
    def n_features(self) -> int | None:
        if self._n_features is None and hasattr(self, "emissionprob_"):
            return np.shape(self.emissionprob_)[-1]
        return self._n_features

    @n_features.setter
    def n_features(self, n_features: int | None) -> None:
        self._n_features = n_features

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        return params | {"n_features": self._n_features} if "n_features" in params else params


class CategoricalHMM(Alphabet, BaseHMM):
    """One symbol a step: a whole number from 0 up, a string or a pandas category.

    `emissionprob_` (letter "e") is `(n_components, n_features)`, under the Dirichlet prior
    `emissionprob_prior`. `n_features` is the size of the alphabet, by default that of the data.

    With `min_count`, symbols that a fit sees fewer times share one last column with those that it
    never sees. Otherwise `unknown_symbols` says what the latter are: an "error" or "missing".
    `BaseHMM` describes the other settings.
    """

    emissionprob_prior: Any
    min_count: int | None
    unknown_symbols: str

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        *,
        emissionprob_prior: Any = 1.0,
        n_features: int | None = None,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
        min_count: int | None = None,
        unknown_symbols: str = "error",
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Categorical:
        return Categorical(
            getattr(self, "emissionprob_", None),
            self._n_features,
            self.emissionprob_prior,
            min_count=self.min_count,
            unknown_symbols=self.unknown_symbols,
        )
