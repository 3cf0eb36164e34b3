"""The long-run share of time in each state."""

from typing import Any

import numpy as np

from fasthmm.kernels.jit import Array


def stationary_distribution(transmat: Any, startprob: Array | None = None) -> Array:
    """π with π A = π."""
    n_states = transmat.shape[0]
    system = np.vstack([transmat.T - np.eye(n_states), np.ones(n_states)])
    return np.linalg.lstsq(system, np.eye(n_states + 1)[-1])[0]
