"""The base class for a built-in family that is written value by value.

docs/adding-a-family.md has an example.
"""

from collections.abc import Mapping, Set
from typing import Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._typing import Array, ArrayLike
from fasthmm.emissions._by_column import LEAST_WEIGHT, Capped


class Univariate(Capped):
    """A continuous distribution for each state and column, with `(K, D)` parameters.

    Write the methods that raise NotImplementedError here, and `parameters`, `precisions`,
    `q_function`, `sample`, `mean` and `cdf`. An `x` is `(n, 1, D)`, so it broadcasts against the
    parameters. Results at missing values are ignored, and so are NumPy's warnings.

    A family in kernels overrides `likelihoods` and `m_step`, and then needs no `log_density`,
    `statistics` or `estimate`.
    """

    support = "finite numbers"  # Completes the message "X must hold ...".

    def in_support(self, x: Array) -> Array:
        """Which values are valid."""
        return np.isfinite(x)

    def log_density(self, x: Array) -> Array:
        """log p(value | state) as `(n, K, D)`: finite, or -inf."""
        raise NotImplementedError

    def statistics(self, x: Array) -> Mapping[str, Array]:
        """Named terms that broadcast to `(n, K, D)`. They may depend on the parameters."""
        raise NotImplementedError

    def estimate(self, sums: Statistics, free: Set[str]) -> Mapping[str, Array]:
        """The M-step for the parameters in `free`, while the others are held.

        `sums` has the `(K, D)` sum of each term under γ, and under "weight" the sum of γ itself.
        """
        raise NotImplementedError

    def initial(self, values: Array) -> Mapping[str, ArrayLike]:
        """The parameters of one state that roughly fits the values, at least one, of a column."""
        raise NotImplementedError

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        data.require(lambda X: self.in_support(X.astype(np.float64)), self.support)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        seen = (column[column == column].astype(np.float64) for column in data.values.T)
        starts = [self.initial(values if len(values) else np.ones(1)) for values in seen]
        rows = {name: np.array([start[name] for start in starts], float) for name in self.values()}
        return self.with_values({name: np.tile(row, (n_states, 1)) for name, row in rows.items()})

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _UnivariateLikelihoods(self, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        old, has_weight = self.values(), sums["weight"] > LEAST_WEIGHT
        if not (own := old.keys() & free):
            return self
        with np.errstate(all="ignore"):
            new = self.estimate(sums, own)
        return self.with_values({name: np.where(has_weight, new[name], old[name]) for name in own})

    def embed(self, data: Dataset) -> Array:
        return self.continuous(data)


class _UnivariateLikelihoods(Likelihoods):
    def __init__(self, family: Univariate, data: Dataset) -> None:
        self.family, self.values = family, data.values
        self.shape = next(iter(family.values().values())).shape
        size = self.shape[0] * self.shape[1]
        # A few NumPy passes, each with a temporary for every state and column.
        self.width, self.cost, self.n_statistics = 6 * size, 20.0 + 10 * size, 4 * size

    def read(self, window: Window) -> Array:
        """The values as `[step, lane, 1, column]`."""
        return self.values[window.rows()].astype(np.float64, copy=False)[:, :, None]

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        x = observed.reshape(-1, 1, self.shape[1])
        with np.errstate(all="ignore"):
            by_row = np.where(x == x, self.family.log_density(x), 0.0).sum(axis=2)
        out.transpose(0, 2, 1)[:] = by_row.reshape(len(out), -1, self.shape[0])

    def new_statistics(self) -> Statistics:
        with np.errstate(all="ignore"):
            names = self.family.statistics(np.empty((0, 1, self.shape[1])))
        return {name: np.zeros(self.shape) for name in ("weight", *names)}

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        steps = slice(window.begin, window.end)
        x = observed[steps].reshape(-1, 1, self.shape[1])
        weights = weights[steps].transpose(0, 2, 1).reshape(len(x), -1, 1) * (x == x)
        sums["weight"] += weights.sum(axis=0)
        with np.errstate(all="ignore"):
            for name, term in self.family.statistics(x).items():
                sums[name] += np.where(weights > 0, weights * term, 0.0).sum(axis=0)
