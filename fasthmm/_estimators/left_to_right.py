"""Models that pass through their states in order and never return."""

from typing import TypeVar

from fasthmm._data import checks

Estimator = TypeVar("Estimator")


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
