"""Symbolic numbers of the semirings, and their sums and products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from llvmlite import ir

from fasthmm._simd import elementary
from fasthmm._simd.elementary import power_of_two, split_float
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tiles import WIDEST
from fasthmm._simd.vectors import REGISTER


class Number:
    """A symbolic number made of one or more reals, which kernels hold as one LLVM struct."""

    ZERO: tuple[float, ...]
    ONE: tuple[float, ...]
    WIDEST_TILE = WIDEST

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.parts = [Real(builder, builder.extract_value(value, i)) for i in range(len(self.ONE))]
        self.width = self.parts[0].width

    @classmethod
    def llvm_type(cls, width: int) -> ir.Type:
        return ir.LiteralStructType([Real.llvm_type(width)] * len(cls.ONE))

    @classmethod
    def from_parts(cls, *parts: Real) -> Self:
        builder, width = parts[0].builder, max(part.width for part in parts)
        value = ir.Constant(cls.llvm_type(width), ir.Undefined)
        for position, part in enumerate(parts):
            value = builder.insert_value(value, part.broadcast(width).value, position)
        return cls(builder, value)

    @classmethod
    def constant(cls, builder: ir.IRBuilder, parts: Sequence[float], width: int = 1) -> Self:
        return cls.from_parts(*(Real.of(builder, part).broadcast(width) for part in parts))

    def times_in_tile(self, weight: Any, unit: Real) -> Any:
        """The product, where many are summed. `unit` is 1."""
        return self * weight

    def plus_product(self, a: Any, b: Any) -> Any:
        return self + a * b

    def settled(self) -> Self:
        return self

    def widened(self) -> Number:
        return self

    def magnitude(self) -> Number:
        """About as large as this, in a form that multiplies without rounding or underflow."""
        exponent = self.widened().parts[1]
        return WideNumber.from_parts(Real.of(self.builder, 1.0), exponent)


class ScaledNumber(Number):
    ZERO, ONE = (0.0,), (1.0,)

    @classmethod
    def from_real(cls, real: Real) -> Self:
        return cls.from_parts(real)

    @classmethod
    def from_log(cls, logarithm: Real) -> Self:
        return cls.from_parts(elementary.exp_of(logarithm))

    def __add__(self, other: Self) -> Self:
        return self.from_parts(self.parts[0] + other.parts[0])

    def __mul__(self, other: Self) -> Self:
        return self.from_parts(self.parts[0] * other.parts[0])

    def plus_product(self, a: Any, b: Any) -> Any:
        return self.from_parts(self.parts[0].plus_product(a.parts[0], b.parts[0]))

    def inverse(self) -> Self:
        return self.from_parts(1.0 / self.parts[0])

    def rescaling(self) -> Self:
        return self.from_parts(elementary.inverse_power_of_two(self.parts[0]))

    def widened(self) -> Number:
        return WideNumber.from_parts(*split_float(self.parts[0]))

    def to_real(self) -> Real:
        return self.parts[0]

    def to_log(self) -> Real:
        return elementary.log_of(self.parts[0])


class WideNumber(Number):
    ZERO, ONE = (1.0, -math.inf), (1.0, 0.0)

    @classmethod
    def from_real(cls, real: Real) -> Self:
        tiny = real < 2.0**-1000  # Subnormals must be made normal before they are split.
        mantissa, exponent = split_float(tiny.choose(real * 2.0**100, real))
        exponent = tiny.choose(exponent - 100.0, exponent)
        return cls.from_parts(mantissa, (real > 0.0).choose(exponent, -math.inf))

    @classmethod
    def from_log(cls, logarithm: Real) -> Self:
        return cls.from_parts(*elementary.split_exp(logarithm))

    def __add__(self, other: Self) -> Self:
        (a, a_exponent), (b, b_exponent) = self.parts, other.parts
        top = a_exponent.at_least(b_exponent)
        mantissa = a * power_of_two(a_exponent - top) + b * power_of_two(b_exponent - top)
        return self.from_parts(mantissa, top)

    def __mul__(self, other: Self) -> Self:
        return self.from_parts(self.parts[0] * other.parts[0], self.parts[1] + other.parts[1])

    def settled(self) -> Self:
        mantissa, carry = split_float(self.parts[0])
        return self.from_parts(mantissa, self.parts[1] + carry)

    def inverse(self) -> Self:
        mantissa, exponent = self.settled().parts
        return self.from_parts(1.0 / mantissa, _negated_unless_impossible(exponent))

    def rescaling(self) -> Self:
        exponent = _negated_unless_impossible(self.parts[1])
        return self.from_parts(Real.of(self.builder, 1.0), exponent)

    def to_real(self) -> Real:
        return self.parts[0] * power_of_two(self.parts[1].at_most(900.0))

    def to_log(self) -> Real:
        return elementary.log_of_parts(*self.settled().parts)


class MaxPlusNumber(Number):
    ZERO, ONE = (-math.inf,), (0.0,)
    WIDEST_TILE = 3  # Its products need registers too.

    @classmethod
    def from_real(cls, real: Real) -> Self:
        return cls.from_parts(elementary.log_of(real))

    @classmethod
    def from_log(cls, logarithm: Real) -> Self:
        return cls.from_parts(logarithm)

    def __add__(self, other: Self) -> Self:
        return self.from_parts(self.parts[0].at_least(other.parts[0]))

    def __mul__(self, other: Self) -> Self:
        return self.from_parts(self.parts[0] + other.parts[0])

    def inverse(self) -> Self:
        return self.from_parts(_negated_unless_impossible(self.parts[0]))

    rescaling = inverse

    def times_in_tile(self, weight: Any, unit: Real) -> Any:
        # On AMD, sums and maxima share two ports. As a multiply-add, a sum takes another.
        logs, term = self.parts[0], weight.parts[0].broadcast(REGISTER)
        low, high = logs.part(0, REGISTER) + term, term * unit + logs.part(REGISTER, REGISTER)
        return self.from_parts(low.followed_by(high))

    def magnitude(self) -> Number:
        return self

    def to_log(self) -> Real:
        return self.parts[0]


class LogNumber(MaxPlusNumber):
    def __add__(self, other: Self) -> Self:
        a, b = self.parts[0], other.parts[0]
        larger = a.at_least(b)
        ratio = elementary.exp_of(a.at_most(b) - larger)  # 0 if both are -inf.
        return self.from_parts(larger + elementary.log_of(ratio + 1.0))


def _negated_unless_impossible(exponent: Real) -> Real:
    # With zero as its own inverse, an impossible sequence stays at zero and never becomes NaN.
    return (exponent > -math.inf).choose(-exponent, exponent)
