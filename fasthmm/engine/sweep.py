"""Run a job over all rows, by the quickest route that is exact for this model and data.

1. Whole sequences in lanes, where they pack well.
2. Lanes cut anywhere. Each starts a margin early, and every seam is checked.
3. A relay that finds the true vector at each cut, for chains that do not forget.
"""

from typing import NamedTuple

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Lattice, Underflow
from fasthmm.engine.margins import SEAM_TOLERANCE, first_margin, wider_margin
from fasthmm.engine.plan import Demand, Plan, even_plan, lone_block_cuts, relay_plan, whole_plan
from fasthmm.engine.threads import Poll, keep_going, run_tasks
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import seams
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring, n_parts
from fasthmm.kernels.vectors import LANES

_FEW_ROWS, _FEW_EDGES = 2048, 100
_TIGHT_PADDING, _LOOSE_PADDING = 1.2, 4.0  # What whole sequences may cost against routes 2 and 3.


class Outcome(NamedTuple):
    ring: Semiring
    log_likelihood: Array
    shares: list[Share]


class _Unmixed(Exception):
    """A seam needs a wider margin than the plan has room for."""

    def __init__(self, margin: int) -> None:
        self.margin = margin


def sweep(job: Job) -> Outcome:
    for ring in job.rings[:-1]:
        try:
            return _sweep_in(job, ring)
        except Underflow:
            pass
    return _sweep_in(job, job.rings[-1])


def _sweep_in(job: Job, ring: Semiring) -> Outcome:
    problem = job.problem
    n_rows = problem.bounds.item(-1)
    if n_rows <= _FEW_ROWS and problem.chain.n_edges + problem.frames.cost < _FEW_EDGES:
        shares = [_relay_one_window(job, ring, n_rows)]
    else:
        shares = _run_best_route(job, ring, job.demand(ring))
    if len(shares) == 1:
        return Outcome(ring, shares[0].log_likelihood, shares)
    log_likelihood = np.zeros(len(job.problem.bounds) - 1)
    for share in shares:
        log_likelihood[share.first_sequence :][: len(share.log_likelihood)] += share.log_likelihood
    return Outcome(ring, log_likelihood, shares)


def _relay_one_window(job: Job, ring: Semiring, n_rows: int) -> Share:
    """Route 3 for input so small that planning would take longer than the work."""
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


def _run_best_route(job: Job, ring: Semiring, demand: Demand) -> list[Share]:
    bounds = job.problem.bounds
    if plan := whole_plan(demand, bounds, 1, _TIGHT_PADDING):
        return _Route(job, ring, plan).run()
    margin = first_margin(job.problem, ring, demand)
    while margin <= demand.widest_margin:
        try:
            return _Split(job, ring, demand, int(margin)).run()
        except _Unmixed as unmixed:
            margin = unmixed.margin
    mean_length = demand.n_rows // (len(bounds) - 1)
    if plan := whole_plan(demand, bounds, 8 * mean_length, _LOOSE_PADDING):
        return _Route(job, ring, plan).run()
    return _Relay(job, ring, relay_plan(demand)).run()


class _Route:
    """Runs a plan whose lanes need nothing from each other."""

    def __init__(self, job: Job, ring: Semiring, plan: Plan) -> None:
        self.job, self.problem, self.ring, self.plan = job, job.problem, ring, plan
        job.begin()

    def run(self) -> list[Share]:
        return run_tasks(self._run_task, len(self.plan.tasks), self.problem.n_jobs)

    def _new_share(self, blocks: range) -> Share:
        bounds, cuts = self.problem.bounds, self.plan.cuts
        first, end = 0, len(bounds) - 1
        if end > 1:
            first = int(bounds.searchsorted(cuts[blocks.start * LANES], "right")) - 1
            end = int(bounds.searchsorted(cuts[blocks.stop * LANES]))
        share = Share(first, end - first)
        self.job.open_share(self.ring, share)
        return share

    def _load(self, block: int, margin: int, workspace: Workspace, poll: Poll) -> Lattice:
        poll()
        workspace.rewind()
        cuts, steps = self.plan.block_cuts(block), self.plan.steps[block]
        ahead = margin if self.job.looks_ahead else 0
        window = Window(self.problem.bounds, cuts, steps, margin, ahead, workspace, poll)
        return Lattice(self.problem, self.ring, window, self.job.runs_backward)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, 0, workspace, poll)
        self.job.recurse(lattice, None, None)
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


class _Split(_Route):
    """Route 2. A task with an open seam runs again, with a wider margin."""

    def __init__(self, job: Job, ring: Semiring, demand: Demand, margin: int) -> None:
        super().__init__(job, ring, even_plan(demand, margin))
        steps = self.plan.steps[0]
        self.widest = min(max(steps // 2, margin), (demand.most_steps - steps) // 2)
        self.margins = [margin] * len(self.plan.steps)
        self.heads: dict[int, Array] = {}  # The records at each task's first and last edge.
        self.tails: dict[int, Array] = {}

    def run(self) -> list[Share]:
        shares = super().run()
        while gaps := self._open_seams():
            again = sorted(gaps)
            for task in again:
                self._widen(task, gaps[task])
            redone = run_tasks(
                lambda index, poll: self._run_task(again[index], poll),  # noqa: B023
                len(again),
                self.problem.n_jobs,
            )
            for task, share in zip(again, redone, strict=True):
                shares[task] = share
        self.job.join(self._run_again)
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
            raise _Unmixed(margin)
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


class _Relay(_Route):
    """Route 3. The two directions are relayed at the same time, and then the lanes run."""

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
        shares = super().run()
        job.join(self._run_again)
        return shares

    def _relay(self, backward: int, poll: Poll, share: Share | None = None) -> None:
        blocks, baton = range(len(self.plan.steps)), None
        with Workspace.borrow() as workspace:
            for block in reversed(blocks) if backward else blocks:
                lattice = self._load(block, 0, workspace, poll)
                baton = baton or lattice.new_baton()
                lattice.relay(bool(backward), baton, self.edges[backward, 0 if share else block])
                if share:
                    lattice.tally(0, share.log_likelihood)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, 0, workspace, poll)
        self.job.recurse(lattice, self.edges[0, block], self.edges[-1, block])
        return lattice
