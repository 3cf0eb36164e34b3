"""Cholesky factors and eigenvectors of covariance matrices.

They are kernels, so that a recorded step can replay them and no bit depends on BLAS's threads.
"""

import math
import sys

import numpy as np

from fasthmm._data import checks
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import dot, load, store
from fasthmm._typing import Array

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_ASYMMETRY = 1e-5  # Of a correlation.
_EPSILON = sys.float_info.epsilon
_NEGLIGIBLE = 1e-30


def whiten(covars: Array, name: str = "covars_") -> Array:
    """Lower triangular W with W Σ Wᵀ = I, for matrices Σ whose leading axes come out as one."""
    return whiteners_and_peaks(covars, name)[0]


def whiteners_and_peaks(covars: Array, name: str = "covars_") -> tuple[Array, Array]:
    """`whiten`, and the log-density of each normal distribution at its mean."""
    size = covars.shape[-1]
    matrices = covars.reshape(-1, size, size)
    whiteners, peaks = np.zeros(matrices.shape), np.empty(len(matrices))
    bad = _invert_factors(matrices, np.arange(size), np.empty((size, size)), whiteners, peaks)
    if bad >= 0:
        where = checks.place(name, bad, covars.shape[:-2])
        raise ValueError(f"{where} must be symmetric and positive definite")
    return whiteners, peaks


def solve(whiteners: Array, right: Array) -> Array:
    """Σ⁻¹ `right`, for a vector or a matrix in each state."""
    return np.einsum("kji,kj...->ki...", whiteners, np.einsum("kij,kj...->ki...", whiteners, right))


def congruent(outer: Array, inner: Array) -> Array:
    """The symmetric part of `outer` @ `inner` @ `outer`ᵀ, in each state."""
    product = np.einsum("kim,kjm->kij", np.einsum("kij,kjm->kim", outer, inner), outer)
    return (product + product.swapaxes(1, 2)) / 2


@kernel
def cholesky(matrix: Array, order: Array, n_columns: int, lower: Array) -> bool:
    """The first columns of the Cholesky factor of `matrix[order][:, order]`, if there is one."""
    for j in range(n_columns):  # By columns, since a column's entries need not wait for each other.
        pivot = 0.0
        for i in range(j, len(order)):
            rest = matrix[order[i], order[j]] - dot(lower[i], 0, lower[j], 0, j)
            if i == j:
                if not rest > 0:
                    return False
                pivot = math.sqrt(rest)
            lower[i, j] = pivot if i == j else rest / pivot
    return True


@kernel
def _invert_factors(
    covars: Array, order: Array, lower: Array, whiteners: Array, peaks: Array
) -> int:
    """Returns the first matrix that is not symmetric and positive definite, or -1."""
    size = len(lower)
    for k in range(len(covars)):
        for i in range(size):
            for j in range(i):
                if covars[k, i, j] != covars[k, j, i]:
                    scale = math.sqrt(covars[k, i, i]) * math.sqrt(covars[k, j, j])
                    if not abs(covars[k, i, j] - covars[k, j, i]) <= _ASYMMETRY * scale:
                        return k
        if not cholesky(covars[k], order, len(order), lower):
            return k
        peaks[k] = -size * LOG_ROOT_TWO_PI
        for i in range(size):
            row = whiteners[k, i]
            for j in range(i + 1):
                row[j] = 1.0 if i == j else 0.0
            for m in range(i):
                earlier, factor = whiteners[k, m], lower[i, m]
                for j in range(m + 1):
                    row[j] -= factor * earlier[j]
            for j in range(i + 1):
                row[j] /= lower[i, i]
            peaks[k] -= math.log(lower[i, i])
    return -1


@kernel
def diagonalise(matrix: Array, axes: Array, work: Array) -> None:
    """The eigenvalues of a symmetric matrix in `work[0]`, and its eigenvectors as rows of `axes`.

    Householder reflections make `matrix` tridiagonal, in place, and QR steps with Wilkinson's shift
    do the rest. It must be in units in which 1e-30 is nothing. `work` is `(4, D)`.
    """
    size, values, beside, v, p = len(matrix), work[0], work[1], work[2], work[3]
    for i in range(size):
        for j in range(size):
            axes[i, j] = 1.0 if i == j else 0.0
    for j in range(size):
        values[j], beside[j], rest = matrix[j, j], 0.0, size - j - 1
        length = math.sqrt(dot(matrix[j], j + 1, matrix[j], j + 1, rest))
        if not length > _NEGLIGIBLE:
            continue
        beside[j] = -math.copysign(length, matrix[j, j + 1])
        scale = 1 / math.sqrt(length * (length + abs(matrix[j, j + 1])))
        for i in range(j + 1, size):  # The reflection is I - v vᵀ.
            v[i] = (matrix[j, i] - (beside[j] if i == j + 1 else 0.0)) * scale
        for i in range(j + 1, size):
            p[i] = dot(matrix[i], j + 1, v, j + 1, rest)
        half = dot(p, j + 1, v, j + 1, rest) / 2
        for i in range(j + 1, size):
            p[i] -= half * v[i]
        for i in range(j + 1, size):
            vi, pi = v[i], p[i]
            for m in range(j + 1, size):
                store(matrix, load(matrix, i, m) - (vi * load(p, m) + pi * load(v, m)), i, m)
        for m in range(size):
            p[m] = 0.0
        for i in range(j + 1, size):
            vi = v[i]
            for m in range(size):
                p[m] += vi * load(axes, i, m)
        for i in range(j + 1, size):
            vi = v[i]
            for m in range(size):
                store(axes, load(axes, i, m) - vi * p[m], i, m)

    last = size - 1
    while last > 0:
        first = last
        while first > 0 and abs(beside[first - 1]) > _NEGLIGIBLE + _EPSILON * (
            abs(values[first - 1]) + abs(values[first])
        ):
            first -= 1
        if first == last:
            last -= 1
            continue
        half, square = (values[last - 1] - values[last]) / 2, beside[last - 1] * beside[last - 1]
        shift = values[last] - square / (
            half + math.copysign(math.sqrt(half * half + square), half)
        )
        x, bulge = values[first] - shift, beside[first]
        for i in range(first, last):
            length = math.sqrt(x * x + bulge * bulge)
            c, s = (x / length, bulge / length) if length > 0 else (1.0, 0.0)
            if i > first:
                beside[i - 1] = length
            turn = s * (values[i + 1] - values[i]) + 2 * c * beside[i]
            values[i] += s * turn
            values[i + 1] -= s * turn
            x = beside[i] = c * turn - beside[i]
            if i + 1 < last:
                bulge = s * beside[i + 1]
                beside[i + 1] *= c
            upper, lower = axes[i], axes[i + 1]
            for m in range(size):
                upper[m], lower[m] = c * upper[m] + s * lower[m], c * lower[m] - s * upper[m]
