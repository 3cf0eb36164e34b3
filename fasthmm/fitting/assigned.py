"""A family's statistics under given responsibilities, in place of those that an E-step finds."""

import numpy as np

from fasthmm import engine
from fasthmm.emissions.base import Emission
from fasthmm.engine import Statistics, Window
from fasthmm.kernels.jit import Array
from fasthmm.observations import Observations

_FEW_ROWS = 20


def assigned_statistics(
    emission: Emission, sample: Observations, responsibilities: Array, n_states: int
) -> Statistics:
    """`responsibilities` is a `(T, K)` table, or one state for each row, with -1 for none.

    A state with few rows also gets a faint copy of the whole sample, so that it does not start on
    a single point. The others get none, since far rows would swamp the spread of a tight state.
    """
    if responsibilities.ndim == 2:
        rows = responsibilities.sum(axis=0)
    else:
        rows = np.bincount(responsibilities + 1, minlength=n_states + 1)[1:]
    faint = (rows < _FEW_ROWS)[:, None] * (0.5 / len(responsibilities))
    bounds, weights = sample.engine_sequences()
    by_row = weights.repeat(np.diff(bounds)) if len(weights) else np.ones(sample.n_rows)

    def weights_of(window: Window) -> Array:
        rows = window.rows()
        if responsibilities.ndim == 2:
            shares = responsibilities[rows].transpose(0, 2, 1)
        else:
            shares = responsibilities[rows][:, None] == np.arange(n_states)[:, None]
        return (shares + faint) * by_row[rows][:, None]

    return engine.weighted_statistics(emission.frames(sample.data), n_states, bounds, weights_of)
