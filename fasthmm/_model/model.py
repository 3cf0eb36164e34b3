"""A whole model as a value: what estimators hand to fitting and inference."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, Protocol

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.covariates import Covariates, transition_inputs
from fasthmm._engine import Statistics
from fasthmm._model import discrete
from fasthmm._model.chain import Start, Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.history import HistoryStart, HistoryTransitions
from fasthmm._model.part import Parameter, Part
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array


class Sums(NamedTuple):
    """What an E-step finds. The sums of two parts of the data add up to those of the whole."""

    log_likelihood: float  # Weighted.
    starts: Array
    transitions: Statistics
    emission: Statistics


class Restriction(Protocol):
    """Fixed and tied values, as the rest of a fit sees them. `_fit.constraints` has the class."""

    @property
    def is_recordable(self) -> bool: ...
    def applied(self, model: "Model") -> "Model": ...
    def m_step(self, model: "Model", sums: Sums, free: Set[str]) -> "Model": ...
    def entered(self, model: "Model", expect: Callable[..., Sums], free: Set[str]) -> "Model": ...
    def count_free(self, model: "Model", free: Set[str]) -> dict[str, int]: ...
    def without(self, name: str) -> "Restriction": ...
    def fixed_entries(self) -> dict[str, Array]: ...
    def states_are_alike(self) -> bool: ...


class Model(NamedTuple):
    n_states: int
    start: Start
    transitions: Transitions
    emission: Emission
    constraints: Restriction | None = None  # Only while it is being fitted.

    @property
    def parts(self) -> tuple[Part, ...]:
        return self[1:4]

    def with_parts(self, parts: Iterable[Any]) -> "Model":
        start, transitions, emission = parts
        return Model(self.n_states, start, transitions, emission, self.constraints)

    @property
    def closed_form(self) -> bool:
        """Whether one M-step on known states reaches the maximum."""
        return self.constraints is None and all(part.closed_form for part in self.parts)

    def states_are_alike(self) -> bool:
        is_alike = self.constraints is None or self.constraints.states_are_alike()
        return is_alike and all(part.states_are_alike() for part in self.parts)

    def constrained(self) -> "Model":
        """A model nearby that obeys the constraints."""
        return self if self.constraints is None else self.constraints.applied(self)

    def parameters(self) -> tuple[Parameter, ...]:
        return self.start.parameters() + self.transitions.parameters() + self.emission.parameters()

    def values(self) -> dict[str, Any]:
        return {**self.start.values(), **self.transitions.values(), **self.emission.values()}

    def unset(self) -> list[str]:
        return [name for name, value in self.values().items() if value is None]

    def with_values(self, values: Mapping[str, Any]) -> "Model":
        return self.with_parts([part.with_values(values) for part in self.parts])

    def with_chain(self, transmat: Array | None) -> "Model":
        """A copy in which an unset start is uniform, and unset transitions follow `transmat`."""
        start, transitions = self.start.filled(self.n_states), self.transitions.filled(transmat)
        return Model(self.n_states, start, transitions, self.emission, self.constraints)

    def structured(self) -> "Model":
        return self.with_parts([part.structured(self.n_states) for part in self.parts])

    def checked(self) -> "Model":
        if self.transitions.has_durations and self.emission.n_state_lags:
            raise ValueError("form='mean' does not go with semi-Markov transitions")
        model = self.with_parts([part.checked(self.n_states) for part in self.parts])
        # Fits and constraints know a parameter by its name alone.
        own = model.emission.values()
        for part in model.start, model.transitions:
            if shared := own.keys() & part.values():
                raise ValueError(
                    f"{type(model.emission).__name__} and {type(part).__name__} both have a "
                    f"parameter called {min(shared)!r}. Give the family's another name"
                )
        return model

    def prepare(self, data: Dataset, covariates: Covariates | None) -> "Model":
        """A copy that is ready to be fitted to this data."""
        start = self.start.outside(self.transitions.exact_states(), self.n_states)
        inputs = zip((start, *self.parts[1:]), (covariates, covariates, data), strict=True)
        model = self.with_parts([part.prepare(self.n_states, own) for part, own in inputs])
        if not self.transitions.has_durations:
            return model
        return model._replace(transitions=model.transitions.for_sequences_of(data.lengths.max()))

    def take_states(self, states: Array) -> "Model":
        model = self.with_parts([part.take_states(states) for part in self.parts])
        return model._replace(n_states=len(states))

    def expanded(self) -> "Model":
        """The same model, in states that each hold all on which their rows' densities depend.

        It serves for inference only. Its `transitions.n_substates` tells how to map them back.
        """
        if not self.emission.n_state_lags:
            return self
        count, emission = self.n_states**self.emission.n_state_lags, self.emission.of_histories()
        transitions = HistoryTransitions(self.transitions, count)
        return Model(self.n_states * count, HistoryStart(self.start), transitions, emission)

    def count_free(self, free: Set[str]) -> dict[str, int]:
        counts = {name: n for part in self.parts for name, n in part.count_free(free).items()}
        return counts | self.constraints.count_free(self, free) if self.constraints else counts

    def objective(self, sums: Sums) -> float:
        """What the monitor sees: the log-likelihood, or a variational model's lower bound."""
        objective = sums.log_likelihood
        for part in self.parts:
            if (penalty := part.penalty()) is not None:
                _subtract(objective, penalty, out := np.empty(1))
                objective = recordable.as_float(out)
        return objective

    def m_step(self, sums: Sums, free: Set[str]) -> "Model":
        n_states, start, transitions, emission, constraints = self
        if constraints is not None:
            return constraints.m_step(self, sums, free)
        return Model(
            n_states,
            start.m_step(sums.starts, free),
            transitions.m_step(start.joined(sums.starts, sums.transitions), free),
            emission.m_step(sums.emission, free),
        )

    def q_function(self, sums: Sums) -> tuple[float, dict[str, Array]]:
        """What `m_step` raises, and its gradient by parameter, as `Part.q_function` has them."""
        _, start, transitions, emission, _ = self
        terms = (
            start.q_function(sums.starts),
            transitions.q_function(start.joined(sums.starts, sums.transitions)),
            emission.q_function(sums.emission),
        )
        gradient = {name: each for _, own in terms for name, each in own.items()}
        return sum(value for value, _ in terms), gradient

    def start_weights(self) -> Array:
        """p(first state), or what takes its place in a variational E-step."""
        return self.start.weights(self.transitions)

    def given_first_row(self, covariates: Array | None) -> "Model":
        """The model of one sequence, whose transitions have these `covariates` from its start."""
        start = self.start.given_first_row(self.transitions, covariates)
        return self if start is self.start else self._replace(start=start)

    def long_run_shares(self, unseen: Array | None, covariates: Array | None = None) -> Array:
        """The stationary distribution. `unseen` marks the transitions that a fit never saw."""
        return self.start.long_run_shares(self.transitions, unseen, covariates)

    def sample_states(
        self,
        n_rows: int,
        first: int | None,
        covariates: Covariates | None,
        rng: np.random.Generator,
    ) -> Array:
        """A path of at least one step, from the state `first` if that is given."""
        path = np.zeros(n_rows, np.int64)
        start = self.given_first_row(inputs := transition_inputs(covariates)).start_weights()
        path[0] = discrete.draw(start, path[:1], rng)[0] if first is None else first
        transitions = self.transitions
        transitions = transitions.midway() if self.start.follows_transitions else transitions
        transitions.walk(inputs, rng.random(n_rows), path)
        return path


@kernel
def _subtract(value: float, penalty: float, out: Array) -> None:
    out[0] = value - penalty
