"""From hmmlearn's estimators to fasthmm's."""

import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fasthmm import hmm, vhmm
from fasthmm._fit.online import PRESET_ROWS, Running
from fasthmm._fit.record import LastFit
from fasthmm._fit.unseen import find_unseen
from fasthmm.base import BaseHMM

_CLASSES = {
    "CategoricalHMM": ("emissionprob_",),
    "GaussianHMM": ("means_", "_covars_"),
    "GMMHMM": ("weights_", "means_", "covars_"),
    "MultinomialHMM": ("emissionprob_",),
    "PoissonHMM": ("lambdas_",),
    "VariationalCategoricalHMM": ("emissionprob_",),
    "VariationalGaussianHMM": ("_covars_",),
}
# hmmlearn's defaults that depend on the data's units.
_ABSOLUTE = {
    "GaussianHMM": {"min_covar": 1e-3, "covars_prior": 1e-2},
    "GMMHMM": {"min_covar": 1e-3},
}
_MANY_ROWS = 1e8  # More than hmmlearn will have fitted, of which it keeps no count.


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
    if name not in _CLASSES or not kind.__module__.startswith("hmmlearn."):
        raise ValueError(
            f"model must be one of hmmlearn's {', '.join(_CLASSES)}, but is a "
            f"{kind.__module__}.{name}. For a subclass, derive it from fasthmm's class instead"
        )
    settings = copy.deepcopy(model.get_params(deep=False))
    for setting, default in _ABSOLUTE.get(name, {}).items():
        if np.all(np.equal(settings[setting], default)):
            settings[setting] = None
    if name == "GMMHMM":
        settings |= _mixture_defaults(model)
    converted = getattr(vhmm if name in vhmm.__all__ else hmm, name)(**settings)
    if name == "MultinomialHMM" and np.ndim(converted.n_trials):
        # A fit leaves each training row's total there, which says nothing of other data.
        totals, converted.n_trials = np.unique(converted.n_trials), None
        converted._last_fit = LastFit(n_trials=int(totals[0]) if len(totals) == 1 else None)
    beliefs = [each for each in vars(model) if each.endswith(("_prior_", "_posterior_"))]
    for attribute in ("startprob_", "transmat_", *_CLASSES[name], *beliefs):
        if hasattr(model, attribute):
            value = np.array(getattr(model, attribute), np.float64)
            setattr(converted, attribute.lstrip("_"), value if value.ndim else float(value))
    converted.monitor_.history.extend(map(float, model.monitor_.history))
    converted.monitor_.iter = model.monitor_.iter
    if model.monitor_.iter:
        _note_fit(converted)
    return converted


def _note_fit(estimator: BaseHMM) -> None:
    """Zeros in what hmmlearn both initialised and updated are estimates, and not structure."""
    model = estimator._unchecked_model()
    if model.unset():
        return
    fitted = estimator._named(model, "params") & estimator._named(model, "init_params")
    unseen = find_unseen(model, model.with_values(dict.fromkeys(fitted)), _MANY_ROWS, _MANY_ROWS)
    running = Running.starting_at(model, model, PRESET_ROWS * model.n_states, unseen)
    estimator._last_fit = estimator._last_fit._replace(running=running)


def _mixture_defaults(model: Any) -> dict[str, Any]:
    """Undo the numbers and shapes that hmmlearn writes over a mixture's priors when it is used."""
    size, n_mix = getattr(model, "n_features", 0), model.n_mix
    neutral = {
        "full": (0, -size - 2),
        "tied": (0, -size - n_mix - 1),
        "diag": (-1.5, 0),
        "spherical": (-n_mix / 2 - 1, 0),
    }.get(model.covariance_type, (None, None))
    defaults = dict(zip(("covars_prior", "covars_weight"), neutral, strict=True))
    settings = {}
    for name in ("weights_prior", "means_prior", "means_weight", *defaults):
        value = getattr(model, name)
        if value is not None and len(distinct := np.unique(value)) == 1:
            settings[name] = None if distinct[0] == defaults.get(name) else float(distinct[0])
    return settings
