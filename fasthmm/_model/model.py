"""A whole model as a value: what estimators hand to fitting and inference."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from fasthmm._engine import Statistics
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter, Part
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

    @property
    def parts(self) -> tuple[Part, ...]:
        return self[1:]

    def with_parts(self, parts: Iterable[Any]) -> "Model":
        return Model(self.n_states, *parts)

    @property
    def closed_form(self) -> bool:
        """Whether one M-step on known states reaches the maximum."""
        return self.transitions.closed_form and self.emission.closed_form

    def states_are_alike(self) -> bool:
        return all(part.states_are_alike() for part in self.parts)

    def parameters(self) -> tuple[Parameter, ...]:
        return self.transitions.parameters() + self.emission.parameters()

    def values(self) -> dict[str, Any]:
        return self.transitions.values() | self.emission.values()

    def unset(self) -> list[str]:
        return [name for name, value in self.values().items() if value is None]

    def with_values(self, values: Mapping[str, Any]) -> "Model":
        return self.with_parts(part.with_values(values) for part in self.parts)

    def with_chain(self, transmat: Array | None) -> "Model":
        """A copy in which an unset start is flat, and unset transitions follow `transmat`."""
        flat = np.full(self.n_states, 1 / self.n_states)
        return self._replace(transitions=self.transitions.filled(flat, transmat))

    def structured(self) -> "Model":
        return Model(self.n_states, self.transitions.structured(self.n_states), self.emission)

    def checked(self) -> "Model":
        return self.with_parts(part.checked(self.n_states) for part in self.parts)

    def take_states(self, states: Array) -> "Model":
        model = self.with_parts(part.take_states(states) for part in self.parts)
        return model._replace(n_states=len(states))

    def count_free(self, free: Set[str]) -> dict[str, int]:
        return self.transitions.count_free(free) | self.emission.count_free(free)

    def objective(self, sums: Sums) -> float:
        """What the monitor sees: the log-likelihood, or a variational model's lower bound."""
        return sums.log_likelihood - self.transitions.penalty() - self.emission.penalty()

    def m_step(self, sums: Sums, free: Set[str]) -> "Model":
        transitions = self.transitions.m_step(sums.starts, sums.transitions, free)
        return Model(self.n_states, transitions, self.emission.m_step(sums.emission, free))
