"""A family's statistics under given responsibilities, in place of those that an E-step finds."""

from typing import Any

import numpy as np

from fasthmm import engine
from fasthmm.emissions.base import Emission
from fasthmm.engine import Frames, Statistics, Window, Wrapped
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
    frames = Assigned(emission.frames(sample.data), responsibilities, n_states, faint)
    chain = engine.ConstantChain(np.ones((1, 1)))
    return engine.expect(sample.posed(np.ones(1), chain, frames)).emission


class Assigned(Wrapped):
    """To the engine a single state, whose weight is then shared out among the real ones."""

    def __init__(
        self, frames: Frames, responsibilities: Array, n_states: int, faint: Any = 0.0
    ) -> None:
        super().__init__(frames)
        self.n_states, self.is_table = n_states, responsibilities.ndim == 2
        self.shares = responsibilities.reshape(len(responsibilities), -1).astype(np.float64)
        self.shares.flags.writeable = False
        self.faint = faint
        self.width, self.cost = frames.width + 3 * n_states + 1, frames.cost + 2 * n_states

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        return False

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        out[:] = 0.0

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        own, shared = slice(window.begin, window.end), window.buffer(self.n_states)
        self.frames.log_density(window, observed, shared)  # Mixtures keep a part of this work.
        shares = window.gather(self.shares)[own]
        if not self.is_table:
            shares = shares == np.arange(self.n_states)[:, None]
        np.add(shares, self.faint, out=shared[own])
        shared[own] *= weights[own]
        self.frames.accumulate(window, observed, shared, sums)
