"""One window for all rows, where tasks and blocks would take longer than the work."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.plan import lone_block_cuts
from fasthmm.engine.threads import keep_going
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels.layout import cut_between_sequences
from fasthmm.kernels.semirings import Semiring
from fasthmm.kernels.vectors import LANES

_MOST_ROWS, _MOST_PRODUCTS = 16_384, 250_000
_MOST_RELAYED_ROWS = 2048  # Past this, margins are quicker.
_MOST_PADDING = 1.6


def run_if_small(job: Job, ring: Semiring) -> list[Share] | None:
    """With lanes of whole sequences, if they pack well, or else with a relay."""
    _, chain, frames, bounds, _, _ = problem = job.problem
    n_rows = bounds.item(-1)
    if n_rows > _MOST_ROWS or n_rows * (chain.n_edges + frames.cost) > _MOST_PRODUCTS:
        return None
    cuts, relayed = lone_block_cuts(n_rows), True
    if len(bounds) > LANES // 2:
        whole_cuts = np.empty(LANES + 1, np.int64)
        n_padded, n_steps = cut_between_sequences(bounds, cuts, whole_cuts, np.empty(1, np.int64))
        relayed = n_padded > _MOST_PADDING * n_rows
    if not relayed:
        cuts = whole_cuts
    elif n_rows <= _MOST_RELAYED_ROWS:
        n_steps = cuts.item(1)
    else:
        return None

    share = Share(0, len(bounds) - 1)
    job.open_share(ring, share)
    with Workspace.borrow() as workspace:
        window = Window(bounds, cuts, n_steps, 0, 0, workspace, keep_going)
        lattice = Lattice(problem, ring, window, job.runs_backward)
        job.equip(lattice)
        if not relayed:
            lattice.recurse()
        elif job.runs_backward:
            lattice.relay_and_smooth()
        else:
            lattice.relay_forward(lattice.baton)
            if job.needs_lanes:
                lattice.recurse()
        share.met_huge = lattice.tally(0, share.log_likelihood)
        job.harvest(lattice, 0, share)
    return [share]
