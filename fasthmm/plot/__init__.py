"""Pictures of data, states and fits. Each function takes `ax=None` and returns the `Axes`."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("fasthmm.plot needs matplotlib: pip install matplotlib") from error

from fasthmm.plot._fits import convergence, residuals, selection, transitions
from fasthmm.plot._series import probabilities, states

__all__ = ["convergence", "probabilities", "residuals", "selection", "states", "transitions"]
