"""The Viterbi job."""

from collections.abc import Callable

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.problem import Problem
from fasthmm.engine.sweep import sweep
from fasthmm.kernels import layout
from fasthmm.kernels.backtrace import backtrace
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import MAX_PLUS, Semiring

_ANY = -1  # In place of a state.


def decode(problem: Problem, path: Array) -> Array:
    """Fill in the likeliest path, and return its joint log-probability for each sequence."""
    return sweep(_Decoding(problem, path))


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
        # These two have served their purpose, and are still in the cache.
        window, states, scratch = lattice.window, lattice.mass, lattice.closing
        wanted = share.ends[block][1] if block in share.ends else _ANY
        share.ends[block] = backtrace(
            lattice.moves,
            lattice.alpha,
            lattice.restarts,
            window.cuts,
            window.begin,
            window.end,
            wanted,
            scratch,
            states,
        )
        layout.scatter(states[window.begin + 1 : window.end + 1], window.cuts, self.path)

    def join(self, shares: list[Share], run_again: Callable[[int, Share], None]) -> None:
        """From the last block to the first, each must end where the next one needs it to."""
        wanted = _ANY
        for share in reversed(shares):
            for block in sorted(share.ends, reverse=True):
                if wanted not in (_ANY, share.ends[block][1]):
                    share.ends[block] = _ANY, wanted
                    run_again(block, share)
                wanted = share.ends[block][0]
