"""Array helpers that subclasses written for hmmlearn use."""

from typing import Any

import numpy as np

from fasthmm._typing import Array
from fasthmm.emissions._normal import shapes

__all__ = ["fill_covars", "log_normalize", "normalize"]


def normalize(a: Array, axis: int | None = None) -> None:
    """Scale `a` in place to sum to 1 along `axis`, or as a whole. A slice of zeros stays zero."""
    totals = a.sum(axis, keepdims=True)
    a /= np.where(totals == 0, 1, totals)


def log_normalize(a: Array, axis: int | None = None) -> None:
    """Shift `a` in place so that `exp(a)` sums to 1 along `axis`, or as a whole.

    A slice of -inf stays so, unless the axis has one entry, which is then certain.
    """
    if axis is not None and a.shape[axis] == 1:
        a[...] = 0
        return
    peaks = a.max(axis, keepdims=True)
    a -= np.where(peaks == -np.inf, 0, peaks)
    with np.errstate(under="ignore"):
        a -= np.log(np.maximum(np.exp(a).sum(axis, keepdims=True), 1))


def fill_covars(
    covars: Any, covariance_type: str = "full", n_components: int = 1, n_features: int = 1
) -> Array:
    """Covariances in the compact shape of their type, as `(K, D, D)` matrices."""
    kind, compact = shapes.read_covariance_type(covariance_type), np.asarray(covars)
    if kind == "spherical" and compact.ndim == 2:  # Each variance, repeated for every column.
        compact = shapes.compacted(compact, kind, len(compact), "covars")
    return shapes.as_matrices(compact, kind, n_components, n_features)
