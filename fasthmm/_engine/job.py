"""What a sweep over the data does with each window."""

from collections.abc import Callable

from fasthmm._engine.lattice import Lattice
from fasthmm._engine.plan import Demand, make_demand
from fasthmm._engine.problem import Problem, Statistics
from fasthmm._kernels.semirings import SCALED, WIDE, Semiring, n_parts
from fasthmm._simd import recordable
from fasthmm._typing import Array


class PartialResult:
    """One task's part of the result."""

    __slots__ = (
        "chain",
        "emission",
        "first_sequence",
        "log_likelihood",
        "met_huge",
        "path_ends",
        "start",
    )

    start: Array
    chain: Statistics
    emission: Statistics
    path_ends: dict[int, tuple[int, int]]  # The states before and at the end of each block.

    def __init__(self, first_sequence: int, n_sequences: int) -> None:
        self.first_sequence, self.log_likelihood = first_sequence, recordable.zeros(n_sequences)
        self.met_huge = False  # Whether a density was large enough to round others away.


class Job:
    """By itself, the forward pass with nothing kept but the log-likelihoods."""

    semirings: tuple[Semiring, ...] = (SCALED, WIDE)  # Tried in turn until one does not underflow.
    n_buffers = 1  # Of one number for each row and state.
    n_passes = 1  # Products with the transition matrix, for each row.
    needs_lanes = False  # Whether it needs α at every row, of which a sequential scan keeps none.
    longest_burn_in_after = 0  # In steps, after a window's own rows.
    runs_backward = False  # Whether it needs β.
    prefers_transfers = False  # To a sequential scan, in a single block.
    looks_ahead = True  # Whether later rows may rule a state out.

    semiring: Semiring  # That held, once the sweep is done.
    partials: list[PartialResult]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def statistics_bytes(self, semiring: Semiring) -> int:
        return 0

    def demand(self, semiring: Semiring) -> Demand:
        start, chain, likelihoods, bounds, _, _ = self.problem
        n_numbers = len(start) * n_parts(semiring)
        width = n_numbers * self.n_buffers + likelihoods.width + chain.width(semiring) + 3
        cost = (chain.cost(semiring) + 0.3 * n_numbers + 0.5) * self.n_passes + likelihoods.cost
        return make_demand(
            bounds.item(-1), len(start), 8 * width, cost, self.statistics_bytes(semiring)
        )

    def initialize(self, semiring: Semiring, partial: PartialResult) -> None:
        """Give a task its own statistics."""

    def make_room(self, lattice: Lattice) -> None:
        """Give a lattice room for what its recursions are to keep."""

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        """Take the results from a lattice whose chunk boundaries agree."""

    def join(
        self, partials: list[PartialResult], run_again: Callable[[int, PartialResult], None]
    ) -> None:
        """Settle what blocks could not know of each other, by running some of them again."""
