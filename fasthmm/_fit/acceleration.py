"""SQUAREM, the squared extrapolation of EM (Varadhan and Roland, 2008), for any model.

Parameters move in coordinates in which every point is valid. The step length comes only from
coordinates that have no unit, so that a fit takes the same course in any units.
"""

import math
from collections.abc import Set

import numpy as np

from fasthmm._fit.vector import Layout
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import inline
from fasthmm._typing import Array

_DOMAINS = "real", "angle", "covariance", "positive", "non-negative", "simplex", "probability"
# The first three move freely, and the last two are roots of probabilities.
_REAL, _ANGLE, _COVARIANCE, _POSITIVE, _NON_NEGATIVE, _SIMPLEX, _PROBABILITY = range(7)
_RATES = 7  # Between states. Their shares of their sum have no unit, and count as probabilities.

_SHORTEST = 1.3  # A length of 1 is two plain steps.
_LEAST_SHARE = 0.05  # That an extrapolation leaves of a probability's root, since zero is a trap.
_LARGEST_LOG_CHANGE = 3.0
_LOG_WEIGHT = 0.35**2  # The root of a probability carries about 8 times the information of a log.
_FACTOR_WEIGHT = 0.7**2


def _code(parameter: Parameter) -> int:
    are_rates = parameter.domain == "non-negative" and len(parameter.state_axes) == 2
    return _RATES if are_rates else _DOMAINS.index(parameter.domain)


def free_blocks(layout: Layout, free: Set[str]) -> Array:
    """The domain, begin and end of each free distribution, covariance matrix or other parameter."""
    blocks = [
        (_code(parameter), begin, end)
        for parameter in layout.parameters
        if parameter.name in free
        for begin, end in layout.blocks(parameter)
    ]
    return np.array(blocks, np.int64).reshape(-1, 3)


@inline
def _cholesky(matrices: Array, at: int, begin: int, size: int, factors: Array) -> None:
    """NaN if the matrix is not positive definite."""
    for i in range(size):
        for j in range(size):
            rest = matrices[at, begin + i * size + j] if j <= i else 0.0
            for m in range(j if j <= i else 0):
                rest -= factors[at, begin + i * size + m] * factors[at, begin + j * size + m]
            if j <= i:
                rest = math.sqrt(rest) if i == j else rest / factors[at, begin + j * size + j]
            factors[at, begin + i * size + j] = rest


@inline
def _coordinate(domain: int, value: float, previous: float) -> float:
    if domain == _POSITIVE:
        return math.log(value)
    if domain == _ANGLE:
        return value - 2 * math.pi * math.floor((value - previous) / (2 * math.pi) + 0.5)
    if domain == _REAL:
        return value
    return math.asin(math.sqrt(value)) if domain == _PROBABILITY else math.sqrt(value)


@inline
def _value(domain: int, point: float, last: float) -> float:
    """The parameter at `point`, held back from bounds that `last` has not reached."""
    if domain == _POSITIVE:
        change = point - last
        return math.exp(
            point
            if abs(change) < _LARGEST_LOG_CHANGE
            else last + math.copysign(_LARGEST_LOG_CHANGE, change)
        )
    if domain <= _COVARIANCE:
        return point
    if last == 0 or point < _LEAST_SHARE * last:
        point = _LEAST_SHARE * last
    if domain == _PROBABILITY:
        highest = math.pi / 2 - _LEAST_SHARE * (math.pi / 2 - last)
        point = math.sin(highest if last == math.pi / 2 or point > highest else point)
    return point * point


@inline
def _step_length(blocks: Array, iterates: Array, points: Array) -> float:
    """|r| / |v|, for the first and second differences of the iterates' coordinates, `points`."""
    speed = bend = 0.0
    for block in range(len(blocks)):
        domain, begin, end = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        size = int(math.sqrt(end - begin))
        for at in range(3):
            if domain == _COVARIANCE:
                _cholesky(iterates, at, begin, size, points)
                continue
            for i in range(begin, end):
                points[at, i] = _coordinate(domain, iterates[at, i], points[at - 1, i] if at else 0)
        total = 0.0
        for i in range(begin, end if domain == _RATES else begin):
            total += iterates[2, i]
        for i in range(begin, end):
            weight = 1.0 if domain >= _SIMPLEX else 0.0
            if domain == _RATES:
                weight = math.sqrt(end - begin) / total if total > 0 else 0.0
            elif domain == _POSITIVE:
                weight = _LOG_WEIGHT
            elif domain == _COVARIANCE:  # In units of the row's standard deviation.
                weight = _FACTOR_WEIGHT / iterates[2, begin + (i - begin) // size * (size + 1)]
            if weight:
                first = points[1, i] - points[0, i]
                second = points[2, i] - points[1, i] - first
                speed, bend = speed + weight * first * first, bend + weight * second * second
    return math.sqrt(speed / bend) if bend > 0 else 0.0


@inline
def extrapolate(
    blocks: Array, iterates: Array, longest: float, points: Array, target: Array
) -> float:
    """θ₀ + 2 α r + α² v, for three successive `iterates` with the differences r and v.

    It overwrites the free `blocks` of `target`, and returns the step length α, which is at most
    `longest`. That is 0 if there is no valid point worth a try. `points` is scratch memory.
    """
    length, checksum = _step_length(blocks, iterates, points), 0.0
    length = longest if length > longest else length
    if not length >= _SHORTEST:
        return 0.0
    for block in range(len(blocks)):
        domain, begin, end = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        total, size = 0.0, int(math.sqrt(end - begin))
        for i in range(begin, end):
            first = points[1, i] - points[0, i]
            second = points[2, i] - points[1, i] - first
            point = points[0, i] + 2 * length * first + length * length * second
            points[0, i] = _value(domain, point, points[2, i])
            total += points[0, i]
        for i in range(begin, end):
            value = points[0, i] / total if domain == _SIMPLEX else points[0, i]
            if domain == _COVARIANCE:  # L Lᵀ
                row, column, value = i - (i - begin) % size, begin + (i - begin) % size * size, 0.0
                for m in range(size):
                    value += points[0, row + m] * points[0, column + m]
            target[i] = value
            checksum += 0 * (1 / value if domain == _POSITIVE else 0) + 0 * value
    return length if checksum == 0 else 0.0
