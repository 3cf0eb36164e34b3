"""Positive vectors whose logarithms are normally distributed in each state."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.rows import take_logs
from fasthmm.emissions.gaussian import AroundGaussian, with_closed_form


@shared_parameters
@dataclass(eq=False)
class LogNormal(AroundGaussian):
    """Positive vectors whose logarithms are normally distributed in each state.

    The density is that of a `Gaussian` at log x, divided by the product of the entries of x.

    Parameters
    ----------
    means : array-like of shape (K, D), optional
        The means of the natural logarithms. Their letter in `params` is m.
    covars : array-like, optional
        The covariances of the logarithms, with the letter c. Their shape is
        (K,) if "spherical", (K, D) if "diag", (K, D, D) if "full" and (D, D) if "tied".
    covariance_type : {"spherical", "diag", "full", "tied"}, default "diag"
        The form of `covars`: one variance, a variance for each column, a full matrix, or one
        full matrix for all states.
    min_covar

    Examples
    --------
    >>> from fasthmm.emissions import LogNormal
    >>> X = np.random.default_rng(0).lognormal(5 * (np.arange(600) // 50 % 2))
    >>> model = fasthmm.HMM(2, LogNormal(), random_state=0).fit(X)
    >>> sorted(round(mean) for mean in model.emission_.means[:, 0])
    [0, 5]
    """

    means: Values = None
    covars: Values = None
    covariance_type: str = "diag"
    min_covar: float | None = None

    is_recordable = True

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self.means, self.covars

    def parameters(self) -> tuple[Parameter, ...]:
        return self.as_normal().parameters()

    def checked(self, n_states: int) -> Self:
        return self.with_values(self.as_normal().checked(n_states).values())

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if data.low <= 0:
            data.require(lambda x: x > 0, "positive numbers for LogNormal emissions")

    def prepare(self, n_states: int, data: Dataset) -> Self:
        family = super().prepare(n_states, _logs_of(floors.varied_sample(data.values), data))
        return with_closed_form(family, data, self.as_normal().has_matrices)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        normal = self.as_normal().initialize(n_states, _logs_of(data.values, data), rng)
        return self.with_values(normal.values())

    def likelihoods(self, data: Dataset) -> Likelihoods:
        covars = self.as_normal().covars_by_state()
        likelihoods = _LogLikelihoods(self.means, covars, data.values, data.has_missing)
        likelihoods.cost += data.n_columns
        return likelihoods

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        return self.with_values(self.as_normal().m_step(sums, free).values())

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        return self.as_normal().q_function(sums)

    def embed(self, data: Dataset) -> Array:
        return np.log(data.values, dtype=np.float64)

    def continuous(self, data: Dataset) -> Array | None:
        return None if self.min_covar else self.embed(data)

    def floored(self, variances: Array, data: Dataset) -> Self:
        return self  # A grid is uneven on the scale of logarithms.

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return np.exp(self.as_normal().sample(states, rng))

    def mean(self) -> Array:
        return np.exp(self.means + self.as_normal().variances() / 2)

    def cdf(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return self.as_normal().cdf(np.log(np.maximum(values, 0), dtype=np.float64))

    def z_scores(self, values: Array, rows: Array) -> Array:
        logs = np.log(values[rows], dtype=np.float64)
        return self.as_normal().z_scores(logs, np.arange(len(rows)))


def _logs_of(values: Array, data: Dataset) -> Dataset:
    return Dataset(np.log(values, dtype=np.float64), np.array([0, len(values)]), data.schema)


class _LogLikelihoods(NormalLikelihoods):
    def read(self, window: Window) -> Array:
        x = super().read(window)
        take_logs(x)
        return x

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        super().log_density(window, observed, out)
        _change_variable(observed, out)


@kernel
def _change_variable(logs: Array, out: Array) -> None:
    for t in range(len(out)):
        stretch = splat(0.0)
        for d in range(logs.shape[1]):
            value = load(logs, t, d)
            stretch += where(value == value, value, 0.0)
        for k in range(out.shape[1]):
            store(out, load(out, t, k) - stretch, t, k)
