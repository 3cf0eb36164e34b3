"""From a model with unset parameters to a fitted one."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fasthmm import checks
from fasthmm.fitting.monitor import ConvergenceMonitor
from fasthmm.model import Model, Sums
from fasthmm.observations import Observations


class Source(Protocol):
    """Data to fit, in this process or elsewhere."""

    @property
    def n_rows(self) -> int: ...

    @property
    def all_labelled(self) -> bool: ...

    def expect(self, model: Model) -> Sums: ...

    def sample(self, n_rows: int, rng: np.random.Generator) -> Observations: ...


@dataclass
class Fit:
    """One fit. `best` is always a valid model or None, so that an interrupt loses little."""

    template: Model  # Checked and adapted, with None for what is to be initialised.
    source: Source
    free: Set[str]
    monitor: ConvergenceMonitor
    n_iter: int
    n_init: int | None
    random_state: Any
    best: Model | None = None

    def run(self) -> Model:
        model = self.best = self._start() if self.template.unset() else self.template
        for _ in range(self.n_iter):
            sums = self.source.expect(model)
            objective = model.objective(sums)
            model = self.best = model.maximized(sums, self.free)
            self.monitor.report(objective)
            if self.monitor.converged:
                break
        return model

    def _start(self) -> Model:
        """States fitted to random stretches of a sample."""
        template, rng = self.template, checks.read_random_state(self.random_state)
        n_states, sample = template.n_states, self.source.sample(10_000, rng)
        flat = np.full(n_states, 1 / n_states)
        matrix = np.tile(flat, (n_states, 1)) if "transmat" in template.unset() else None
        given = {name: value for name, value in template.values().items() if value is not None}
        emission = template.emission.pooled(n_states, sample.data, rng)
        model = Model(n_states, template.transitions.filled(flat, matrix), emission)
        model = model.with_values(given)
        if sample.labels is None:
            features = np.nan_to_num(emission.embed(sample.data))
            seeds = features[rng.choice(len(features), n_states)]
            labels = ((features[:, None] - seeds) ** 2).sum(axis=2).argmin(axis=1)
            labels[rng.random(len(labels)) < 0.3] = -1
            sample = Observations(sample.data, labels=labels, n_lags=sample.n_lags)
        flat_chain = type(template.transitions)().filled(flat, np.tile(flat, (n_states, 1)))
        sums = sample.expect(Model(n_states, flat_chain, emission))
        return model._replace(
            emission=emission.maximized(sums.emission, set(emission.values()))
        ).with_values(given)
