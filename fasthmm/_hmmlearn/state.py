"""The attributes of an hmmlearn estimator, from an object or a pickle, as fasthmm keeps them."""

import inspect
from typing import Any

import numpy as np

from fasthmm._fit.online import PRESET_ROWS, Running
from fasthmm._fit.record import LastFit
from fasthmm._fit.unseen import find_unseen

PARAMETERS = {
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


def is_hmmlearns(state: Any) -> bool:
    """hmmlearn's constructors store `monitor_`, which is a property in fasthmm."""
    return isinstance(state, dict) and "monitor_" in state


def parameters_in(state: dict[str, Any], name: str) -> list[str]:
    """Those attributes of the class `name` that hold parameters, priors and posteriors."""
    known = ("startprob_", "transmat_", *PARAMETERS.get(name, ()))
    return [each for each in state if each in known or each.endswith(("_prior_", "_posterior_"))]


def adopt(estimator: Any, state: dict[str, Any]) -> None:
    """Fill in an estimator whose constructor has not run. `state` must include `monitor_`."""
    base = next(kind for kind in type(estimator).__mro__ if kind.__module__.startswith("fasthmm."))
    name, is_built_in = base.__name__, base is type(estimator)
    arguments = inspect.signature(base).parameters
    state = {setting: argument.default for setting, argument in arguments.items()} | state
    if is_built_in:  # A subclass's own code may compute with these.
        state = _with_own_defaults(state, name)
    parameters = {each: state.pop(each) for each in parameters_in(state, name)}
    monitor = state.pop("monitor_")
    for attribute, value in state.items():
        if attribute == "n_features":
            estimator.n_features = value
        else:
            vars(estimator)[attribute] = value
    for attribute, value in parameters.items():
        if name in PARAMETERS:
            value = np.array(value, np.float64)
            value = value if value.ndim else float(value)
        setattr(estimator, attribute.lstrip("_"), value)
    estimator.monitor_ = monitor
    if name == "MultinomialHMM" and np.ndim(estimator.n_trials):
        # A fit leaves each training row's total there, which says nothing of other data.
        totals, estimator.n_trials = np.unique(estimator.n_trials), None
        estimator._last_fit = LastFit(n_trials=int(totals[0]) if len(totals) == 1 else None)
    if monitor.iter and name in PARAMETERS:
        _note_fit(estimator)


def _with_own_defaults(state: dict[str, Any], name: str) -> dict[str, Any]:
    state = {each: value for each, value in state.items() if not each.endswith("_subnorm_")}
    for setting, default in _ABSOLUTE.get(name, {}).items():
        if np.all(np.equal(state[setting], default)):
            state[setting] = None
    return state | _mixture_defaults(state) if name == "GMMHMM" else state


def _note_fit(estimator: Any) -> None:
    """Zeros in what hmmlearn both initialised and updated are estimates, and not structure."""
    model = estimator._unchecked_model()
    if model.unset():
        return
    fitted = estimator._named(model, "params") & estimator._named(model, "init_params")
    unseen = find_unseen(model, model.with_values(dict.fromkeys(fitted)), _MANY_ROWS, _MANY_ROWS)
    running = Running.starting_at(model, model, PRESET_ROWS * model.n_states, unseen)
    estimator._last_fit = estimator._last_fit._replace(running=running)


def _mixture_defaults(state: dict[str, Any]) -> dict[str, Any]:
    """Undo the numbers and shapes that hmmlearn writes over a mixture's priors when it is used."""
    size, n_mix = state.get("n_features", 0), state["n_mix"]
    neutral = {
        "full": (0, -size - 2),
        "tied": (0, -size - n_mix - 1),
        "diag": (-1.5, 0),
        "spherical": (-n_mix / 2 - 1, 0),
    }.get(state["covariance_type"], (None, None))
    defaults = dict(zip(("covars_prior", "covars_weight"), neutral, strict=True))
    settings = {}
    for name in ("weights_prior", "means_prior", "means_weight", *defaults):
        value = state[name]
        if value is not None and len(distinct := np.unique(value)) == 1:
            settings[name] = None if distinct[0] == defaults.get(name) else float(distinct[0])
    return settings
