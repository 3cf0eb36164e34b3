"""Arrays as traced functions see them."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fasthmm._simd.symbolic import DOUBLE, INT32, INT64, Bits, Real, Symbol, shaped


class Memory:
    """An array inside a kernel. Indices never wrap, and honour `NUMBA_BOUNDSCHECK`."""

    def __init__(self, context: Any, builder: ir.IRBuilder, array_type: Any, value: Any) -> None:
        self.context, self.builder, self.type = context, builder, array_type
        self.array = context.make_array(array_type)(context, builder, value)
        self.ndim: int = array_type.ndim

    def _view(self, data: ir.Value, shape: Sequence[Bits | int]) -> "Memory":
        """Other memory, or the same in another shape, as a C-ordered array of this dtype."""
        kind = self.type.copy(ndim=len(shape), layout="C")
        extents = [each.value if isinstance(each, Bits) else INT64(each) for each in shape]
        strides = [INT64(self.context.get_abi_sizeof(self.array.data.type.pointee))]
        for extent in extents[:0:-1]:
            strides.insert(0, self.builder.mul(strides[0], extent))
        array = self.context.make_array(kind)(self.context, self.builder)
        data = self.builder.bitcast(data, array.data.type)
        self.context.populate_array(
            array, data=data, shape=extents, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return Memory(self.context, self.builder, kind, array._getvalue())

    def on_stack(self, shape: Sequence[int]) -> "Memory":
        """A new float64 array, which LLVM can keep in registers."""
        data = cgutils.alloca_once(self.builder, ir.ArrayType(DOUBLE, math.prod(shape)))
        data.align = 64
        return self._view(data, shape)

    def reshaped(self, shape: Sequence[Bits | int]) -> "Memory":
        if self.type.layout != "C":
            raise TypeError(f"cannot reshape {self.type}")
        return self._view(self.array.data, shape)

    @property
    def holds_vectors(self) -> bool:
        return self.type.dtype == types.float64 and self.type.layout == "C"

    @property
    def value(self) -> ir.Value:
        return self.array._getvalue()

    def extent(self, axis: int) -> Bits:
        return Bits(self.builder, self.builder.extract_value(self.array.shape, axis))

    def _pointer(self, index: Sequence[Bits | int], width: int) -> ir.Value:
        if width > 1 and self.context.enable_boundscheck:
            self._pointer([*index[:-1], index[-1] + (width - 1)], 1)
        return cgutils.get_item_pointer(
            self.context,
            self.builder,
            self.type,
            self.array,
            [i.value if isinstance(i, Bits) else INT64(i) for i in index],
            boundscheck=self.context.enable_boundscheck,
        )

    def _vector_pointer(self, index: Sequence[Bits | int], width: int) -> ir.Value:
        pointer = self._pointer(index, width)
        return self.builder.bitcast(pointer, Real.llvm_type(width).as_pointer())

    def prefetch(self, index: Sequence[Bits | int], width: int) -> None:
        """Ask for the cache lines of `width` values from `index` on."""
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for offset in range(0, width, 8):
            pointer = self._pointer([*index[:-1], index[-1] + offset], 1)
            address = self.builder.bitcast(pointer, cgutils.voidptr_t)
            self.builder.call(function, [address, INT32(0), INT32(3), INT32(1)])

    def item(self, index: Sequence[Bits | int], as_type: Any) -> Any:
        """One entry, as float64 or int64."""
        value = self.builder.load(self._pointer(index, 1))
        value = self.context.cast(self.builder, value, self.type.dtype, as_type)
        return (Real if as_type == types.float64 else Bits)(self.builder, value)

    def read(self, index: Sequence[Bits | int], width: int) -> Real:
        """`width` neighbours on the last axis, as float64."""
        return self.item(index, types.float64) if width == 1 else self.real(self.raw(index, width))

    def raw(self, index: Sequence[Bits | int], width: int) -> Symbol:
        """`width` neighbours on the last axis, as a vector of the array's own dtype."""
        kind = ir.VectorType(self.array.data.type.pointee, width)
        if self.type.layout == "C":
            pointer = self.builder.bitcast(self._pointer(index, width), kind.as_pointer())
            return Symbol(self.builder, self.builder.load(pointer, align=1))
        places = ([*index[:-1], index[-1] + i] for i in range(width))
        items = [Symbol(self.builder, self.builder.load(self._pointer(at, 1))) for at in places]
        return Symbol.joined(items)

    def real(self, raw: Symbol) -> Real:
        """What `raw` gave, perhaps shuffled, as float64. Whole vectors convert quickest."""
        dtype, builder = self.type.dtype, self.builder
        if dtype == types.float64:
            return Real(builder, raw.value)
        is_signed = isinstance(dtype, types.Integer) and dtype.signed
        convert = builder.sitofp if is_signed else builder.uitofp
        convert = builder.fpext if isinstance(dtype, types.Float) else convert
        return Real(builder, convert(raw.value, Real.llvm_type(raw.width)))

    def write(self, index: Sequence[Bits | int], real: Real) -> None:
        if real.width == 1:
            value = self.context.cast(self.builder, real.value, types.float64, self.type.dtype)
            self.builder.store(value, self._pointer(index, 1))
        elif self.holds_vectors:
            self.builder.store(real.value, self._vector_pointer(index, real.width), align=8)
        elif self.type.layout == "C" and isinstance(self.type.dtype, types.Integer):
            # These are states. Vectors convert to 32 bits at once, but to 64 only lane by lane.
            kind = shaped(ir.IntType(self.type.dtype.bitwidth), real.width)
            states = self.builder.fptosi(real.value, shaped(INT32, real.width))
            resize = self.builder.sext if self.type.dtype.bitwidth > 32 else self.builder.trunc
            pointer = self.builder.bitcast(self._pointer(index, real.width), kind.as_pointer())
            self.builder.store(resize(states, kind), pointer, align=1)
        else:
            for i in range(real.width):
                self.write([*index[:-1], index[-1] + i], real.part(i))
