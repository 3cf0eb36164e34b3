"""Keep a forked child from inheriting a lock that one of the parent's other threads holds.

fasthmm's own locks last for one call, but it makes Numba compile and Python import.
"""

import _imp
import logging
import os
import sys
import time
import traceback
from contextlib import ExitStack
from functools import cached_property
from threading import RLock, get_ident
from types import FrameType
from typing import Any

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

postponed = RLock()  # A fork waits while another thread holds this.

_COMPILER: Any = global_compiler_lock._lock
# A fork takes logging's lock in any case, which it must not wait for while it holds up imports.
_OTHERS: tuple[Any, ...] = (postponed, ffi.lib._lock._lock, vars(logging)["_lock"])
_PATIENCE = 30  # Seconds, in case an import is itself waiting for the thread that forks.
_held: list[ExitStack] = []


def _is_importing_for_us(frame: FrameType) -> bool:
    codes = [(each.f_code, each.f_globals) for each, _ in traceback.walk_stack(frame)]
    return any(code.co_filename.startswith("<frozen importlib") for code, _ in codes) and any(
        str(names.get("__name__")).partition(".")[0] == "fasthmm" for _, names in codes
    )


def _try_to_hold(stack: ExitStack) -> bool:
    """Take all locks. Whoever holds one may need another, so only the first two are awaited."""
    stack.enter_context(_COMPILER)
    _imp.acquire_lock()  # No import begins without it.
    stack.callback(_imp.release_lock)
    for lock in _OTHERS:
        if not lock.acquire(blocking=False):
            return False
        stack.callback(lock.release)
    return True


def _before() -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        with ExitStack() as stack:
            if _try_to_hold(stack):
                frames = (at for who, at in sys._current_frames().items() if who != get_ident())
                if time.monotonic() > deadline or not any(map(_is_importing_for_us, frames)):
                    _held.append(stack.pop_all())
                    return
        time.sleep(0.002)


def _in_parent() -> None:
    _held.pop().close()


def _in_child() -> None:
    _held.clear()
    _imp.release_lock()
    for lock in (_COMPILER, *_OTHERS):
        lock._at_fork_reinit()
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 computes a `cached_property` under a lock that all instances share."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("fasthmm.")]
    classes = {kind for each in modules for kind in vars(each).values() if isinstance(kind, type)}
    for kind in classes:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
