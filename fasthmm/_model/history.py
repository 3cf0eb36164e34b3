"""The chain of histories, for emissions that depend on earlier states as well as the present one.

A state of that chain is a number whose digits, in base K, are the present state and then the
earlier ones. So the substates of each state that users see lie side by side. The states before a
sequence's first row stand for nothing, and no emission may depend on them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fasthmm._engine import Chain
from fasthmm._model.chain import Start, Transitions
from fasthmm._simd import recordable
from fasthmm._typing import Array

MOST_HISTORIES = 2**13


def count_histories(n_states: int, n_earlier: int) -> int:
    """The states of the chain, if they are not too many."""
    if (count := n_states ** min(n_earlier + 1, 64)) > MOST_HISTORIES:
        raise ValueError(
            f"a row depends on {n_earlier + 1:,} states of {n_states:,} values each, and the limit "
            f"is {MOST_HISTORIES:,} combinations. Lower the order, or use form='intercept'"
        )
    return count


def list_histories(n_states: int, n_earlier: int) -> Array:
    """The states of which each history consists, with the oldest first."""
    numbers = np.arange(count_histories(n_states, n_earlier))
    return numbers[:, None] // n_states ** np.arange(n_earlier + 1) % n_states


@dataclass(eq=False)
class HistoryTransitions(Transitions):
    """The `visible` transitions, which also shift each history by one place."""

    visible: Transitions
    n_substates: int

    def require_probabilities(self, what: str) -> None:
        self.visible.require_probabilities(what)

    def chain(self, covariates: Array | None) -> Chain:
        return self.visible.chain(covariates).of_histories(self.n_substates)


@dataclass(eq=False)
class HistoryStart(Start):
    """The `visible` start, shared evenly among substates, since a zero would end scaling."""

    visible: Start

    @property
    def follows_transitions(self) -> bool:  # type: ignore[override]
        return self.visible.follows_transitions

    def by_sequence(self, transitions: Any, covariates: Array) -> Array:
        starts = self.visible.by_sequence(transitions.visible, covariates)
        return starts.repeat(transitions.n_substates, axis=1) / transitions.n_substates

    def weights(self, transitions: Any) -> Array:
        count, visible = transitions.n_substates, self.visible.weights(transitions.visible)
        weights = recordable.rearranged(visible, lambda each: each.repeat(count))
        recordable.scale(weights, 1 / count)
        return weights
