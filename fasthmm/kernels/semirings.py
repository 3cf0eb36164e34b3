"""The arithmetics in which the recursions run.

A kernel takes a tag such as `SCALED`, reads numbers of that kind with `get`,
and combines them with `+` and `*`.

- `SCALED`: plain float64, rescaled at every step. Fastest, and exact unless it underflows.
- `WIDE`: a mantissa with a float64 exponent of its own, which cannot underflow.
- `MAX_PLUS`: logarithms, in which `+` keeps the better path. Forward in it is Viterbi.
- `LOG`: logarithms, in which `+` adds the probabilities. Slow, but it needs no rescaling.

The number for state k lies at index k of a buffer's state axis, or at 2k and 2k + 1 if wide.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fasthmm.kernels.memory import Memory
from fasthmm.kernels.numbers import LogNumber, MaxPlusNumber, Number, ScaledNumber, WideNumber
from fasthmm.kernels.symbolic import Bits, Mask, Real
from fasthmm.kernels.tracing import Tag, new_tag, traced
from fasthmm.kernels.vectors import LANES


def _tag_of(kind: type[Number]) -> Tag:
    return new_tag(lambda builder: kind.constant(builder, kind.ONE))


Semiring = Tag
SCALED, WIDE, MAX_PLUS = _tag_of(ScaledNumber), _tag_of(WideNumber), _tag_of(MaxPlusNumber)
LOG = _tag_of(LogNumber)  # Its numbers are stored like those of `MAX_PLUS`.

# Float64 drops what is below 1e-308. While every sum stays above this, the loss is rounding.
SAFE_MASS = 1e-280
# Taking a larger number than this off a step's log-densities rounds them by more than 1e-12.
HUGE_LOG = 2.0**13


def n_parts(ring: Semiring) -> int:
    return 2 if ring is WIDE else 1


def _addresses(number: Number, array: Memory, index: Sequence[Any]) -> list[list[Any]]:
    whole, axis = [*index, 0][: array.ndim], max(array.ndim - 2, 0)
    count = len(number.parts)
    return [[*whole[:axis], whole[axis] * count + i, *whole[axis + 1 :]] for i in range(count)]


def read_number(ring: Number, array: Memory, index: Sequence[Any], width: int) -> Number:
    return ring.from_parts(*(array.read(at, width) for at in _addresses(ring, array, index)))


@traced
def get(ring: Number, array: Memory, *index: Bits) -> Number:
    """A scalar if the index is whole, and the lanes if it lacks the last axis."""
    return read_number(ring, array, index, 1 if len(index) == array.ndim else LANES)


@traced
def get_run(ring: Number, array: Memory, *index: Bits) -> Number:
    """As many neighbours on the last axis as there are lanes."""
    return read_number(ring, array, index, LANES)


def write_number(array: Memory, number: Number, *index: Any) -> None:
    """The reverse of `get` and `get_run`."""
    for address, part in zip(_addresses(number, array, index), number.parts, strict=True):
        array.write(address, part)


put = traced(write_number)


@traced
def from_logs(ring: Any, first: Real, second: Real) -> list[Number]:
    """`from_log` of two vectors at once, whose long chains of arithmetic then overlap."""
    parts = ring.from_log(first.followed_by(second)).parts
    return [ring.from_parts(*(part.part(at, LANES) for part in parts)) for at in (0, LANES)]


@traced
def count_states(ring: Number, array: Memory) -> Bits:
    return array.extent(max(array.ndim - 2, 0)) >> (len(ring.parts) - 1)


@traced
def track_underflow(smallest: Real, number: Number) -> Real:
    """Keep the least scaled number seen, to compare with `SAFE_MASS`. Others cannot underflow."""
    return number.parts[0].at_most(smallest) if isinstance(number, ScaledNumber) else smallest


@traced
def track_huge(largest: Real, scale: Number, shift: Real) -> Real:
    """Keep the most that a step took off all its states, to compare with `HUGE_LOG`.

    Scaled numbers underflow long before that matters. Wide exponents are whole numbers, so a
    fall in them rounds nothing until it nears 2⁵³.
    """
    if isinstance(scale, ScaledNumber):
        return largest
    if isinstance(scale, MaxPlusNumber):
        return scale.parts[0].at_least(largest)
    exponent = scale.parts[1]
    fall = (exponent > -math.inf).choose(exponent * (-HUGE_LOG / 2.0**50), 0.0)
    return shift.at_least(fall).at_least(largest)


@traced
def rough_sum(a: Number, b: Number) -> Any:
    """A sum that is good enough to scale by: of wide numbers, just the larger power of two."""
    if isinstance(a, WideNumber):
        return a.from_parts(Real.of(a.builder, 1.0), a.parts[1].at_least(b.parts[1]))
    return a + b  # type: ignore[operator]


@traced
def is_wide(ring: Number) -> Mask:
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
