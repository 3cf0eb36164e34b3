"""Turn Python functions of symbolic values into Numba intrinsics.

A traced function runs while a kernel compiles. It costs almost no compile time and serves
every width and semiring, which is how each recursion can be written once.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fasthmm.kernels.symbolic import DOUBLE, INT32, INT64, Bits, Mask, Real, shaped


class SymbolType(types.Type):
    """Numba's type for a symbolic class of some width."""

    def __init__(self, kind: Any, width: int) -> None:
        self.kind, self.width = kind, width
        super().__init__(f"{kind.__name__}{width}")


@register_model(SymbolType)
class _SymbolModel(models.PrimitiveModel):
    def __init__(self, manager: Any, symbol_type: SymbolType) -> None:
        super().__init__(manager, symbol_type, symbol_type.kind.llvm_type(symbol_type.width))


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
        value = self.builder.load(self._pointer(index, 1))
        value = self.context.cast(self.builder, value, self.type.dtype, as_type)
        return _symbolic(self.context, self.builder, as_type, value)

    def read(self, index: Sequence[Bits | int], width: int) -> Real:
        """`width` neighbours on the last axis, as float64."""
        if width == 1:
            return self.item(index, types.float64)
        if not self.holds_vectors:
            return Real.joined([self.read([*index[:-1], index[-1] + i], 1) for i in range(width)])
        return Real(self.builder, self.builder.load(self._vector_pointer(index, width), align=8))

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


Tag = tuple[None, ...]
_MEANINGS: list[Callable[[ir.IRBuilder], Any]] = []


def new_tag(meaning: Callable[[ir.IRBuilder], Any]) -> Tag:
    """An argument that reaches traced functions as `meaning(builder)`, at compile time.

    Tags are tuples of different lengths, which Numba tells apart three times as fast as classes.
    """
    _MEANINGS.append(meaning)
    return (None,) * len(_MEANINGS)


def _symbolic(context: Any, builder: ir.IRBuilder, numba_type: Any, value: Any) -> Any:
    match numba_type:
        case SymbolType():
            return numba_type.kind(builder, value)
        case types.Array():
            return Memory(context, builder, numba_type, value)
        case types.Boolean():
            return Mask(builder, value)
        case types.Integer():
            return Bits(builder, context.cast(builder, value, numba_type, types.int64))
        case types.Float():
            return Real(builder, context.cast(builder, value, numba_type, types.float64))
        case types.UniTuple(dtype=types.none):
            return _MEANINGS[len(numba_type) - 1](builder)
        case types.BaseTuple():
            items = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
            return [_symbolic(context, builder, *item) for item in items]
        case types.NoneType():
            return None
    raise TypeError(f"cannot trace {numba_type}")


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, list | tuple):
        return types.Tuple([_type_of(item) for item in result])
    if isinstance(result, Memory):
        return result.type
    scalars = {Real: types.float64, Bits: types.int64, Mask: types.boolean}
    if result.width == 1 and type(result) in scalars:
        return scalars[type(result)]
    return SymbolType(type(result), result.width)


def _value_of(context: Any, builder: ir.IRBuilder, result: Any) -> Any:
    if isinstance(result, list | tuple):
        values = [_value_of(context, builder, item) for item in result]
        return context.make_tuple(builder, _type_of(result), values)
    return context.get_dummy_value() if result is None else result.value


@cache
def _result_type(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Find the type of the result by a trial run into a module that is thrown away."""
    context = cpu_target.target_context.subtarget(enable_boundscheck=False)
    function_type = context.call_conv.get_function_type(types.none, [])
    builder = ir.IRBuilder(ir.Function(ir.Module(), function_type, "trial").append_basic_block())
    blanks = [ir.Constant(context.get_value_type(each), ir.Undefined) for each in argument_types]
    arguments = zip(argument_types, blanks, strict=True)
    return _type_of(function(*(_symbolic(context, builder, *each) for each in arguments)))


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from kernels, with positional arguments."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        arguments = _symbolic(context, builder, signature.args[0], values[0])
        return _value_of(context, builder, function(*arguments))

    def resolve(_: Any, *argument_types: Any) -> Any:
        result_type = _result_type(function, argument_types)
        return result_type(types.StarArgTuple.from_types(argument_types)), generate

    resolve.__name__, resolve.__doc__ = function.__name__, function.__doc__
    return intrinsic(resolve)


def _define_operator(name: Callable[..., Any], apply: Callable[..., Any], arity: int) -> None:
    def result_type(*operands: Any) -> Any:
        if any(isinstance(operand, SymbolType) for operand in operands):
            return _result_type(apply, operands)
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        operands = zip(signature.args, values, strict=True)
        return apply(*(_symbolic(context, builder, *each) for each in operands)).value

    if arity == 1:
        type_callable(name)(lambda _: lambda a: result_type(a))
        lower_builtin(name, SymbolType)(generate)
        return
    type_callable(name)(lambda _: lambda a, b: result_type(a, b))
    lower_builtin(name, SymbolType, SymbolType)(generate)
    lower_builtin(name, SymbolType, types.Number)(generate)
    lower_builtin(name, types.Number, SymbolType)(generate)


for _name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "and_", "or_"):
    _define_operator(getattr(operator, _name), getattr(operator, _name), 2)
for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, f"i{_name}"), getattr(operator, _name), 2)
for _unary in (operator.neg, abs):
    _define_operator(_unary, _unary, 1)
