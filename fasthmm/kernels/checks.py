"""Checks of parameters. They run on every call, where NumPy's overhead would show."""

from fasthmm.kernels.jit import Array, kernel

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
