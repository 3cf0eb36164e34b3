"""`exp` and `log` for scalars and vectors, good to about one unit in the last place."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import TABLE_SIZE, look_up

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**32) / 2**32  # Few digits, so that its multiples are exact.
_LN2_LOW = (_LN2 - _LN2_HIGH) + 2.3190468138462996e-17  # What float64 drops of ln 2.
ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, left in the low bits.
_BIAS = 1023
_FRACTION_BITS = 52
_N_TERMS = {1: 12, 16: 7}  # That leave the series of exp right to rounding, by the table's size.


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
def _exp_series(n_steps: int) -> list[float]:
    """For |x| ≤ ln 2 / (2 `n_steps`): Taylor's series, its tail folded in by Chebyshev's."""
    taylor, n_terms = [1 / math.factorial(power) for power in range(18)], _N_TERMS[n_steps]
    reach = _LN2 / (2 * n_steps)
    tail = Polynomial([0.0] * n_terms + taylor[n_terms:]).convert([-reach, reach], Chebyshev)
    folded = Polynomial(taylor[:n_terms]) + tail.truncate(n_terms).convert(kind=Polynomial)
    return list(folded.coef)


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


def _rest(x: Real, exponent: Real) -> Real:
    """x - `exponent` ln 2."""
    return (exponent * -_LN2_HIGH + x) + exponent * -_LN2_LOW


def _expm1(rest: Real, n_steps: int) -> Real:
    return polynomial(rest, _exp_series(n_steps)[1:]) * rest


def split_exp(x: Real) -> tuple[Real, Real]:
    """eˣ as a mantissa near 1 and a whole exponent of two."""
    exponent = (x * (1 / _LN2) + ROUNDER) - ROUNDER
    # For huge x the rest is only rounding noise, and for -inf it is NaN.
    return _expm1(_rest(x, exponent).at_least(-0.5).at_most(0.5), 1) + 1.0, exponent


def exp_of(x: Real) -> Real:
    """eˣ for x up to 709, as 2^(n / `TABLE_SIZE`) times a series. Below 2e-308 it is 0."""
    rounder, shift = ROUNDER / TABLE_SIZE, _FRACTION_BITS + 1 - TABLE_SIZE.bit_length()
    n = x * (1 / _LN2) + rounder
    # Shifted, n adds its whole part to a float's exponent. The table makes up for its fraction.
    powers = np.array([2 ** (i / TABLE_SIZE) for i in range(TABLE_SIZE)]).view(np.int64)
    table = [bits - (i << shift) for i, bits in enumerate(powers.tolist())]
    power = (look_up(table, n.bits()) + (n.bits() << shift)).reinterpreted()
    result = power.plus_product(power, _expm1(_rest(x, n - rounder), TABLE_SIZE))
    return (x > (1 - _BIAS) * _LN2).choose(result, 0.0)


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
