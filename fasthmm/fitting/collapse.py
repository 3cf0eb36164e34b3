"""Tell a state that has shrunk onto scattered ties from one that stands for data at rest."""

from functools import cached_property

import numpy as np

from fasthmm import engine
from fasthmm.kernels.jit import Array
from fasthmm.model import Model
from fasthmm.observations import Observations

_RESTING_ROWS = 8  # Equal values in a row that make a constant stretch.
_RESTING_SHARE = 0.5  # Of a state's rows, that such stretches must hold.


class Soundness:
    """Whether a model is free of states that owe their likelihood to the variance floor."""

    def __init__(self, sample: Observations) -> None:
        self.sample = sample

    def __call__(self, model: Model) -> bool:
        collapsed = model.emission.collapsed()
        if collapsed is None or not collapsed.any():
            return True
        if not self._at_rest.any():
            return False
        path = np.zeros(self.sample.n_rows, np.int64)
        engine.smooth(self.sample.problem(model), path=path)
        rows = np.bincount(path, minlength=model.n_states)
        visits = np.bincount(path[np.diff(path, prepend=-1) != 0], minlength=model.n_states)
        resting = np.bincount(path[self._at_rest], minlength=model.n_states)
        stays = rows >= _RESTING_ROWS / 2 * visits
        return bool((stays & (resting > _RESTING_SHARE * rows))[collapsed].all())

    @cached_property
    def _at_rest(self) -> Array:
        """The rows that lie in a constant stretch of a column that is not constant throughout."""
        values = self.sample.data.values
        changes = np.ones(values.T.shape, bool)
        changes[:, 1:] = (values[1:] != values[:-1]).T
        changes = changes[changes[:, 1:].any(axis=1)]
        runs = changes.cumsum().reshape(changes.shape)
        return (np.bincount(runs.ravel())[runs] >= _RESTING_ROWS).any(axis=0)
