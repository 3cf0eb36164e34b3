"""One window for all rows, where tasks and blocks would take longer than the work."""

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.threads import keep_going
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring


def run_lone_window(job: Job, ring: Semiring, cuts: Array, n_steps: int, relayed: bool) -> Share:
    """Unless the edges are `relayed`, the lanes must hold whole sequences."""
    problem = job.problem
    share = Share(0, len(problem.bounds) - 1)
    job.open_share(ring, share)
    with Workspace.borrow() as workspace:
        window = Window(problem.bounds, cuts, n_steps, 0, 0, workspace, keep_going)
        lattice = Lattice(problem, ring, window, job.runs_backward)
        if relayed:
            lattice.relay(False, lattice.baton)
            if job.runs_backward:
                lattice.relay(True, lattice.baton)
        if job.needs_lanes or not relayed:
            job.recurse(lattice)
            job.harvest(lattice, 0, share)
        lattice.tally(0, share.log_likelihood)
    return share
