"""One vector carried through all rows, for chains that do not forget."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.plan import lone_block_cuts
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.threads import Poll, keep_going, run_tasks
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels.semirings import Semiring, n_parts
from fasthmm.kernels.vectors import LANES


def relay_one_window(job: Job, ring: Semiring, n_rows: int) -> Share:
    """For input so small that planning would take longer than the work."""
    problem, cuts = job.problem, lone_block_cuts(n_rows)
    share = Share(0, len(problem.bounds) - 1)
    job.begin()
    job.open_share(ring, share)
    with Workspace.borrow() as workspace:
        window = Window(problem.bounds, cuts, cuts.item(1), 0, 0, workspace, keep_going)
        lattice = Lattice(problem, ring, window, job.runs_backward)
        baton, edges = lattice.new_baton(), np.empty((2, lattice.n_numbers, LANES))
        lattice.relay(False, baton, edges[0])
        if job.runs_backward:
            lattice.relay(True, baton, edges[1])
        if job.needs_lanes:
            job.recurse(lattice, edges[0], edges[1])
            job.harvest(lattice, 0, share)
        lattice.tally(0, share.log_likelihood)
    return share


class Relay(Route):
    """The two directions are relayed at the same time, and then the lanes run."""

    def run(self) -> list[Share]:
        job, n_blocks = self.job, len(self.plan.steps)
        n_numbers = n_parts(self.ring) * self.problem.chain.n_states
        n_kept = n_blocks if job.needs_lanes else 1
        self.edges = np.empty((1 + job.runs_backward, n_kept, n_numbers, LANES))
        if not job.needs_lanes:
            share = self._new_share(range(n_blocks))
            self._relay(0, keep_going, share)
            return [share]
        run_tasks(self._relay, len(self.edges), self.problem.n_jobs)
        return super().run()

    def _relay(self, backward: int, poll: Poll, share: Share | None = None) -> None:
        blocks, baton = range(len(self.plan.steps)), None
        with Workspace.borrow() as workspace:
            for block in reversed(blocks) if backward else blocks:
                lattice = self._load(block, 0, workspace, poll)
                baton = baton or lattice.new_baton()
                lattice.relay(bool(backward), baton, self.edges[backward, 0 if share else block])
                if share:
                    lattice.tally(0, share.log_likelihood)
