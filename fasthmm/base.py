"""The base of all estimators, and of users' own emission models."""

import string
from typing import Any

from fasthmm._estimators.decoding import DECODER_ALGORITHMS
from fasthmm._estimators.hooks import Hooks
from fasthmm._estimators.keeping import Keeping
from fasthmm._estimators.online import Online
from fasthmm._estimators.queries import Queries
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._fit.monitor import ConvergenceMonitor

__all__ = ["DECODER_ALGORITHMS", "BaseHMM", "ConvergenceMonitor"]


def __getattr__(name: str) -> Any:
    if name != "VariationalBaseHMM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fasthmm._estimators.variational import VariationalBaseHMM  # It imports this module.

    return VariationalBaseHMM


class BaseHMM(Hooks, Queries, Keeping, Online):
    """A hidden Markov model with `n_components` states. Subclasses supply the emissions.

    Parameters
    ----------
    startprob_prior, transmat_prior
        Dirichlet priors; 1 is flat.
    algorithm
        How `predict` and `decode` find a path: "viterbi" or "map".
    random_state
        None, a seed, a `RandomState` or a `Generator`.
    n_iter, tol
        EM stops after `n_iter` steps, or when the log-likelihood changes by less than `tol`.
    params, init_params
        Letters for the parameters that `fit` updates and initialises: "s" for `startprob_`,
        "t" for `transmat_`, and those of the emissions. What is unset is always initialised.
    implementation
        "log" or "scaling". It changes nothing: every result is exact.
    n_init
        How many starts the search tries. None chooses; 1 is a single start.
    stationary
        Tie `startprob_` to the stationary distribution of `transmat_`.
    n_jobs
        Threads; None is all usable cores. It never changes a result.
    """

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = string.ascii_letters,
        init_params: str = string.ascii_letters,
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())
