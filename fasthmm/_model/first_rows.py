"""A start that differs among sequences, which the engine gets as a factor of their first rows."""

from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window, Wrapped
from fasthmm._model.kept_rows import KeptRows
from fasthmm._simd import recordable
from fasthmm._typing import Array

# Among the statistics of transitions: `KeptRows` of first rows' inputs, and of their posteriors.
FIRST_STATES = "first states"


class Started(Wrapped):
    """`likelihoods`, times `starts[s]` at the row `firsts[s]`, whose transitions have `inputs[s]`.

    The engine's own start is then all ones.
    """

    def __init__(
        self, likelihoods: Likelihoods, firsts: Array, starts: Array, inputs: Array
    ) -> None:
        super().__init__(likelihoods)
        recordable.give_up()
        self.firsts, self.inputs, self.cost = firsts, inputs, likelihoods.cost + 5
        with np.errstate(divide="ignore"):
            self.log_starts = np.log(starts)

    def find(self, rows: Array) -> tuple[tuple[Array, ...], Array]:
        """Where there are first rows among `rows`, and of which sequences."""
        sequences = self.firsts.searchsorted(rows).clip(max=len(self.firsts) - 1)
        places = np.nonzero(self.firsts[sequences] == rows)
        return places, sequences[places]

    def read(self, window: Window) -> tuple[Any, ...]:
        (steps, lanes), sequences = self.find(window.rows())
        return self.likelihoods.read(window), steps, lanes, sequences

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        return False

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        own, steps, lanes, sequences = observed
        self.likelihoods.log_density(window, own, out)
        out[steps, :, lanes] += self.log_starts[sequences]

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics() | {FIRST_STATES: KeptRows()}

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        own, steps, lanes, sequences = observed
        counts = (steps >= window.begin) & (steps - window.begin < np.diff(window.cuts)[lanes])
        first_states = sums.pop(FIRST_STATES)
        if counts.any():
            inputs = self.inputs[sequences[counts]]
            first_states.blocks.append((inputs, weights[steps[counts], :, lanes[counts]]))
        self.likelihoods.accumulate(window, own, weights, sums)
        sums[FIRST_STATES] = first_states
