"""What the engine sees of transitions that depend on covariates."""

from typing import Self

import numpy as np

from fasthmm._engine import Likelihoods, Statistics
from fasthmm._engine.window import Window
from fasthmm._kernels import logit
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array


class Departures:
    """For each row, its covariates and the expected number of moves out of each state into it.

    No sum of fixed size holds what a logistic regression needs, so the rows are kept, in blocks
    of `[step, column, lane]`.
    """

    def __init__(self) -> None:
        self.blocks: list[tuple[Array, Array]] = []

    def __iadd__(self, other: "Departures") -> Self:
        self.blocks += other.blocks
        return self

    def __imul__(self, weight: float) -> Self:
        self.blocks = [(covariates, leaving * weight) for covariates, leaving in self.blocks]
        return self


class LogitLikelihoods(Likelihoods):
    """The matrices of a `VaryingChain`. Impossible moves have an intercept of -inf."""

    def __init__(self, coefs: Array, covariates: Array) -> None:
        self.coefs, self.covariates = coefs, covariates
        self.width = covariates.shape[1]
        self.cost = len(coefs) ** 2 * (0.5 + 0.1 * self.width)
        self.n_statistics = coefs.size

    def read(self, window: Window) -> Array:
        return window.gather(self.covariates)

    def probability(self, window: Window, observed: Array, out: Array) -> bool:
        self._fill(window, observed, False, out)
        return True

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self._fill(window, observed, True, out)

    def _fill(self, window: Window, observed: Array, in_logs: bool, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, window.n_steps):
            logit.fill_moves(self.coefs, observed[begin:end], in_logs, out[begin:end])

    def new_statistics(self) -> Statistics:
        moments = np.zeros(self.coefs.shape)
        return {"moments": moments, "departures": Departures()}

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        own = slice(window.begin, window.end)
        leaving = np.empty((window.end - window.begin, len(self.coefs), LANES))
        logit.add_moments(observed[own], weights[own], leaving, sums["moments"])
        sums["departures"].blocks.append((observed[own].copy(), leaving))
