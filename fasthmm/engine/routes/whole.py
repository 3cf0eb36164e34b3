"""Lanes of whole sequences, and what all routes share."""

from collections.abc import Callable
from typing import Any

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.plan import Plan, limit_threads
from fasthmm.engine.threads import Poll, keep_going, run_tasks
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels.semirings import Semiring
from fasthmm.kernels.vectors import LANES


class Route:
    """Runs a plan. Lanes start from flat vectors, or from `edges[direction][block]` if set."""

    edges: Any = None

    def __init__(self, job: Job, ring: Semiring, plan: Plan) -> None:
        self.job, self.problem, self.ring, self.plan = job, job.problem, ring, plan
        job.begin()

    def run(self) -> list[Share]:
        shares = self._run_tasks()
        self.job.join(self._run_again)
        return shares

    def _run_tasks(self) -> list[Share]:
        return self._in_parallel(self._run_task, len(self.plan.tasks))

    def _in_parallel(self, task: Callable[[int, Poll], Any], count: int) -> list[Any]:
        if count == 1:
            return [task(0, keep_going)]
        demand, n_jobs = self.job.demand(self.ring), self.problem.n_jobs
        return run_tasks(task, count, limit_threads(demand, max(self.plan.steps), n_jobs))

    def _new_share(self, blocks: range) -> Share:
        bounds, cuts = self.problem.bounds, self.plan.cuts
        first, end = 0, len(bounds) - 1
        if end > 1 and len(blocks) < len(self.plan.steps):
            first = int(bounds.searchsorted(cuts[blocks.start * LANES], "right")) - 1
            end = int(bounds.searchsorted(cuts[blocks.stop * LANES]))
        share = Share(first, end - first)
        self.job.open_share(self.ring, share)
        return share

    def _load(
        self,
        block: int,
        margin: int,
        workspace: Workspace,
        poll: Poll,
        *,
        keep_emission: bool = False,
    ) -> Lattice:
        poll()
        workspace.rewind()
        cuts, steps = self.plan.block_cuts(block), self.plan.steps[block]
        ahead = min(margin, self.job.most_ahead)
        window = Window(self.problem.bounds, cuts, steps, margin, ahead, workspace, poll)
        return Lattice(self.problem, self.ring, window, keep_emission or self.job.runs_backward)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, 0, workspace, poll)
        if self.edges is None:
            self.job.recurse(lattice, None, None)
        else:
            self.job.recurse(lattice, self.edges[0][block], self.edges[-1][block])
        return lattice

    def _harvest(self, lattice: Lattice, block: int, share: Share) -> None:
        lattice.tally(share.first_sequence, share.log_likelihood)
        self.job.harvest(lattice, block, share)

    def _run_task(self, task: int, poll: Poll) -> Share:
        share = self._new_share(self.plan.tasks[task])
        with Workspace.borrow() as workspace:
            for block in self.plan.tasks[task]:
                if self.plan.steps[block]:
                    self._harvest(self._recurse(block, workspace, poll), block, share)
        return share

    def _run_again(self, block: int) -> None:
        with Workspace.borrow() as workspace:
            lattice = self._recurse(block, workspace, keep_going)
            self.job.harvest(lattice, block, Share(0, 0))
