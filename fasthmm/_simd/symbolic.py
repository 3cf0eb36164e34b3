"""Symbolic float64 scalars and vectors: arithmetic on them writes LLVM instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from llvmlite import ir
from numba.core import cgutils

DOUBLE, INT32, INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)


def shaped(element: ir.Type, width: int) -> ir.Type:
    return element if width == 1 else ir.VectorType(element, width)


class Symbol:
    """An LLVM scalar or vector, with the builder that is writing its function."""

    element: ir.Type

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @property
    def width(self) -> int:
        return getattr(self.value.type, "count", 1)

    @classmethod
    def llvm_type(cls, width: int) -> ir.Type:
        return shaped(cls.element, width)

    def broadcast(self, width: int) -> Self:
        if self.width == width:
            return self
        empty = ir.Constant(self.llvm_type(width), ir.Undefined)
        first = self.builder.insert_element(empty, self.value, INT32(0))
        everywhere = ir.Constant(ir.VectorType(INT32, width), None)
        return type(self)(self.builder, self.builder.shuffle_vector(first, empty, everywhere))

    @classmethod
    def joined(cls, scalars: Sequence[Self]) -> Self:
        builder = scalars[0].builder
        vector = ir.Constant(shaped(scalars[0].value.type, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = builder.insert_element(vector, scalar.value, INT32(lane))
        return cls(builder, vector)

    def shuffled(self, other: Self, lanes: Iterable[int]) -> Self:
        """The chosen lanes of this vector followed by `other`."""
        chosen = list(lanes)
        mask = ir.Constant(ir.VectorType(INT32, len(chosen)), chosen)
        return type(self)(self.builder, self.builder.shuffle_vector(self.value, other.value, mask))

    def followed_by(self, other: Self) -> Self:
        return self.shuffled(other, range(2 * self.width))

    def part(self, start: int, width: int = 1) -> Self:
        if width == 1:
            return type(self)(self.builder, self.builder.extract_element(self.value, INT32(start)))
        return self.shuffled(self, range(start, start + width))

    def _paired(self, other: Any) -> tuple[ir.Value, ir.Value]:
        if not isinstance(other, Symbol):
            other = type(self)(self.builder, self.element(other))
        width = max(self.width, other.width)
        return self.broadcast(width).value, other.broadcast(width).value

    def _emit(self, instruction: str, other: Any, **options: Any) -> Self:
        emit = getattr(self.builder, instruction)
        return type(self)(self.builder, emit(*self._paired(other), **options))

    def _as(self, kind: type[Symbol]) -> Any:
        return kind(self.builder, self.builder.bitcast(self.value, kind.llvm_type(self.width)))


class Mask(Symbol):
    """One truth value a lane."""

    element = ir.IntType(1)

    def __and__(self, other: Mask) -> Mask:
        return self._emit("and_", other)

    def __or__(self, other: Mask) -> Mask:
        return self._emit("or_", other)

    def choose(self, if_true: Any, if_false: Any) -> Real:
        one, other = (Real.of(self.builder, value) for value in (if_true, if_false))
        width = max(self.width, one.width, other.width)
        values = (symbol.broadcast(width).value for symbol in (self, one, other))
        return Real(self.builder, self.builder.select(*values))


class Bits(Symbol):
    """64-bit integers, such as indices or the bit patterns of floats."""

    element = INT64

    def __and__(self, other: int) -> Bits:
        return self._emit("and_", other)

    def __or__(self, other: int) -> Bits:
        return self._emit("or_", other)

    def __add__(self, other: Bits | int) -> Bits:
        return self._emit("add", other)

    def __rsub__(self, other: int) -> Bits:
        return Bits(self.builder, INT64(other))._emit("sub", self)

    def __mul__(self, other: Bits | int) -> Bits:
        return self._emit("mul", other)

    def __lshift__(self, places: int) -> Bits:
        return self._emit("shl", places)

    def __rshift__(self, places: int) -> Bits:
        return self._emit("lshr", places)

    def reinterpreted(self) -> Real:
        return self._as(Real)


class Real(Symbol):
    """Ordinary float64 arithmetic. A product that feeds a sum may fuse with it."""

    element = DOUBLE

    @classmethod
    def of(cls, builder: ir.IRBuilder, value: Real | Bits | float) -> Real:
        if isinstance(value, Bits):
            return Real(builder, builder.sitofp(value.value, DOUBLE))
        return value if isinstance(value, Real) else Real(builder, DOUBLE(value))

    def _arithmetic(self, instruction: str, other: Any) -> Real:
        return self._emit(instruction, Real.of(self.builder, other), flags=["contract"])

    def _compare(self, relation: str, other: Any) -> Mask:
        operands = self._paired(Real.of(self.builder, other))
        return Mask(self.builder, self.builder.fcmp_ordered(relation, *operands))

    def __add__(self, other: Any) -> Real:
        return self._arithmetic("fadd", other)

    def __sub__(self, other: Any) -> Real:
        return self._arithmetic("fsub", other)

    def __mul__(self, other: Any) -> Real:
        return self._arithmetic("fmul", other)

    def __truediv__(self, other: Any) -> Real:
        return self._arithmetic("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def plus_product(self, a: Real, b: Real) -> Real:
        """Says which product to fuse, where LLVM would choose between two by their position."""
        width = max(self.width, a.width, b.width)
        kind, suffix = self.llvm_type(width), "f64" if width == 1 else f"v{width}f64"
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.{suffix}"
        )
        operands = [each.broadcast(width).value for each in (a, b, self)]
        return Real(self.builder, self.builder.call(function, operands))

    def __rsub__(self, other: Any) -> Real:
        return Real.of(self.builder, other) - self

    def __rtruediv__(self, other: Any) -> Real:
        return Real.of(self.builder, other) / self

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return (self.bits() & (2**63 - 1)).reinterpreted()

    def __lt__(self, other: Any) -> Mask:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Mask:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Mask:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Mask:
        return self._compare(">=", other)

    def __eq__(self, other: Any) -> Mask:  # type: ignore[override]
        return self._compare("==", other)

    def at_least(self, floor: Any) -> Real:
        """The larger of the two, and `floor` where this is NaN."""
        return (self > floor).choose(self, floor)

    def at_most(self, ceiling: Any) -> Real:
        """The smaller of the two, and `ceiling` where this is NaN."""
        return (self < ceiling).choose(self, ceiling)

    def bits(self) -> Bits:
        return self._as(Bits)


def forbid_unrolling(builder: ir.IRBuilder) -> None:
    """LLVM unrolls no loop of unknown length that holds a call, even one of no instructions."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def loop(begin: Bits, end: Bits) -> Iterator[Bits]:
    """Like `range`, in the compiled code. The body is traced once."""
    with cgutils.for_range(begin.builder, end.value, start=begin.value) as turn:
        yield Bits(begin.builder, turn.index)


class Variable:
    """Holds a symbolic `value` that changes from one turn of a `loop` to the next."""

    def __init__(self, first: Any) -> None:
        self._kind, self._builder = type(first), first.builder
        self._slot = cgutils.alloca_once_value(first.builder, first.value)

    @property
    def value(self) -> Any:
        return self._kind(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, symbol: Any) -> None:
        self._builder.store(symbol.value, self._slot)
