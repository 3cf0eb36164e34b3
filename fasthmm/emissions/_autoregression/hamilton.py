"""The sums of Hamilton's autoregression, in which lags are measured from their states' means.

Given a history of states it is an ordinary autoregression, whose intercept follows from the means.
`histories` has a row of states for each, with the oldest first. `slopes` is `(K, D, order · D)`.
"""

import numpy as np

from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions._normal.moments import Moments


def centres(histories: Array, means: Array, slopes: Array) -> Array:
    """For each history, the means of its lags and then its intercept."""
    points = np.empty((len(histories), slopes.shape[2] + means.shape[1]))
    _find_centres(histories, means, slopes, points)
    return points


def about_means(moments: Moments, histories: Array, means: Array, slopes: Array) -> Moments:
    """From the moments of (lags, residual) by history, those of the series less its means."""
    offsets = centres(histories, means, slopes)
    recordable.scale(offsets, -1.0)
    recordable.add(offsets, moments.mean)
    return Moments.of(moments.count, offsets, moments.scatter)


def normal_equations(errors: Moments, histories: Array, slopes: Array, whiteners: Array) -> Array:
    """[[H, g], [g, ·]], where g and -H are the gradient and Hessian of Q by the flat means.

    `errors` comes from `about_means`.
    """
    size = slopes.shape[0] * slopes.shape[1] + 1
    products = recordable.zeros((size, size))
    _add_products(errors.count, errors.mean, histories, slopes, whiteners, np.empty(size), products)
    return products


@kernel
def _find_centres(histories: Array, means: Array, slopes: Array, points: Array) -> None:
    _, size, n_lags = slopes.shape
    for n in range(len(histories)):
        k = histories[n, n_lags // size]
        for j in range(n_lags):
            points[n, j] = means[histories[n, j // size], j % size]
        for i in range(size):
            intercept = means[k, i]
            for j in range(n_lags):
                intercept -= slopes[k, i, j] * points[n, j]
            points[n, n_lags + i] = intercept


@kernel
def _add_products(
    count: Array,
    errors: Array,
    histories: Array,
    slopes: Array,
    whiteners: Array,
    row: Array,
    products: Array,
) -> None:
    """`row` holds a whitened intercept's derivatives by the means, and then its error."""
    _, size, n_lags = slopes.shape
    last = len(row) - 1
    for n in range(len(histories)):
        k = histories[n, n_lags // size]
        for i in range(size if count[n, 0] > 0 else 0):
            for a in range(len(row)):
                row[a] = 0.0
            for m in range(i + 1):
                factor = whiteners[k, i, m]
                row[k * size + m] += factor
                row[last] += factor * errors[n, n_lags + m]
                for j in range(n_lags):
                    row[histories[n, j // size] * size + j % size] -= factor * slopes[k, m, j]
            for a in range(len(row)):
                for b in range(len(row)):
                    products[a, b] += count[n, 0] * row[a] * row[b]
