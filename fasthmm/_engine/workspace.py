"""Reusable scratch memory, since fresh pages cost more than the kernels that fill them."""

import math
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from fasthmm._typing import Array

Arrays = TypeVar("Arrays")

_CACHE_LINE = 64
_KEPT_BYTES = 40 * 2**20  # A larger workspace is freed after use.
_MOST_SETS = 64


class _Idle(threading.local):
    """Each thread keeps its own, which are then still in its core's cache."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []


_idle = _Idle()


class Workspace:
    """Hands out aligned arrays. After `rewind` it hands out the same memory again, in order."""

    __slots__ = ("_arrays", "_n_bytes", "_position", "_sets", "_stores")

    def __init__(self) -> None:
        self._stores: list[Array] = []
        self._arrays: list[Array] = []
        self._sets: dict[tuple[Any, ...], tuple[Any, int]] = {}
        self._position = self._n_bytes = 0

    @staticmethod
    def borrow() -> "Workspace":
        idle = _idle.workspaces
        return idle.pop() if idle else Workspace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._position = 0
        if self._n_bytes <= _KEPT_BYTES:
            _idle.workspaces.append(self)

    def rewind(self) -> None:
        self._position = 0

    def take(self, *shape: int) -> Array:
        """A float64 array with arbitrary contents."""
        position = self._position
        self._position = position + 1
        if position == len(self._arrays):
            self._stores.append(np.empty(0))
            self._arrays.append(np.empty(0))
        array = self._arrays[position]
        if array.shape != shape:
            size, store = math.prod(shape), self._stores[position]
            if len(store) < size:
                self._n_bytes += 8 * (size - len(store))
                store = self._stores[position] = aligned_empty(size)
                self._sets.clear()  # They might keep the old store alive.
            array = self._arrays[position] = store[:size].reshape(shape)
        return array

    def take_set(self, carve: Callable[..., Arrays], *sizes: Any) -> Arrays:
        """`carve(self.take, *sizes)`, which is not run again for the same sizes."""
        known = self._sets.get(key := (self._position, carve, sizes))
        if known is None:
            if len(self._sets) >= _MOST_SETS:
                self._sets.clear()
            known = self._sets[key] = carve(self.take, *sizes), self._position
        self._position = known[1]
        return known[0]


def aligned_empty(size: int) -> Array:
    raw = np.empty(size + _CACHE_LINE // 8)
    skip = -raw.ctypes.data % _CACHE_LINE // 8
    return raw[skip : skip + size]
