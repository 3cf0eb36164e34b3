"""Tell a state that has shrunk onto scattered ties from one that stands for data at rest."""

from functools import cached_property

import numpy as np

from fasthmm import engine
from fasthmm.fitting.features import standardised
from fasthmm.kernels.jit import Array
from fasthmm.model import Model
from fasthmm.observations import Observations

_LEAST_TIES, _TIED_SHARE = 5, 0.9
_RESTING_ROWS = 8  # Equal values in a row that make a constant stretch.
_RESTING_SHARE = 0.5  # Of a state's rows, that such stretches must hold.
_REMOTE = 2.0  # Times the range of a state's own rows: about 13 standard deviations past its edge.


class Soundness:
    """Whether a model is free of states that owe their likelihood to the variance floor."""

    def __init__(self, sample: Observations) -> None:
        self.sample = sample

    def is_at_risk(self, model: Model) -> bool:
        return model.emission.collapsed() is not None and bool(self._ties.any())

    def __call__(self, model: Model) -> bool:
        return not self.spurious(model).any()

    def spurious(self, model: Model) -> Array:
        """Which states have collapsed without good reason."""
        collapsed, n_states = model.emission.collapsed(), model.n_states
        if collapsed is None or not (collapsed.any() or self._ties.any()):
            return np.zeros(n_states, bool)
        path = np.zeros(self.sample.n_rows, np.int64)
        engine.smooth(self.sample.problem(model), path=path)
        rows = np.bincount(path, minlength=n_states)
        # A stray neighbour or two can hold a state of ties just above the floor.
        pairs, counts = np.unique(
            (self._ties * n_states + path)[self._ties > 0], return_counts=True
        )
        states = pairs % n_states
        collapsed = collapsed.copy()
        collapsed[states[(counts >= _LEAST_TIES) & (counts > _TIED_SHARE * rows[states])]] = True
        if collapsed[path].all() and self._ties.all():
            return np.zeros(n_states, bool)  # The data is a few exact levels, and nothing else.
        visits = np.bincount(path[np.diff(path, prepend=-1) != 0], minlength=n_states)
        resting = np.bincount(path[self._at_rest], minlength=n_states)
        stays = rows >= _RESTING_ROWS / 2 * visits
        spurious = collapsed & ~(stays & (resting > _RESTING_SHARE * rows))
        spread_out = ~collapsed & (rows > 0)
        if spurious.any() and spread_out.any():
            points = model.emission.embed(self.sample.data)
            spurious &= ~_remote(points, path, spurious, spread_out)
        return spurious

    @cached_property
    def _ties(self) -> Array:
        """For each row that recurs often, a number from 1 up that its equals share; else 0."""
        values = self.sample.data.values
        # One number a row sorts many times faster than rows do.
        weights = np.sqrt(np.arange(values.shape[1]) + np.pi)
        rows = np.einsum("td,d->t", standardised(values.astype(np.float64)), weights)
        _, groups, counts = np.unique(rows, return_inverse=True, return_counts=True)
        is_tied = (counts[groups] >= _LEAST_TIES) & (values == values).any(axis=1)
        return (groups + 1) * is_tied

    @cached_property
    def _at_rest(self) -> Array:
        """The rows that lie in a constant stretch of a column that is not constant throughout."""
        values = self.sample.data.values
        changes = np.ones(values.T.shape, bool)
        changes[:, 1:] = (values[1:] != values[:-1]).T
        changes = changes[changes[:, 1:].any(axis=1)]
        runs = changes.cumsum().reshape(changes.shape)
        return (np.bincount(runs.ravel())[runs] >= _RESTING_ROWS).any(axis=0)


def _remote(points: Array, path: Array, suspects: Array, others: Array) -> Array:
    """Which of the states `suspects` have rows far outside those of each of the states `others`.

    An outlier or a code such as -9999 earns a state under any floor. Denied one, it would
    stretch another state until the rest of the data looked alike.
    """
    low, high = np.full((2, len(suspects), points.shape[1]), np.nan)
    states, rows = np.unique(path, return_counts=True)
    grouped, firsts = points[path.argsort()], rows.cumsum() - rows
    low[states], high[states] = np.fmin.reduceat(grouped, firsts), np.fmax.reduceat(grouped, firsts)
    reach, remote = _REMOTE * (high - low)[others], np.zeros_like(suspects)
    for state in np.flatnonzero(suspects):
        gaps = np.maximum(low[state] - high[others], low[others] - high[state])
        remote[state] = ((gaps > reach) & (reach > 0)).any(axis=1).all()
    return remote
