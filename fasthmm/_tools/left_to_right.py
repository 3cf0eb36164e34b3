"""Models that pass through their states in order and never return."""

from typing import TypeVar

from fasthmm._data import checks
from fasthmm.base import BaseHMM

Estimator = TypeVar("Estimator", bound=BaseHMM)


def left_to_right(model: Estimator, *, max_jump: int = 1, must_end: bool = False) -> Estimator:
    """Make a model begin in state 0 and never return to a state that it has left.

    The structure holds for every later fit, for any `n_components`, and in clones. With more
    than 256 states, `transmat_` is sparse.

    Parameters
    ----------
    model : BaseHMM
        A maximum-likelihood estimator, which is changed in place.
    max_jump : int
        The most states that one transition may advance by.
    must_end : bool
        Whether each sequence ends in the last state, in fits, queries and samples. A sequence
        that is too short to get there then scores -inf.

    Returns
    -------
    BaseHMM
        `model` itself.

    Examples
    --------
    >>> import fasthmm
    >>> X = [5.1, 4.9, 5.2, 4.8, 0.1, -0.2, 0.0, 0.2]
    >>> fasthmm.left_to_right(fasthmm.GaussianHMM(2, random_state=0)).fit(X).transmat_.round(2)
    array([[0.75, 0.25],
           [0.  , 1.  ]])
    """
    # A Dirichlet posterior has no zeros, so the variational estimators cannot hold a structure.
    if not isinstance(model, BaseHMM) or model._is_variational:
        raise ValueError(
            f"model must be one of fasthmm's maximum-likelihood estimators, but is {model!r}"
        )
    if must_end not in (False, True):
        raise ValueError(f"must_end must be True or False, but is {must_end!r}")
    model._max_jump = checks.read_count(max_jump, "max_jump")
    if must_end or model._must_end:
        model._must_end = bool(must_end)
    return model
