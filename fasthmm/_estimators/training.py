"""`fit`, its monitor, and the criteria that count what it fitted."""

import copy
import logging
import math
import warnings
import zlib
from collections.abc import Set
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fasthmm._data import Schema, checks
from fasthmm._estimators.attributes import is_bag
from fasthmm._estimators.decoding import Decoding
from fasthmm._estimators.named_columns import by_name
from fasthmm._fit.fit import Fit
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.online import Running
from fasthmm._fit.unseen import find_unseen, reopened, structure, task_checksum
from fasthmm._model.model import Model

N_ITER, TOL = 1000, 1e-4
_MONITORED = ("tol", "n_iter", "verbose")
_log = logging.getLogger("fasthmm")


class Training(Decoding):
    n_iter: int
    tol: float
    verbose: bool
    implementation: str
    n_init: int | None = None

    _monitored: dict[str, Any]  # The estimator's settings when the monitor last followed them.
    _n_free: dict[str, int] | None = None  # Scalars of each parameter that the last fit could set.
    _checksums: dict[str, int | None] | None = None  # Of the parameters that the last fit left.
    _task: int | None = None  # The checksum of the last fit's data and priors.

    @property
    def monitor_(self) -> ConvergenceMonitor:
        """The record of the last fit. Its settings follow changes to the estimator's."""
        settings = {name: getattr(self, name) for name in _MONITORED}
        if "_monitor" not in self.__dict__:
            self.monitor_ = ConvergenceMonitor(**settings)
        for name, value in settings.items():
            if value != self._monitored[name]:
                setattr(self._monitor, name, value)
        self._monitored = settings
        return self._monitor

    @monitor_.setter
    def monitor_(self, monitor: ConvergenceMonitor) -> None:
        self._monitor = monitor
        self._monitored = {name: getattr(self, name) for name in _MONITORED}

    def _template(self) -> Model:
        """The checked model that a fit starts from, with None for what it is to initialise."""
        return self._template_and_schema()[0]

    def _template_and_schema(self) -> tuple[Model, Schema]:
        if self.implementation not in ("log", "scaling"):
            raise ValueError(f"implementation must be 'log' or 'scaling': {self.implementation!r}")
        model = self._starting_model()
        emission, schema = by_name(model.emission, self._schema)
        return model._replace(emission=emission).checked(), schema

    def _starting_model(self) -> Model:
        return self._blanked(self._unchecked_model())

    def _blanked(self, model: Model) -> Model:
        """`model` without the parameters that `init_params` names."""
        initialised = self._named(model, "init_params")
        if not initialised:
            return model
        for name, value in model.values().items():
            if name not in initialised or value is None:
                continue
            if self._n_free is None or self._is_edited(name, value):
                _log.warning("%s_ is set, but will be overwritten: init_params names it", name)
        return model.with_values(dict.fromkeys(initialised))

    def _is_edited(self, name: str, value: Any) -> bool:
        """Whether a parameter has been changed since the last fit left it."""
        return self._checksums is not None and self._checksums.get(name) != _checksum(value)

    def _note_checksums(self) -> None:
        values = self._unchecked_model().values()
        self._checksums = {name: _checksum(value) for name, value in values.items()}

    def _prepare(self, X: Any, lengths: Any, covariates: Any, **known: Any) -> tuple[Fit, Any]:
        """A fit that is ready to run, and the observations that it was adapted to."""
        (model, schema), monitor, reader = self._template_and_schema(), self.monitor_, self
        if schema is not self._schema:
            reader = copy.copy(self)
            reader._schema = schema
        source: Any
        if is_bag(X):
            from fasthmm import _distributed as distributed

            source, observed = distributed.read(reader, model, X, lengths, covariates, **known)
        else:
            source = observed = reader._observe(model, X, lengths, covariates, learn=True, **known)
        model = self._prepared(model, observed.data, observed.covariates)
        checks.read_number(self.tol, "tol")
        n_iter = min(checks.read_count(self.n_iter, "n_iter", 0), monitor.n_iter)
        n_init = None if self.n_init is None else checks.read_count(self.n_init, "n_init")
        free = self._named(model, "params")
        if known.get("sample_weight") is not None:
            source = source.without_weightless()
        if n_iter:
            model = self._reopened(model, free, observed, source.n_rows)
        return Fit(model, source, free, monitor, n_iter, n_init, self.random_state), observed

    def _reopened(self, model: Model, free: Set[str], observed: Any, n_rows: int) -> Model:
        """`model` without the last fit's zeros, unless this fit just carries that one on."""
        values = model.values()
        if self._running is None or not (unseen := self._unseen(values)):
            return model
        is_same_task = self._task == task_checksum(model, free, observed, n_rows)
        if is_same_task and not self._running.edited(values):
            return model
        return reopened(model, unseen, free, n_rows, observed.data.n_sequences)

    def fit(
        self,
        X: Any,
        lengths: Any = None,
        *,
        states: Any = None,
        sample_weight: Any = None,
        covariates: Any = None,
    ) -> Self:
        """Estimate the parameters in `params` by EM, after initialising those in `init_params`.

        `states` gives known states, with -1 for unknown, and `sample_weight` one weight for each
        sequence. An error leaves the model as it was; Ctrl-C leaves the best model so far.
        """
        with np.errstate(under="ignore"):
            fit, observed = self._prepare(
                X, lengths, covariates, states=states, sample_weight=sample_weight
            )
            monitor, before = fit.monitor, dict(vars(self))
            record = copy.copy(monitor.history), monitor.iter, monitor._solved
            try:
                monitor._reset()
                self._keep(fit, fit.run(), observed)
                if fit.n_iter and not (monitor._solved or monitor.converged):
                    # A warning filter may make an error of this too.
                    message = f"the fit had not converged after n_iter={fit.n_iter} iterations"
                    warnings.warn(message, ConvergenceWarning, stacklevel=2)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and fit.best is not None:
                    self._keep(fit, fit.best, observed)
                else:
                    self.__dict__ = before
                    monitor.history, monitor.iter, monitor._solved = record
                raise
        return self

    def _keep(self, fit: Fit, model: Model, observed: Any) -> None:
        """Make a fit's result the estimator's state."""
        # Zeros that were preset are structural. Those that the fit found are estimates.
        origin = shown = structure(fit.template, self._unseen(fit.template.values()))
        if unset := shown.unset():
            values = model.values()
            shown = model.with_values(
                shown.values() | {n: _with_no_zeros(values[n]) for n in unset}
            )
        self._n_free = shown.count_free(model.values().keys())
        n_free = sum(count for name, count in self._n_free.items() if name in fit.free)
        n_values = fit.source.n_rows * observed.data.n_columns
        if n_free > n_values:
            message = "%d free parameters from only %d data values give a degenerate solution"
            _log.warning(message, n_free, n_values)
        self._schema = observed.data.schema
        self._store(model)
        self._note_checksums()
        self._note_unseen(fit, model, origin, observed)

    def _note_unseen(self, fit: Fit, model: Model, origin: Model, observed: Any) -> None:
        n_rows, weights, data = fit.source.n_rows, observed.weights, observed.data
        if "transition_coefs" in model.values():  # Then the `transmat_` that is kept is another.
            model = model.with_values(model.transitions.attributes())
        unseen = find_unseen(model, origin, n_rows, data.n_sequences)
        weight = n_rows if weights is None else (weights * data.lengths).sum()
        self._running = Running.starting_at(model, origin, float(weight), unseen)
        is_needed = unseen and fit.n_iter
        self._task = task_checksum(model, fit.free, observed, n_rows) if is_needed else None

    def n_parameters(self) -> int:
        """How many numbers a fit chooses: those in `params`, less the zeros that were preset."""
        model = self._model()
        return sum(self._count_free(model, self._named(model, "params")).values())

    def _count_free(self, model: Model, free: Set[str]) -> dict[str, int]:
        """An edit, such as a new order of the states, does not undo what the last fit chose."""
        values, fitted = model.values(), self._n_free or {}
        counts = structure(model, self._unseen(values)).count_free(free)
        left = {} if self._running is None else self._running.values
        for name in counts.keys() & fitted.keys() & left.keys():
            if values[name].shape == left[name].shape:
                counts[name] = max(counts[name], fitted[name])
        return counts

    def aic(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> float:
        """Akaike's information criterion. Lower is better."""
        return 2 * self.n_parameters() - 2 * self.score(X, lengths, covariates=covariates)

    def bic(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> float:
        """The Bayesian information criterion, with the rows that were seen as its sample size."""
        observed = self._observe(self._model(), X, lengths, covariates)
        penalty = self.n_parameters() * math.log(max(observed.count_modelled_rows(), 1))
        return penalty - 2 * self.score(X, lengths, covariates=covariates)


def _checksum(value: Any) -> int | None:
    array = value.data if checks.is_sparse(value) else value
    return zlib.crc32(array.tobytes()) if isinstance(array, np.ndarray) else None


def _with_no_zeros(value: Any) -> Any:
    return value if checks.is_sparse(value) else value + 1
