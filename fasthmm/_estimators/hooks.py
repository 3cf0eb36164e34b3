"""hmmlearn's subclass hooks: their defaults, and the detours that honour overrides."""

import copy
import logging
from collections.abc import Callable, Set
from operator import attrgetter
from typing import Any

import numpy as np

from fasthmm._data import checks, read_dataset
from fasthmm._engine import Statistics
from fasthmm._estimators.attributes import is_bag
from fasthmm._estimators.named_columns import by_name
from fasthmm._estimators.training import Training
from fasthmm._hmmlearn.emission import Opaque, Overridden
from fasthmm._hmmlearn.fit import STEP_HOOKS, HookedFit, starting_model
from fasthmm._hmmlearn.steps import Steps, with_settings
from fasthmm._hmmlearn.tables import log_densities
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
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
_hooks_of = attrgetter(*_HOOKS)
_log = logging.getLogger("fasthmm")


class Hooks(Training):
    """The hooks see one sequence at a time. A model that overrides none never calls them."""

    _hooked_steps: Steps | None = None  # Set while a fit with hooks runs.
    _width: int | None = None  # Of the data of the last fit with hooks.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for part in cls.__mro__:
            if part.__module__.startswith("fasthmm."):
                continue
            for name in sorted(_INTERNALS & vars(part).keys()):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, an internal of hmmlearn that fasthmm would "
                    f"never call. The hooks are {', '.join(sorted(_HOOKS))}"
                )

    def _overrides(self) -> Set[str]:
        kind, own = type(self), self.__dict__
        if _hooks_of(kind) == _DEFAULTS and own.keys().isdisjoint(_HOOKS):
            return _NONE
        return {
            name
            for name, hook, default in zip(_HOOKS, _hooks_of(kind), _DEFAULTS, strict=True)
            if hook is not default or name in own
        }

    def _densities(self) -> Callable[[Array], Array] | None:
        """What gives a sequence's log-densities, unless the family does."""
        overrides = self._overrides()
        if "_compute_log_likelihood" in overrides:
            return self._compute_log_likelihood
        if "_compute_likelihood" in overrides:
            return self._log_of_likelihood
        return self._compute_log_likelihood if self._is_opaque() else None

    def _log_of_likelihood(self, X: Array) -> Array:
        likelihood = checks.as_floats(self._compute_likelihood(X), "_compute_likelihood(X)")
        checks.require_non_negative(likelihood, "_compute_likelihood(X)")
        with np.errstate(divide="ignore"):
            return np.log(likelihood)

    def _is_opaque(self) -> bool:
        return type(self)._emission is Hooks._emission

    def _emission(self) -> Emission:
        return Opaque(self._width)

    def _model(self) -> Model:
        overrides = self._overrides()
        if not overrides and not self._is_opaque():
            return super()._model()
        self._check()
        model, densities = super()._model(), self._densities()
        draws = "_generate_sample_from_state" in overrides or self._is_opaque()
        if densities is None and not draws:
            return model
        draw = self._generate_sample_from_state if draws else None
        return model._replace(emission=Overridden(model.emission, model.n_states, densities, draw))

    def _prepare(self, X: Any, lengths: Any, covariates: Any, **known: Any) -> tuple[Any, Any]:
        opaque = self._is_opaque()
        if _FIT_HOOKS.isdisjoint(self._overrides()) and not opaque:
            return super()._prepare(X, lengths, covariates, **known)
        if is_bag(X):
            raise ValueError("a model that overrides hooks cannot be fitted to a Dask bag")
        if opaque and self.n_init not in (None, 1):
            raise ValueError(f"n_init is {self.n_init}, but a subclass's _init makes one start")
        # `_init` warns of presets. The twin shares the monitor, which must exist by then.
        twin = with_settings(self, _monitor=self.monitor_, _width=None)
        plain, observed = Training._prepare(twin, X, lengths, covariates, **known)
        return HookedFit(self, plain, observed), observed

    def n_parameters(self) -> int:
        """How many numbers a fit chooses: those in `params`, less the zeros that were preset."""
        if "_get_n_fit_scalars_per_param" in self._overrides():
            counts = self._get_n_fit_scalars_per_param()
            return int(sum(count for letter, count in counts.items() if letter in self.params))
        if self._is_opaque():
            raise NotImplementedError("to count parameters, override _get_n_fit_scalars_per_param")
        return super().n_parameters()

    # The hooks.

    def _init(self, X: Any, lengths: Any = None) -> None:
        """Set the parameters that are unset or that `init_params` names."""
        under_way = self._hooked_steps
        if isinstance(under_way, HookedFit) and X is under_way.rows:
            self._check_and_set_n_features(X)
            fit = copy.copy(under_way.plain)
            fit.template = under_way.prepare(self._template())
            self._store(starting_model(fit))
            return
        lengths = None if lengths is None else np.atleast_1d(lengths)
        fit, observed = Training._prepare(self, X, lengths, None)
        self._check_and_set_n_features(observed.data.values)
        fit.n_iter = 0
        if under_way is None:
            self._keep(fit, starting_model(fit), observed)
        else:  # A subclass has passed on other data than it was given.
            self._store(starting_model(fit))

    def _check_and_set_n_features(self, X: Array) -> None:
        if not self._is_opaque() and not hasattr(self, "_widest_parameter"):
            return
        width = np.shape(X)[1]
        if self._is_opaque() and getattr(self, "n_features", None) not in (None, width):
            raise ValueError(f"X has {width} columns, but n_features is {self.n_features}")
        self.n_features: Any = width

    def _needs_init(self, code: str, name: str) -> bool:
        """Whether `_init` is to set the attribute `name`, whose letter is `code`."""
        if code in self.init_params and hasattr(self, name) and self._n_free is None:
            _log.warning("%s is set, but will be overwritten: init_params names it", name)
        return code in self.init_params or not hasattr(self, name)

    def _check(self) -> None:
        """Refuse invalid parameters, and turn those that are lists into arrays."""
        is_settled = self._input_schema() is self._schema  # Otherwise the lists hold the names.
        for name, value in super()._model().values().items():
            if is_settled and isinstance(getattr(self, name + "_", None), list | tuple):
                setattr(self, name + "_", value)

    def _check_sum_1(self, name: str) -> None:
        checks.require_distributions(checks.as_floats(getattr(self, name), name), name)

    def _compute_log_likelihood(self, X: Any) -> Array:
        """log p(row | state) for one sequence, as `(T, K)`."""
        if not self._is_opaque():
            return self._family_densities(X)
        if "_compute_likelihood" not in self._overrides():
            raise NotImplementedError("override _compute_log_likelihood or _compute_likelihood")
        return self._log_of_likelihood(X)

    def _compute_likelihood(self, X: Any) -> Array:
        """p(row | state) for one sequence, as `(T, K)`."""
        if self._is_opaque() and "_compute_log_likelihood" not in self._overrides():
            raise NotImplementedError("override _compute_log_likelihood or _compute_likelihood")
        logs = self._compute_log_likelihood(X) if self._is_opaque() else self._family_densities(X)
        with np.errstate(under="ignore"):
            return np.exp(logs)

    def _family_densities(self, X: Any) -> Array:
        family = self._family()
        # The arrays that hooks pass on hold the codes of labels already.
        coded = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
        data = read_dataset(X, None) if coded else family.read(X, None, self._input_schema())
        family.check_data(data)
        return log_densities(family, data, self.n_components)

    def _family(self) -> Emission:
        family = self._emission()
        if any(value is None for value in family.values().values()):
            super()._model()  # Says what is missing.
        return by_name(family, self._schema)[0].checked(self.n_components)

    def _generate_sample_from_state(self, state: int, random_state: Any = None) -> Any:
        """One row that `state` emits. Without emissions of any kind, it is empty."""
        if self._is_opaque():
            return ()
        if checks.read_count(state, "state", 0) >= self.n_components:
            raise ValueError(f"state must be below {self.n_components}, but is {state}")
        rng = checks.read_random_state(random_state)
        return self._family().sample(np.array([state], np.int64), rng)[0]

    def _initialize_sufficient_statistics(self) -> Statistics:
        """Zeros for "nobs", "start", "trans" and the sums of a built-in family."""
        return (self._hooked_steps or Steps(self)).new_statistics()

    def _accumulate_sufficient_statistics(
        self,
        stats: Statistics,
        X: Array,
        lattice: Array,
        posteriors: Array,
        fwdlattice: Array,
        bwdlattice: Array,
    ) -> None:
        """Add one sequence. The lattices are in logs unless `implementation` is "scaling"."""
        steps = self._hooked_steps or Steps(self)
        steps.add_sequence(stats, X, posteriors, lattice, fwdlattice, bwdlattice)

    def _do_mstep(self, stats: Statistics) -> None:
        """Update the transitions and a built-in family's parameters, as far as `params` says."""
        (self._hooked_steps or Steps(self)).maximize(stats)

    def _get_n_fit_scalars_per_param(self) -> dict[str, int]:
        """The free scalars of the transitions and a built-in family, by letter."""
        model, counts = super()._model(), dict[str, int]()
        sizes = self._count_free(model, model.values().keys())
        for name, letter, *_ in model.parameters():
            counts[letter] = counts.get(letter, 0) + sizes.get(name, 0)
        return counts


_DEFAULTS = _hooks_of(Hooks)
