"""The disk cache of compiled kernels, keyed by all of the package's source.

Numba's own cache watches only a kernel's file, though code and constants from many others are
compiled into it. Its index has no lock, and it does not read from a folder that it cannot write to.
"""

import contextlib
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.misc.appdirs import AppDirs

from fasthmm._simd import compiler

_N_VERSIONS = 5  # That a folder keeps, since several installations may share it.


def _sources(folder: Any) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda each: each.name):
        if entry.name.endswith((".py", ".pyc")) and not entry.name.startswith("."):
            yield b"%b\0%b\0" % (os.fsencode(entry.name), entry.read_bytes())
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _folders() -> list[Path]:
    """Where this version's kernels may lie. None do if the program is frozen, without source."""
    if not (source := b"".join(_sources(resources.files("fasthmm")))):
        return []
    tools = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    usual = Path(__file__).parents[1] / "__pycache__", AppDirs("numba", False).user_cache_dir
    version = _digest(repr(tools).encode() + source)
    places = [numba.config.CACHE_DIR] if numba.config.CACHE_DIR else usual
    return [Path(place, "fasthmm-kernels", version) for place in places]


# Read at import, since after an upgrade the files no longer match the code of a running process.
_FOLDERS = _folders()


@cache
def writable_folder() -> Path | None:
    """The folder for new kernels. The versions that have gone longest without one make way."""
    for folder in _FOLDERS:
        try:
            os.makedirs(folder, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        with contextlib.suppress(OSError):  # Another process may be at it too.
            others = sorted(set(folder.parent.iterdir()) - {folder}, key=os.path.getmtime)
            for old in others[: 1 - _N_VERSIONS]:
                shutil.rmtree(old, ignore_errors=True)
        return folder
    return None


class Cache:
    """What a dispatcher needs of a cache. A file holds one signature, for one model of CPU."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def _name(self, signature: Any, context: Any) -> str:
        function, config = self.function, numba.config
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        options = config.BOUNDSCHECK, config.OPT, config.LOOP_VECTORIZE, config.SLP_VECTORIZE
        key = place, signature, context.codegen().magic_tuple(), options
        return f"{function.__name__}-{_digest(repr(key).encode())}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in _FOLDERS:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                content = (folder / self._name(signature, context)).read_bytes()
                return compiler.from_bytes(content, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals or not (folder := writable_folder()):
            return
        draft = folder / f"{uuid.uuid4().hex}.tmp"  # Other processes see only whole files.
        with contextlib.suppress(OSError):  # A full disk costs a recompile, not a result.
            try:
                draft.write_bytes(compiler.to_bytes(compiled))
                draft.replace(folder / self._name(signature, compiled.target_context))
            finally:
                draft.unlink(missing_ok=True)
