"""Array helpers that subclasses written for hmmlearn use."""

import numpy as np
from numpy.typing import ArrayLike

from fasthmm._docstrings import shared_parameters
from fasthmm._typing import Array
from fasthmm.emissions._normal import covariance_types

__all__ = ["fill_covars", "log_normalize", "normalize"]


def normalize(a: Array, axis: int | None = None) -> None:
    """Scale an array in place so that it sums to 1. A slice of zeros stays zero.

    Parameters
    ----------
    a : ndarray of floats
        The weights, which are overwritten.
    axis : int, optional
        The axis along which to sum. By default the whole array is summed.

    Examples
    --------
    >>> counts = np.array([[1.0, 3.0], [0.0, 0.0]])
    >>> fasthmm.utils.normalize(counts, axis=1)
    >>> counts.tolist()
    [[0.25, 0.75], [0.0, 0.0]]
    """
    totals = a.sum(axis, keepdims=True)
    a /= np.where(totals == 0, 1, totals)


def log_normalize(a: Array, axis: int | None = None) -> None:
    """Shift an array of logarithms in place so that `exp(a)` sums to 1.

    A slice of -inf stays so, unless the axis has one entry, which is then certain.

    Parameters
    ----------
    a : ndarray of floats
        The logarithms of weights, which are overwritten.
    axis : int, optional
        The axis along which to sum. By default the whole array is summed.

    Examples
    --------
    >>> logs = np.log([1.0, 3.0])
    >>> fasthmm.utils.log_normalize(logs)
    >>> np.exp(logs).round(2).tolist()
    [0.25, 0.75]
    """
    if axis is not None and a.shape[axis] == 1:
        a[...] = 0
        return
    peaks = a.max(axis, keepdims=True)
    a -= np.where(peaks == -np.inf, 0, peaks)
    with np.errstate(under="ignore"):
        a -= np.log(np.maximum(np.exp(a).sum(axis, keepdims=True), 1))


@shared_parameters
def fill_covars(
    covars: ArrayLike, covariance_type: str = "full", n_components: int = 1, n_features: int = 1
) -> Array:
    """Expand covariances from the compact shape of their type to a matrix for each state.

    Parameters
    ----------
    covars : array-like
        Of shape (K,) if "spherical", (K, D) if "diag", (K, D, D) if "full" and (D, D) if "tied".
    covariance_type, n_components
    n_features : int
        The number of columns, D.

    Returns
    -------
    ndarray of shape (K, D, D)
        The covariance matrices.

    Examples
    --------
    >>> fasthmm.utils.fill_covars([[1.0, 2.0]], "diag", 1, 2).tolist()
    [[[1.0, 0.0], [0.0, 2.0]]]
    """
    kind = covariance_types.read_covariance_type(covariance_type)
    compact = np.asarray(covars, np.float64, order="C")
    if kind == "spherical" and compact.ndim == 2:  # Each variance, repeated for every column.
        compact = covariance_types.compacted(compact, kind, len(compact), "covars")
    return covariance_types.as_matrices(compact, kind, n_components, n_features)
