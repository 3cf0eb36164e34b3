"""Explain a sequence of probability zero, which has neither a path nor posteriors."""

import math

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import Problem
from fasthmm.engine.sweep import sweep
from fasthmm.kernels.checks import first_outside
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import MAX_PLUS


class ImpossibleSequence(ValueError):
    """A sequence has probability zero under the model."""


class _Locating(Job):
    rings = (MAX_PLUS,)
    needs_lanes, looks_ahead = True, False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows: list[int] = []

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window = lattice.window
        own = slice(window.begin, window.end)
        rows = window.rows()[own]
        dead = (lattice.mass[1:, 0][own] == -math.inf) & (rows >= window.cuts[:-1])
        self.rows += np.sort(rows[dead])[:1].tolist()


def require_possible(problem: Problem, log_likelihood: Array, bounds: Array) -> None:
    """Raise if any log-likelihood is -inf. `bounds` are the sequences as the user knows them."""
    if first_outside(log_likelihood, -math.inf, math.inf) < 0:
        return
    job = _Locating(problem)
    sweep(job)
    if not job.rows:
        raise ImpossibleSequence("the log-likelihood is below the range of float64")
    row = min(job.rows)
    sequence = int(bounds.searchsorted(row, "right")) - 1
    raise ImpossibleSequence(
        f"sequence {sequence} has probability zero under the model: it becomes impossible at "
        f"step {row - bounds[sequence]} (row {row} of the data), where no state that the "
        "chain can be in emits that observation"
    )
