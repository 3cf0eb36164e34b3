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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fasthmm._kernels.numbers import LogNumber, MaxPlusNumber, Number, ScaledNumber, WideNumber
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import INT64, Bits, Mask, Real, Variable, forbid_unrolling, loop
from fasthmm._simd.tracing import Tag, new_tag, traced
from fasthmm._simd.vectors import LANES, choose


def _tag_of(kind: type[Number]) -> Tag:
    return new_tag(lambda builder: kind.constant(builder, kind.ONE))


Semiring = Tag
SCALED, WIDE, MAX_PLUS = _tag_of(ScaledNumber), _tag_of(WideNumber), _tag_of(MaxPlusNumber)
LOG = _tag_of(LogNumber)  # Its numbers are stored like those of `MAX_PLUS`.

# Float64 drops what is below 1e-308. While every sum stays above this, the loss is rounding.
SAFE_MINIMUM = 1e-280
# Taking a larger number than this off a step's log-densities rounds them by more than 1e-12.
HUGE_LOG = 2.0**13


def n_parts(semiring: Semiring) -> int:
    """The floats in one number."""
    return 2 if semiring is WIDE else 1


def _addresses(number: Number, array: Memory, index: Sequence[Any]) -> list[list[Any]]:
    whole, axis = [*index, 0][: array.ndim], max(array.ndim - 2, 0)
    count = len(number.parts)
    return [[*whole[:axis], whole[axis] * count + i, *whole[axis + 1 :]] for i in range(count)]


def read_number(semiring: Number, array: Memory, index: Sequence[Any], width: int) -> Number:
    return semiring.from_parts(
        *(array.read(at, width) for at in _addresses(semiring, array, index))
    )


@traced
def get(semiring: Number, array: Memory, *index: Bits) -> Number:
    """A scalar if the index is whole, and the lanes if it lacks the last axis."""
    return read_number(semiring, array, index, 1 if len(index) == array.ndim else LANES)


@traced
def get_run(semiring: Number, array: Memory, *index: Bits) -> Number:
    """As many neighbours on the last axis as there are lanes."""
    return read_number(semiring, array, index, LANES)


def write_number(array: Memory, number: Number, *index: Any) -> None:
    """The reverse of `get` and `get_run`."""
    for address, part in zip(_addresses(number, array, index), number.parts, strict=True):
        array.write(address, part)


put = traced(write_number)


class StateVector:
    """One number for each state, as a traced function reads and writes it: `vector[k]`.

    It lies at `array[step, :, lane]`. An axis that the array lacks is None. So is `lane` for all
    lanes at once.
    """

    def __init__(
        self, semiring: Number, array: Memory, step: Bits | None = None, lane: Bits | None = None
    ) -> None:
        self.semiring, self.array = semiring, array
        self._before, self._after = ([] if at is None else [at] for at in (step, lane))
        self.width = 1 if len(self._before) + len(self._after) + 1 == array.ndim else LANES

    def __getitem__(self, k: Bits | int) -> Any:
        return read_number(self.semiring, self.array, [*self._before, k, *self._after], self.width)

    def __setitem__(self, k: Bits | int, number: Number) -> None:
        write_number(self.array, number, *self._before, k, *self._after)

    def states(self) -> Iterator[Bits]:
        """A loop in the compiled code, over all states."""
        builder = self.array.builder
        for k in loop(Bits(builder, INT64(0)), _count_states(self.semiring, self.array)):
            if self.width > 1:
                forbid_unrolling(builder)
            yield k


class Sum(Variable):
    """A sum over a vector's states. It begins with the first term, which saves an addition."""

    def __init__(self, vector: StateVector, combine: Callable[[Any, Any], Any]) -> None:
        semiring, self._combine = vector.semiring, combine
        super().__init__(semiring.constant(semiring.builder, semiring.ZERO, vector.width))

    def add(self, k: Bits, term: Number) -> None:
        is_first = Mask(k.builder, k.builder.icmp_signed("==", k.value, INT64(0)))
        self.value = choose(is_first, term, self._combine(self.value, term))


@traced
def first_states(padded: Memory, like: Memory) -> Memory:
    """A flat vector without its padding."""
    return padded.reshaped([like.extent(0)])


@traced
def copy_states(semiring: Number, source: Memory, target: Memory) -> None:
    old, new = StateVector(semiring, source), StateVector(semiring, target)
    for k in old.states():
        new[k] = old[k]


@traced
def rescale_states(semiring: Number, source: Memory, factor: Number, target: Memory) -> None:
    old, new = StateVector(semiring, source), StateVector(semiring, target)
    for k in old.states():
        new[k] = old[k] * factor


@traced
def sum_states(semiring: Number, source: Memory) -> Number:
    vector = StateVector(semiring, source)
    total = Variable(semiring.constant(semiring.builder, semiring.ZERO, vector.width))
    for k in vector.states():
        total.value += vector[k]
    return total.value


@traced
def restart(semiring: Number, lanes: Bits | None, number: Number, target: Memory) -> None:
    """Give every state `number`, in the lanes whose bits are set or in a flat vector."""
    vector = StateVector(semiring, target)
    for k in vector.states():
        vector[k] = number if lanes is None else choose(lanes, number, vector[k])


@traced
def from_logs(semiring: Any, first: Real, second: Real) -> list[Number]:
    """`from_log` of two vectors at once, whose long chains of arithmetic then overlap."""
    parts = semiring.from_log(first.followed_by(second)).parts
    return [semiring.from_parts(*(part.part(at, LANES) for part in parts)) for at in (0, LANES)]


def _count_states(semiring: Number, array: Memory) -> Bits:
    return array.extent(max(array.ndim - 2, 0)) >> (len(semiring.parts) - 1)


count_states = traced(_count_states)


def least_scaled(smallest: Real, number: Number) -> Real:
    """Keep the least scaled number seen, for `SAFE_MINIMUM`. Others cannot underflow."""
    return number.parts[0].at_most(smallest) if isinstance(number, ScaledNumber) else smallest


track_underflow = traced(least_scaled)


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


def rough_sum(a: Any, b: Any) -> Any:
    """A sum that is good enough to rescale by. Where adding is dear, it is the larger term."""
    if isinstance(a, WideNumber):
        return a.from_parts(Real.of(a.builder, 1.0), a.parts[1].at_least(b.parts[1]))
    return MaxPlusNumber.__add__(a, b) if isinstance(a, LogNumber) else a + b


@traced
def is_wide(semiring: Number) -> Mask:
    return Mask(semiring.builder, Mask.element(isinstance(semiring, WideNumber)))


zero = traced(lambda semiring: semiring.constant(semiring.builder, semiring.ZERO))
one = traced(lambda semiring: semiring)
zeros = traced(lambda semiring: semiring.constant(semiring.builder, semiring.ZERO, LANES))
ones = traced(lambda semiring: semiring.constant(semiring.builder, semiring.ONE, LANES))
inverse = traced(lambda number: number.inverse())
magnitude = traced(lambda number: number.magnitude())
rescaling = traced(lambda number: number.rescaling())  # 1 / magnitude, with no division.
settled = traced(lambda number: number.settled())  # Brings a wide mantissa back into [1, 2).
widened = traced(lambda number: number.widened())  # A form in which long products are safe.
from_real = traced(lambda semiring, real: semiring.from_real(real))
to_real = traced(lambda number: number.to_real())
to_log = traced(lambda number: number.to_log())
