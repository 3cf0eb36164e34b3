"""Jobs that only look back: log-likelihoods and filtered probabilities."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import Problem
from fasthmm.engine.sweep import sweep
from fasthmm.engine.tables import PossibleStates
from fasthmm.kernels import forward, frames
from fasthmm.kernels.jit import Array


def score(problem: Problem) -> Array:
    """The log-likelihood of each sequence."""
    return sweep(Job(problem))


def filter_states(
    problem: Problem,
    filtered: Array | None = None,
    predictions: tuple[Array, Array] | None = None,
) -> Array:
    """Like `score`, and fill the tables that are given.

    `filtered` is p(stateₜ | observations up to t). `predictions` are the `(T, K)` and `(T, 1)`
    results of `kernels.forward.log_predictions`.
    """
    job = Filtering(problem, filtered, predictions)
    log_likelihood, so_far = sweep(job), job.problem.frames
    if not isinstance(so_far, PossibleStates):
        return log_likelihood
    # A huge density may also lie on paths that a later row rules out. From that row on, the
    # filter is the one that never took those paths.
    in_the_end = PossibleStates(problem, looks_ahead=True)
    job = Filtering(problem._replace(frames=in_the_end), None, None)
    if filtered is None:
        return sweep(job)
    job.filtered = np.empty_like(filtered)
    log_likelihood, settled = sweep(job), (in_the_end.possible == so_far.possible).all(axis=1)
    filtered[settled] = job.filtered[settled]
    return log_likelihood


class Filtering(Job):
    """Fills the tables of `filter_states` that are not None."""

    n_buffers, n_passes, needs_lanes = 3, 2, True
    looks_ahead = False

    def __init__(
        self, problem: Problem, filtered: Array | None, predictions: tuple[Array, Array] | None
    ) -> None:
        self.problem, self.filtered, self.predictions = problem, filtered, predictions

    def equip(self, lattice: Lattice) -> None:
        if self.predictions is not None:
            lattice.predicted = lattice.window.buffer(lattice.alpha.shape[1])

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        ring, window = lattice.ring, lattice.window
        values = window.buffer(lattice.n_states)
        if self.filtered is not None:
            frames.normalise(ring, lattice.alpha[1:], values)
            window.scatter(values, self.filtered)
        if self.predictions is not None:
            evidence = window.buffer(1)
            inputs = (lattice.predicted, lattice.mass, lattice.shifts, lattice.restarts)
            forward.log_predictions(ring, *inputs, values, evidence)
            window.scatter(values, self.predictions[0])
            window.scatter(evidence, self.predictions[1])
