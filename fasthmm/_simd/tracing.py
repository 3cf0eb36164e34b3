"""Turn Python functions of symbolic values into Numba intrinsics.

A traced function runs while a kernel compiles. It costs almost no compile time and serves
every width and semiring, which is how each recursion can be written once.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import Bits, Mask, Real


class SymbolType(types.Type):
    """Numba's type for a symbolic class of some width."""

    def __init__(self, kind: Any, width: int) -> None:
        self.kind, self.width = kind, width
        super().__init__(f"{kind.__name__}{width}")


@register_model(SymbolType)
class _SymbolModel(models.PrimitiveModel):
    def __init__(self, manager: Any, symbol_type: SymbolType) -> None:
        super().__init__(manager, symbol_type, symbol_type.kind.llvm_type(symbol_type.width))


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
