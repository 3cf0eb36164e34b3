"""`exp` and `log` for scalars and vectors, good to about one unit in the last place."""

import math
from collections.abc import Sequence
from functools import cache

from numpy.polynomial import Chebyshev, Polynomial

from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**32) / 2**32  # Few digits, so that its multiples are exact.
_LN2_LOW = (_LN2 - _LN2_HIGH) + 2.3190468138462996e-17  # What float64 drops of ln 2.
ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, left in the low bits.
_BIAS = 1023
_FRACTION_BITS = 52


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """Σ coefficients[i] xⁱ, with the odd and even terms in two chains to halve the latency."""
    square = x * x

    def chain(terms: Sequence[float]) -> Real:
        value = Real.of(x.builder, terms[-1])
        for term in reversed(terms[:-1]):
            value = value * square + term
        return value

    return chain(coefficients[1::2]) * x + chain(coefficients[::2])


@cache
def _exp_series() -> list[float]:
    """Degree 11 for |x| ≤ ln 2 / 2: Taylor's series, its tail folded in by Chebyshev's."""
    taylor = [1 / math.factorial(power) for power in range(18)]
    tail = Polynomial([0.0] * 12 + taylor[12:]).convert([-_LN2 / 2, _LN2 / 2], Chebyshev)
    return list((Polynomial(taylor[:12]) + tail.truncate(12).convert(kind=Polynomial)).coef)


def power_of_two(exponent: Real) -> Real:
    """For a whole exponent up to 1024. It is 0 below the normal range, and for NaN."""
    biased = exponent.at_least(-_BIAS) + (ROUNDER + _BIAS)
    return (biased.bits() << _FRACTION_BITS).reinterpreted()


def split_float(x: Real) -> tuple[Real, Real]:
    """A mantissa in [1, 2) and an exponent, for a positive normal x; (1, -1023) for 0."""
    fraction = x.bits() & (2**_FRACTION_BITS - 1)
    mantissa = (fraction | (_BIAS << _FRACTION_BITS)).reinterpreted()
    exponent = (x.bits() >> _FRACTION_BITS) | ((_BIAS + _FRACTION_BITS) << _FRACTION_BITS)
    return mantissa, exponent.reinterpreted() - (2.0**_FRACTION_BITS + _BIAS)


def inverse_power_of_two(x: Real) -> Real:
    """2 to the minus exponent of `split_float`, for x below 2¹⁰²³."""
    exponent = x.bits() & ((2 * _BIAS + 1) << _FRACTION_BITS)
    return ((2 * _BIAS << _FRACTION_BITS) - exponent).reinterpreted()


def _exp_of_rest(x: Real, exponent: Real, *, any_size: bool) -> Real:
    rest = (exponent * -_LN2_HIGH + x) + exponent * -_LN2_LOW
    if any_size:  # For huge x the rest is only rounding noise, and for -inf it is NaN.
        rest = rest.at_least(-0.5).at_most(0.5)
    return polynomial(rest, _exp_series()[1:]) * rest + 1.0


def split_exp(x: Real) -> tuple[Real, Real]:
    """eˣ as a mantissa near 1 and a whole exponent of two."""
    exponent = (x * (1 / _LN2) + ROUNDER) - ROUNDER
    return _exp_of_rest(x, exponent, any_size=True), exponent


def exp_of(x: Real) -> Real:
    """eˣ for x up to 709. Results below 1e-308 become 0."""
    x = x.at_least(-_BIAS * _LN2)
    biased = x * (1 / _LN2) + (ROUNDER + _BIAS)
    mantissa = _exp_of_rest(x, biased - (ROUNDER + _BIAS), any_size=False)
    return mantissa * (biased.bits() << _FRACTION_BITS).reinterpreted()


def log_of_parts(mantissa: Real, exponent: Real) -> Real:
    """log(mantissa · 2^exponent) for a mantissa in [1, 2)."""
    large = mantissa > math.sqrt(2)
    excess = large.choose(mantissa * 0.5, mantissa) - 1.0
    exponent = large.choose(exponent + 1.0, exponent)
    ratio = excess / (excess + 2.0)
    square = ratio * ratio
    # log(1 + excess) = 2 atanh(ratio), and 2 ratio = excess - ratio excess.
    series = polynomial(square, [2 / odd for odd in range(3, 23, 2)]) * square
    return exponent * _LN2 + (ratio * (series - excess) + excess)


def log_of(x: Real) -> Real:
    """log x for finite x ≥ 0, subnormals included. NaN stays NaN."""
    tiny = x < 2.0**-1000
    mantissa, exponent = split_float(tiny.choose(x * 2.0**100, x))
    logarithm = log_of_parts(mantissa, tiny.choose(exponent - 100.0, exponent))
    return (x > 0.0).choose(logarithm, x - math.inf)


exp = traced(exp_of)
log = traced(log_of)
