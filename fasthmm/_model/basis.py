"""Coordinates in which covariates have no unit: mean 0, variance 1 and no correlation.

Every regression takes its Newton steps in these, so no unit or offset of a covariate costs digits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data.dataset import row_slices
from fasthmm._typing import Array

_CONSTANT = 1e-14  # A range below this share of a covariate's size is taken for rounding,
_COLLINEAR = 1e-13  # and so is a direction with less than this share of a covariate's variance.
_DOUBTFUL = 1e-6  # Below this, the rounding of long sums of products shows in an eigenvalue.


class Basis(NamedTuple):
    """A direction in which covariates vary only by rounding is zero in both `(C, C)` matrices."""

    centre: Array
    whiten: Array  # z = (x - centre) @ whiten
    restore: Array  # x - centre = restore @ z
    radius: float  # The largest |z| of any row.

    @classmethod
    def of(cls, covariates: Array) -> Self:
        """From at least one row. It uses einsum, since BLAS's bits may depend on its threads."""
        n_rows, width = covariates.shape
        blocks = [covariates[rows].T for rows in row_slices(n_rows, width + 1)]

        def by_block(work: Callable[[Array], Any]) -> Array:
            return np.array([work(np.ascontiguousarray(block)) for block in blocks])

        def projected(block: Array, axes: Array) -> Array:
            return np.einsum("cz,ct->zt", axes, block - centre[:, None])

        def products(block: Array) -> Array:
            scaled = (block - centre[:, None]) * scales[:, None]
            return np.einsum("it,jt->ij", scaled, scaled)

        ends = by_block(lambda block: (block.min(axis=1), block.max(axis=1)))
        low, high = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
        middle, reach = low / 2 + high / 2, high / 2 - low / 2
        varies = reach > _CONSTANT / 2 * abs(middle)
        scales = 1 / np.where(varies, reach, np.inf)  # So that squares neither overflow nor vanish.
        centre = middle + by_block(lambda b: ((b - middle[:, None]) / n_rows).sum(axis=1)).sum(0)
        covariance = by_block(products).sum(axis=0) / n_rows
        sds = np.sqrt(np.where(varies, covariance.diagonal(), 1.0))
        variances, axes = np.linalg.eigh(covariance / sds / sds[:, None])
        whiten = axes * (scales / sds)[:, None]
        if (variances < _DOUBTFUL).any():
            variances = by_block(lambda b: np.square(projected(b, whiten)).sum(1)).sum(0) / n_rows
        roots = np.sqrt(np.where(variances > _COLLINEAR, variances, 0.0))
        whiten = np.ascontiguousarray(whiten / np.where(roots > 0, roots, np.inf))
        restore = np.ascontiguousarray(axes * roots * (sds * reach * varies)[:, None])
        longest = by_block(lambda b: np.square(projected(b, whiten)).sum(axis=0).max()).max()
        return cls(centre, whiten, restore, math.sqrt(longest))

    @property
    def varying(self) -> Array:
        """Which coordinates the covariates span."""
        return np.asarray(self.whiten.any(axis=0))

    def plain_gradient(self, gradient: Array) -> Array:
        """Turn a gradient by the coefficients of (1, z) into one by those of (1, x), in place."""
        slopes = np.einsum("ijz,cz->ijc", gradient[..., 1:], self.restore)
        gradient[..., 1:] = slopes + gradient[..., :1] * self.centre
        return gradient
