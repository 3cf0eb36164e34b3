"""What the variational estimators share."""

import logging
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._estimators.named_columns import by_name
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm._variational.dirichlet import Dirichlet, DirichletStart, DirichletTransitions
from fasthmm.base import BaseHMM
from fasthmm.emissions.categorical import Categorical

_log = logging.getLogger("fasthmm")


class VariationalBaseHMM(BaseHMM):
    """A model whose fit finds a posterior distribution over the parameters.

    `startprob_prior` and `transmat_prior` are Dirichlet priors, by default 1 / `n_components`.
    A fit leaves them in `startprob_prior_` and `transmat_prior_`, and the posteriors in
    `startprob_posterior_` and `transmat_posterior_`; it starts from those of these attributes
    that `init_params` does not name. `monitor_.history` holds the lower bound on the evidence.

    Every other method uses point estimates, such as the posterior means `startprob_` and
    `transmat_`. `BaseHMM` describes the other settings.
    """

    def _believed_emission(self, n_states: int) -> Emission:
        """The family with its prior and posterior, for fitting."""
        raise NotImplementedError(
            f"{type(self).__name__} has no variational family. Derive it from "
            "VariationalCategoricalHMM or VariationalGaussianHMM, or for emissions of your own, "
            "from BaseHMM"
        )

    def _starting_model(self) -> Model:
        points = self._blanked(self._unchecked_model())  # For its checks and warnings.
        for name, value in points.values().items():
            posterior = ("scale" if name == "covars" else name) + "_posterior_"
            is_derived = name != "means" and getattr(self, posterior, None) is not None
            if is_derived and value is not None and self._is_edited(name, value):
                message = "%s_ is set, but will be overwritten: the fit starts from %s"
                _log.warning(message, name, posterior)
        n_states = checks.read_count(self.n_components, "n_components")
        start, start_total = self._dirichlet("startprob", "s", (n_states,))
        matrix, matrix_total = self._dirichlet("transmat", "t", (n_states, n_states))
        return Model(
            n_states,
            DirichletStart(start, self._prior("startprob", "s"), startprob_total=start_total),
            DirichletTransitions(matrix, self._prior("transmat", "t"), transmat_total=matrix_total),
            self._believed_emission(n_states),
        )

    def _preset(self, name: str, letter: str) -> Any:
        """The attribute, unless it is unset or to be initialised."""
        value = getattr(self, name, None)
        if letter not in self.init_params:
            return value
        if value is not None and self._n_free is None and name not in _POINT_ESTIMATES:
            _log.warning("%s is set, but will be overwritten: init_params names it", name)
        return None

    def _prior(self, name: str, letter: str) -> Any:
        preset = self._preset(name + "_prior_", letter)
        return getattr(self, name + "_prior") if preset is None else preset

    def _positive(self, name: str, letter: str, shape: tuple[int | None, ...]) -> Array | None:
        """A checked preset. None in `shape` stands for any length of the last axis."""
        if (value := self._preset(name, letter)) is None:
            return None
        if name.startswith("emissionprob"):
            value = by_name(Categorical(value), self._schema)[0].values()["emissionprob"]
        array = checks.as_floats(value.toarray() if checks.is_sparse(value) else value, name)
        expected = tuple(np.atleast_1d(array).shape[-1] if n is None else n for n in shape)
        if array.shape != expected or not array.size:
            raise ValueError(f"{name} must have shape {expected}, but has {array.shape}")
        checks.require_between(array, name, "finite and positive for a variational fit", 0.0)
        return array

    def _dirichlet(self, name: str, letter: str, shape: tuple[int | None, ...]) -> Dirichlet:
        """The preset posterior or, failing that, a preset point estimate to centre one on."""
        if (counts := self._positive(name + "_posterior_", letter, shape)) is not None:
            return Dirichlet.of(counts)
        return Dirichlet(self._positive(name + "_", letter, shape), None)

    def _store(self, model: Model) -> None:
        values = model.values()
        for name in self._unchecked_model().values():
            setattr(self, name + "_", values[name])
        for part in model.parts:
            for name, value in getattr(part, "beliefs", dict)().items():
                setattr(self, name, value)


# `_blanked` warns of these.
_POINT_ESTIMATES = ("startprob_", "transmat_", "emissionprob_", "means_posterior_", "_covars_")
