"""What a sweep over the data does with each window."""

from collections.abc import Callable

import numpy as np

from fasthmm.engine.lattice import Lattice
from fasthmm.engine.plan import Demand, make_demand
from fasthmm.engine.problem import Problem, Statistics
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import SCALED, WIDE, Semiring, n_parts


class Share:
    """One task's part of the result."""

    __slots__ = (
        "chain",
        "emission",
        "ends",
        "first_sequence",
        "log_likelihood",
        "met_huge",
        "start",
    )

    start: Array
    chain: Statistics
    emission: Statistics
    ends: dict[int, tuple[int, int]]  # Of a path: the states before and at the end of each block.

    def __init__(self, first_sequence: int, n_sequences: int) -> None:
        self.first_sequence, self.log_likelihood = first_sequence, np.zeros(n_sequences)
        self.met_huge = False  # Whether a density was large enough to round others away.


class Job:
    """By itself, the forward pass with nothing kept but the log-likelihoods."""

    rings: tuple[Semiring, ...] = (SCALED, WIDE)  # Tried in turn until one does not underflow.
    n_buffers = 1  # Of one number for each row and state.
    n_passes = 1  # Products with the transition matrix, for each row.
    needs_lanes = False  # Whether a relay leaves work to do.
    most_ahead = 0  # The longest margin that a window needs after it.
    runs_backward = False
    looks_ahead = True  # Whether later rows may rule a state out.

    ring: Semiring  # That held, once the sweep is done.
    shares: list[Share]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def statistics_bytes(self, ring: Semiring) -> int:
        return 0

    def demand(self, ring: Semiring) -> Demand:
        start, chain, frames, bounds, _, _ = self.problem
        n_numbers = len(start) * n_parts(ring)
        width = n_numbers * self.n_buffers + frames.width + chain.width(ring) + 3
        cost = (chain.cost(ring) + 0.3 * n_numbers + 0.5) * self.n_passes + frames.cost
        return make_demand(
            bounds.item(-1), len(start), 8 * width, cost, self.statistics_bytes(ring)
        )

    def open_share(self, ring: Semiring, share: Share) -> None:
        """Give a task its own statistics."""

    def equip(self, lattice: Lattice) -> None:
        """Give a lattice room for what its recursions are to keep."""

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        """Take the results from a lattice whose seams hold."""

    def join(self, shares: list[Share], run_again: Callable[[int, Share], None]) -> None:
        """Mend what blocks could not know of each other, by running some of them again."""
