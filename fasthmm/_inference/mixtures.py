"""The mean and the quantiles of mixtures of the states' distributions, one mixture a row."""

import math

import numpy as np

from fasthmm._model.emission import Emission
from fasthmm._typing import Array
from fasthmm.emissions.von_mises import VonMises

_BATCH_ENTRIES = 2**14
_LARGEST = np.float64(1e300).view(np.int64)
_ROUNDING = 1e-13  # A level that a count's distribution function misses by less counts as met.


def mixture_mean(family: Emission, weights: Array) -> Array:
    """As `(n, columns)`. For angles it is the mean direction."""
    if not isinstance(family, VonMises):
        return np.einsum("nk,kd->nd", weights, family.mean())
    from scipy.special import i0e, i1e

    lengths = i1e(family.concentrations) / i0e(family.concentrations)
    return np.angle(np.einsum("nk,kd->nd", weights, lengths * np.exp(1j * family.means)))


def mixture_quantiles(family: Emission, weights: Array, levels: Array, n_columns: int) -> Array:
    """The least x with Σₖ weights[n, k] P(column ≤ x | k) ≥ level, as `(n, levels, columns)`."""
    # Far ahead the weights stop changing, and with them the quantiles.
    is_new = np.append(True, (weights[1:] != weights[:-1]).any(axis=1))
    distinct = weights[is_new]
    found = np.empty((len(distinct), len(levels), n_columns))
    targets = np.tile(levels[:, None], n_columns) * (1 - _ROUNDING * family.discrete)
    invert = _invert_on_circle if isinstance(family, VonMises) else _invert
    size = _BATCH_ENTRIES // (targets.size * weights.shape[1] + 1) + 1
    for first in range(0, len(distinct) if len(levels) else 0, size):
        found[first : first + size] = invert(family, distinct[first : first + size], targets)
    return found[is_new.cumsum() - 1]


def _mixture_cdf(family: Emission, weights: Array, values: Array) -> Array:
    by_state = family.cdf(values.reshape(-1, values.shape[2]))
    return np.einsum(
        "nk,nqkd->nqd", weights, by_state.reshape(*values.shape[:2], -1, values.shape[2])
    )


def _invert(family: Emission, weights: Array, targets: Array) -> Array:
    """Halve the range of all floats in their order, which needs no scale and lands on jumps."""
    shape = (len(weights), *targets.shape[-2:])
    low, high = np.full(shape, -_LARGEST), np.full(shape, _LARGEST)
    with np.errstate(all="ignore"):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            values = _as_floats(middle)
            shares = _mixture_cdf(family, weights, np.floor(values) if family.discrete else values)
            # A user's formula may give NaN far outside its support.
            reached = np.where(shares == shares, shares >= targets, middle > 0)
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
            if (
                family.discrete
                and (np.floor(_as_floats(high)) - np.floor(_as_floats(low)) <= 1).all()
            ):
                break
    return np.floor(_as_floats(high)) if family.discrete else _as_floats(high)


def _invert_on_circle(family: Emission, weights: Array, targets: Array) -> Array:
    """Cut the circle opposite the mean direction, so that an interval lies around that."""
    centres = mixture_mean(family, weights)[:, None]
    cuts = centres - np.copysign(math.pi, centres)
    turns, targets = np.divmod(targets + _mixture_cdf(family, weights, cuts), 1)
    angles = _invert(family, weights, targets).clip(-math.pi, math.pi)
    return angles + 2 * math.pi * (turns - np.signbit(centres))


def _as_floats(ranks: Array) -> Array:
    """The floats at these places in the order of all floats, counted from zero."""
    return np.copysign(np.abs(ranks).view(np.float64), ranks)
