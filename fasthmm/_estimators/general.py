"""`HMM`: any emission family."""

from collections.abc import Set
from typing import Any, Self

import numpy as np

from fasthmm._data.covariates import read_covariates
from fasthmm._data.tables import as_one_row, is_block
from fasthmm._estimators.symbols import Symbols
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._model.chain import Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.base import BaseHMM
from fasthmm.transitions.logit import Logit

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

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn, but "emission__..." changes a copy of the family."""
        family = params.get("emission", self.emission)
        names = [name for name in params if name.startswith("emission__")]
        if names and isinstance(family, Emission):
            changes = {name.removeprefix("emission__"): params.pop(name) for name in names}
            params["emission"] = family.replace().set_params(**changes)
        return super().set_params(**params)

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
        return Logit(
            self.__dict__.get("transmat_"),
            self.transmat_prior,
            self._max_jump,
            coefs,
            None,
            rank,
            separated,
        )

    def _model(self) -> Model:
        if self.stationary and getattr(self, "transition_coefs_", None) is not None:
            raise ValueError(f"transition_coefs_ is set, but {_NOT_STATIONARY}")
        return super()._model()

    def _keeps_coefs(self) -> bool:
        return getattr(self, "transition_coefs_", None) is not None and "t" not in self.init_params

    def _read_covariates(
        self, covariates: Any, bounds: Array, *, learn: bool, continuing: bool = False
    ) -> Array | None:
        bound = self._keeps_coefs() if learn else self._transitions().log_odds() is not None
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
        if covariates is not None and not is_block(covariates):
            covariates = as_one_row(covariates, "covariates")
        row = self._read_covariates(covariates, np.arange(2), learn=False, continuing=True)
        return self._long_run_shares(row)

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
        _, start, chain, _ = self._blanked(model._replace(emission=blank))
        if chain.values().get("transition_coefs") is None:
            # Whether the new fit has coefficients is up to its data.
            chain = super()._transitions().with_values(chain.values())
        return Model(model.n_states, start, chain, given)

    def _store(self, model: Model) -> None:
        for name in ("transition_coefs_", "covariate_names_", "covariate_rank_", "separated_"):
            self.__dict__.pop(name, None)
        self._store_chain(model)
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
