"""Lanes cut anywhere. Each starts a margin early, and every seam is checked."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.margins import SEAM_TOLERANCE, wider_margin
from fasthmm.engine.plan import Demand, even_plan
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.threads import Poll
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import seams
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring
from fasthmm.kernels.vectors import LANES


class Unmixed(Exception):
    """A seam needs a wider margin than the plan has room for."""

    def __init__(self, margin: int) -> None:
        self.margin = margin


class Split(Route):
    """A task with an open seam runs again, with a wider margin."""

    def __init__(self, job: Job, ring: Semiring, demand: Demand, margin: int) -> None:
        super().__init__(job, ring, even_plan(demand, margin))
        steps = self.plan.steps[0]
        self.widest = min(max(steps // 2, margin), (demand.most_steps - steps) // 2)
        self.margins = [margin] * len(self.plan.steps)
        self.heads: dict[int, Array] = {}  # The records at each task's first and last edge.
        self.tails: dict[int, Array] = {}

    def _run_tasks(self) -> list[Share]:
        shares = super()._run_tasks()
        while gaps := self._open_seams():
            again = sorted(gaps)
            for task in again:
                self._widen(task, gaps[task])
            redone = self._in_parallel(
                lambda index, poll: self._run_task(again[index], poll),  # noqa: B023
                len(again),
            )
            for task, share in zip(again, redone, strict=True):
                shares[task] = share
        return shares

    def _open_seams(self) -> dict[int, float]:
        gaps: dict[int, float] = {}
        for task in range(1, len(self.plan.tasks)):
            gap = seams.seam_gap(self.tails[task - 1], LANES - 1, self.heads[task], 0, 1)
            if gap > SEAM_TOLERANCE:
                gaps[task - 1] = gaps[task] = gap
        return gaps

    def _widen(self, task: int, gap: float) -> None:
        blocks = self.plan.tasks[task]
        margin = wider_margin(self.margins[blocks.start], gap)
        if margin > self.widest:
            raise Unmixed(margin)
        self.margins[blocks.start : blocks.stop] = [margin] * len(blocks)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, self.margins[block], workspace, poll)
        self.job.recurse(lattice, None, None)
        return lattice

    def _run_task(self, task: int, poll: Poll) -> Share:
        with Workspace.borrow() as workspace:
            while True:
                share = self._new_share(self.plan.tasks[task])
                gap = self._attempt(task, share, workspace, poll)
                if gap <= SEAM_TOLERANCE:
                    return share
                self._widen(task, gap)

    def _attempt(self, task: int, share: Share, workspace: Workspace, poll: Poll) -> float:
        """Run the task's blocks up to the first open seam, and return its gap."""
        blocks = self.plan.tasks[task]
        for block in blocks:
            lattice = self._recurse(block, workspace, poll)
            window, steps = lattice.window, self.plan.steps[block]
            head, tail = np.empty((2, 2, lattice.n_states, LANES))
            seams.record_edge(self.ring, lattice.alpha, lattice.posterior, window.begin, head)
            seams.record_edge(self.ring, lattice.alpha, lattice.posterior, window.end, tail)
            n_seams = (window.cuts.item(-1) - window.cuts.item(0) - 1) // steps
            gap = seams.seam_gap(tail, 0, head, 1, n_seams)
            if block == blocks.start:
                self.heads[task] = head
            else:
                gap = max(gap, seams.seam_gap(self.tails[task], LANES - 1, head, 0, 1))
            if gap > SEAM_TOLERANCE:
                return gap
            self.tails[task] = tail
            self._harvest(lattice, block, share)
        return 0.0
