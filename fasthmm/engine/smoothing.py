"""Jobs that run forward and backward: posteriors, and the statistics of an E-step."""

import sys
from functools import reduce
from typing import NamedTuple

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import UNWEIGHTED, Problem, Statistics, add_statistics
from fasthmm.engine.sweep import sweep
from fasthmm.kernels import backtrace, flows, frames
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import SCALED, Semiring


class Expectations(NamedTuple):
    log_likelihood: Array  # Of each sequence, unweighted.
    start: Array
    chain: Statistics
    emission: Statistics


def smooth(problem: Problem, posteriors: Array | None = None, path: Array | None = None) -> Array:
    """Fill in γ, or its likeliest state at each step, and return the log-likelihoods."""
    if len(problem.weights):
        problem = problem._replace(weights=UNWEIGHTED)
    return sweep(_Smoothing(problem, posteriors, path)).log_likelihood


def expect(
    problem: Problem, posteriors: Array | None = None, pairwise: Array | None = None
) -> Expectations:
    """One E-step. `pairwise` is `(T, edges)` and needs a chain that is not dense."""
    weighted = len(problem.weights) > 0
    if weighted:  # The kernels have room for weights up to one.
        heaviest = problem.weights.max() or 1.0
        problem = problem._replace(weights=problem.weights / heaviest)
    job = _Expecting(problem, posteriors)
    job.pairwise = pairwise
    ring, log_likelihood, shares = sweep(job)
    start = reduce(np.add, [share.start for share in shares])
    chain = problem.chain.finish(ring, reduce(add_statistics, [share.chain for share in shares]))
    emission = reduce(add_statistics, [share.emission for share in shares])
    if weighted:
        for sums in (start, *chain.values(), *emission.values()):
            sums *= heaviest
    return Expectations(log_likelihood, start, chain, emission)


class _Smoothing(Job):
    n_buffers, n_passes = 3, 3
    needs_lanes = runs_backward = True
    most_ahead = sys.maxsize

    def __init__(self, problem: Problem, posteriors: Array | None, path: Array | None = None):
        self.problem, self.posteriors, self.path = problem, posteriors, path

    def recurse(self, lattice: Lattice, entering: Array | None, leaving: Array | None) -> None:
        lattice.forward(entering)
        lattice.backward(leaving)

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window = lattice.window
        own = lattice.posterior[window.begin : window.end]
        if self.path is not None:
            states = window.buffer(1)
            backtrace.choose_likeliest(own, states[window.begin :])
            window.scatter(states, self.path[:, None])
        if self.posteriors is not None:
            frames.normalise(SCALED, own, own)  # Rounding has drifted along the lane.
            window.scatter(lattice.posterior, self.posteriors)


class _Expecting(_Smoothing):
    n_passes = 4
    pairwise: Array | None

    def statistics_bytes(self, ring: Semiring) -> int:
        return 8 * (self.problem.chain.n_edges + self.problem.frames.n_statistics)

    def open_share(self, ring: Semiring, share: Share) -> None:
        share.start = np.zeros(self.problem.chain.n_states)
        share.chain = self.problem.chain.new_counts(ring)
        share.emission = self.problem.frames.new_statistics()

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window, posterior = lattice.window, lattice.posterior
        flows.add_starts(posterior, lattice.restarts, window.begin, window.end, share.start)
        self.problem.chain.count(lattice, share.chain)
        self.problem.frames.accumulate(window, lattice.observed, posterior, share.emission)
        if self.pairwise is not None:
            window.scatter(lattice.pairwise(), self.pairwise)
        if self.posteriors is not None:
            super().harvest(lattice, block, share)
