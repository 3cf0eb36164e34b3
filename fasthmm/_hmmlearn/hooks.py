"""hmmlearn's subclass hooks: what they do by default, and the detours that honour overrides."""

import copy
import logging
from collections.abc import Callable, Set
from operator import attrgetter
from typing import Any

import numpy as np

from fasthmm._data import checks, read_dataset
from fasthmm._hmmlearn.emission import Overridden
from fasthmm._hmmlearn.fit import STEP_HOOKS, HookedFit, starting_model
from fasthmm._hmmlearn.steps import Steps, with_settings
from fasthmm._hmmlearn.tables import log_densities
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations, is_bag
from fasthmm._typing import Array

_FIT_HOOKS = STEP_HOOKS | {"_init", "_check", "_check_and_set_n_features"}
_HOOKS = _FIT_HOOKS | {"_generate_sample_from_state", "_get_n_fit_scalars_per_param"}
# Parts of hmmlearn's own recursions and loop, which have no counterpart to take an override.
_INTERNALS = frozenset(
    """_do_estep _estep_begin _fit_log _fit_scaling _score _score_log _score_scaling _decode_map
    _decode_viterbi _compute_lower_bound _compute_posteriors_log _compute_posteriors_scaling
    _compute_subnorm_likelihood _compute_subnorm_log_likelihood
    _accumulate_sufficient_statistics_log _accumulate_sufficient_statistics_scaling
    _compute_log_weighted_gaussian_densities""".split()  # noqa: SIM905
)
_NONE: Set[str] = frozenset()
_log = logging.getLogger("fasthmm")

hooks_of = attrgetter(*_HOOKS)


def refuse_internals(kind: type) -> None:
    for base in kind.__mro__:
        for name in sorted(_INTERNALS & vars(base).keys()):
            raise TypeError(
                f"{kind.__name__} overrides {name}, an internal of hmmlearn that fasthmm would "
                f"never call. The hooks are {', '.join(sorted(_HOOKS))}"
            )


def overrides(estimator: Any, defaults: tuple[Any, ...]) -> Set[str]:
    """The hooks that a subclass or the instance has changed from `defaults`."""
    hooks, own = hooks_of(type(estimator)), estimator.__dict__
    if hooks == defaults and own.keys().isdisjoint(_HOOKS):
        return _NONE
    return {
        name
        for name, hook, default in zip(_HOOKS, hooks, defaults, strict=True)
        if hook is not default or name in own
    }


class Hooks:
    """An estimator, as its hooks see it. They see one sequence at a time."""

    def __init__(self, estimator: Any) -> None:
        self.estimator, self.overrides = estimator, estimator._overrides()
        self.is_opaque = estimator._is_opaque()  # Whether the hooks stand in for a family.

    # Detours.

    def model(self) -> Model:
        """The checked model, with the densities and draws that the hooks give."""
        estimator = self.estimator
        estimator._check()
        model, densities = estimator._plain_model(), self.densities()
        draws = "_generate_sample_from_state" in self.overrides or self.is_opaque
        if densities is None and not draws:
            return model
        draw = estimator._generate_sample_from_state if draws else None
        return model._replace(emission=Overridden(model.emission, model.n_states, densities, draw))

    def densities(self) -> Callable[[Array], Array] | None:
        """What gives a sequence's log-densities, unless the family does."""
        if "_compute_log_likelihood" in self.overrides:
            return self.estimator._compute_log_likelihood
        if "_compute_likelihood" in self.overrides:
            return self._log_of_likelihood
        return self.estimator._compute_log_likelihood if self.is_opaque else None

    def _log_of_likelihood(self, X: Array) -> Array:
        likelihood = checks.as_floats(
            self.estimator._compute_likelihood(X), "_compute_likelihood(X)"
        )
        checks.require_non_negative(likelihood, "_compute_likelihood(X)")
        with np.errstate(divide="ignore"):
            return np.log(likelihood)

    def take_part_in_fits(self) -> bool:
        return self.is_opaque or not _FIT_HOOKS.isdisjoint(self.overrides)

    def prepare(self, X: Any, *arguments: Any) -> tuple[HookedFit, Observations]:
        estimator = self.estimator
        if is_bag(X):
            raise ValueError("a model that overrides hooks cannot be fitted to a Dask bag")
        if self.is_opaque and (n_init := estimator.n_init) not in (None, 1):
            raise ValueError(f"n_init is {n_init}, but a subclass's _init makes one start")
        # `_init` warns of presets. The twin shares the monitor, which must exist by then.
        record = estimator._last_fit._replace(width=None)
        twin = with_settings(estimator, _monitor=estimator.monitor_, _last_fit=record)
        plain, observed = twin._plain_fit(X, *arguments)
        return HookedFit(estimator, plain, observed), observed

    def refuse_online(self) -> None:
        if hooks := sorted(self.overrides & _FIT_HOOKS):
            raise ValueError(f"partial_fit would not call the overridden {', '.join(hooks)}")

    def n_parameters(self) -> int | None:
        """None if the count is left to the family."""
        if "_get_n_fit_scalars_per_param" in self.overrides:
            counts, letters = self.estimator._get_n_fit_scalars_per_param(), self.estimator.params
            return int(sum(count for letter, count in counts.items() if letter in letters))
        if self.is_opaque:
            raise NotImplementedError("to count parameters, override _get_n_fit_scalars_per_param")
        return None

    # What the hooks do by default.

    def steps(self) -> Steps:
        return self.estimator._hooked_steps or Steps(self.estimator)

    def init(self, X: Any, lengths: Any) -> None:
        estimator = self.estimator
        under_way = estimator._hooked_steps
        if isinstance(under_way, HookedFit) and X is under_way.rows:
            estimator._check_and_set_n_features(X)
            fit = copy.copy(under_way.plain)
            fit.template = under_way.prepare(estimator._template()[0])
            estimator._store(starting_model(fit))
            return
        lengths = None if lengths is None else np.atleast_1d(lengths)
        fit, observed = estimator._plain_fit(X, lengths)
        estimator._check_and_set_n_features(observed.data.values)
        fit.n_iter = 0
        if under_way is None:
            estimator._keep(fit, starting_model(fit), observed)
        else:  # A subclass has passed on other data than it was given.
            estimator._store(starting_model(fit))

    def set_n_features(self, X: Array) -> None:
        estimator = self.estimator
        if not self.is_opaque and not hasattr(estimator, "_widest_parameter"):
            return
        width = np.shape(X)[1]
        if self.is_opaque and getattr(estimator, "n_features", None) not in (None, width):
            raise ValueError(f"X has {width} columns, but n_features is {estimator.n_features}")
        estimator.n_features = width

    def needs_init(self, letter: str, name: str) -> bool:
        is_named, is_set = letter in self.estimator.init_params, hasattr(self.estimator, name)
        if is_named and is_set and self.estimator._last_fit.n_free is None:
            _log.warning("%s is set, but will be overwritten: init_params names it", name)
        return is_named or not is_set

    def check(self) -> None:
        estimator = self.estimator
        # Lists that hold the names of columns must stay.
        is_settled = estimator._input_schema() is estimator._last_fit.schema
        for name, value in estimator._plain_model().values().items():
            if is_settled and isinstance(getattr(estimator, name + "_", None), list | tuple):
                setattr(estimator, name + "_", value)

    def log_likelihood(self, X: Any) -> Array:
        if not self.is_opaque:
            return self._family_densities(X)
        if "_compute_likelihood" not in self.overrides:
            raise NotImplementedError("override _compute_log_likelihood or _compute_likelihood")
        return self._log_of_likelihood(X)

    def likelihood(self, X: Any) -> Array:
        if self.is_opaque and "_compute_log_likelihood" not in self.overrides:
            raise NotImplementedError("override _compute_log_likelihood or _compute_likelihood")
        logs = self.estimator._compute_log_likelihood if self.is_opaque else self._family_densities
        table = logs(X)
        with np.errstate(under="ignore"):
            return np.exp(table)

    def _family_densities(self, X: Any) -> Array:
        family = self._family()
        # The arrays that hooks pass on hold the codes of labels already.
        coded = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
        data = (
            read_dataset(X, None) if coded else family.read(X, None, self.estimator._input_schema())
        )
        family.check_data(data)
        return log_densities(family, data, self.estimator.n_components)

    def _family(self) -> Emission:
        estimator = self.estimator
        family = estimator._emission()
        if any(value is None for value in family.values().values()):
            estimator._plain_model()  # Says what is missing.
        return family.by_name(estimator._last_fit.schema)[0].checked(estimator.n_components)

    def draw(self, state: int, random_state: Any) -> Any:
        if self.is_opaque:
            return ()
        if checks.read_count(state, "state", 0) >= self.estimator.n_components:
            raise ValueError(f"state must be below {self.estimator.n_components}, but is {state}")
        rng = checks.read_random_state(random_state)
        return self._family().sample(np.array([state], np.int64), rng)[0]

    def count_by_letter(self) -> dict[str, int]:
        model, counts = self.estimator._plain_model(), dict[str, int]()
        sizes = self.estimator._last_fit.count_free(model, model.values().keys())
        for name, letter, *_ in model.parameters():
            counts[letter] = counts.get(letter, 0) + sizes.get(name, 0)
        return counts
