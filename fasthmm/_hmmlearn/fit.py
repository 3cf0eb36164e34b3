"""A fit in which the estimator's hooks change its attributes, undone if it fails."""

import copy
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._engine import Statistics
from fasthmm._fit.fit import Fit
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._hmmlearn.emission import Opaque, rows_for_hooks
from fasthmm._hmmlearn.steps import Steps
from fasthmm._model.chain import Start, Transitions
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.part import Parameter

STEP_HOOKS = frozenset(
    {
        "_compute_log_likelihood",
        "_compute_likelihood",
        "_initialize_sufficient_statistics",
        "_accumulate_sufficient_statistics",
        "_do_mstep",
    }
)
_EVENNESS = 5.0  # Of random starting rows: unlike enough to part twin states, and none near zero.
_DOUBT = 0.05  # In what the search finds without the hooks, whose zeros EM could never revive.


def starting_model(fit: Fit) -> Model:
    """The template with all that it lacks, found by the family's own search if it has one."""
    template = fit.template
    if isinstance(template.emission, Opaque):
        n_states, rng = template.n_states, checks.read_random_state(fit.random_state)
        matrix = None
        if template.transitions.lacks_matrix():
            matrix = rng.dirichlet(np.full(n_states, _EVENNESS), n_states)
        return template.with_chain(matrix)
    if not template.unset():
        return template
    silent = ConvergenceMonitor(fit.monitor.tol, fit.n_iter, verbose=False)
    free = fit.free & set(template.unset())
    model = replace(fit, free=free, monitor=silent).run()
    values = model.values()
    for name, _, domain, _ in model.parameters():
        if name in free and domain == "simplex":
            values[name] = values[name] + _DOUBT * (1 / values[name].shape[-1] - values[name])
    return model.with_values(values)


def _snapshot(estimator: Any) -> dict[str, Any]:
    """Its attributes, with copies of the parameters, which hooks often change in place."""
    attributes = vars(estimator)
    return attributes | copy.deepcopy({k: v for k, v in attributes.items() if k.endswith("_")})


@dataclass(eq=False)
class _Placeholder(Opaque):
    """All that the EM loop sees of the model. Its M-step is the estimator's."""

    fit: Any = None

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        self.fit.estimator._do_mstep(sums)
        self.fit.last_whole = _snapshot(self.fit.estimator)
        return self


class _Still(Start, Transitions):  # type: ignore[misc]
    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    def m_step(self, statistics: Any, free: Set[str]) -> Self:
        return self


class HookedFit(Steps):
    """Stands for `plain`, the fit that the estimator would make without hooks."""

    observed: Observations
    all_labelled = False  # Nothing says that a hook's M-step is in closed form.
    has_spare_state = False  # Nor that the search knows the hooks' model.

    def __init__(self, estimator: Any, plain: Fit, observed: Observations) -> None:
        super().__init__(estimator, observed)
        self.plain, self.template, self.source = plain, plain.template, observed
        self.monitor, self.n_iter, self.free = plain.monitor, plain.n_iter, plain.free
        self.n_rows = observed.n_rows
        self.rows = rows_for_hooks(plain.template.emission, observed.data)
        self.best: Model | None = None
        self.last_whole: dict[str, Any] | None = None  # The attributes after the last M-step.

    @property
    def has_converged(self) -> bool:
        return self.plain.has_converged

    def run(self) -> Model:
        attributes = vars(self.estimator)
        before = dict(attributes)
        try:
            attributes.update(_snapshot(self.estimator), _hooked_steps=self)
            return self._run()
        except BaseException as error:
            resumable = self.last_whole if isinstance(error, KeyboardInterrupt) else None
            attributes.clear()
            attributes.update(resumable or before)
            if resumable and self.best is None:
                self.best = self.current()
            raise
        finally:
            attributes.pop("_hooked_steps", None)

    def _run(self) -> Model:
        estimator, data = self.estimator, self.observed.data
        estimator._last_fit = estimator._last_fit._replace(schema=data.schema, width=data.n_columns)
        estimator._init(self.rows, data.lengths)
        estimator._check()
        self.template = start = self.current()
        if self.n_iter:
            start = estimator._last_fit.reopened(start, self.free, self.observed, self.n_rows)
        if start is not self.template:
            estimator._store(start)
        if STEP_HOOKS.isdisjoint(estimator._overrides()):
            fit = replace(self.plain, template=start)
            try:
                return fit.run()
            finally:
                self.last_whole, self.best = _snapshot(estimator), fit.best
        placeholders: Any = _Still(), _Still(), _Placeholder(fit=self)
        source: Any = self
        replace(self.plain, template=Model(start.n_states, *placeholders), source=source).run()
        return self.current()
