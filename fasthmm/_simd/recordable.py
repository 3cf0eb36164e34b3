"""Plain array operations, in forms that a `Recording` repeats. Outside one they are NumPy's.

All arrays are float64 in C order.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fasthmm._simd.jit import kernel
from fasthmm._simd.recording import thread
from fasthmm._typing import Array

Result = TypeVar("Result")

_ZERO, _COPY, _ADD, _MULTIPLY, _SCALE, _COMPARE_ZEROS = range(6)


@kernel
def _elementwise(operation: int, source: Array, target: Array) -> bool:
    """One kernel for all of them, since each kernel takes its time to compile."""
    are_alike = True
    for i in range(len(target)):
        if operation == _ZERO:
            target[i] = 0.0
        elif operation == _COPY:
            target[i] = source[i]
        elif operation == _ADD:
            target[i] += source[i]
        elif operation == _MULTIPLY:
            target[i] *= source[i]
        elif operation == _SCALE:
            target[i] *= source[0]
        else:
            are_alike &= (source[i] == 0) == (target[i] == 0)
    return are_alike


@kernel
def _take(source: Array, places: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[places[i]]


def _apply(operation: int, source: Array, target: Array) -> None:
    fits = source.size == (1 if operation == _SCALE else target.size)
    if not (fits and source.flags.c_contiguous and target.flags.c_contiguous):
        raise ValueError(f"{source.shape} and {target.shape} must be of one size and in C order")
    _elementwise(operation, source.ravel(), target.ravel())


def is_recording() -> bool:
    return thread.recording is not None


def give_up() -> None:
    """Say that this computation cannot be replayed, as where a rare case takes NumPy."""
    if thread.recording is not None:
        thread.recording.is_whole, thread.recording = False, None


def ignoring_result(kernel: Callable[..., Any], *arguments: Any) -> None:
    """Call `kernel`, whose result may be any in a replay."""
    kernel(*arguments)
    if thread.recording is not None:
        thread.recording.ignore_last_result()


def once(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` unrecorded, for a result that would be the same in every replay."""
    recording, thread.recording = thread.recording, None
    try:
        return function(*arguments)
    finally:
        thread.recording = recording


def zeros(shape: int | tuple[int, ...]) -> Array:
    array = np.zeros(shape)
    if thread.recording is not None:
        _apply(_ZERO, array, array)
    return array


def copy(source: Array) -> Array:
    target = source.copy()
    if thread.recording is not None:
        _apply(_COPY, source, target)
    return target


def assign(target: Array, source: Array) -> None:
    """target[...] = source, without broadcasting."""
    if thread.recording is None:
        target[...] = source
    else:
        _apply(_COPY, source, target)


def add(target: Array, source: Array) -> None:
    """target += source, without broadcasting."""
    if thread.recording is None:
        target += source
    else:
        _apply(_ADD, source, target)


def multiply(target: Array, source: Array) -> None:
    """target *= source, without broadcasting."""
    if thread.recording is None:
        target *= source
    else:
        _apply(_MULTIPLY, source, target)


def scale(target: Any, factor: float) -> None:
    """target *= factor, for a factor that never changes. Other than an array, it must see to it."""
    if thread.recording is None or not isinstance(target, np.ndarray):
        target *= factor
    else:
        _apply(_SCALE, np.array([factor], np.float64), target)


def rearranged(source: Array, how: Callable[[Array], Array]) -> Array:
    """`how(source)` in C order, where `how` only picks, repeats or transposes entries."""
    if thread.recording is None:
        return np.asarray(how(source), order="C")
    places = np.array(how(np.arange(source.size).reshape(source.shape)), order="C")
    _take(source.reshape(-1), places.reshape(-1), (target := np.empty(places.shape)).reshape(-1))
    return target


def as_tuple(source: Array) -> tuple[float, ...]:
    """The entries of a flat array, which reach a replayed kernel as they are at that time."""
    return _following(tuple(source.tolist()), source)


def as_float(source: Array) -> float:
    """Like `as_tuple`, for an array of one entry."""
    return _following(source.item(), source)


def _following(value: Result, source: Array) -> Result:
    if (recording := thread.recording) is not None:
        recording.sources[id(value)] = source
        recording.kept.append(value)
    return value


def rely_on_zeros(source: Array) -> None:
    """Let Python look at which entries are zero: a replay stops if they are others."""
    if thread.recording is not None:
        _apply(_COMPARE_ZEROS, source, source.copy())
