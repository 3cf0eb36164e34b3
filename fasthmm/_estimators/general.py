"""`HMM`: any emission family."""

from collections.abc import Set
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._estimators.symbols import Symbols
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.base import BaseHMM
from fasthmm.transitions._covariates import read_covariates
from fasthmm.transitions.constant import Transitions
from fasthmm.transitions.logit import LogitTransitions

_NOT_STATIONARY = "covariates cannot go with stationary=True, which needs one transition matrix"


class HMM(BaseHMM, Symbols):
    """A hidden Markov model whose states emit from `emission`, a family of `fasthmm.emissions`.

    The fitted family is `emission_`, and the letter "e" stands for all its parameters. Some
    families have letters for single ones too, such as "m" and "c" in `Gaussian`. Parameters that
    `emission` sets are starting values, whatever `init_params` says, and serve for inference
    before any fit. `BaseHMM` describes the other settings.

    With `covariates`, the move from i to j into row t has odds against staying of
    `exp(transition_coefs_[i, j] @ [1, *covariates[t]])`. Of `transmat_` only the zeros count
    then; a fit leaves in it the matrix at the mean covariates.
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

    def _transitions(self) -> Transitions:
        chain, coefs = super()._transitions(), getattr(self, "transition_coefs_", None)
        if coefs is None or self.stationary:
            return chain
        rank, separated = getattr(self, "covariate_rank_", None), getattr(self, "separated_", None)
        return LogitTransitions.of(chain, transition_coefs=coefs, rank=rank, separated=separated)

    def _model(self) -> Model:
        if self.stationary and getattr(self, "transition_coefs_", None) is not None:
            raise ValueError(f"transition_coefs_ is set, but {_NOT_STATIONARY}")
        return super()._model()

    def _keeps_coefs(self) -> bool:
        return getattr(self, "transition_coefs_", None) is not None and "t" not in self.init_params

    def _read_covariates(
        self, covariates: Any, bounds: Array, *, learn: bool, continuing: bool = False
    ) -> Array | None:
        bound = self._keeps_coefs() if learn else isinstance(self._transitions(), LogitTransitions)
        if covariates is None:
            if bound:
                raise ValueError("covariates are required, since this model has transition_coefs_")
            return None
        if self.stationary:
            raise ValueError(_NOT_STATIONARY)
        if not (learn or bound):
            raise ValueError(
                "covariates were given, but this model has no transition_coefs_: "
                "fit it with covariates, or set them"
            )
        names = getattr(self, "covariate_names_", None) if bound else None
        return read_covariates(covariates, bounds, names, continuing=continuing)

    def get_stationary_distribution(self, covariates: Any = None) -> Array:
        """The long-run share of each state, with any `covariates` held at one row of values."""
        if covariates is None and getattr(self, "transition_coefs_", None) is None:
            return super().get_stationary_distribution()
        if hasattr(covariates, "to_frame") and hasattr(covariates, "index"):  # A frame's row.
            covariates = covariates.to_frame().T
        elif covariates is not None and np.ndim(covariates) < 2:
            covariates = np.reshape(covariates, (1, -1))
        row = self._read_covariates(covariates, np.arange(2), learn=False, continuing=True)
        n_states = checks.read_count(self.n_components, "n_components")
        chain = self._transitions().checked(n_states)
        return chain.long_run_shares(self._unseen(chain.values()).get("transmat"), row)

    def _named(self, model: Model | Emission, setting: str) -> Set[str]:
        names, family = super()._named(model, setting), getattr(model, "emission", model)
        return names | family.values().keys() if "e" in getattr(self, setting) else names

    def _starting_family(self) -> Emission:
        """The fitted family, in which what `init_params` names is as `emission` has it."""
        family = self._emission()
        if not isinstance(self.emission, Emission):
            return family
        given, named = self.emission.values(), self._named(self.emission, "init_params")
        if named == given.keys():
            return self.emission
        return family.with_values(
            {name: given.get(name) for name in self._named(family, "init_params")}
        )

    def _starting_model(self) -> Model:
        model, given = self._unchecked_model(), self._starting_family()
        for setting in () if self._overrides() else ("params", "init_params"):
            self._named(given, setting)  # Refuses what is no string of letters.
            _require_known_letters(getattr(self, setting), setting, given)
        blank = given.with_values(dict.fromkeys(given.values()))
        chain = self._blanked(model._replace(emission=blank)).transitions
        if isinstance(chain, LogitTransitions) and chain.transition_coefs is None:
            # Whether the new fit has coefficients is up to its data.
            chain = super()._transitions().with_values(chain.values())
        return Model(model.n_states, chain, given)

    def _store(self, model: Model) -> None:
        for name in ("transition_coefs_", "covariate_names_", "covariate_rank_", "separated_"):
            self.__dict__.pop(name, None)
        self._store_transitions(model.transitions)
        # Copies, or an edit of a parameter that was held fixed would reach `emission` too.
        values = {name: value.copy() for name, value in model.emission.values().items()}
        self.emission_ = model.emission.with_values(values)


def _require_known_letters(letters: Any, setting: str, family: Emission) -> None:
    meanings = {"s": "startprob_", "t": "transmat_", "e": "all of the emissions"}
    for name, letter, *_ in family.parameters():
        meanings.setdefault(letter, name.rpartition(".")[2])
    if unknown := sorted(set(map(str, letters)) - meanings.keys()):
        valid = ", ".join(f"{letter!r} ({meaning})" for letter, meaning in meanings.items())
        raise ValueError(
            f"{setting} has {''.join(unknown)!r}, which means nothing in an HMM of "
            f"{type(family).__name__} emissions. The letters are {valid}"
        )
