"""Saving a model, and describing it."""

import os

from fasthmm.estimators.training import Training


class Keeping(Training):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file, for `fasthmm.load`. A failure changes no file."""
        from fasthmm import storage

        storage.save(self, path)

    def summary(self) -> str:
        """The fit, each state's expected dwell time and stationary share, and the parameters."""
        from fasthmm import summary

        model = self._model()
        states = summary.counted(model.n_states, "state")
        free = summary.counted(self.n_parameters(), "free parameter")
        objective = "lower bound" if hasattr(self, "transmat_posterior_") else "log-likelihood"
        fit = summary.describe_fit(self.monitor_, objective)
        sections = [
            f"{type(self).__name__} with {states} and {free}\n{fit}",
            *summary.describe_chain(model.transitions.start(), model.transitions.matrices(None)),
            *summary.describe_emission(model.emission, self._schema),
        ]
        return summary.Summary("\n\n".join(sections))
