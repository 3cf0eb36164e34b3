"""The compile policy: the decorators of compiled functions, and their flags."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import numba
from numba._dispatcher import compute_fingerprint
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import overload

from fasthmm._simd import recording
from fasthmm._simd.cache import Cache
from fasthmm._simd.compiler import Compiler

# Callers own all memory, so kernels run without reference counts (`_nrt`). Of the fast-math
# flags only `contract` is safe: the others break -inf, NaN tests and rounding tricks.
_FLAGS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False, "no_cfunc_wrapper": True}
_INLINE_FLAGS = {
    **_FLAGS,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": Compiler,
}


class _Kernel(recording.Recorded, CPUDispatcher):
    def __init__(self, function: Callable[..., Any]) -> None:
        options = {"nopython": True, "nogil": True, **_FLAGS}
        super().__init__(function, {}, options, pipeline_class=Compiler)
        self._entries: dict[bytes, int] = {}
        if function.__module__.startswith("fasthmm.") and not function.__closure__:
            self._cache = Cache(function)  # The package's source says all about such a function.

    def compile(self, signature: Any) -> Any:
        # A compile makes a great many objects, for which Python would search its heap many times.
        with global_compiler_lock, contextlib.ExitStack() as stack:
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            return super().compile(signature)

    def entry(self, arguments: tuple[Any, ...]) -> int:
        key = compute_fingerprint(arguments)
        if key not in self._entries:
            compiled = self.overloads[tuple(map(numba.typeof, arguments))]
            name = recording.entry_name(compiled.fndesc)
            self._entries[key] = compiled.library.get_pointer_to_function(name)
        return self._entries[key]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, to be called from Python without the GIL."""
    return _Kernel(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into the kernels that call it."""
    return numba.njit(**_INLINE_FLAGS)(function)


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Like `inline`, with the body that `choose` picks from the types of the arguments."""
    overload(choose, jit_options=_INLINE_FLAGS, strict=False)(choose)
    return choose
