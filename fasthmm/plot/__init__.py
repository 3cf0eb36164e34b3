"""Pictures of data, states and fits. Each function takes `ax=None` and returns an `Axes`."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("fasthmm.plot needs matplotlib: pip install matplotlib") from error

from fasthmm.plot._covariates import along_covariate
from fasthmm.plot._distributions import densities, dwell_times
from fasthmm.plot._fits import convergence, residuals, selection, transitions
from fasthmm.plot._series import probabilities, states

__all__ = [
    "along_covariate",
    "convergence",
    "densities",
    "dwell_times",
    "probabilities",
    "residuals",
    "selection",
    "states",
    "transitions",
]
