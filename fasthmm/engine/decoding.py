"""The Viterbi job."""

from collections.abc import Callable

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import Problem
from fasthmm.engine.sweep import sweep
from fasthmm.kernels import backtrace
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import MAX_PLUS
from fasthmm.kernels.vectors import LANES


def decode(problem: Problem, path: Array) -> Array:
    """Fill in the likeliest path, and return its joint log-probability for each sequence."""
    return sweep(_Decoding(problem, path)).log_likelihood


class _Decoding(Job):
    rings = (MAX_PLUS,)
    n_passes = 2
    needs_lanes = True
    most_ahead = 64  # It only makes the guess at a lane's last state a good one.

    def __init__(self, problem: Problem, path: Array) -> None:
        self.problem, self.path = problem, path[:, None]

    def begin(self) -> None:
        self.last_states: dict[int, int] = {}  # In which each block ended.
        self.wanted_states: dict[int, int] = {}  # In which the next block needs it to end.
        self.joining = False

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window = lattice.window
        states = window.take(window.n_steps + 1, 1, LANES)
        backtrace.backtrace(
            lattice.moves,
            lattice.alpha,
            lattice.restarts,
            window.cuts,
            window.begin,
            window.end,
            self.wanted_states.get(block, -1) if self.joining else -1,
            window.take(1, LANES),
            states,
        )
        window.scatter(states[1:], self.path)
        self.last_states[block] = int(states.item(window.end, 0, LANES - 1))
        if block > 0 and not lattice.restarts.item(window.begin) & 1:
            self.wanted_states[block - 1] = int(states.item(window.begin, 0, 0))

    def join(self, run_again: Callable[[int], None]) -> None:
        self.joining = True
        for block in sorted(self.wanted_states, reverse=True):
            if self.wanted_states[block] != self.last_states[block]:
                run_again(block)
