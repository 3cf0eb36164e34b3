"""Transition matrices that are given for every row."""

import numpy as np

from fasthmm.engine.problem import Frames, Statistics
from fasthmm.engine.window import Window
from fasthmm.kernels import frames
from fasthmm.kernels.jit import Array


class Stack(Frames):
    """A `(T, K, K)` array for a `VaryingChain`. A sequence's first entry may hold anything."""

    def __init__(self, matrices: Array) -> None:
        self.shape = matrices.shape[1:]
        self.table = matrices.reshape(len(matrices), -1)
        self.table.flags.writeable = False
        self.cost = 1.5 * self.table.shape[1]

    def probability(self, window: Window, observed: None, out: Array) -> bool:
        frames.clamp_probabilities(window.gather(self.table, out=out), False)
        return True

    def log_density(self, window: Window, observed: None, out: Array) -> None:
        frames.clamp_probabilities(window.gather(self.table, out=out), True)

    def new_statistics(self) -> Statistics:
        return {"transitions": np.zeros(self.shape)}

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        by_lane = weights[window.begin : window.end].sum(axis=0)
        sums["transitions"] += by_lane.sum(axis=1).reshape(self.shape)
