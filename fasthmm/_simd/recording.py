"""Record the kernel calls of a computation once, and repeat them from compiled code.

An EM step on small data is some twenty kernel calls, and the Python between them takes ten times
as long as they do. Every step makes the same calls on the same arrays. So the first step runs as
usual within a `Recording`, and `replay` takes the others, without Python and without the GIL.

Only kernel calls are recorded. Code that is to be replayed obeys two rules, with the help of
`recordable`:

- Whatever changes from one replay to the next lies in arrays that only kernels read and write.
  NumPy may allocate them and take views of them.
- Python learns of their values only from a kernel's result, which is a bool or an int. A replay
  stops where a result differs from the recorded one, since Python would have gone another way.
"""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fasthmm._typing import Array

_ARRAY = np.ndarray
_WORD = ir.IntType(64)
_ENTRY = ir.FunctionType(_WORD, [_WORD.as_pointer()])
_FAILED = -(2**63)  # The result of a kernel that raised an exception.
_ANY = _FAILED + 1  # In place of a result that Python did not look at.


class _Thread(threading.local):
    recording: "Recording | None" = None


thread = _Thread()


class Recorded:
    """The first base class of kernels. It gets between their calls only while a thread records."""

    n_recordings = 0
    lock = threading.Lock()

    def entry(self, arguments: tuple[Any, ...]) -> int:
        """The address of the version that takes these arguments."""
        raise NotImplementedError

    def _call(self, *arguments: Any) -> Any:
        result = super().__call__(*arguments)  # type: ignore[misc]
        if (active := thread.recording) is not None:
            active.add(self.entry(arguments), arguments, result)
        return result


def _count_recordings(change: int) -> None:
    with Recorded.lock:
        Recorded.n_recordings += change
        if Recorded.n_recordings:
            Recorded.__call__ = Recorded._call  # type: ignore[method-assign]
        else:
            del Recorded.__call__


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Recorded.lock._at_fork_reinit)  # type: ignore[attr-defined]


class Recording:
    """The kernel calls that this thread makes within a `with` block.

    Each call is a run of `words`: the kernel's entry point, its result, the number of words that
    follow, and its arguments. They use the thread's scratch memory, so only it may replay them.
    """

    def __init__(self) -> None:
        self.words: list[int] = []
        self.is_whole = True  # Whether nothing has happened that a replay would lack.
        self.sources: dict[int, Array] = {}  # Of floats that were read from arrays, by their id.
        self.kept: list[Any] = []  # All that the words point to.

    def __enter__(self) -> Self:
        _count_recordings(1)
        self._outer, thread.recording = thread.recording, self
        return self

    def __exit__(self, *_: object) -> None:
        thread.recording = self._outer
        _count_recordings(-1)

    def add(self, entry: int, arguments: tuple[Any, ...], result: int | None) -> None:
        if result is not None and not isinstance(result, int):
            raise TypeError(f"a recorded kernel must return a bool, an int or None, not {result}")
        words: list[int] = []
        self._encode(arguments, words)
        self._last = len(self.words)
        self.words += (entry, result or 0, len(words), *words)
        self.kept.append(arguments)

    def ignore_last_result(self) -> None:
        self.words[self._last + 1] = _ANY

    def _encode(self, values: Iterable[Any], words: list[int]) -> None:
        """The reverse of `decode`. Floats go by way of an array, so that they can change."""
        for value in values:
            kind = type(value)
            if kind is _ARRAY:
                words.append(id(value))
            elif kind is int:
                words.append(value)
            elif value is None:
                continue
            elif (source := self.sources.get(id(value))) is not None:
                words.append(id(source))
            elif isinstance(value, tuple) and not (value and _are_floats(value)):
                self._encode(value, words)
            elif isinstance(value, tuple | float):
                self.kept.append(np.array(value))
                words.append(id(self.kept[-1]))
            else:
                words.append(int(value))


def _are_floats(values: tuple[Any, ...]) -> bool:
    return isinstance(values[0], float) and all(isinstance(each, float) for each in values)


def _array_fields(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Where an ndarray has its data, shape and strides, by the layout of NumPy's C interface."""
    fields = builder.add(address, _WORD(object.__basicsize__))
    fields = builder.inttoptr(fields, _WORD.as_pointer())
    return [builder.load(builder.gep(fields, [_WORD(at)])) for at in (0, 2, 3)]


def decode(context: Any, builder: ir.IRBuilder, kind: Any, read: Callable[[], ir.Value]) -> Any:
    """The next argument of a recorded call, which has the Numba type `kind`."""
    if isinstance(kind, types.Array):
        data, *extents = _array_fields(builder, read())
        row = ir.ArrayType(_WORD, kind.ndim).as_pointer()
        shape, strides = (builder.load(builder.inttoptr(each, row)) for each in extents)
        array = context.make_array(kind)(context, builder)
        size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        data = builder.inttoptr(data, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
        )
        return array._getvalue()
    if types.float64 in (kind, getattr(kind, "dtype", None)):
        pointer = context.get_value_type(kind).as_pointer()
        return builder.load(builder.inttoptr(_array_fields(builder, read())[0], pointer))
    if isinstance(kind, types.BaseTuple):
        items = [decode(context, builder, each, read) for each in kind]
        return context.make_tuple(builder, kind, items)
    if kind is types.none:
        return context.get_dummy_value()
    return context.cast(builder, read(), types.int64, kind)


def entry_name(descriptor: Any) -> str:
    return f"{descriptor.llvm_func_name}.entry"


def entry_module(context: Any, descriptor: Any) -> ir.Module:
    """A kernel's entry point: the same for all kernels, it takes the words of the arguments."""
    module = context.create_module("entry")
    kinds, result_kind = descriptor.argtypes, descriptor.restype
    signature = context.call_conv.get_function_type(result_kind, kinds)
    callee = ir.Function(module, signature, descriptor.llvm_func_name)
    entry = ir.Function(module, _ENTRY, entry_name(descriptor))
    builder, positions = ir.IRBuilder(entry.append_basic_block()), iter(range(2**16))

    def read() -> ir.Value:
        return builder.load(builder.gep(entry.args[0], [_WORD(next(positions))]))

    arguments = [decode(context, builder, kind, read) for kind in kinds]
    status, result = context.call_conv.call_function(
        builder, callee, result_kind, kinds, arguments, attrs=("noinline",)
    )
    if isinstance(result_kind, types.Boolean | types.Integer):
        result = context.cast(builder, result, result_kind, types.int64)
    else:
        result = _WORD(0)
    builder.ret(builder.select(status.is_error, _WORD(_FAILED), result))
    return module


@intrinsic
def replay(_: Any, words: Any) -> Any:
    """Make the recorded calls again. False if one gave another result, which ends the replay."""

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        array = context.make_array(words)(context, builder, values[0])
        position = cgutils.alloca_once_value(builder, _WORD(0))
        builder.store(_WORD(0), position)
        test, call, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        at = builder.load(position)
        builder.cbranch(builder.icmp_signed("<", at, array.nitems), call, end)
        builder.position_at_end(call)
        *header, arguments = (
            builder.gep(array.data, [builder.add(at, _WORD(i))]) for i in range(4)
        )
        entry, expected, length = map(builder.load, header)
        result = builder.call(builder.inttoptr(entry, _ENTRY.as_pointer()), [arguments])
        builder.store(builder.add(at, builder.add(length, _WORD(3))), position)
        agreements = (builder.icmp_signed("==", expected, each) for each in (result, _WORD(_ANY)))
        builder.cbranch(builder.or_(*agreements), test, end)
        builder.position_at_end(end)
        is_whole = builder.phi(cgutils.bool_t)
        is_whole.add_incoming(cgutils.true_bit, test)
        is_whole.add_incoming(cgutils.false_bit, call)
        return is_whole

    return types.boolean(words), generate
