"""`HMM`: any emission family."""

from collections.abc import Set
from typing import Any

from fasthmm.base import BaseHMM
from fasthmm.emissions.base import Emission
from fasthmm.estimators.training import N_ITER, TOL
from fasthmm.model import Model


class HMM(BaseHMM):
    """A hidden Markov model whose states emit from `emission`, a family of `fasthmm.emissions`.

    The fitted family is `emission_`, and the letter "e" stands for all its parameters. Those
    that `emission` sets are starting values, whatever `init_params` says, and serve for
    inference before any fit. `BaseHMM` describes the other settings.
    """

    emission: Emission

    def __init__(
        self,
        n_components: int = 1,
        emission: Emission | None = None,
        *,
        startprob_prior: Any = 1.0,
        transmat_prior: Any = 1.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        n_init: int | None = None,
        stationary: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Emission:
        family = getattr(self, "emission_", self.emission)
        if not isinstance(family, Emission):
            raise ValueError(f"emission must be a family such as Gaussian(), but is {family!r}")
        return family

    def _named(self, model: Model, setting: str) -> Set[str]:
        names = super()._named(model, setting) - model.emission.values().keys()
        return names | model.emission.values().keys() if "e" in getattr(self, setting) else names

    def _starting_model(self) -> Model:
        model = self._unchecked_model()
        restart = "e" in self.init_params and isinstance(self.emission, Emission)
        given = self.emission if restart else model.emission
        blank = given.with_values(dict.fromkeys(given.values()))
        return self._blanked(model._replace(emission=blank))._replace(emission=given)

    def _store(self, model: Model) -> None:
        for name, value in model.transitions.values().items():
            setattr(self, name + "_", value)
        # Copies, or an edit of a parameter that was held fixed would reach `emission` too.
        values = {name: value.copy() for name, value in model.emission.values().items()}
        self.emission_ = model.emission.with_values(values)
