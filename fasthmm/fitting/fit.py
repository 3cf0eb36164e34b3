"""From a model with unset parameters to a fitted one."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from fasthmm import checks
from fasthmm.fitting.em import Run, Source
from fasthmm.fitting.monitor import ConvergenceMonitor
from fasthmm.fitting.starts import Starts
from fasthmm.model import Model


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
        model, automatic = self.template, bool(self.template.unset())
        if automatic:
            rng = checks.read_random_state(self.random_state)
            starts = Starts(model, self.source.sample(16384, rng), rng)
            model = next(iter(starts))
        self.best = model
        Run(model, self.source, self.free, accelerated=automatic).advance(self.n_iter, self._report)
        return self.best

    def _report(self, run: Run) -> bool:
        self.best = run.model
        self.monitor.report(run.objective)
        return self.monitor.converged
