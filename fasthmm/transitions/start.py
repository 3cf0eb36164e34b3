"""The distribution of a sequence's first state: free, or the chain's stationary one."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._data.covariates import Covariates
from fasthmm._engine import Statistics
from fasthmm._model import discrete
from fasthmm._model.chain import Start, Transitions
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.transitions._stationary_m_step import STARTS

STARTPROB = Parameter("startprob", "s", "simplex")


class _WithPrior(Start):
    """A start under the Dirichlet prior `startprob_prior`."""

    startprob_prior: Any
    _prior: Array

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        prior = discrete.read_prior(self.startprob_prior, "startprob_prior", (n_states,))
        return self.replace(_prior=prior)

    def states_are_alike(self) -> bool:
        return self._prior.size == 1 or not np.ptp(self._prior)


@dataclass(eq=False)
class FreeStart(_WithPrior):
    """`startprob` is a parameter of its own."""

    startprob: Any = None
    startprob_prior: Any = 1.0
    left_to_right: bool = False  # Whether an unset start is in state 0.

    is_recordable = True
    _prior: Array = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return (STARTPROB,)

    def checked(self, n_states: int) -> Self:
        if self.startprob is None:
            return self.structured(n_states)
        startprob = checks.as_floats(self.startprob, "startprob_")
        checks.require_shape(startprob, "startprob_", (n_states,), "(n_components,)")
        checks.require_distributions(startprob, "startprob_")
        return self.replace(startprob=startprob)

    def structured(self, n_states: int) -> Self:
        if self.left_to_right and self.startprob is None:
            return self.replace(startprob=np.eye(1, n_states)[0])
        return self

    def outside(self, states: Sequence[int] | Array, n_states: int) -> Self:
        if self.startprob is not None or not len(states):
            return self
        startprob = np.full(n_states, 1 / (n_states - len(states)))
        startprob[states] = 0
        return self.replace(startprob=startprob)

    def filled(self, n_states: int) -> Self:
        if self.startprob is None:
            return self.replace(startprob=np.full(n_states, 1 / n_states))
        return self

    def weights(self, transitions: Transitions) -> Array:
        return self.startprob

    def m_step(self, starts: Array, free: Set[str]) -> Self:
        if "startprob" not in free:
            return self
        return self.replace(startprob=discrete.estimate(self.startprob, starts, self._prior))

    def q_function(self, starts: Array) -> tuple[float, dict[str, Array]]:
        value, gradient = discrete.q_function(self.startprob, starts, self._prior)
        return value, {"startprob": gradient}

    def long_run_shares(
        self, transitions: Transitions, unseen: Array | None, covariates: Array | None
    ) -> Array:
        return transitions.long_run_shares(self.startprob, unseen, covariates)


@dataclass(eq=False)
class StationaryStart(_WithPrior):
    """The chain begins in equilibrium, so the first states are evidence about the transitions."""

    startprob_prior: Any = 1.0

    closed_form, is_recordable, follows_transitions = False, True, True
    _prior: Array = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    def weights(self, transitions: Transitions) -> Array:
        return transitions.equilibrium()

    def by_sequence(self, transitions: Transitions, covariates: Array) -> Array:
        if np.any(np.not_equal(self.startprob_prior, 1)):
            raise ValueError("startprob_prior does not apply where covariates decide the start")
        return transitions.equilibria(covariates)

    def given_first_row(self, transitions: Transitions, covariates: Array | None) -> Start:
        if covariates is None:
            return self
        return FreeStart(self.by_sequence(transitions, covariates[:1])[0])

    def attributes_with(self, transitions: Transitions) -> dict[str, Any]:
        return {"startprob": transitions.equilibrium()}

    def joined(self, starts: Array, statistics: Statistics) -> Statistics:
        return statistics | {STARTS: discrete.exponents(np.ones(len(starts)), starts, self._prior)}

    def m_step(self, starts: Array, free: Set[str]) -> Self:
        return self

    def q_function(self, starts: Array) -> tuple[float, dict[str, Array]]:
        return 0.0, {}  # The transitions' Q has the start's term.

    def long_run_shares(
        self, transitions: Transitions, unseen: Array | None, covariates: Array | None
    ) -> Array:
        """Unseen transitions count too, since the first rows have decided their ratios."""
        if covariates is not None:
            return transitions.equilibria(covariates)[0]
        return transitions.equilibrium().copy()
