"""Filter, and keep the last row in logs, from which a stream or a forecast goes on."""

import numpy as np

from fasthmm._engine import Problem, Window
from fasthmm._engine.algorithms import Filtering
from fasthmm._engine.job import PartialResult
from fasthmm._engine.lattice import Lattice
from fasthmm._engine.sweep import sweep
from fasthmm._kernels import forward
from fasthmm._kernels.likelihoods import NO_SHIFTS
from fasthmm._typing import Array


def filter_to_end(problem: Problem, filtered: Array | None = None) -> tuple[Array, Array]:
    """Each sequence's log-likelihood, and log p(last state | the rows before it)."""
    job = _Ending(problem, filtered)
    log_likelihood = sweep(job)
    if problem.bounds[-1] - problem.bounds[-2] > 1:
        return log_likelihood, job.log_predicted
    with np.errstate(divide="ignore"):
        return log_likelihood, np.log(problem.start)


class _Ending(Filtering):
    log_predicted: Array

    def __init__(self, problem: Problem, filtered: Array | None) -> None:
        super().__init__(problem, filtered, None)
        self.last = problem.bounds.item(-1) - 1

    def _owns_last(self, window: Window) -> bool:
        return window.cuts.item(0) <= self.last < window.cuts.item(-1)

    def make_room(self, lattice: Lattice) -> None:
        if self._owns_last(lattice.window):
            lattice.predicted = lattice.window.buffer(lattice.alpha.shape[1])

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        super().collect(lattice, block, partial)
        window = lattice.window
        if self._owns_last(window):
            lane = window.cuts.searchsorted(self.last, "right") - 1
            step = window.begin + self.last - window.cuts[lane]
            inputs = (lattice.predicted[step:], lattice.scales[step:], NO_SHIFTS)
            values = window.buffer(lattice.n_states)[:1]
            forward.log_predictions(
                lattice.semiring, *inputs, lattice.restarts[step:], values, window.buffer(1)
            )
            self.log_predicted = values[0, :, lane].copy()
