"""Reusable scratch memory, since fresh pages cost more than the kernels that fill them."""

import math
from typing import Any, Self

import numpy as np

from fasthmm.kernels.jit import Array

_CACHE_LINE = 64
_KEPT_BYTES = 40 * 2**20  # A larger workspace is freed after use.
_idle: list["Workspace"] = []


class Workspace:
    """Hands out aligned arrays. After `rewind` it hands out the same memory again, in order."""

    __slots__ = ("_arrays", "_n_bytes", "_position", "_stores")

    def __init__(self) -> None:
        self._stores: list[Array] = []
        self._arrays: list[Array] = []
        self._position = self._n_bytes = 0

    @staticmethod
    def borrow() -> "Workspace":
        try:
            return _idle.pop()
        except IndexError:
            return Workspace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._position = 0
        if self._n_bytes <= _KEPT_BYTES:
            _idle.append(self)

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
            array = self._arrays[position] = store[:size].reshape(shape)
        return array


def aligned_empty(size: int) -> Array:
    raw = np.empty(size + _CACHE_LINE // 8)
    skip = -raw.ctypes.data % _CACHE_LINE // 8
    return raw[skip : skip + size]
