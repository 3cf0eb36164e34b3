"""Passes over a read-only table of any dtype and strides, without a copy of its size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm._engine.threads import run_tasks
from fasthmm._kernels import checks

_PIECE_BYTES = 3 << 20  # Up to this, a second thread would not pay.
_FEW_COLUMNS = 4


def _scan(kernel: Callable[[np.ndarray], Any], values: np.ndarray, n_jobs: int | None) -> list[Any]:
    """The kernel's results for flat runs that hold each value once."""
    if values.nbytes > _PIECE_BYTES and len(values) > 1:
        n_pieces = 2 * -(-values.nbytes // (2 * _PIECE_BYTES))
        step = -(-len(values) // n_pieces)
        pieces = [values[first : first + step] for first in range(0, len(values), step)]
        found = run_tasks(lambda index, _: _scan(kernel, pieces[index], 1), len(pieces), n_jobs)
        return [result for results in found for result in results]
    if values.flags.forc:
        return [kernel(values.ravel("K"))]
    if values.shape[1] <= _FEW_COLUMNS or values.strides[0] == values.itemsize:
        return [kernel(column) for column in values.T]
    copy = values.flatten()
    copy.setflags(write=False)  # Or the kernel would compile once more.
    return [kernel(copy)]


def find_range(values: np.ndarray, n_jobs: int | None) -> tuple[bool, float, float]:
    """Whether any value is not finite, and the smallest and largest of those that are not NaN."""
    kernel = checks.float_range if values.dtype.kind == "f" else checks.integer_range
    ranges = _scan(kernel, values, n_jobs)
    if len(ranges) == 1:
        return ranges[0]
    gaps, lows, highs = zip(*ranges, strict=True)
    return any(gaps), min(lows), max(highs)


def has_fractions(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and any(_scan(checks.has_fractions, values, 1))
