"""Cholesky factors of many small matrices, where a LAPACK call would cost more than the work."""

import math

import numpy as np

from fasthmm._data import checks
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import dot
from fasthmm._typing import Array

_ASYMMETRY = 1e-5  # Of a correlation.


@inline
def factor_columns(matrix: Array, order: Array, n_columns: int, lower: Array) -> bool:
    """The first columns of the Cholesky factor of `matrix[order][:, order]`, if there is one."""
    for i in range(len(matrix)):
        for j in range(min(i + 1, n_columns)):
            rest = matrix[order[i], order[j]] - dot(lower[i], 0, lower[j], 0, j)
            if i == j and not rest > 0:
                return False
            lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
    return True


@kernel
def _invert_factors(covars: Array, order: Array, lower: Array, whiteners: Array) -> int:
    size = len(lower)
    for k in range(len(covars)):
        for i in range(size):
            for j in range(i):
                scale = math.sqrt(covars[k, i, i]) * math.sqrt(covars[k, j, j])
                if not abs(covars[k, i, j] - covars[k, j, i]) <= _ASYMMETRY * scale:
                    return k
        if not factor_columns(covars[k], order, size, lower):
            return k
        for i in range(size):
            row = whiteners[k, i]
            row[i] = 1.0
            for m in range(i):
                earlier, factor = whiteners[k, m], lower[i, m]
                for j in range(m + 1):
                    row[j] -= factor * earlier[j]
            for j in range(i + 1):
                whiteners[k, i, j] /= lower[i, i]
    return -1


@kernel
def _factor(covars: Array, order: Array, lower: Array) -> bool:
    definite = True
    for k in range(len(covars)):
        definite &= factor_columns(covars[k], order, len(order), lower[k])
    return definite


def cholesky(covars: Array) -> Array:
    """Lower triangular L with L Lᵀ = Σ, in bits that do not depend on BLAS's threads."""
    lower, shape = np.zeros(covars.shape), (-1, *covars.shape[-2:])
    if not _factor(covars.reshape(shape), np.arange(shape[-1]), lower.reshape(shape)):
        raise ValueError("a covariance matrix is not positive definite")
    return lower


def try_whiten(covars: Array) -> tuple[Array, int]:
    """Lower triangular W with W Σ Wᵀ = I for `(n, D, D)` matrices, and the first to fail, or -1."""
    size, whiteners = covars.shape[-1], np.zeros(covars.shape)
    return whiteners, _invert_factors(covars, np.arange(size), np.empty((size, size)), whiteners)


def whiten(covars: Array, name: str = "covars_") -> Array:
    """`try_whiten` for any leading axes, which come out as one. It refuses what fails."""
    whiteners, bad = try_whiten(covars.reshape(-1, *covars.shape[-2:]))
    if bad >= 0:
        where = checks.place(name, bad, covars.shape[:-2])
        raise ValueError(f"{where} must be symmetric and positive definite")
    return whiteners
