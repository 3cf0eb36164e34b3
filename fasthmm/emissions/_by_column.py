"""Families with one value of each parameter for each state and column."""

import math
from functools import cache
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._model.emission import Emission
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._typing import Array
from fasthmm.emissions._normal import floors

LEAST_WEIGHT = 1e-140  # Products of less with the data may underflow.
COUNT_LIMIT = 2**53  # From here on, float64 skips whole numbers.
LINEAR_COUNTS = 2**18  # Below this, x log(rate) - log x! is good to about 1e-9.
_FINEST = 1e-13  # The least spread of logarithms or angles that keeps a few digits.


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


def column_means(values: Array, pseudo_value: float) -> Array:
    """The mean of what is seen in each column, and of one more row that holds `pseudo_value`."""
    total = np.nansum(values, axis=0, dtype=np.float64)
    return (total + pseudo_value) / ((values == values).sum(axis=0) + 1)


def ratio(numerator: Array, denominator: Array, otherwise: Any) -> Array:
    """`otherwise` where the denominator is no weight to speak of."""
    weighty = denominator > LEAST_WEIGHT
    if weighty.all():
        return numerator / denominator
    return np.where(weighty, numerator / np.where(weighty, denominator, 1), otherwise)


@traced
def share(part: Real, rest: Real, otherwise: Real) -> Real:
    """part / (part + rest), never rounded up to 1, which would make the rest impossible."""
    weight = part + rest
    found = (weight > LEAST_WEIGHT).choose(part / weight, otherwise)
    return found.at_most((rest > 0.0).choose(1 - 2**-53, 1.0))


def log_terms(counts: Array, chances: Array) -> tuple[float, Array]:
    """Σ counts · log chances, in which 0 log 0 is 0, and its gradient."""
    slopes = np.divide(counts, chances, out=np.zeros(chances.shape), where=chances > 1e-300)
    with np.errstate(divide="ignore"):
        return float((counts * np.log(np.where(counts == 0, 1, chances))).sum()), slopes


def gamma_terms(shapes: Array) -> tuple[Array, Array]:
    """a log a - a - log Γ(a) and its derivative, log a - ψ(a). Large a take Stirling's series."""
    from scipy.special import digamma, gammaln

    small, inverse = np.minimum(shapes, 300), 1 / np.maximum(shapes, 300)
    series = inverse * (inverse**2 / 360 - 1 / 12) - np.log(2 * math.pi * inverse) / 2
    slope = inverse * (1 / 2 + inverse / 12 - inverse**3 / 120)
    return (
        np.where(shapes < 300, small * np.log(small) - small - gammaln(small), series),
        np.where(shapes < 300, np.log(small) - digamma(small), slope),
    )


def sample_rows(values: Array) -> Array:
    """A bounded number of evenly spaced rows, as float64."""
    return values[:: -(-len(values) // floors.SAMPLE_ROWS)].astype(np.float64)


def precision_cap(offsets: Array) -> Array:
    """For each column, the largest 1 / variance that its resolution supports."""
    return np.maximum(floors.resolution(offsets), _FINEST) ** -2


def at_cap(precisions: Array, cap: Array) -> Array:
    """Which states and columns only the cap holds."""
    return precisions >= cap / 2


@cache
def log_factorials() -> Array:
    """The table that `special.log_factorial` takes."""
    return np.array([[math.lgamma(count + 1)] for count in range(1024)])


def count_cdf(counts: Array, of_valid_counts: Array) -> Array:
    """A distribution function, completed for negative and missing `counts`."""
    return np.where(counts >= 0, of_valid_counts, np.where(counts < 0, 0.0, np.nan))
