"""Models that pass through their states in order and never return."""

from typing import Any, TypeVar

import numpy as np

from fasthmm._data import checks

Estimator = TypeVar("Estimator")

_SPARSE_FROM = 257  # States.
_STAYING = 0.9  # Near one, so that a fit's first steps gain little by racing to the last state.


def left_to_right(model: Estimator, *, max_jump: int = 1) -> Estimator:
    """Make `model` begin in state 0 and move on by at most `max_jump` states a step; return it.

    The structure holds for every later fit, for any `n_components`, and in clones. With more
    than 256 states, `transmat_` is sparse.
    """
    # A Dirichlet posterior has no zeros, so the variational estimators cannot hold a structure.
    if not hasattr(type(model), "_max_jump") or hasattr(model, "_believed_emission"):
        raise ValueError(
            f"model must be one of fasthmm's maximum-likelihood estimators, but is {model!r}"
        )
    vars(model)["_max_jump"] = checks.read_count(max_jump, "max_jump")
    return model


def band(n_states: int, max_jump: int) -> Any:
    """A matrix that mostly stays, and otherwise takes any of the allowed jumps."""
    from scipy.sparse import diags_array

    reach = np.minimum(np.arange(n_states)[::-1], max_jump)
    jumps = range(reach[0] + 1)
    checks.require_room(n_states * len(jumps), f"jumps of up to {max_jump:,}", "Lower max_jump.")
    diagonals = [(1 - _STAYING) / reach[:-jump] for jump in jumps[1:]]
    matrix = diags_array([np.where(reach, _STAYING, 1.0), *diagonals], offsets=jumps, format="csr")
    return matrix if n_states >= _SPARSE_FROM else matrix.toarray()


def require_band(transmat: Any, max_jump: int) -> None:
    sources, targets = transmat.nonzero()
    if (outside := (targets < sources) | (targets - sources > max_jump)).any():
        i, j = sources[outside.argmax()], targets[outside.argmax()]
        raise ValueError(
            f"a left-to-right model with max_jump={max_jump} cannot move from state {i} to {j}, "
            f"but transmat_[{i}, {j}] is {transmat[i, j]}"
        )
