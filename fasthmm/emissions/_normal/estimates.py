"""The M-step of normal distributions. A state without weight keeps what it had."""

import math
from typing import NamedTuple

import numpy as np

from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions._normal.floors import floor_at, floor_matrices, floor_near
from fasthmm.emissions._normal.moments import Moments


class Prior(NamedTuple):
    """Imagined data: `weight` rows at `means`, and `n_rows` whose scatter is `scatter`."""

    means: Array  # (K, D)
    weight: Array  # (K, D)
    scatter: Array  # (K, D), or in the compact shape of matrices.
    n_rows: Array  # (K, D), or broadcasts against matrices.


def best_means(moments: Moments, prior: Prior | None, old: Array) -> Array:
    means = recordable.copy(old)
    _move_means(moments.count, moments.mean, prior and prior[:2], means)
    return means


@kernel
def _move_means(count: Array, mean: Array, prior: tuple[Array, Array] | None, means: Array) -> None:
    for k in range(means.shape[0]):
        for d in range(means.shape[1]):
            if count[k, d] > 0:
                means[k, d] = mean[k, d]
            if prior is not None:
                centre, weight = prior[0][k, d], prior[1][k, d]
                if weight > 0:
                    means[k, d] += weight / (weight + count[k, d]) * (centre - means[k, d])


def best_variances(
    moments: Moments, prior: Prior | None, means: Array, floor: Array, old: Array
) -> Array:
    """`old` is `(K, D)`, or `(K,)` where the columns share a variance."""
    variances = recordable.copy(old)
    by_column = variances if old.ndim == 2 else variances[:, None]
    _move_variances(moments.count, moments.mean, moments.scatter, prior, means, floor, by_column)
    return variances


@kernel
def _move_variances(
    count: Array,
    mean: Array,
    scatter: Array,
    prior: Prior | None,
    means: Array,
    floor: Array,
    variances: Array,
) -> None:
    n_shared = means.shape[1] // variances.shape[1]
    for k in range(variances.shape[0]):
        for group in range(variances.shape[1]):
            squares, n_rows, seen, least = 0.0, 0.0, False, math.inf
            for d in range(group * n_shared, (group + 1) * n_shared):
                offset = mean[k, d] - means[k, d]
                squares += scatter[k, d, 0] + count[k, d] * offset * offset
                n_rows, seen = n_rows + count[k, d], seen or count[k, d] > 0
                least = min(least, floor_near(means[k, d], floor[d]))
                if prior is not None:
                    offset = prior.means[k, d] - means[k, d]
                    squares += prior.scatter[k, d] + prior.weight[k, d] * offset * offset
                    n_rows += prior.n_rows[k, d]
            variance = squares / n_rows if seen and n_rows > 0 else variances[k, group]
            variances[k, group] = max(variance, least)


def best_matrices(
    moments: Moments, prior: Prior | None, means: Array, floor: Array, old: Array
) -> Array:
    """`old` has a matrix for each state, or one for each run of states that share it."""
    recordable.give_up()
    scatter, count = moments.scatter_about(means), moments.count[:, :1, None]
    if prior is not None:
        offsets = np.sqrt(prior.weight) * (means - prior.means)
        scatter += offsets[:, :, None] * offsets[:, None, :]
    floor, n_matrices = floor_at(means, floor), old.size // scatter[0].size
    if n_matrices < len(means):
        scatter, count, floor = (
            each.reshape(n_matrices, -1, *each.shape[1:]) for each in (scatter, count, floor)
        )
        scatter, count, floor = scatter.sum(axis=1), count.sum(axis=1), floor.min(axis=1)
    seen = count > 0
    if prior is not None:
        scatter, count = scatter + prior.scatter, count + prior.n_rows
        seen = seen & (count > 0)
    covars = np.divide(scatter, count, out=old.reshape(scatter.shape).copy(), where=seen)
    return floor_matrices(covars, floor).reshape(old.shape)
