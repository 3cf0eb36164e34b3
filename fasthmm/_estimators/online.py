"""`partial_fit`."""

import copy
import warnings
from typing import Any, Self, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fasthmm._estimators.attributes import refuse_bag
from fasthmm._estimators.hooks import Hooks
from fasthmm._estimators.training import Training
from fasthmm._fit.online import PRESET_ROWS, Running
from fasthmm._fit.unseen import rules_out

_HARMLESS_HOOKS = {"_generate_sample_from_state", "_get_n_fit_scalars_per_param"}


class Online(Training):
    def partial_fit(
        self,
        X: Any,
        lengths: Any = None,
        *,
        states: Any = None,
        sample_weight: Any = None,
        covariates: Any = None,
    ) -> Self:
        """Learn from one more batch of sequences, by a step of online EM.

        While any parameter is unset, this is `fit`. Otherwise it goes on from the parameters as
        they are, whatever `init_params` says. An error leaves the model as it was.
        """
        self._require_online(X, covariates)
        known = {"states": states, "sample_weight": sample_weight}
        if self._unchecked_model().unset():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self.fit(X, lengths, **known)
            self._open_unseen()
        else:
            with np.errstate(under="ignore"):
                self._step(X, lengths, known)
        self._note_checksums()
        return self

    def _step(self, X: Any, lengths: Any, known: dict[str, Any]) -> None:
        fit, batch = self._continuing()._prepare(X, lengths, None, **known)
        model, running = fit.template, self._running
        if model.unset():
            names = ", ".join(model.unset())
            raise ValueError(f"partial_fit cannot go on without {names}: call fit first")
        if running is None:
            running = Running.starting_at(model, model, PRESET_ROWS * model.n_states, {})
        model, running = running.step(model, batch, fit.free)
        self._store(model.checked())
        self._schema, self._running, self._task = batch.data.schema, running, None

    def _require_online(self, X: Any, covariates: Any) -> None:
        refuse_bag(X)
        if covariates is not None:
            raise ValueError(
                "partial_fit takes no covariates: their M-step needs every row, not just sums"
            )
        if hooks := sorted(cast(Hooks, self)._overrides() - _HARMLESS_HOOKS):
            raise ValueError(f"partial_fit would not call the overridden {', '.join(hooks)}")

    def _continuing(self) -> Self:
        """A twin whose fit starts from the parameters as they are."""
        twin = copy.copy(self)
        twin.init_params, twin._running = "", None
        return twin

    def _open_unseen(self) -> None:
        """Make possible what the first batch happened to lack."""
        running = self._running
        assert running is not None
        model = self._unchecked_model()
        if any(rules_out(running.values[name], mask) for name, mask in running.unseen.items()):
            model = running.opened(model, self._named(model, "params"))
            self._store(model)
            self._running = running.moved_to(model)
