"""Squared extrapolation of EM (Varadhan and Roland, 2008), for any family.

Parameters move in coordinates in which every point is valid. The length of a leap comes only from
coordinates that have no unit, so that a fit takes the same course in any units.
"""

import math
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.blending import entries
from fasthmm._model.model import Model
from fasthmm._model.part import Domain
from fasthmm._typing import Array
from fasthmm.emissions._normal.factors import cholesky

_SHORTEST = 1.3  # A leap of length 1 is two plain steps.
_LEAST_SHARE = 0.05  # That a leap leaves of a probability's root, since zero is a trap.
_LARGEST_LOG_CHANGE = 3.0


def extrapolated(
    trail: Sequence[Model], free: Set[str], reach: float
) -> tuple[Model, float] | None:
    """Where three successive models are heading, and the length of the leap, at most `reach`."""
    values, paths = [model.values() for model in trail], []
    speed = bend = 0.0
    with np.errstate(all="ignore"):  # What is not finite fails the check at the end.
        try:
            for name, _, domain, _ in trail[-1].parameters():
                if name not in free:
                    continue
                points = _coordinates(np.array([entries(each[name]) for each in values]), domain)
                first = points[1] - points[0]
                second = points[2] - points[1] - first
                paths.append((name, domain, points, first, second))
                if (scale := _scale(points[2], domain)) is not None:
                    speed += float(np.square(first * scale).sum())
                    bend += float(np.square(second * scale).sum())
            length = min(math.sqrt(speed / bend), reach) if bend > 0 else 0.0
            if not length >= _SHORTEST:
                return None
            changes = {}
            for name, domain, points, first, second in paths:
                point = points[0] + 2 * length * first + length**2 * second
                changes[name] = _value(point, points[2], domain, values[2][name])
            target = trail[-1].with_values(changes)
            target.checked()  # Its copy may drop stored zeros, to which priors are aligned.
            return target, length
        except ValueError:
            return None


def _coordinates(values: Array, domain: Domain) -> Array:
    match domain:
        case "simplex" | "non-negative":
            return np.sqrt(values)
        case "probability":
            return np.arcsin(np.sqrt(values))
        case "positive":
            return np.log(values)
        case "covariance":
            return cholesky(values)
        case "angle":
            return np.unwrap(values, axis=0)
    return values


def _scale(point: Array, domain: Domain) -> Array | float | None:
    """What makes the coordinates pure numbers, if anything does."""
    match domain:
        case "simplex" | "probability":
            return 1.0
        case "positive":
            return 0.35  # A root of a probability carries about 8 times the information.
        case "covariance":
            return 0.7 / np.sqrt(np.square(point).sum(axis=-1, keepdims=True))
    return None


def _value(point: Array, last: Array, domain: Domain, like: Any) -> Any:
    """The parameter at `point`, held back from bounds that `last` has not reached."""
    match domain:
        case "simplex":
            weights = np.square(np.maximum(point, _LEAST_SHARE * last)) * (last > 0)
            if not checks.is_sparse(like):
                return weights / weights.sum(axis=-1, keepdims=True)
            matrix, totals = like.copy(), np.add.reduceat(weights, like.indptr[:-1])
            matrix.data = weights / totals.repeat(np.diff(like.indptr))
            return matrix
        case "non-negative":
            return np.square(np.maximum(point, _LEAST_SHARE * last)) * (last > 0)
        case "probability":
            highest = math.pi / 2 - _LEAST_SHARE * (math.pi / 2 - last)
            inside = np.square(np.sin(np.clip(point, _LEAST_SHARE * last, highest)))
            return np.where((like > 0) & (like < 1), inside, like)
        case "positive":
            return np.exp(point.clip(last - _LARGEST_LOG_CHANGE, last + _LARGEST_LOG_CHANGE))
        case "covariance":
            return np.einsum("...ik,...jk->...ij", point, point)
    return point
