"""What an estimator remembers of its last fit, beside the parameters."""

import logging
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from fasthmm._data import Schema, checks
from fasthmm._fit.fit import Fit
from fasthmm._fit.online import Running
from fasthmm._fit.unseen import Masks, find_unseen, reopened, structure, task_checksum
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_log = logging.getLogger("fasthmm")


class LastFit(NamedTuple):
    """The defaults describe an estimator that has never been fitted."""

    schema: Schema = Schema(None, {})  # The columns and symbols of the data.
    n_free: dict[str, int] | None = None  # How many scalars of each parameter it could choose.
    running: Running | None = None  # Its result, by which edits are noticed, and online EM's sums.
    task: int | None = None  # A checksum of its data and priors, if it left unseen events.
    tied_start: Array | None = None  # The `startprob_` of a stationary model.
    width: int | None = None  # Of the data, if hooks stood in for a family.
    n_trials: int | None = None  # The total that all rows of multinomial data had.
    n_rows: int | None = None  # Of its data.
    n_modelled: int | None = None  # The n of BIC, if the monitor saw what `score` would give.

    def edited(self, values: Mapping[str, Any]) -> list[str]:
        """The names of those parameters that are no longer as the fit left them."""
        return [] if self.running is None else self.running.edited(values)

    def users_own(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the parameters that are set, and not by a fit."""
        given = {name: value for name, value in values.items() if value is not None}
        return list(given) if self.n_free is None else self.edited(given)

    def unseen(self, values: Mapping[str, Any]) -> Masks:
        """The entries of checked parameters that are near zero since the fit saw no such event."""
        return {} if self.running is None else self.running.unseen_in(values)

    def count_free(self, model: Model, free: Set[str]) -> dict[str, int]:
        """An edit, such as a new order of the states, does not undo what the fit chose."""
        values, fitted = model.values(), self.n_free or {}
        counts = structure(model, self.unseen(values)).count_free(free)
        left = {} if self.running is None else self.running.values
        constrained = () if model.constraints is None else model.constraints.fixed_entries()
        for name in counts.keys() & fitted.keys() & left.keys():
            if values[name].shape == left[name].shape and name not in constrained:
                counts[name] = max(counts[name], fitted[name])
        return counts

    def reopened(self, model: Model, free: Set[str], observed: Observations, n_rows: int) -> Model:
        """`model` without the fit's zeros, unless a fit to `observed` just carries that one on."""
        if self.running is None or not (unseen := self.unseen(values := model.values())):
            return model
        if self.task == task_checksum(model, free, observed, n_rows) and not self.edited(values):
            return model
        return reopened(model, unseen, free, n_rows, observed.data.n_sequences)

    def followed_by(self, fit: Fit, model: Model, observed: Observations) -> "LastFit":
        """The record of the next fit, which has led to `model`."""
        n_rows, weights, data = fit.source.n_rows, observed.weights, observed.data
        # Zeros that were preset are structural. Those that a fit found are estimates.
        origin = shown = structure(fit.template, self.unseen(fit.template.values()))
        values = model.values()
        if unset := origin.unset():
            shown = model.with_values(origin.values() | {n: _no_zeros(values[n]) for n in unset})
        n_free = shown.count_free(values.keys())
        n_chosen = sum([count for name, count in n_free.items() if name in fit.free])
        if n_chosen > (n_values := n_rows * data.n_columns):
            message = "%d free parameters from only %d data values give a degenerate solution"
            _log.warning(message, n_chosen, n_values)
        if model.transitions.log_odds() is not None:  # The `transmat_` that is kept is another.
            model = model.with_values(model.transitions.attributes())
        unseen = find_unseen(model, origin, n_rows, data.n_sequences)
        weight = n_rows if weights is None else (weights * data.lengths).sum()
        running = Running.starting_at(model, origin, float(weight), unseen)
        task = task_checksum(model, fit.free, observed, n_rows) if unseen and fit.n_iter else None
        # Of a Dask bag, `observed` is only a sample.
        is_plain = fit.source is observed and weights is None and not observed.tells_states_apart
        n_modelled = observed.count_modelled_rows(model.emission.n_lags) if is_plain else None
        return self._replace(
            schema=data.schema,
            n_free=n_free,
            running=running,
            task=task,
            n_rows=int(n_rows),
            n_modelled=None if n_modelled is None else max(int(n_modelled), 1),
        )


def _no_zeros(value: Any) -> Any:
    return value if checks.is_sparse(value) else value + 1
