"""Saving a model, and describing it."""

import os
from contextlib import suppress

from fasthmm._estimators.training import Training


class Keeping(Training):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file, for `fasthmm.load`. A failure changes no file."""
        from fasthmm import _io as storage

        storage.save(self, path)

    def summary(self) -> str:
        """The fit, each state's expected dwell time and stationary share, and the parameters."""
        from fasthmm._inference import summary

        model = self._model()
        size = summary.counted(model.n_states, "state")
        with suppress(NotImplementedError):  # A subclass need not count its own parameters.
            size += " and " + summary.counted(self.n_parameters(), "free parameter")
        objective = "lower bound" if hasattr(self, "transmat_posterior_") else "log-likelihood"
        values, running = model.values(), self._running
        edited = [] if running is None else running.edited(values)
        n_batches = 0 if running is None else running.n_batches - 1
        fit = summary.describe_fit(self.monitor_, objective, n_batches, edited)
        names, unseen = getattr(self, "covariate_names_", None), self._unseen(values)
        is_fitted = running is not None and {"transmat", "transition_coefs"}.isdisjoint(edited)
        sections = [
            f"{type(self).__name__} with {size}\n{fit}",
            *summary.describe_transitions(model, names, is_fitted, unseen.get("transmat")),
            *summary.describe_emission(model.emission, self._input_schema()),
        ]
        return summary.Summary("\n\n".join(sections))
