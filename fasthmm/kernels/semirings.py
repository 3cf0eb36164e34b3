"""The three arithmetics in which the recursions run.

A kernel takes a tag (`SCALED`, `WIDE` or `MAX_PLUS`), reads numbers of that kind with `get`,
and combines them with `+` and `*`.

- `SCALED`: plain float64, rescaled at every step. Fastest, and exact unless it underflows.
- `WIDE`: a mantissa with a float64 exponent of its own, which cannot underflow.
- `MAX_PLUS`: logarithms, in which `+` keeps the better path. Forward in it is Viterbi.

The number for state k lies at index k of a buffer's state axis, or at 2k and 2k + 1 if wide.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from llvmlite import ir

from fasthmm.kernels import elementary
from fasthmm.kernels.elementary import power_of_two, split_float
from fasthmm.kernels.symbolic import Bits, Mask, Real
from fasthmm.kernels.tiles import WIDEST
from fasthmm.kernels.tracing import Memory, Tag, new_tag, traced
from fasthmm.kernels.vectors import LANES, REGISTER


class _Number:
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

    def settled(self) -> Self:
        return self

    def widened(self) -> _Number:
        return self

    def magnitude(self) -> _Number:
        """About as large as this, in a form that multiplies without rounding or underflow."""
        exponent = self.widened().parts[1]
        return WideNumber.from_parts(Real.of(self.builder, 1.0), exponent)


class ScaledNumber(_Number):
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

    def inverse(self) -> Self:
        return self.from_parts(1.0 / self.parts[0])

    def rescaling(self) -> Self:
        return self.from_parts(elementary.inverse_power_of_two(self.parts[0]))

    def widened(self) -> _Number:
        return WideNumber.from_parts(*split_float(self.parts[0]))

    def to_real(self) -> Real:
        return self.parts[0]

    def to_log(self) -> Real:
        return elementary.log_of(self.parts[0])


class WideNumber(_Number):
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


class MaxPlusNumber(_Number):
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

    def magnitude(self) -> _Number:
        return self

    def to_log(self) -> Real:
        return self.parts[0]


def _negated_unless_impossible(exponent: Real) -> Real:
    # With zero as its own inverse, an impossible sequence stays at zero and never becomes NaN.
    return (exponent > -math.inf).choose(-exponent, exponent)


def _tag_of(kind: type[_Number]) -> Tag:
    return new_tag(lambda builder: kind.constant(builder, kind.ONE))


Semiring = Tag
SCALED, WIDE, MAX_PLUS = _tag_of(ScaledNumber), _tag_of(WideNumber), _tag_of(MaxPlusNumber)

# Float64 drops what is below 1e-308. While every sum stays above this, the loss is rounding.
SAFE_MASS = 1e-280


def n_parts(ring: Semiring) -> int:
    return 2 if ring is WIDE else 1


def _addresses(number: _Number, array: Memory, index: Sequence[Any]) -> list[list[Any]]:
    whole, axis = [*index, 0][: array.ndim], max(array.ndim - 2, 0)
    count = len(number.parts)
    return [[*whole[:axis], whole[axis] * count + i, *whole[axis + 1 :]] for i in range(count)]


def read_number(ring: _Number, array: Memory, index: Sequence[Any], width: int) -> _Number:
    return ring.from_parts(*(array.read(at, width) for at in _addresses(ring, array, index)))


@traced
def get(ring: _Number, array: Memory, *index: Bits) -> _Number:
    """A scalar if the index is whole, and the lanes if it lacks the last axis."""
    return read_number(ring, array, index, 1 if len(index) == array.ndim else LANES)


@traced
def get_run(ring: _Number, array: Memory, *index: Bits) -> _Number:
    """As many neighbours on the last axis as there are lanes."""
    return read_number(ring, array, index, LANES)


def write_number(array: Memory, number: _Number, *index: Any) -> None:
    """The reverse of `get` and `get_run`."""
    for address, part in zip(_addresses(number, array, index), number.parts, strict=True):
        array.write(address, part)


put = traced(write_number)


@traced
def from_logs(ring: Any, first: Real, second: Real) -> list[_Number]:
    """`from_log` of two vectors at once, whose long chains of arithmetic then overlap."""
    parts = ring.from_log(first.followed_by(second)).parts
    return [ring.from_parts(*(part.part(at, LANES) for part in parts)) for at in (0, LANES)]


@traced
def count_states(ring: _Number, array: Memory) -> Bits:
    return array.extent(max(array.ndim - 2, 0)) >> (len(ring.parts) - 1)


@traced
def track_underflow(smallest: Real, number: _Number) -> Real:
    """Keep the least scaled number seen, to compare with `SAFE_MASS`. Others cannot underflow."""
    return number.parts[0].at_most(smallest) if isinstance(number, ScaledNumber) else smallest


@traced
def rough_sum(a: _Number, b: _Number) -> Any:
    """A sum that is good enough to scale by: of wide numbers, just the larger power of two."""
    if isinstance(a, WideNumber):
        return a.from_parts(Real.of(a.builder, 1.0), a.parts[1].at_least(b.parts[1]))
    return a + b  # type: ignore[operator]


@traced
def is_wide(ring: _Number) -> Mask:
    return Mask(ring.builder, Mask.element(isinstance(ring, WideNumber)))


zero = traced(lambda ring: ring.constant(ring.builder, ring.ZERO))
one = traced(lambda ring: ring)
zeros = traced(lambda ring: ring.constant(ring.builder, ring.ZERO, LANES))
ones = traced(lambda ring: ring.constant(ring.builder, ring.ONE, LANES))
zeros_like = traced(lambda number: number.constant(number.builder, number.ZERO, number.width))
inverse = traced(lambda number: number.inverse())
magnitude = traced(lambda number: number.magnitude())
rescaling = traced(lambda number: number.rescaling())  # 1 / magnitude, with no division.
settled = traced(lambda number: number.settled())  # Brings a wide mantissa back into [1, 2).
widened = traced(lambda number: number.widened())  # A form in which long products are safe.
from_real = traced(lambda ring, real: ring.from_real(real))
to_real = traced(lambda number: number.to_real())
to_log = traced(lambda number: number.to_log())
