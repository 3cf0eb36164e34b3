"""Families with one value of each parameter for each state and column."""

import math
from functools import cache
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._model.emission import Emission
from fasthmm._typing import Array

LEAST_WEIGHT = 1e-140  # Products of less with the data may underflow.
COUNT_LIMIT = 2**53  # From here on, float64 skips whole numbers.
LINEAR_COUNTS = 2**18  # Below this, x log(rate) - log x! is good to about 1e-9.


class ByColumn(Emission):
    """Parameters are `(K, D)`. A `(K,)` stands for one column if `takes_vectors`."""

    takes_vectors = True

    def checked(self, n_states: int) -> Self:
        family = super().checked(n_states)
        shape = None
        for name, value in family.values().items():
            if value is not None:
                if value.ndim == 1 and self.takes_vectors:
                    setattr(family, name, value := value[:, None])
                shape = shape or (n_states, value.shape[1] if value.ndim > 1 else 1)
                checks.require_shape(value, name + "_", shape, "(n_components, n_features)")
        return family

    def n_columns(self) -> int | None:
        return next((value.shape[1] for value in self.values().values() if value is not None), None)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        what = f"the parameters of {n_states:,} states and {data.n_columns:,} columns"
        checks.require_room(n_states * data.n_columns, what, "Use fewer of either.")
        return self


def require_counts(data: Dataset) -> None:
    data.require_counts(COUNT_LIMIT, "counts (whole numbers from 0 to below 2**53)")


def column_means(values: Array, imagined: float) -> Array:
    """The mean of what is seen in each column, and of one more row that holds `imagined`."""
    total = np.nansum(values, axis=0, dtype=np.float64)
    return (total + imagined) / ((values == values).sum(axis=0) + 1)


def ratio(numerator: Array, denominator: Array, otherwise: Any) -> Array:
    """`otherwise` where the denominator is no weight to speak of."""
    weighty = denominator > LEAST_WEIGHT
    if weighty.all():
        return numerator / denominator
    return np.where(weighty, numerator / np.where(weighty, denominator, 1), otherwise)


def share(part: Array, rest: Array, otherwise: Array) -> Array:
    """part / (part + rest), never rounded up to 1, which would make the rest impossible."""
    return np.minimum(ratio(part, part + rest, otherwise), np.where(rest > 0, 1 - 2**-53, 1))


def log_or_never(values: Array) -> Array:
    """The logarithm, with no warning at zero."""
    return np.log(values, out=np.full(values.shape, -math.inf), where=values > 0)


@cache
def log_factorials() -> Array:
    """The table that `special.log_factorial` takes."""
    return np.array([[math.lgamma(count + 1)] for count in range(1024)])


def count_cdf(counts: Array, of_valid_counts: Array) -> Array:
    """A distribution function, completed for negative and missing `counts`."""
    return np.where(counts >= 0, of_valid_counts, np.where(counts < 0, 0.0, np.nan))
