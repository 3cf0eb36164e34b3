"""Numba's compiler, without the work that kernels do not need. Other users of Numba see none of it.

Numba optimises every function and makes machine code of it, even one that is only ever inlined.
It also wraps each kernel in general code for calls from Python, which is often longer than the
kernel. This file holds all that depends on the private classes of its compiler.
"""

import contextlib
import pickle
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, lowering, serialize
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NativeLowering

from fasthmm._simd import recording

_WRAPPERS = ("wrapper", "entry")
_SCALARS = (types.Boolean, types.Integer, types.Float, types.NoneType)


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        if module.name not in _WRAPPERS:  # The passes over the whole library are enough for them.
            super()._optimize_functions(module)


class _InlinedLibrary(codegen.JITCodeLibrary):
    """Code that is only linked into kernels, and so never reaches the execution engine.

    It is still optimised on its own, since the kernels' loops would come out differently otherwise.
    """

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def _consists_of(kind: Any, classes: tuple[type, ...]) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(_consists_of(each, classes) for each in kind)
    return isinstance(kind, classes)


def _unbox(api: Any, kind: Any, value: ir.Value) -> ir.Value:
    """The argument in a Python object, whose type the dispatcher has checked."""
    context, builder, word = api.context, api.builder, ir.IntType(64)
    if isinstance(kind, types.BaseTuple):
        items = [_unbox(api, each, api.tuple_getitem(value, i)) for i, each in enumerate(kind)]
        return context.make_tuple(builder, kind, items)
    if isinstance(kind, types.Float):
        return context.cast(builder, api.float_as_double(value), types.float64, kind)
    if isinstance(kind, types.Boolean):
        return cgutils.is_not_null(builder, api.object_istrue(value))
    if isinstance(kind, types.Integer) and kind.signed:
        return context.cast(builder, api.long_as_longlong(value), types.int64, kind)
    if isinstance(kind, types.Integer):
        signature = ir.FunctionType(word, [api.pyobj])
        read = cgutils.get_or_insert_function(
            builder.module, signature, "PyLong_AsUnsignedLongLongMask"
        )
        return context.cast(builder, builder.call(read, [value]), types.int64, kind)
    return recording.decode(context, builder, kind, lambda: builder.ptrtoint(value, word))


def _wrapper_module(context: Any, descriptor: Any) -> ir.Module:
    """The function that Python calls: it runs the kernel without the GIL."""
    module = context.create_module("wrapper")
    kinds, result_kind = descriptor.argtypes, descriptor.restype
    signature = context.call_conv.get_function_type(result_kind, kinds)
    callee = ir.Function(module, signature, descriptor.llvm_func_name)
    pointer = context.get_argument_type(types.pyobject)
    name = descriptor.llvm_cpython_wrapper_name
    wrapper = ir.Function(module, ir.FunctionType(pointer, [pointer] * 3), name)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    api, given = context.get_python_api(builder), wrapper.args[1]
    arguments = [_unbox(api, kind, api.tuple_getitem(given, i)) for i, kind in enumerate(kinds)]
    with builder.if_then(api.c_api_error(), likely=False):  # An int was too large.
        builder.ret(api.get_null_object())
    thread = api.save_thread()
    status, result = context.call_conv.call_function(
        builder, callee, result_kind, kinds, arguments, attrs=("noinline",)
    )
    api.restore_thread(thread)
    with builder.if_then(status.is_error, likely=False):
        # Without reference counts, a kernel can raise only exceptions that are constants.
        exception = api.unserialize(status.excinfoptr)
        with builder.if_then(cgutils.is_not_null(builder, exception)):
            api.raise_object(exception)
        builder.ret(api.get_null_object())
    builder.ret(api.from_native_value(result_kind, result))
    return module


class _Lower(lowering.Lower):
    def create_cpython_wrapper(self, release_gil: bool = False) -> None:
        if not _consists_of(types.Tuple(self.fndesc.argtypes), (*_SCALARS, types.Array)):
            raise TypeError(f"a kernel takes numbers and arrays, not {self.fndesc.argtypes}")
        if not _consists_of(self.fndesc.restype, _SCALARS):
            raise TypeError(f"a kernel returns numbers or None, not {self.fndesc.restype}")
        self.library.add_ir_module(_wrapper_module(self.context, self.fndesc))
        self.library.add_ir_module(recording.entry_module(self.context, self.fndesc))


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name, lowering_class = "fasthmm_lowering", _Lower

    def run_pass(self, state: Any) -> bool:
        kind = _InlinedLibrary if state.flags.no_cpython_wrapper else _KernelLibrary
        state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().run_pass(state)


@cache
def announce() -> None:
    """Explain the wait, once, if someone is watching a terminal or a notebook."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
        if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
            print(
                "fasthmm is compiling the code that this call needs for your CPU, which takes some "
                "seconds. It is cached for later runs.",
                file=sys.stderr,
                flush=True,
            )


class Compiler(compiler.CompilerBase):
    """Numba's own pipeline, which also gives each kernel the entry point that a replay calls."""

    def define_pipelines(self) -> list[Any]:
        announce()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_Lowering if step is NativeLowering else step, text) for step, text in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]


def to_bytes(compiled: Any) -> bytes:
    return serialize.dumps(compiled._reduce())


def from_bytes(content: bytes, context: Any) -> Any:
    return compiler.CompileResult._rebuild(context, *pickle.loads(content))
