"""Questions beyond scoring and decoding."""

from typing import Any

import numpy as np

from fasthmm import engine
from fasthmm.estimators.training import Training
from fasthmm.kernels.jit import Array


class Queries(Training):
    def filter(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> Array:
        """p(state at t | the rows up to t), as `(T, K)`. No row depends on a later one."""
        model = self._model()
        observed = self._observe(model, X, lengths, covariates)
        problem, filtered = observed.problem(model), np.empty((observed.n_rows, model.n_states))
        observed.possible(problem, engine.filter_states(problem, filtered))
        return filtered
