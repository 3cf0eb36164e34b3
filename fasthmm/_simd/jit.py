"""The compile policy: the decorators of compiled functions, their flags and the disk cache."""

import contextlib
import gc
import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba._dispatcher import compute_fingerprint
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import overload

from fasthmm._simd import recording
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


_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from fasthmm\.([\w.]+) import (\w*)", re.MULTILINE)
_LENDS_CODE = re.compile(rb"inline|@by_type|traced|llvmlite")


@cache
def _source_digest(path: Path) -> str:
    """Hash a file and all that gets compiled into it, since Numba watches only the file."""
    digest = hashlib.sha256(source := path.read_bytes())
    for module, first_name in _IMPORT.findall(source):
        stem = _PACKAGE.joinpath(*module.decode().split("."))
        imported = stem / f"{first_name.decode()}.py" if stem.is_dir() else stem.with_suffix(".py")
        if imported.exists() and _LENDS_CODE.search(imported.read_bytes()):
            digest.update(_source_digest(imported).encode())
    return digest.hexdigest()


class _CacheOfSingleEntries(caching.FunctionCache):
    """One file for each signature and CPU, because Numba's shared index has no lock."""

    def _select_file(self, signature: Any, codegen: Any) -> None:
        sources = _source_digest(Path(self._py_func.__code__.co_filename))
        key = repr((signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK, sources))
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = caching.IndexDataCacheFile(self._cache_path, name, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._select_file(signature, context.codegen())
        # Numba's own version first loads all its registries, which only a compile needs.
        with contextlib.suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._select_file(signature, compiled.codegen)
        with contextlib.suppress(OSError):  # A full disk costs a recompile, not a result.
            super().save_overload(signature, compiled)


class _Kernel(recording.Recorded, CPUDispatcher):
    def __init__(self, function: Callable[..., Any]) -> None:
        options = {"nopython": True, "nogil": True, **_FLAGS}
        super().__init__(function, {}, options, pipeline_class=Compiler)
        self._entries: dict[bytes, int] = {}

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
    dispatcher = _Kernel(function)
    with contextlib.suppress(RuntimeError):  # Raised where no cache directory is writable.
        dispatcher._cache = _CacheOfSingleEntries(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into the kernels that call it."""
    return numba.njit(**_INLINE_FLAGS)(function)


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Like `inline`, with the body that `choose` picks from the types of the arguments."""
    overload(choose, jit_options=_INLINE_FLAGS, strict=False)(choose)
    return choose
