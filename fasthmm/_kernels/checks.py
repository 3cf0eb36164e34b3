"""Checks of parameters and data. They run on every call, where NumPy's overhead would show."""

import math

import numpy as np

from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, least, load_run, maximum, minimum, short_loop, splat, total
from fasthmm._typing import Array

SUM_TOLERANCE = 1e-5  # Lets probabilities through that were typed with five or six digits.


@kernel
def first_bad_distribution(values: Array, width: int) -> int:
    """The first run of `width` values that is not a probability distribution, or -1."""
    for row in range(len(values) // width):
        total, negative = 0.0, False
        for i in range(row * width, (row + 1) * width):
            total += values[i]
            negative |= values[i] < 0
        if negative or not abs(total - 1) <= SUM_TOLERANCE:
            return row
    return -1


@kernel
def first_outside(values: Array, low: float, high: float) -> int:
    """The first value that is not strictly between `low` and `high`, or -1."""
    for i in range(len(values)):
        if not low < values[i] < high:
            return i
    return -1


@kernel
def first_negative_or_from(values: Array, high: float) -> int:
    """The first value that is not in [0, `high`), or -1.

    A bound just below zero would not do: another library may make the CPU read it as zero.
    """
    for i in range(len(values)):
        if not 0 <= values[i] < high:
            return i
    return -1


@kernel
def integer_range(values: Array) -> tuple[bool, float, float]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return False, float(low), float(high)


@kernel
def float_range(values: Array) -> tuple[bool, float, float]:
    """Whether any value is NaN or infinite, and the least and greatest that are not NaN."""
    lows, highs = splat(math.inf), splat(-math.inf)
    zeros = more_zeros = splat(0.0)  # Sums of 0 · value, which take other ports than comparisons.
    whole = len(values) - len(values) % (2 * LANES)
    for i in range(0, whole, 2 * LANES):
        run, more = load_run(values, i), load_run(values, i + LANES)
        lows, highs = minimum(more, minimum(run, lows)), maximum(more, maximum(run, highs))
        zeros, more_zeros = run * 0.0 + zeros, more * 0.0 + more_zeros
    for i in range(whole, len(values)):
        short_loop()
        run = splat(float(values[i]))
        lows, highs, zeros = minimum(run, lows), maximum(run, highs), run * 0.0 + zeros
    return total(zeros + more_zeros) != 0, least(lows), -least(-highs)


@kernel
def has_fractions(values: Array) -> bool:
    found = False
    for i in range(len(values)):
        found |= np.floor(values[i]) < values[i]
    return found


@kernel
def sum_lengths(lengths: Array, n_rows: int, bounds: Array) -> int:
    """Fill `bounds`, up to `n_rows + 1`. Returns the first length that is invalid, or -1."""
    bounds[0] = 0
    for i in range(len(lengths)):
        if not (1 <= lengths[i] <= n_rows and int(lengths[i]) == lengths[i]):
            return i
        bounds[i + 1] = min(bounds[i] + int(lengths[i]), n_rows + 1)
    return -1
