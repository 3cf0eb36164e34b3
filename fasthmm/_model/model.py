"""A whole model as a value: what estimators hand to fitting and inference."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from fasthmm._engine import Statistics
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.transitions.constant import Transitions


class Sums(NamedTuple):
    """What an E-step finds. The sums of two parts of the data add up to those of the whole."""

    log_likelihood: float  # Weighted.
    starts: Array
    transitions: Statistics
    emission: Statistics


class Model(NamedTuple):
    n_states: int
    transitions: Transitions
    emission: Emission

    def parameters(self) -> tuple[Parameter, ...]:
        return self.transitions.parameters() + self.emission.parameters()

    def values(self) -> dict[str, Any]:
        return self.transitions.values() | self.emission.values()

    def unset(self) -> list[str]:
        return [name for name, value in self.values().items() if value is None]

    def with_values(self, values: Mapping[str, Any]) -> "Model":
        transitions, emission = self.transitions, self.emission
        return Model(self.n_states, transitions.with_values(values), emission.with_values(values))

    def structured(self) -> "Model":
        return Model(self.n_states, self.transitions.structured(self.n_states), self.emission)

    def checked(self) -> "Model":
        n_states = self.n_states
        return Model(n_states, self.transitions.checked(n_states), self.emission.checked(n_states))

    def take_states(self, states: Array) -> "Model":
        transitions, emission = self.transitions, self.emission
        return Model(len(states), transitions.take_states(states), emission.take_states(states))

    def count_free(self, free: Set[str]) -> dict[str, int]:
        return self.transitions.count_free(free) | self.emission.count_free(free)

    def objective(self, sums: Sums) -> float:
        """What the monitor sees: the log-likelihood, or a variational model's lower bound."""
        return sums.log_likelihood - self.transitions.penalty() - self.emission.penalty()

    def m_step(self, sums: Sums, free: Set[str]) -> "Model":
        transitions = self.transitions.m_step(sums.starts, sums.transitions, free)
        return Model(self.n_states, transitions, self.emission.m_step(sums.emission, free))
