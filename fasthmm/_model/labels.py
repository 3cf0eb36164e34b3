"""Known states, which rule out every other state at their rows.

Labels are a state for each row, with -1 for any, or a `(T, K)` Boolean mask of allowed states.
"""

import math
from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Window, Wrapped
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, store, where
from fasthmm._typing import Array


def as_mask(labels: Array, n_states: int) -> Array:
    if labels.ndim == 2:
        return labels
    return (labels[:, None] < 0) | (labels[:, None] == np.arange(n_states))


def as_path(labels: Array) -> Array:
    """The state of each row that allows only one, and otherwise -1."""
    if labels.ndim == 1:
        return labels
    return np.where(np.count_nonzero(labels, axis=1) == 1, labels.argmax(axis=1), -1)


def ending_in_last(labels: Array | None, bounds: Array, n_states: int) -> Array:
    """`labels`, and the last state at the end of each sequence."""
    ends, last = bounds[1:] - 1, n_states - 1
    if labels is None:
        labels = np.full(bounds[-1], -1, np.int8 if n_states < 128 else np.int32)
    elif not (agrees := as_mask(labels[ends], n_states)[:, last]).all():
        raise ValueError(
            f"must_end=True ends each sequence in state {last}, but states rules that out for "
            f"sequence {agrees.argmin()}"
        )
    else:
        labels = labels.copy()
    labels[ends] = last if labels.ndim == 1 else np.arange(n_states) == last
    return labels


class Labelled(Wrapped):
    """`likelihoods`, with density zero for the states that `labels` rules out."""

    def __init__(self, likelihoods: Likelihoods, labels: Array, n_substates: int = 1) -> None:
        super().__init__(likelihoods)
        self.is_mask, self.n_substates = labels.ndim == 2, n_substates
        self.labels = labels.view(np.uint8) if self.is_mask else labels[:, None]
        self.labels.flags.writeable = False
        self.width += self.labels.shape[1]
        self.cost += self.labels.shape[1]

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        if direct := self.likelihoods.probability(window, observed, out):
            self._apply(window, 0.0, out)
        return direct

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)
        self._apply(window, -math.inf, out)

    def _apply(self, window: Window, impossible: float, out: Array) -> None:
        rule_out = _keep_allowed if self.is_mask else _rule_out
        rule_out(window.gather(self.labels), self.n_substates, impossible, out)


@kernel
def _keep_allowed(mask: Array, n_substates: int, impossible: float, densities: Array) -> None:
    for t in range(len(densities)):
        for state in range(densities.shape[1] // n_substates):
            allowed = load(mask, t, state) > 0.0
            for k in range(state * n_substates, (state + 1) * n_substates):
                store(densities, where(allowed, load(densities, t, k), impossible), t, k)


@kernel
def _rule_out(labels: Array, n_substates: int, impossible: float, densities: Array) -> None:
    for t in range(len(densities)):
        label = load(labels, t, 0)
        first = label * float(n_substates)
        end = first + float(n_substates)
        for k in range(densities.shape[1]):
            allowed = (label < 0.0) | ((first <= float(k)) & (end > float(k)))
            store(densities, where(allowed, load(densities, t, k), impossible), t, k)
