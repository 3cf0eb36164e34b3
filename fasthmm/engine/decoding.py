"""The Viterbi job."""

from collections.abc import Callable

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import Problem
from fasthmm.engine.sweep import sweep
from fasthmm.kernels import backtrace
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import MAX_PLUS, Semiring
from fasthmm.kernels.vectors import LANES

_ANY = -1  # In place of a state.


def decode(problem: Problem, path: Array) -> Array:
    """Fill in the likeliest path, and return its joint log-probability for each sequence."""
    return sweep(_Decoding(problem, path))


def _take_states(take: Callable[..., Array], n_steps: int) -> tuple[Array, Array, Array]:
    states = take(n_steps + 1, 1, LANES)
    return states, take(1, LANES), states[1:]


class _Decoding(Job):
    rings = (MAX_PLUS,)
    n_passes = 2
    needs_lanes = True
    most_ahead = 64  # It only makes the guess at a lane's last state a good one.

    def __init__(self, problem: Problem, path: Array) -> None:
        self.problem, self.path = problem, path[:, None]

    def open_share(self, ring: Semiring, share: Share) -> None:
        share.ends = {}

    def harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        window = lattice.window
        states, scratch, by_step = window.take_set(_take_states, window.n_steps)
        ends = backtrace.backtrace(
            lattice.moves,
            lattice.alpha,
            lattice.restarts,
            window.cuts,
            window.begin,
            window.end,
            share.ends[block][1] if block in share.ends else _ANY,
            scratch,
            states,
        )
        window.scatter(by_step, self.path)
        share.ends[block] = ends

    def join(self, shares: list[Share], run_again: Callable[[int, Share], None]) -> None:
        """From the last block to the first, each must end where the next one needs it to."""
        wanted = _ANY
        for share in reversed(shares):
            for block in sorted(share.ends, reverse=True):
                if wanted not in (_ANY, share.ends[block][1]):
                    share.ends[block] = _ANY, wanted
                    run_again(block, share)
                wanted = share.ends[block][0]
