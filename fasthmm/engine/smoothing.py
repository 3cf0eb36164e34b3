"""Jobs that run forward and backward: posteriors, and the statistics of an E-step."""

import sys
from typing import NamedTuple

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import UNWEIGHTED, Problem, Statistics, add_statistics
from fasthmm.engine.sweep import sweep
from fasthmm.kernels import backtrace, flows, frames
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import SCALED, WIDE, Semiring


class Expectations(NamedTuple):
    log_likelihood: Array  # Of each sequence, unweighted.
    start: Array
    chain: Statistics
    emission: Statistics


def smooth(problem: Problem, posteriors: Array | None = None, path: Array | None = None) -> Array:
    """Fill in γ, or its likeliest state at each step, and return the log-likelihoods."""
    if len(problem.weights):
        problem = problem._replace(weights=UNWEIGHTED)
    return sweep(_Smoothing(problem, posteriors, path))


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
    log_likelihood, total = sweep(job), job.shares[0]
    for share in job.shares[1:]:
        total.start += share.start
        add_statistics(total.chain, share.chain)
        add_statistics(total.emission, share.emission)
    chain = problem.chain.finish(job.ring, total.chain)
    if weighted:
        for sums in (total.start, *chain.values(), *total.emission.values()):
            sums *= heaviest
    return Expectations(log_likelihood, total.start, chain, total.emission)


class _Smoothing(Job):
    n_buffers, n_passes, needs_flows = 2, 3, False
    needs_lanes = runs_backward = True
    most_ahead = sys.maxsize

    def __init__(self, problem: Problem, posteriors: Array | None, path: Array | None = None):
        self.problem, self.posteriors, self.path = problem, posteriors, path

    def equip(self, lattice: Lattice) -> None:
        if self.needs_flows or lattice.ring is WIDE:
            lattice.posterior = lattice.window.buffer(len(self.problem.start))
        else:
            lattice.posterior = lattice.emission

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
    n_buffers, n_passes, needs_flows = 3, 4, True
    pairwise: Array | None = None

    def statistics_bytes(self, ring: Semiring) -> int:
        return 8 * (self.problem.chain.n_edges + self.problem.frames.n_statistics)

    def open_share(self, ring: Semiring, share: Share) -> None:
        start, chain, frames, _, _, _ = self.problem
        share.start = np.zeros(len(start))
        share.chain, share.emission = chain.new_counts(ring), frames.new_statistics()

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window, posterior = lattice.window, lattice.posterior
        flows.add_starts(posterior, lattice.restarts, window.begin, window.end, share.start)
        self.problem.chain.count(lattice, share.chain)
        self.problem.frames.accumulate(window, lattice.observed, posterior, share.emission)
        if self.pairwise is not None:
            window.scatter(lattice.pairwise(self.pairwise.shape[1]), self.pairwise)
        if self.posteriors is not None:
            super().harvest(lattice, block, share)
