"""From hmmlearn's estimators and modules to fasthmm's."""

import copy
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from sklearn.base import BaseEstimator

from fasthmm import hmm, vhmm
from fasthmm._hmmlearn.state import PARAMETERS, adopt, parameters_in
from fasthmm.base import BaseHMM, ConvergenceMonitor

_MODULES = ("base", "hmm", "stats", "utils", "vhmm")
_RELEASE = "0.3.3"  # Of hmmlearn, whose interface those modules have.
_ORIGIN = "fasthmm"


def replace_hmmlearn() -> None:
    """Make later imports of `hmmlearn` give fasthmm, in this process.

    Packages that are built on hmmlearn then run on fasthmm, and hmmlearn's pickles load as
    fasthmm's estimators. Call it before anything imports hmmlearn. A second call does nothing.

    Raises
    ------
    RuntimeError
        If hmmlearn has been imported already. Nothing is replaced then.

    Examples
    --------
    >>> fasthmm.replace_hmmlearn()  # doctest: +SKIP
    >>> from hmmlearn import hmm
    >>> hmm.GaussianHMM is fasthmm.GaussianHMM  # doctest: +SKIP
    True
    """
    if (present := sys.modules.get("hmmlearn")) is not None:
        if getattr(getattr(present, "__spec__", None), "origin", None) == _ORIGIN:
            return
        raise RuntimeError(
            "hmmlearn has been imported already, and whatever imported it would go on using it, so "
            "nothing was replaced. Call fasthmm.replace_hmmlearn() before importing hmmlearn or a "
            "package that uses it. In a notebook, restart the kernel first"
        )
    modules = {name: import_module(f"fasthmm.{name}") for name in _MODULES}
    # With no folder to search, hmmlearn's private modules cannot be mixed in.
    package = module_from_spec(ModuleSpec("hmmlearn", None, origin=_ORIGIN, is_package=True))
    vars(package).update(modules, __version__=_RELEASE)
    sys.modules.update({f"hmmlearn.{name}": module for name, module in modules.items()})
    sys.modules["hmmlearn"] = package


def from_hmmlearn(model: BaseEstimator) -> BaseHMM:
    """Copy an hmmlearn estimator's settings and parameters into fasthmm's class of that name.

    hmmlearn's default `min_covar` and `covars_prior` become fasthmm's, which follow the data.

    Parameters
    ----------
    model : hmmlearn estimator
        One of hmmlearn's own classes, fitted or not. It does not change.

    Returns
    -------
    BaseHMM
        The fasthmm estimator.

    Examples
    --------
    >>> import fasthmm
    >>> from hmmlearn import hmm
    >>> type(fasthmm.from_hmmlearn(hmm.PoissonHMM(3)))
    <class 'fasthmm.hmm.PoissonHMM'>
    """
    kind = type(model)
    name = kind.__name__
    if name not in PARAMETERS or not kind.__module__.startswith("hmmlearn."):
        raise ValueError(
            f"model must be one of hmmlearn's {', '.join(PARAMETERS)}, but is a "
            f"{kind.__module__}.{name}. For a subclass, derive it from fasthmm's class instead"
        )
    held = vars(model)
    state = model.get_params(deep=False) | {each: held[each] for each in parameters_in(held, name)}
    if "n_features" in held:
        state["n_features"] = held["n_features"]
    monitor = ConvergenceMonitor(model.tol, model.n_iter, model.verbose)
    monitor.history.extend(map(float, model.monitor_.history))
    monitor.iter = model.monitor_.iter
    converted = object.__new__(getattr(vhmm if name in vhmm.__all__ else hmm, name))
    adopt(converted, copy.deepcopy(state) | {"monitor_": monitor})
    return converted
