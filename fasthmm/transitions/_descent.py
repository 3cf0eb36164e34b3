"""L-BFGS, for the M-steps that have no closed form.

SciPy's runs on BLAS, whose sums depend on its number of threads.
"""

import math
from collections.abc import Callable

import numpy as np

from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

Loss = Callable[[Array], tuple[float, Array]]

_MOST_STEPS, _MOST_TRIALS, _MEMORY = 500, 20, 20
_DECREASE, _CURVATURE = 1e-3, 0.9  # Wolfe's conditions.
_ROUNDING = 1e-15  # Of a loss whose scale is one.


def descend(loss: Loss, size: int, flat: float) -> Array | None:
    """Minimise from the origin until the slope is below `flat`; None if it stays at 0 or more."""
    point = np.zeros(size)
    value, slope = loss(point)
    steps, changes = np.empty((2, _MEMORY, size))  # Of the point, and of the slope.
    scratch, n_pairs = np.empty((2, _MEMORY)), 0
    for _ in range(_MOST_STEPS):
        if not flat < np.abs(slope).max(initial=0) < math.inf:
            break
        direction = -slope
        if n_pairs:
            apply_inverse_hessian(steps, changes, n_pairs, scratch, direction)
        else:
            direction /= math.sqrt(_dot(slope, slope))
        if (found := _search_line(loss, point, value, slope, direction)) is None:
            if not n_pairs:
                break
            n_pairs = 0  # The curvature that was learnt misleads.
            continue
        step, change, gain = found[0] - point, found[2] - slope, value - found[1]
        point, value, slope = found
        if gain <= _ROUNDING * max(abs(value), 1):
            break
        if _dot(step, change) > _ROUNDING * gain:
            steps[n_pairs % _MEMORY], changes[n_pairs % _MEMORY] = step, change
            n_pairs += 1
    return point if value < 0 else None


def _dot(one: Array, other: Array) -> float:
    return float((one * other).sum())


def _search_line(
    loss: Loss, point: Array, value: float, slope: Array, direction: Array
) -> tuple[Array, float, Array] | None:
    """A point that meets Wolfe's conditions, or else one that is lower, with its loss and slope."""
    rate, found = _dot(slope, direction), None
    short, short_value, short_rate, long, length = 0.0, value, rate, math.inf, 1.0
    for _ in range(_MOST_TRIALS if rate < 0 else 0):
        trial = point + length * direction
        trial_value, trial_slope = loss(trial)
        trial_rate = _dot(trial_slope, direction)
        if trial_value <= min(value + _DECREASE * length * rate, short_value):
            found = trial, trial_value, trial_slope
            if not trial_rate < _CURVATURE * rate:
                break
            short, short_value, short_rate = length, trial_value, trial_rate
            length = min(4 * length, (short + long) / 2)
        else:
            long, fall = length, -short_rate * (length - short)
            if fall <= _ROUNDING * max(abs(value), 1):
                break
            # The lowest point of a parabola, kept away from both ends.
            excess = trial_value - short_value + fall
            share = fall / (2 * excess) if excess > fall else 0.5
            length = short + max(share, 0.1) * (long - short)
    return found


@kernel
def apply_inverse_hessian(
    steps: Array, changes: Array, n_pairs: int, scratch: Array, vector: Array
) -> None:
    """The two-loop recursion, in place. Pair n lies in row `n % len(steps)`."""
    memory, size = steps.shape
    oldest, scale = max(n_pairs - memory, 0), 1.0
    for pair in range(n_pairs - 1, oldest - 1, -1):
        row, curvature, along, square = pair % memory, 0.0, 0.0, 0.0
        for i in range(size):
            curvature += steps[row, i] * changes[row, i]
            along += steps[row, i] * vector[i]
            square += changes[row, i] * changes[row, i]
        weight = along / curvature
        scratch[0, row], scratch[1, row] = curvature, weight
        for i in range(size):
            vector[i] -= weight * changes[row, i]
        if pair == n_pairs - 1:
            scale = curvature / square
    for i in range(size):
        vector[i] *= scale
    for pair in range(oldest, n_pairs):
        row, along = pair % memory, 0.0
        for i in range(size):
            along += changes[row, i] * vector[i]
        weight = scratch[1, row] - along / scratch[0, row]
        for i in range(size):
            vector[i] += weight * steps[row, i]
