"""Known states, which rule out every other state at their rows."""

import math
from typing import Any

from fasthmm._engine import Likelihoods, Window, Wrapped
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, store, where
from fasthmm._typing import Array


class Labelled(Wrapped):
    """`likelihoods`, with density zero for states that contradict `labels`; -1 contradicts none."""

    def __init__(self, likelihoods: Likelihoods, labels: Array, n_substates: int = 1) -> None:
        super().__init__(likelihoods)
        self.labels, self.n_substates = labels[:, None], n_substates
        self.labels.flags.writeable = False
        self.width, self.cost = likelihoods.width + 1, likelihoods.cost + 1

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        if direct := self.likelihoods.probability(window, observed, out):
            _rule_out(window.gather(self.labels), self.n_substates, 0.0, out)
        return direct

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)
        _rule_out(window.gather(self.labels), self.n_substates, -math.inf, out)


@kernel
def _rule_out(labels: Array, n_substates: int, impossible: float, densities: Array) -> None:
    for t in range(len(densities)):
        label = load(labels, t, 0)
        first = label * float(n_substates)
        end = first + float(n_substates)
        for k in range(densities.shape[1]):
            allowed = (label < 0.0) | ((first <= float(k)) & (end > float(k)))
            store(densities, where(allowed, load(densities, t, k), impossible), t, k)
