"""The ways to give every lane the α that enters it and the β that leaves it. `sweep` chooses."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fasthmm._engine.job import Job, PartialResult
from fasthmm._engine.lattice import Lattice
from fasthmm._engine.plan import Demand, Plan, even_plan, limit_threads, single_block_cuts
from fasthmm._engine.threads import Poll, keep_going, run_tasks
from fasthmm._engine.window import Window
from fasthmm._engine.workspace import Workspace
from fasthmm._kernels import boundaries, transfer
from fasthmm._kernels.forward import LEAVING
from fasthmm._kernels.posteriors import normalise
from fasthmm._kernels.scan import carry_shape
from fasthmm._kernels.semirings import MAX_PLUS, SCALED, WIDE, Semiring, n_parts
from fasthmm._simd import recordable
from fasthmm._simd.layout import cut_between_sequences
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

# The limits of a single block. A recorded step spends no time in Python, so it can afford more
# calls and a block that outgrows the cache, and the search runs such steps side by side.
_MOST_ROWS, _MOST_PRODUCTS, _MOST_PADDING = 16_384, 250_000, 1.6
_MOST_RECORDED_BYTES, _MOST_RECORDED_PRODUCTS = 12 * 2**20, 8_000_000
_MOST_SCANNED_ROWS = 2048  # Past this, a burn-in is quicker.
_MOST_TRANSFER_STATES = 8

_FEW_SEQUENCES = 512  # Each task can have an entry for all of these.


def run_single_block(job: Job, semiring: Semiring) -> list[PartialResult] | None:
    """One window for all rows, or None if they are enough to repay tasks and blocks.

    Lanes hold whole sequences if those pack well. Otherwise transfer matrices or a sequential scan
    find the vectors at their ends.
    """
    _, chain, likelihoods, bounds, _, _ = problem = job.problem
    n_rows, is_recorded = bounds.item(-1), recordable.is_recording()
    n_products = n_rows * (chain.n_edges + likelihoods.cost)
    if is_recorded:
        n_bytes = n_rows * job.demand(semiring).row_bytes
        if n_bytes > _MOST_RECORDED_BYTES or n_products > _MOST_RECORDED_PRODUCTS:
            return None
    elif n_rows > _MOST_ROWS or n_products > _MOST_PRODUCTS:
        return None
    cuts, is_cut = single_block_cuts(n_rows), True
    if len(bounds) > LANES // 2:
        whole_cuts = np.empty(LANES + 1, np.int64)
        n_padded, n_steps = recordable.once(
            cut_between_sequences, bounds, cuts, whole_cuts, np.empty(1, np.int64)
        )
        is_cut = n_padded > _MOST_PADDING * n_rows
    transfers = (is_recorded or job.prefers_transfers) and chain.n_states <= _MOST_TRANSFER_STATES
    if not is_cut:
        cuts = whole_cuts
    elif transfers or n_rows <= _MOST_SCANNED_ROWS:
        n_steps = cuts.item(1)
    else:
        return None

    partial = PartialResult(0, len(bounds) - 1)
    job.initialize(semiring, partial)
    with Workspace.borrow() as workspace:
        window = Window(bounds, cuts, n_steps, 0, 0, workspace, keep_going)
        lattice = Lattice(problem, semiring, window, job.runs_backward)
        job.make_room(lattice)
        if not is_cut:
            lattice.recurse()
        elif transfers:
            matrices = window.take(1, *transfer_shape(semiring, chain.n_states))
            lattice.find_transfers(matrices[0])
            if not chain_transfers(semiring, matrices, lattice.ends[:, None]):
                return None
            lattice.recurse()
        elif job.runs_backward:
            lattice.scan_and_smooth()
        else:
            lattice.scan_forward(lattice.carry)
            if job.needs_lanes:
                lattice.recurse()
        partial.met_huge = lattice.add_log_likelihoods(0, partial.log_likelihood)
        job.collect(lattice, 0, partial)
    return [partial]


def transfer_shape(semiring: Semiring, n_states: int) -> tuple[int, int, int]:
    """Of a block's transfer matrices, which are kept in numbers that cannot underflow."""
    return n_states, n_states * (1 if semiring is MAX_PLUS else 2), LANES


def chain_transfers(semiring: Semiring, matrices: Array, ends: Array) -> bool:
    """Fill `ends[direction, block]` from all blocks' matrices, and say if that could be done."""
    safe, n_numbers = MAX_PLUS if semiring is MAX_PLUS else WIDE, matrices.shape[2]
    found = ends if semiring is safe else np.empty((*ends.shape[:2], n_numbers, LANES))
    vectors = np.empty((2, n_numbers))
    for direction, own in enumerate(found):
        if not transfer.chain_transfers(safe, matrices, direction == LEAVING, vectors, own):
            return False
    if semiring is SCALED:
        normalise(WIDE, found.reshape(-1, n_numbers, LANES), ends.reshape(-1, *ends.shape[2:]))
    return True


class Route:
    """Runs a plan on all threads. By itself it serves lanes that hold whole sequences.

    Lanes start from flat vectors, or from `ends[block, direction]` if a subclass has set that.
    """

    ends: Array | None = None

    def __init__(self, job: Job, semiring: Semiring, demand: Demand, plan: Plan) -> None:
        self.job, self.problem, self.semiring = job, job.problem, semiring
        self.demand, self.plan = demand, plan

    def run(self) -> list[PartialResult]:
        partials = self._in_parallel(self._run_task, len(self.plan.tasks))
        self._reconcile(partials)
        return partials

    def _reconcile(self, partials: list[PartialResult]) -> None:
        """Settle what the blocks could not know of each other."""
        self.job.join(partials, self._run_again)

    def _in_parallel(self, task: Callable[[int, Poll], Any], count: int) -> list[Any]:
        if count == 1:
            return [task(0, keep_going)]
        n_threads = limit_threads(self.demand, max(self.plan.steps), self.problem.n_jobs)
        return run_tasks(task, count, n_threads)

    def _new_partial(self, blocks: range) -> PartialResult:
        bounds, cuts = self.problem.bounds, self.plan.cuts
        first, end = 0, len(bounds) - 1
        if end > _FEW_SEQUENCES:
            first = int(bounds.searchsorted(cuts[blocks.start * LANES], "right")) - 1
            end = int(bounds.searchsorted(cuts[blocks.stop * LANES]))
        partial = PartialResult(first, end - first)
        self.job.initialize(self.semiring, partial)
        return partial

    def _load(
        self,
        block: int,
        burn_in: int,
        workspace: Workspace,
        poll: Poll,
        *,
        keep_emission: bool = False,
    ) -> Lattice:
        poll()
        workspace.rewind()
        cuts = self.plan.cuts[block * LANES : (block + 1) * LANES + 1]
        steps = self.plan.steps[block]
        ahead = burn_in and min(burn_in, self.job.longest_burn_in_after)
        window = Window(self.problem.bounds, cuts, steps, burn_in, ahead, workspace, poll)
        return Lattice(self.problem, self.semiring, window, keep_emission or self.job.runs_backward)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, 0, workspace, poll)
        if self.ends is not None:
            lattice.ends[: self.ends.shape[1]] = self.ends[block]
        self.job.make_room(lattice)
        lattice.recurse()
        return lattice

    def _collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        partial.met_huge |= lattice.add_log_likelihoods(
            partial.first_sequence, partial.log_likelihood
        )
        self.job.collect(lattice, block, partial)

    def _run_task(self, task: int, poll: Poll) -> PartialResult:
        partial = self._new_partial(self.plan.tasks[task])
        with Workspace.borrow() as workspace:
            for block in self.plan.tasks[task]:
                if self.plan.steps[block]:
                    self._collect(self._recurse(block, workspace, poll), block, partial)
        return partial

    def _run_again(self, block: int, partial: PartialResult) -> None:
        with Workspace.borrow() as workspace:
            lattice = self._recurse(block, workspace, keep_going)
            self.job.collect(lattice, block, partial)


class SlowMixing(Exception):
    """A chunk boundary needs a longer burn-in than the plan has room for."""

    def __init__(self, burn_in: int) -> None:
        self.burn_in = burn_in


class Split(Route):
    """Sequences are cut anywhere, and each lane starts early enough to forget how it started.

    Every chunk boundary is checked. A window that fails runs again with a longer burn-in, which
    the rest of its task keeps.
    """

    def __init__(self, job: Job, semiring: Semiring, demand: Demand, burn_in: int) -> None:
        super().__init__(job, semiring, demand, even_plan(demand, burn_in))
        steps = self.plan.steps[0]
        self.longest = min(max(steps // 2, burn_in), (demand.most_steps - steps) // 2)
        self.burn_ins = [burn_in] * len(self.plan.steps)
        self.records = np.empty(
            (len(self.plan.tasks), *boundaries.records_shape(len(job.problem.start)))
        )

    def _reconcile(self, partials: list[PartialResult]) -> None:
        gaps = np.zeros(len(partials))
        while (
            len(partials) > 1
            and boundaries.compare_tasks(self.records, gaps) > boundaries.TOLERANCE
        ):
            self._run_longer(np.flatnonzero(gaps > boundaries.TOLERANCE).tolist(), gaps, partials)
        super()._reconcile(partials)

    def _run_longer(self, tasks: list[int], gaps: Array, partials: list[PartialResult]) -> None:
        for task in tasks:
            self._lengthen(self.plan.tasks[task], gaps[task])
        redone = self._in_parallel(
            lambda index, poll: self._run_task(tasks[index], poll), len(tasks)
        )
        for task, partial in zip(tasks, redone, strict=True):
            partials[task] = partial

    def _lengthen(self, blocks: range, gap: float) -> None:
        burn_in = longer_burn_in(self.burn_ins[blocks[-1]], gap)
        if burn_in > self.longest:
            raise SlowMixing(burn_in)
        self.burn_ins[blocks.start : blocks.stop] = [burn_in] * len(blocks)

    def _recurse(self, block: int, workspace: Workspace, poll: Poll) -> Lattice:
        lattice = self._load(block, self.burn_ins[block], workspace, poll)
        self.job.make_room(lattice)
        lattice.recurse()
        return lattice

    def _run_task(self, task: int, poll: Poll) -> PartialResult:
        blocks, records = self.plan.tasks[task], self.records[task]
        block, partial = blocks.start, self._new_partial(blocks)
        with Workspace.borrow() as workspace:
            while block < blocks.stop:
                lattice = self._recurse(block, workspace, poll)
                window, follows = lattice.window, block > blocks.start
                before, within = boundaries.compare_lanes(
                    self.semiring,
                    lattice.alpha,
                    lattice.gamma,
                    window.cuts,
                    window.begin,
                    window.end,
                    follows,
                    records,
                )
                if max(before, within) <= boundaries.TOLERANCE:
                    self._collect(lattice, block, partial)
                    block += 1
                    continue
                if before > boundaries.TOLERANCE and self.job.runs_backward:
                    # The fault may lie in the block before, which is in the sums already.
                    block, partial = blocks.start, self._new_partial(blocks)
                self._lengthen(range(block, blocks.stop), max(before, within))
        return partial


def longer_burn_in(burn_in: int, gap: float) -> int:
    """A burn-in that should close the `gap` which `burn_in` left at a chunk boundary."""
    growth = 1.4 * math.log(boundaries.TOLERANCE) / math.log(gap) if gap < 0.1 else 8
    return int(burn_in * min(max(growth, 2), 8))


class Transfer(Route):
    """For chains of few states that forget slowly or never.

    It finds each lane's transfer matrix on all threads, chains them, and then runs the lanes.
    """

    def find_ends(self) -> bool:
        """Fill `ends`, and say whether that could be done."""
        n_blocks, n_states = len(self.plan.steps), self.problem.chain.n_states
        self.matrices = np.empty((n_blocks, *transfer_shape(self.semiring, n_states)))
        self._in_parallel(self._find_matrices, len(self.plan.tasks))
        n_numbers = n_parts(self.semiring) * n_states
        ends = np.empty((1 + self.job.runs_backward, n_blocks, n_numbers, LANES))
        self.ends = ends.swapaxes(0, 1)
        return chain_transfers(self.semiring, self.matrices, ends)

    def _find_matrices(self, task: int, poll: Poll) -> None:
        with Workspace.borrow() as workspace:
            for block in self.plan.tasks[task]:
                lattice = self._load(block, 0, workspace, poll, keep_emission=True)
                lattice.find_transfers(self.matrices[block])


class SequentialScan(Route):
    """For any chain. α and β are carried through all rows at once, and then the lanes run."""

    def run(self) -> list[PartialResult]:
        job, blocks = self.job, range(len(self.plan.steps))
        self.n_numbers = n_parts(self.semiring) * self.problem.chain.n_states
        if not job.needs_lanes:
            partial = self._new_partial(blocks)
            for _, lattice in self._scanned(False, keep_going):
                partial.met_huge |= lattice.add_log_likelihoods(0, partial.log_likelihood)
            return [partial]
        self.ends = ends = np.empty((len(blocks), 1 + job.runs_backward, self.n_numbers, LANES))

        def keep_ends(direction: int, poll: Poll) -> None:
            for block, lattice in self._scanned(direction == LEAVING, poll):
                ends[block, direction] = lattice.ends[direction]

        run_tasks(keep_ends, ends.shape[1], self.problem.n_jobs)
        return super().run()

    def _scanned(self, backward: bool, poll: Poll) -> Iterator[tuple[int, Lattice]]:
        blocks, carry = range(len(self.plan.steps)), np.empty(carry_shape(self.n_numbers))
        with Workspace.borrow() as workspace:
            for block in reversed(blocks) if backward else blocks:
                lattice = self._load(block, 0, workspace, poll)
                (lattice.scan_backward if backward else lattice.scan_forward)(carry)
                yield block, lattice
