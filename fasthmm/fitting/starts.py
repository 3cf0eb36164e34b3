"""Starting models, made from guesses at the states of a sample's rows."""

import itertools
from collections.abc import Iterator, Set
from functools import cached_property
from typing import Any

import numpy as np

from fasthmm import checks, engine
from fasthmm.fitting import partitions
from fasthmm.fitting.assigned import assigned_statistics
from fasthmm.fitting.features import Features, one_thread
from fasthmm.kernels.jit import Array
from fasthmm.model import Model
from fasthmm.observations import Observations

_SOFTNESS = 0.2  # Of a start. EM is slow to revive a probability that begins near zero.


class Starts:
    """Fills in what `template` leaves unset. No start has a zero that `template` has not."""

    def __init__(self, template: Model, sample: Observations, rng: np.random.Generator) -> None:
        self.template, self.sample, self.rng = template, sample, rng
        self.n_states, self.unset = template.n_states, set(template.unset())
        self.given = {name: x for name, x in template.values().items() if name not in self.unset}
        self.sets_emission = not self.unset.isdisjoint(template.emission.values())
        self.neutral = self._completed(self._pooled(), None)

    @cached_property
    def features(self) -> Features:
        return Features(self.neutral.emission.embed(self.sample.data), self.rng)

    def __iter__(self) -> Iterator[Model]:
        """Endless starts, the most promising first."""
        if not self.sets_emission:
            yield self.neutral
        elif self._presets_tell_states_apart():
            yield self.from_responsibilities(self.posteriors(self.neutral))
        guesses = self._guesses()
        while True:
            with one_thread():
                labels = next(guesses)
            if self.sample.labels is not None and self.sample.labels.max() >= 0:
                labels = partitions.agreeing(labels, self.sample.labels, self.n_states)
            yield self.from_responsibilities(labels)

    def _guesses(self) -> Iterator[Array]:
        n_states, known = self.n_states, self.sample.labels
        if known is not None and len(np.unique(known[known >= 0])) == n_states:
            yield partitions.by_example(self.features, known, n_states)
        in_order = _is_left_to_right(self.given.get("transmat"))
        for turn, kind in enumerate(itertools.cycle(partitions.KINDS)):
            if in_order:
                progress = self.sample.progress()
                yield partitions.by_progress(progress, n_states, self.rng if turn else None)
            labels = kind(self.features, n_states, self.rng)
            yield _renamed_by_time(labels, progress, n_states) if in_order else labels

    def _presets_tell_states_apart(self) -> bool:
        return any(
            np.ptp(self.given[name], axis=axes[0]).any()
            for name, _, _, axes in self.template.emission.parameters()
            if axes and name in self.given
        )

    def posteriors(self, model: Model) -> Array:
        """Responsibilities under `model`; only each row's likeliest state if a table is large."""
        n_rows, problem = self.sample.n_rows, self.sample.problem(model)
        if n_rows * self.n_states > 2**23:
            engine.smooth(problem, path=(path := np.zeros(n_rows, np.int64)))
            return path.clip(0, self.n_states - 1)
        engine.smooth(problem, table := np.zeros((n_rows, self.n_states)))
        return np.nan_to_num(table, copy=False)  # Those of an impossible sequence.

    def from_responsibilities(self, responsibilities: Array, softness: float = _SOFTNESS) -> Model:
        """One M-step, from a `(T, K)` table or from one state for each row."""
        emission = self.neutral.emission
        if self.sets_emission:
            if hasattr(emission, "seeded"):
                with one_thread():
                    emission = emission.seeded(self.sample.data, responsibilities, self.rng)
                emission = emission.with_values(self.given)
            sums = assigned_statistics(emission, self.sample, responsibilities, self.n_states)
            emission = emission.maximized(sums, self.unset)
        path = responsibilities if responsibilities.ndim == 1 else responsibilities.argmax(axis=1)
        return self.softened(self._completed(emission, path), self.unset, softness)

    def softened(self, model: Model, names: Set[str], softness: float) -> Model:
        """`model`, with its probabilities and rates drawn towards those of the neutral start.

        A sample's own estimates rule out whatever the sample happens to lack.
        """
        values, neutral, changes = model.values(), self.neutral.values(), {}
        for name, _, domain, _ in model.emission.parameters():
            if name in names and domain in ("simplex", "probability", "non-negative"):
                share = softness**4 if domain == "non-negative" else softness
                changes[name] = values[name] + share * (neutral[name] - values[name])
        return model.with_values(changes)

    def _pooled(self) -> Any:
        emission = self.template.emission
        if self.sets_emission:
            emission = emission.pooled(self.n_states, self.sample.data, self.rng)
        return emission.with_values(self.given)

    def _completed(self, emission: Any, path: Array | None) -> Model:
        """A model whose unset transitions follow `path`, or are flat."""
        n_states, matrix = self.n_states, None
        if not checks.is_sparse(self.given.get("transmat")):
            matrix = np.full((n_states, n_states), 1 / n_states)
            if path is not None:
                moves = np.bincount(path[:-1] * n_states + path[1:], minlength=n_states**2)
                matrix += moves.reshape(matrix.shape)
                matrix /= matrix.sum(axis=1, keepdims=True)
                # Moves that the guess lacks get a share of those that it has.
                leaving = _SOFTNESS * (1 - matrix.diagonal())[:, None]
                matrix = (matrix + leaving / n_states) / (1 + leaving)
        transitions = self.template.transitions.filled(np.full(n_states, 1 / n_states), matrix)
        return Model(n_states, transitions, emission)


def _is_left_to_right(transmat: Any) -> bool:
    if transmat is None:
        return False
    sources, targets = transmat.nonzero()
    return bool((sources <= targets).all() and (sources < targets).any())


def _renamed_by_time(labels: Array, progress: Array, n_states: int) -> Array:
    counts = np.maximum(np.bincount(labels, minlength=n_states), 1)
    times = np.bincount(labels, progress, n_states) / counts
    return times.argsort(kind="stable").argsort()[labels]
