"""Vectors of float64 for kernels, with one lane for each stretch of data in flight.

They take `+ - * /`, `abs` and comparisons, and mix with scalars.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from fasthmm._simd.jit import inline
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import INT32, INT64, Bits, Mask, Real, forbid_unrolling
from fasthmm._simd.tracing import traced
from fasthmm._typing import Array


def _register_width() -> int:
    """The float64s in a vector register of the CPU that Numba compiles for."""
    features = config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    return 8 if "+avx512f" in features else 4 if "+avx" in features else 2


REGISTER = _register_width()
LANES = 2 * REGISTER  # Two registers a value keep both FMA units busy.
TABLE_SIZE = 16 if REGISTER == 8 else 1  # AVX-512 picks among two registers in one instruction.


@traced
def load(array: Memory, *index: Bits) -> Real:
    """`array[index]`: a scalar if the index is whole, and the lanes if it lacks the last axis."""
    return array.read(index, 1) if len(index) == array.ndim else array.read([*index, 0], LANES)


@traced
def load_integer(array: Memory, *index: Bits) -> Bits:
    """`array[index]` without the test for a negative index."""
    return array.item(index, types.int64)


@traced
def load_run(array: Memory, start: Bits) -> Real:
    """As many neighbours of a flat array as there are lanes."""
    return array.read([start], LANES)


@traced
def load_register(array: Memory, *index: Bits) -> Real:
    """One register's worth of values, from `array[index]` on."""
    return array.read(index, REGISTER)


@traced
def store(array: Memory, value: Real, *index: Bits) -> None:
    """The reverse of `load`."""
    array.write(index if len(index) == array.ndim else [*index, 0], value)


@traced
def same_memory(one: Memory, other: Memory) -> Mask:
    """Whether two arrays begin at the same address."""
    return Mask(one.builder, one.builder.icmp_unsigned("==", one.array.data, other.array.data))


@traced
def stash(vector: Real) -> list[Real]:
    """The lanes as a tuple, which takes any index."""
    return [vector.part(lane) for lane in range(vector.width)]


@traced
def splat(value: Real) -> Real:
    return value.broadcast(LANES)


@traced
def count_from(first: Real) -> Real:
    return Real.joined([first + float(lane) for lane in range(LANES)])


@traced
def splat_register(value: Real) -> Real:
    return value.broadcast(REGISTER)


def _fold(vector: Real, combine: Callable[[Real, Real], Real]) -> Real:
    while (half := vector.width // 2) > 0:
        vector = combine(vector.part(0, half), vector.part(half, half))
    return vector


@traced
def total(vector: Real) -> Real:
    """The sum over the lanes."""
    return _fold(vector, Real.__add__)


@traced
def least(vector: Real) -> Real:
    """The minimum over the lanes."""
    return _fold(vector, Real.at_most)


@traced
def maximum(a: Real, b: Real) -> Real:
    """Lane by lane; `b` where either is NaN."""
    return a.at_least(b)


@traced
def minimum(a: Real, b: Real) -> Real:
    """Lane by lane; `b` where either is NaN."""
    return a.at_most(b)


def choose(condition: Mask | Bits, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane, by a comparison or by the bits of an integer."""
    if isinstance(condition, Bits):
        builder = condition.builder
        bits = builder.trunc(condition.value, ir.IntType(LANES))
        condition = Mask(builder, builder.bitcast(bits, Mask.llvm_type(LANES)))
    if isinstance(if_true, Real):
        return condition.choose(if_true, if_false)
    parts = zip(if_true.parts, if_false.parts, strict=True)
    return if_true.from_parts(*(condition.choose(*pair) for pair in parts))


where = traced(choose)


def look_up(table: list[int], index: Bits) -> Bits:
    """The entries of a constant table of `TABLE_SIZE`, by the low bits of `index`."""
    builder, kind = index.builder, Bits.llvm_type(REGISTER)
    if len(table) == 1:
        return Bits(builder, INT64(table[0]))
    permute = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 3), "llvm.x86.avx512.vpermi2var.q.512"
    )
    low, high = ir.Constant(kind, table[:REGISTER]), ir.Constant(kind, table[REGISTER:])

    def entries(own: Bits) -> Bits:
        if own.width == REGISTER:
            return Bits(builder, builder.call(permute, [low, own.value, high]))
        half = own.width // 2
        return entries(own.part(0, half)).followed_by(entries(own.part(half, half)))

    return entries(index.broadcast(max(index.width, REGISTER))).part(0, index.width)


@traced
def lanes_where(condition: Mask) -> Bits:
    """An integer with one bit for each lane in which `condition` holds."""
    builder = condition.builder
    bits = builder.bitcast(condition.value, ir.IntType(condition.width))
    return Bits(builder, builder.zext(bits, INT64))


@inline
def dot(left: Array, left_at: int, right: Array, right_at: int, length: int) -> float:
    result, whole = 0.0, length - length % LANES
    if whole:
        sums = splat(0.0)
        for i in range(0, whole, LANES):
            sums += load_run(left, left_at + i) * load_run(right, right_at + i)
        result = total(sums)
    for i in range(whole, length):
        result += left[left_at + i] * right[right_at + i]
    return result


@intrinsic
def short_loop(_: Any) -> Any:
    """Keep LLVM from unrolling a loop whose few turns would not repay the set-up."""

    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        forbid_unrolling(builder)
        return context.get_dummy_value()

    return types.none(), generate


_FLUSH_BITS = 0x8040  # Flush-to-zero and denormals-are-zero in x86's MXCSR.
_HAS_MXCSR = platform.machine().lower() in ("x86_64", "amd64")


def _access_mxcsr(builder: ir.IRBuilder, instruction: str, value: ir.Value) -> ir.Value:
    slot = cgutils.alloca_once_value(builder, value)
    slot.align = 64  # Aligns the whole frame, or spilled vectors would straddle cache lines.
    if _HAS_MXCSR:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        name = f"llvm.x86.sse.{instruction}"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.load(slot)


@intrinsic
def flush_subnormals(_: Any) -> Any:
    """Treat subnormals, which are slow on x86, as zero. Returns the mode for `restore_mode`."""

    def generate(_context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        mode = _access_mxcsr(builder, "stmxcsr", INT32(0))
        _access_mxcsr(builder, "ldmxcsr", builder.or_(mode, INT32(_FLUSH_BITS)))
        return mode

    return types.int32(), generate


@traced
def restore_mode(mode: Bits) -> None:
    _access_mxcsr(mode.builder, "ldmxcsr", mode.builder.trunc(mode.value, INT32))
