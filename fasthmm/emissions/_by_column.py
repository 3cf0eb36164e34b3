"""Families with one value of each parameter for each state and column."""

import math
from collections.abc import Set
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
    has_zeros = False  # Whether it has a mass at zero.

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

    def _with_estimates(self, estimates: Array, free: Set[str]) -> Self:
        """A copy with those in `free` of the `estimates`, which are in the declaration's order."""
        named = zip(self.parameters(), estimates, strict=False)
        return self.replace(**{each.name: value for each, value in named if each.name in free})


class Capped(ByColumn):
    """A family with densities, whose states would close in on tied values but for a cap."""

    log_scale = False  # Whether values are positive, and their spread is that of their logs.
    closed_form = False  # A very tight state gets its last digits from a second step.
    _cap: Array  # For each column, the largest precision that the data supports. `prepare` sets it.

    def precisions(self) -> Array:
        """Roughly 1 / variance as `(K, D)`. The M-step keeps it at `_cap` or below."""
        raise NotImplementedError

    def prepare(self, n_states: int, data: Dataset) -> Self:
        values = data.values[:: floors.sample_stride(data.n_rows)].astype(np.float64)
        if self.log_scale:
            values[values == 0] = np.nan
            offsets = np.log(np.maximum(values / np.fmax.reduce(values), 5e-324))
        else:
            offsets = values - np.fmin.reduce(values)
        cap = np.maximum(floors.resolution(offsets), _FINEST) ** -2
        return super().prepare(n_states, data).replace(_cap=cap)

    def continuous(self, data: Dataset) -> Array:
        if not self.log_scale:
            return data.values.astype(np.float64)
        values = np.where(data.values > 0, data.values, np.nan) if data.low <= 0 else data.values
        return np.log(values, dtype=np.float64)

    def floored(self, variances: Array, data: Dataset) -> Self:
        if self.log_scale:  # Rounding to a fixed step gives logarithms no one floor.
            return self
        return self.replace(_cap=1 / np.maximum(1 / self._cap, variances))

    def collapsed(self) -> Array:
        return self.precisions() >= self._cap / 2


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


def log_terms(counts: Array, probs: Array) -> tuple[float, Array]:
    """Σ counts · log probs, in which 0 log 0 is 0, and its gradient."""
    slopes = np.divide(counts, probs, out=np.zeros(probs.shape), where=probs > 1e-300)
    with np.errstate(divide="ignore"):
        return float((counts * np.log(np.where(counts == 0, 1, probs))).sum()), slopes


def binomial_terms(hits: Array, misses: Array, probs: Array) -> tuple[float, Array]:
    """Σ hits · log probs + misses · log(1 - probs), and its gradient."""
    (of_hits, up), (of_misses, down) = log_terms(hits, probs), log_terms(misses, 1 - probs)
    return of_hits + of_misses, up - down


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


@cache
def log_factorials() -> Array:
    """The table that `special.log_factorial` takes."""
    return np.array([[math.lgamma(count + 1)] for count in range(1024)])


def count_cdf(counts: Array, of_valid_counts: Array) -> Array:
    """A distribution function, completed for negative and missing `counts`."""
    return np.where(counts >= 0, of_valid_counts, np.where(counts < 0, 0.0, np.nan))
