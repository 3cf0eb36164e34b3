"""How early a lane must start for the chain to forget where it began.

These are only guesses. Every seam is checked, so a poor guess costs time and never accuracy.
"""

import math

import numpy as np

from fasthmm.engine.lattice import Lattice
from fasthmm.engine.plan import Demand
from fasthmm.engine.problem import Problem
from fasthmm.engine.threads import keep_going
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import seams
from fasthmm.kernels.forward import ENTERING
from fasthmm.kernels.semirings import MAX_PLUS, Semiring, n_parts
from fasthmm.kernels.vectors import LANES

_USUAL_MARGIN = 128
_PILOT_FROM_NANOSECONDS = 8e5
_PILOT_STEPS = 16
_PILOT_SKEW = 20.0
_PILOT_PLACES = np.arange(LANES + 1) // 2 * 2 + 1  # In shares of the data, the same for a pair.


def wider_margin(margin: int, gap: float) -> int:
    """A margin that should close a seam which `margin` left open by `gap`."""
    growth = 1.4 * math.log(seams.TOLERANCE) / math.log(gap) if gap < 0.1 else 8
    return int(margin * min(max(growth, 2), 8))


def first_margin(problem: Problem, ring: Semiring, demand: Demand, widest: int) -> float:
    """The margin to try first; infinite if none up to `widest` will do."""
    if demand.n_rows * demand.row_cost < _PILOT_FROM_NANOSECONDS:
        usual = widest >= _USUAL_MARGIN and problem.chain.may_forget()
        return _USUAL_MARGIN if usual else math.inf
    n_steps = _PILOT_STEPS if problem.chain.may_forget() else math.inf
    while n_steps <= widest:
        gap = max(_pilot_gap(problem, ring, demand.n_rows, int(n_steps)), 1e-18)
        if gap < 1e-3 and ring is MAX_PLUS:  # Paths merge all at once, and some take much longer.
            return min(2 * n_steps + 32, widest)
        if gap < 1e-3:
            needed = n_steps * math.log(seams.TOLERANCE) / math.log(gap)
            # Of many seams some take much longer, and long lanes can afford to allow for that.
            return int(min(2.2 * needed, max(1.4 * needed, widest / 48))) + 8
        if n_steps > widest / 2:
            break
        n_steps = min(4 * n_steps, widest // 2 + 1)
    return math.inf


def _pilot_gap(problem: Problem, ring: Semiring, n_rows: int, n_steps: int) -> float:
    """Run from two different starts at several places, and see how far apart they end."""
    n_states, places = len(problem.start), _PILOT_PLACES * max(n_rows - n_steps, 0) // LANES
    skew = math.log(_PILOT_SKEW) if ring is MAX_PLUS else _PILOT_SKEW
    with Workspace.borrow() as workspace:
        window = Window(problem.bounds, places, n_steps, 0, 0, workspace, keep_going)
        lattice = Lattice(problem, ring, window)
        lattice.edges[ENTERING, : n_parts(ring) * (n_states // 2) : n_parts(ring), 1::2] = skew
        lattice.recurse()
        records = workspace.take(*seams.records_shape(n_states))
        return seams.compare_pairs(ring, lattice.alpha, lattice.posterior, records)
