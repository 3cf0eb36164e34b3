"""Log-factorials, deviances, sines and cosines for scalars and vectors.

Densities of large counts and shapes are small differences of huge terms. Written with
`log_peak` and `deviance`, in which those terms have already cancelled, they keep their digits.
"""

import math
from typing import Any

from fasthmm._simd.elementary import ROUNDER, log, log_of, polynomial
from fasthmm._simd.jit import inline
from fasthmm._simd.rows import indices, take
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import lanes_where, minimum, where
from fasthmm._typing import Array

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 10
# π/2 in three parts. The first two have 33 bits, so that their multiples are exact.
_HALF_PI = (1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21)


def _stirling_series(x: Real) -> Real:
    inverse = 1.0 / x
    return polynomial(inverse * inverse, _STIRLING) * inverse


@traced
def _large_log_peak(x: Real) -> Real:
    return log_of(x) * -0.5 - (_stirling_series(x) + 0.5 * math.log(2 * math.pi))


@traced
def _small_log_peak(x: Real) -> Real:
    raised, product = x + _STIRLING_FROM, x + 1.0
    for step in range(2, _STIRLING_FROM + 1):
        product = product * (x + step)
    powers = x * log_of(x.at_least(1e-300)) - (raised + 0.5) * log_of(raised)
    rest = _STIRLING_FROM - 0.5 * math.log(2 * math.pi) - _stirling_series(raised)
    return (x > 0.0).choose(powers + log_of(product) + rest, 0.0)


@inline
def log_peak(x: Any) -> Any:
    """log(xˣ e⁻ˣ / x!) for a vector of real x ≥ 0: the Poisson log-probability of its mean."""
    peak = _large_log_peak(x)
    if lanes_where(x < _STIRLING_FROM):
        peak = where(x < _STIRLING_FROM, _small_log_peak(x), peak)
    return peak


@inline
def log_factorial(x: Any, table: Array) -> Any:
    """log x! for a vector of counts. `table` is a column of the first ten or more."""
    last = len(table) - 1.0
    value = take(table, indices(minimum(x, last)), 0)
    if lanes_where(x > last):
        value = where(x > last, x * log(x) - x - _large_log_peak(x), value)
    return value


@traced
def deviance(x: Real, shortfall: Real, log_ratio: Real) -> Real:
    """x log(x / m) + m - x, from `shortfall` = m - x and `log_ratio` = log(m / x).

    Where the two nearly cancel, a series in the shortfall takes over.
    """
    relative = shortfall * (1.0 / x)
    series = polynomial(relative, [(-1) ** power / (power + 2) for power in range(12)])
    value = (abs(relative) < 1 / 16).choose(
        series * relative * shortfall, shortfall - x * log_ratio
    )
    return (x > 0.0).choose(value, shortfall)


@traced
def cosine_and_sine(angle: Real) -> list[Real]:
    """For an angle of size 1e6 at most."""
    quarters = (angle * (2 / math.pi) + ROUNDER) - ROUNDER
    rest = angle
    for part in _HALF_PI:
        rest = quarters * -part + rest
    square = rest * rest
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(2, 18)]
    cosine = polynomial(square, terms[::2]) * square + 1.0
    sine = polynomial(square, terms[1::2]) * (square * rest) + rest
    # The quarter turns from -2 to 2, and the cosine and sine of them.
    turn = ((quarters * 0.25 + ROUNDER) - ROUNDER) * -4.0 + quarters
    along, across = 1.0 - abs(turn), turn * (2.0 - abs(turn))
    return [cosine * along - sine * across, sine * along + cosine * across]


@inline
def digamma_gap(x: float) -> float:
    """log x - ψ(x), for a scalar x > 0."""
    raised, gap = x, 0.0
    while raised < _STIRLING_FROM:
        gap += 1 / raised
        raised += 1
    if x < _STIRLING_FROM:
        gap += math.log(x / raised)
    square, series = 1 / (raised * raised), 0.0
    for i in range(len(_STIRLING) - 1, -1, -1):
        series = (series + (2 * i + 1) * _STIRLING[i]) * square
    return gap + 0.5 / raised + series


@traced
def digamma_rest(x: Real) -> list[Real]:
    """log x - ψ(x) - 1 / 2x and its derivative, and 1 / x, for a vector of x > 0."""
    # Small x are raised by 10. The sums over 1 / (x + i) come from a product's derivatives.
    product, first, second = x + 1.0, Real.of(x.builder, 1.0), Real.of(x.builder, 0.0)
    for step in range(2, _STIRLING_FROM):
        factor = x + step
        product, first, second = (
            product * factor,
            first * factor + product,
            second * factor + first * 2.0,
        )
    is_small, inverse, per_product = x < _STIRLING_FROM, 1.0 / x, 1.0 / product
    raised = is_small.choose(1.0 / (x + _STIRLING_FROM), inverse)
    square, harmonic = raised * raised, first * per_product
    terms = [(2 * i + 1) * term for i, term in enumerate(_STIRLING)]
    rest = polynomial(square, terms) * square
    slope = polynomial(square, [-(2 * i + 2) * term for i, term in enumerate(terms)])
    slope = slope * square * raised
    more = harmonic + log_of(x * raised) + (inverse + raised) * 0.5
    steeper = second * per_product - harmonic * harmonic + (inverse - raised)
    steeper = steeper - (inverse * inverse + square) * 0.5
    return [is_small.choose(rest + more, rest), is_small.choose(slope + steeper, slope), inverse]
