"""Lanes cut anywhere. Each starts a margin early, and every seam is checked."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.margins import wider_margin
from fasthmm.engine.plan import Demand, even_plan
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.threads import Poll
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import seams
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring


class Unmixed(Exception):
    """A seam needs a wider margin than the plan has room for."""

    def __init__(self, margin: int) -> None:
        self.margin = margin


class Split(Route):
    """What has an open seam runs again with a wider margin, which the rest of its task keeps."""

    def __init__(self, job: Job, ring: Semiring, demand: Demand, margin: int) -> None:
        super().__init__(job, ring, demand, even_plan(demand, margin))
        steps = self.plan.steps[0]
        self.widest = min(max(steps // 2, margin), (demand.most_steps - steps) // 2)
        self.margins = [margin] * len(self.plan.steps)
        self.records = np.empty(
            (len(self.plan.tasks), *seams.records_shape(len(job.problem.start)))
        )

    def _mend(self, shares: list[Share]) -> None:
        gaps = np.zeros(len(shares))
        while len(shares) > 1 and seams.compare_tasks(self.records, gaps) > seams.TOLERANCE:
            self._run_wider(np.flatnonzero(gaps > seams.TOLERANCE).tolist(), gaps, shares)
        super()._mend(shares)

    def _run_wider(self, tasks: list[int], gaps: Array, shares: list[Share]) -> None:
        for task in tasks:
            self._widen(self.plan.tasks[task], gaps[task])
        redone = self._in_parallel(
            lambda index, poll: self._run_task(tasks[index], poll), len(tasks)
        )
        for task, share in zip(tasks, redone, strict=True):
            shares[task] = share

    def _widen(self, blocks: range, gap: float) -> None:
        margin = wider_margin(self.margins[blocks[-1]], gap)
        if margin > self.widest:
            raise Unmixed(margin)
        self.margins[blocks.start : blocks.stop] = [margin] * len(blocks)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, self.margins[block], workspace, poll)
        self.job.equip(lattice)
        lattice.recurse()
        return lattice

    def _run_task(self, task: int, poll: Poll) -> Share:
        blocks, records = self.plan.tasks[task], self.records[task]
        block, share = blocks.start, self._new_share(blocks)
        with Workspace.borrow() as workspace:
            while block < blocks.stop:
                lattice = self._recurse(block, workspace, poll)
                window, follows = lattice.window, block > blocks.start
                before, within = seams.compare_lanes(
                    self.ring,
                    lattice.alpha,
                    lattice.posterior,
                    window.cuts,
                    window.begin,
                    window.end,
                    follows,
                    records,
                )
                if max(before, within) <= seams.TOLERANCE:
                    self._harvest(lattice, block, share)
                    block += 1
                    continue
                if before > seams.TOLERANCE and self.job.runs_backward:
                    # The fault may lie in the block before, which is in the sums already.
                    block, share = blocks.start, self._new_share(blocks)
                self._widen(range(block, blocks.stop), max(before, within))
        return share
