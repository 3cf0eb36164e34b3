"""Positive vectors whose logarithms are normally distributed in each state."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fasthmm.data import Dataset
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.normal import floors
from fasthmm.emissions.normal.density import NormalFrames
from fasthmm.engine import Window
from fasthmm.kernels.elementary import log
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.vectors import load, splat, store, where


@dataclass(eq=False)
class LogNormal(Gaussian):
    """`Gaussian`, with every parameter and setting on the scale of the natural logarithm."""

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if data.low <= 0:
            data.require(lambda x: x > 0, "positive numbers for LogNormal emissions")

    def _variance_floor(self, data: Dataset) -> Array:
        return floors.variance_floor(_logs(floors.telling_rows(data.values)), self.min_covar)

    def pooled(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        return super().pooled(n_states, Dataset(_logs(data.values), data.bounds, data.schema), rng)

    def frames(self, data: Dataset) -> NormalFrames:
        frames = _LogFrames(self.means, self.covars_by_state(), data.values, data.has_missing)
        frames.cost += data.n_columns
        return frames

    def embed(self, data: Dataset) -> Array:
        return _logs(data.values)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return np.exp(super().sample(states, rng))

    def mean(self) -> Array:
        return np.exp(self.means + self.variances() / 2)

    def cdf(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return super().cdf(_logs(np.maximum(values, 0)))


def _logs(values: Array) -> Array:
    return np.log(values, dtype=np.float64)


class _LogFrames(NormalFrames):
    def read(self, window: Window) -> Array:
        x = super().read(window)
        _take_logs(x)
        return x

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        super().log_density(window, observed, out)
        _change_variable(observed, out)


@kernel
def _take_logs(x: Array) -> None:
    for t in range(len(x)):
        for d in range(x.shape[1]):
            store(x, log(load(x, t, d)), t, d)


@kernel
def _change_variable(logs: Array, out: Array) -> None:
    for t in range(len(out)):
        stretch = splat(0.0)
        for d in range(logs.shape[1]):
            value = load(logs, t, d)
            stretch += where(value == value, value, 0.0)
        for k in range(out.shape[1]):
            store(out, load(out, t, k) - stretch, t, k)
