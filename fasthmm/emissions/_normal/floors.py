"""The least variance that a fit may reach. By default it follows the data's own resolution."""

import math
import sys
from typing import Any

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import load, store
from fasthmm._typing import Array
from fasthmm.emissions._normal.matrices import cholesky, diagonalise

SAMPLE_ROWS = 512
_SEARCHED = 256  # Times as many rows are searched where the sample shows few distinct values.
_TASK_COLUMNS = 32
LARGEST_VALUE = 1e150  # Past this, sums of squares overflow.
_SHARE_OF_SPACING = 0.01
_RUN = 8  # Neighbouring values over which the spacing is averaged, so that one near tie is no sign.
_ROUNDING = 4 * sys.float_info.epsilon
_ROUNDING_OF_SUMS = 100.0  # The variance of a prediction's rounding, in that of one value's.
_LEAST_UNEXPLAINED = 1e-8  # Of a column's variance, given the other columns.


@kernel
def _finest_spacings(columns: Array, spacings: Array) -> int:
    """The mean gap in the densest run of distinct values of each sorted column, or 0.

    Returns the fewest distinct values of any column.
    """
    fewest = columns.shape[1]
    for d in range(len(columns)):
        values, n_distinct = columns[d], 1
        for i in range(1, len(values)):
            if values[i] > values[n_distinct - 1]:
                values[n_distinct] = values[i]
                n_distinct += 1
        # Among few values, a long run would reach from one cluster into the next.
        run, span = min(_RUN, n_distinct // 16 + 1, n_distinct - 1), math.inf
        for i in range(run, n_distinct):
            span = min(span, values[i] - values[i - run])
        spacings[d], fewest = span / run if run else 0.0, min(fewest, n_distinct)
    return fewest


def mean_and_variance(values: Array) -> tuple[Array, Array]:
    """Of what is seen in each column. Both are 0 for a column that is missing throughout."""
    columns = values.T.astype(np.float64, order="C")  # NumPy sums along rows many times faster.
    counts = np.maximum(np.count_nonzero(columns == columns, axis=1), 1)
    means = np.nansum(columns, axis=1) / counts
    return means, np.nansum((columns - means[:, None]) ** 2, axis=1) / counts


def sample_stride(n_rows: int) -> int:
    return -(-n_rows // SAMPLE_ROWS)


def _sorted_sample(values: Array) -> Array:
    sample = values[:: sample_stride(len(values))].astype(np.float64, order="F")
    sample.sort(axis=0)
    return sample


def varied_sample(values: Array) -> Array:
    """At most `SAMPLE_ROWS` values of each column, sorted, with NaN for the rest.

    A column that is mostly missing or mostly one value is searched for the other values.
    """
    sample = _sorted_sample(values)
    if len(sample) < len(values):
        for d in np.flatnonzero((sample[1:] > sample[:-1]).sum(axis=0) < _RUN):
            column = values[:: sample_stride(len(values) // _SEARCHED + 1), d]
            found = np.union1d(sample[:, d], column[column == column])
            found = found[:: -(-len(found) // len(sample))]
            sample[:, d] = np.nan
            sample[: len(found), d] = found
    return sample


def resolution(values: Array, n_jobs: int | None = 1) -> Array:
    """For each column, a distance well below the spread of even its tightest cluster."""
    spacings = np.empty(values.shape[1])

    def measure(task: int, _: Poll) -> int:
        columns = slice(task * _TASK_COLUMNS, (task + 1) * _TASK_COLUMNS)
        return _finest_spacings(_sorted_sample(values[:, columns]).T, spacings[columns])

    if min(run_tasks(measure, -(-len(spacings) // _TASK_COLUMNS), n_jobs)) <= _RUN:
        _finest_spacings(varied_sample(values).T, spacings)
        for d in np.flatnonzero(spacings == 0):  # The sample shows one value at most.
            low, high = float(np.fmin.reduce(values[:, d])), float(np.fmax.reduce(values[:, d]))
            spacings[d] = high - low if high > low else 1e-4 * (abs(low) if abs(low) > 0 else 1)
    return np.maximum(_SHARE_OF_SPACING * spacings, 1 / LARGEST_VALUE)


def variance_floor(data: Dataset, min_covar: Any) -> Array:
    """One floor for each column: `min_covar` if the user gave one."""
    if min_covar is not None and not 0 <= checks.read_number(min_covar, "min_covar") < math.inf:
        raise ValueError(f"min_covar must be None, or finite and non-negative, but is {min_covar}")
    if min_covar:
        return np.full(data.n_columns, float(min_covar))
    return resolution(data.values, data.n_jobs) ** 2


def floor_at(means: Any, floor: Any) -> Any:
    """The floor, raised to the rounding of values near `means`."""
    return np.maximum(floor, (_ROUNDING * means) ** 2)


floor_near = inline(floor_at)


def residual_floor(floor: Array, values: Array, residuals: Array) -> Array:
    """`floor`, lowered to the resolution of the `residuals`, but above a prediction's rounding."""
    rounding = floor_at(np.fmax.reduce(abs(values), initial=0), 0.0)
    return np.maximum(np.minimum(floor, resolution(residuals) ** 2), _ROUNDING_OF_SUMS * rounding)


def shared_floors(means: Array, floor: Array, n_groups: int) -> Array:
    """The least of `floor_at` in each column, over equal runs of states: `(n_groups, D)`."""
    _find_shared_floors(means, floor, least := np.empty((n_groups, means.shape[1])))
    return least


@kernel
def _find_shared_floors(means: Array, floor: Array, least: Array) -> None:
    n_shared = len(means) // len(least)
    for k in range(len(means)):
        for d in range(means.shape[1]):
            own = floor_near(means[k, d], floor[d])
            if k % n_shared == 0 or own < least[k // n_shared, d]:
                least[k // n_shared, d] = own


def floor_matrices(covars: Array, floor: Array) -> Array:
    """The likeliest `(n, D, D)` matrices that exceed diag(`floor`) and factorise with room.

    `floor` is `(n, D)`. Only the lower triangles of `covars` count.
    """
    covars, size = recordable.copy(covars), covars.shape[1]
    is_clear, scratch = np.empty(len(covars), bool), np.empty((2, size, size))
    if not _find_clear(covars, floor, 1.0, np.arange(size), scratch, is_clear):
        _lift(covars, floor, is_clear, scratch, np.empty((4, size)), np.empty(size))
    return covars


def clear_of_floor(covars: Array, floor: Array, times: float = 2.0) -> Array:
    """Whether `(n, D, D)` matrices or `(n, D, 1)` variances exceed `times` their floor."""
    width, is_clear = covars.shape[2], np.empty(len(covars), bool)
    scratch = np.arange(width), np.empty((2, width, width))
    covars = recordable.copy(covars)
    recordable.ignoring_result(_find_clear, covars, floor, times, *scratch, is_clear)
    return is_clear


@inline
def _floor_within(variance: float, floor: float) -> float:
    return floor if floor > _LEAST_UNEXPLAINED * variance else _LEAST_UNEXPLAINED * variance


@kernel
def _find_clear(
    covars: Array, floor: Array, times: float, order: Array, scratch: Array, is_clear: Array
) -> bool:
    """Make `covars` symmetric, and say whether each, and all, exceed `times` their floor."""
    n_matrices, size, width = covars.shape
    excess, all_are_clear = scratch[0], True
    for k in range(n_matrices):
        is_clear[k] = True
        if width == 1:
            for d in range(size):
                is_clear[k] &= covars[k, d, 0] > times * floor[k, d]
        else:
            for i in range(size):
                for j in range(i + 1):
                    excess[i, j] = covars[k, j, i] = covars[k, i, j]
                excess[i, i] -= times * _floor_within(covars[k, i, i], floor[k, i])
            is_clear[k] = cholesky(excess, order, len(order), scratch[1])
        all_are_clear &= is_clear[k]
    return all_are_clear


@kernel
def _lift(
    covars: Array, floor: Array, is_clear: Array, scratch: Array, work: Array, units: Array
) -> None:
    """In units of the floor, raise each eigenvalue to at least 1."""
    size, scaled, axes = len(units), scratch[0], scratch[1]
    for k in range(len(covars)):
        if is_clear[k]:
            continue
        for i in range(size):
            units[i] = math.sqrt(_floor_within(covars[k, i, i], floor[k, i]))
            for j in range(i + 1):
                scaled[i, j] = scaled[j, i] = covars[k, i, j] / (units[i] * units[j])
        diagonalise(scaled, axes, work)
        for a in range(size):
            for i in range(size if work[0, a] < 1 else 0):
                axes[a, i] *= units[i]
                along = (1 - work[0, a]) * axes[a, i]
                for j in range(i + 1):
                    store(covars, load(covars, k, i, j) + along * load(axes, a, j), k, i, j)
        for i in range(size):
            for j in range(i):
                covars[k, j, i] = covars[k, i, j]


def count_floored(covars: Array, floor: Array) -> Array:
    """In how many directions each of `(n, D)` variances or `(n, D, D)` matrices is on its floor."""
    if covars.ndim == 2:
        return (covars <= 2 * floor).sum(axis=1)
    scale = np.sqrt(np.maximum(floor, _LEAST_UNEXPLAINED * covars.diagonal(0, 1, 2)))
    return (np.linalg.eigvalsh(covars / scale[:, :, None] / scale[:, None, :]) <= 2).sum(axis=1)
