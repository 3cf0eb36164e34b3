"""Newton's method on any part's Q function, for an M-step under constraints."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.coordinates import Coordinates, eigen, product
from fasthmm._typing import Array

_LEVEL = 1e-9  # For each row: a slope, in units of the entry's size, that is no more than rounding.
_KEPT = 0.05  # The share of its distance from a bound that a step leaves an entry.
_LEAST_BEND = 1e-10  # Of a unit-free curvature.
_FAR = 0.02  # A gain for each row after which another step is taken.
_MOST_STEPS, _MOST_HALVINGS = 60, 25


def climb(
    part: Any,
    statistics: Any,
    groups: Mapping[str, Array],
    value: float,
    gradient: Mapping[str, Array],
    n_rows: float,
) -> Any:
    """`part`, where Q has this `value` and `gradient`, moved in its free `groups` to a higher Q.

    Near the maximum one step is as good as many, since EM goes on.
    """
    for _ in range(_MOST_STEPS):
        before = value
        part, value, gradient = _step(part, statistics, groups, value, gradient, n_rows)
        if not value - before > _FAR * n_rows:
            break
    return part


def _step(
    part: Any,
    statistics: Any,
    groups: Mapping[str, Array],
    value: float,
    gradient: Mapping[str, Array],
    n_rows: float,
) -> tuple[Any, float, Mapping[str, Array]]:
    coordinates = Coordinates(part, groups)
    slope, reaches = coordinates.slope(gradient), coordinates.reaches()
    low, high = _limits(coordinates)
    chosen = reaches > 1e-290
    chosen &= ~np.isin(coordinates.domains[coordinates.leads], ("simplex", "probability")) | (
        reaches > 1e-12
    )
    sizes = np.where(reaches < np.inf, reaches, abs(coordinates.origin[coordinates.leads]))
    is_level = (abs(slope) * sizes < _LEVEL * n_rows) & ((sizes > 0) | (slope == 0))
    if is_level[chosen].all():
        return part, value, gradient
    checks.require_room(coordinates.size**2, "an M-step under these constraints", "Tie more.")

    def evaluate(point: Array) -> tuple[float, Array]:
        try:
            found, slopes = coordinates.at(point).q_function(statistics)
        except ValueError:  # A matrix is no longer positive definite.
            return math.nan, slope
        return found, coordinates.slope(slopes)

    matrix = coordinates.curvature(evaluate, value, slope, chosen, n_rows)
    chosen &= np.sqrt(abs(matrix.diagonal())) * np.minimum(reaches, 1e150) > _LEAST_BEND**0.5
    step = _solve(matrix, slope, chosen)
    if (stopped := ((step < low) & (slope < 0)) | ((step > high) & (slope > 0))).any():
        step = np.where(stopped, step.clip(low, high), 0.0)
        step += _solve(matrix, slope - product(matrix, step), chosen & ~stopped)
    is_inside = coordinates.room > 0
    for _ in range(_MOST_HALVINGS):
        point = step.clip(low, high)
        with np.errstate(invalid="ignore"):
            room = coordinates.room_at(coordinates.origin + coordinates.change(point))
        if (room[is_inside] > 0).all():
            with suppress(ValueError):
                found, slopes = (moved := coordinates.at(point)).q_function(statistics)
                if found >= value - 1e-14 * abs(value):
                    return moved, found, slopes
        step /= 2
    return part, value, gradient


def _limits(coordinates: Coordinates) -> tuple[Array, Array]:
    """The least and the most change in each coordinate."""
    origin, domains = (
        each[coordinates.leads] for each in (coordinates.origin, coordinates.domains)
    )
    low = np.where(np.isin(domains, ("real", "angle", "covariance")), -np.inf, (_KEPT - 1) * origin)
    return low, np.where(domains == "probability", (1 - _KEPT) * (1 - origin), np.inf)


def _solve(matrix: Array, slope: Array, chosen: Array) -> Array:
    """The Newton step in the `chosen` coordinates, made to climb where Q is not concave."""
    step, units = np.zeros(len(slope)), abs(matrix.diagonal()[chosen]) ** -0.5
    bends, axes = eigen(matrix[np.ix_(chosen, chosen)] * units * units[:, None])
    along = product(axes.T, units * slope[chosen]) / np.maximum(abs(bends), _LEAST_BEND)
    step[chosen] = units * product(axes, along * (abs(bends) > _LEAST_BEND))
    return step
