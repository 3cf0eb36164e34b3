"""`CategoricalHMM`."""

from numbers import Integral
from typing import Any

import numpy as np

from fasthmm.base import BaseHMM
from fasthmm.data.symbols import label_array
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
        """What each column of `emissionprob_` stands for, but for a last, pooled column.

        Assign it to name the columns of a preset `emissionprob_`, or None to go by number.
        """
        if self._schema.symbols:
            return self._schema.symbols[0]
        if not hasattr(self, "emissionprob_"):
            raise AttributeError("symbols_ exists only once emissionprob_ does")
        pooled = getattr(self, "min_count", None) is not None
        return np.arange(np.shape(self.emissionprob_)[-1] - pooled)

    @symbols_.setter
    def symbols_(self, symbols: Any) -> None:
        labels = {}
        if symbols is not None:
            items = np.array(list(symbols) if np.iterable(symbols) else symbols, object)
            if items.ndim != 1 or not 0 < len(items) == len(set(items)):
                raise ValueError(f"symbols_ must be a list of distinct labels, but is {symbols!r}")
            if not all(isinstance(item, Integral) and item == at for at, item in enumerate(items)):
                labels[0] = label_array(items.tolist())
        self._schema = self._schema._replace(symbols=labels)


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
