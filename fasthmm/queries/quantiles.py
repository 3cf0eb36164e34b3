"""Quantiles of a mixture of the states' distributions."""

import numpy as np

from fasthmm.emissions.base import Emission
from fasthmm.kernels.jit import Array

_BATCH_ENTRIES = 2**14
_LARGEST = np.float64(1e300).view(np.int64)
_ROUNDING = 1e-13  # A level that a count's distribution function misses by less counts as met.


def mixture_quantiles(emission: Emission, weights: Array, levels: Array, n_columns: int) -> Array:
    """The least x with Σₖ weights[n, k] P(column ≤ x | k) ≥ level, as `(n, levels, columns)`."""
    # Far ahead the weights stop changing, and with them the quantiles.
    is_new = np.append(True, (weights[1:] != weights[:-1]).any(axis=1))
    distinct = weights[is_new]
    found = np.empty((len(distinct), len(levels), n_columns))
    size = _BATCH_ENTRIES // (found[0].size * weights.shape[1] + 1) + 1
    for first in range(0, len(distinct), size):
        rows = slice(first, first + size)
        found[rows] = _bisect(emission, distinct[rows], levels, n_columns)
    return found[is_new.cumsum() - 1]


def _bisect(emission: Emission, weights: Array, levels: Array, n_columns: int) -> Array:
    """Halve the range of all floats in their order, which needs no scale and lands on jumps."""
    shape = (len(weights), len(levels), n_columns)
    low, high = np.full(shape, -_LARGEST), np.full(shape, _LARGEST)
    targets = levels[:, None] * (1 - _ROUNDING * emission.discrete)
    with np.errstate(over="ignore", under="ignore"):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            by_state = emission.cdf(_as_floats(middle).reshape(-1, n_columns))
            by_state = by_state.reshape(*shape[:2], weights.shape[1], n_columns)
            reached = np.einsum("nk,nqkd->nqd", weights, by_state) >= targets
            np.copyto(high, middle, where=reached)
            np.copyto(low, middle, where=~reached)
    return _as_floats(high)


def _as_floats(ranks: Array) -> Array:
    """The floats at these places in the order of all floats, counted from zero."""
    return np.copysign(np.abs(ranks).view(np.float64), ranks)
