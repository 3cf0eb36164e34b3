"""`CategoricalHMM`."""

from typing import Any

import numpy as np

from fasthmm.base import BaseHMM
from fasthmm.emissions.categorical import Categorical
from fasthmm.estimators.training import N_ITER, TOL, Training
from fasthmm.kernels.jit import Array


class Alphabet(Training):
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

    @property
    def symbols_(self) -> Array:
        """What each column of `emissionprob_` stands for."""
        if self.n_features is None:
            raise AttributeError("symbols_ exists only after a fit")
        return self._schema.symbols[0] if self._schema.symbols else np.arange(self.n_features)


class CategoricalHMM(Alphabet, BaseHMM):
    """One symbol a step: a whole number from 0 up, a string or a pandas category.

    `emissionprob_` (letter "e") is `(n_components, n_features)`, under the Dirichlet prior
    `emissionprob_prior`. `n_features` is the size of the alphabet, by default that of the data.
    `BaseHMM` describes the other settings.
    """

    emissionprob_prior: Any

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
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Categorical:
        table = getattr(self, "emissionprob_", None)
        return Categorical(table, self._n_features, self.emissionprob_prior)
