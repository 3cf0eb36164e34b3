"""The density that programs written for hmmlearn import from its `stats`."""

from numpy.typing import ArrayLike

from fasthmm._data import checks
from fasthmm._hmmlearn.tables import log_densities
from fasthmm._model.observations import read_data
from fasthmm._typing import Array
from fasthmm.emissions import Gaussian

__all__ = ["log_multivariate_normal_density"]


def log_multivariate_normal_density(
    X: ArrayLike, means: ArrayLike, covars: ArrayLike, covariance_type: str = "diag"
) -> Array:
    """Compute the log-density of each row under each of K normal distributions.

    Parameters
    ----------
    X : array-like of shape (T, D)
        The rows. NaN is a missing value, which is integrated out.
    means : array-like of shape (K, D)
        The mean of each distribution.
    covars : array-like
        Of shape (K,) if "spherical", (K, D) if "diag", (K, D, D) if "full" and (D, D) if "tied".
    covariance_type : {"diag", "spherical", "full", "tied"}
        The form of `covars`.

    Returns
    -------
    ndarray of shape (T, K)
        The log-densities.

    Examples
    --------
    >>> fasthmm.stats.log_multivariate_normal_density([[0.0]], [[0], [2]], [[1], [1]]).round(3)
    array([[-0.919, -2.919]])
    """
    centres = checks.as_floats(means, "means")
    if centres.ndim != 2 or not centres.size or covars is None:
        raise ValueError(f"means must have shape (K, D), with covars, but has {centres.shape}")
    family = Gaussian(centres, covars, covariance_type).checked(len(centres))
    return log_densities(family, read_data(family, X, None, None, None), len(centres))
