"""One vector carried through all rows, for chains that do not forget."""

from collections.abc import Iterator

import numpy as np

from fasthmm.engine.job import Share
from fasthmm.engine.lattice import Lattice
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.threads import Poll, keep_going, run_tasks
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels.forward import LEAVING
from fasthmm.kernels.relay import baton_shape
from fasthmm.kernels.semirings import n_parts
from fasthmm.kernels.vectors import LANES


class Relay(Route):
    """The two directions are relayed at the same time, and then the lanes run."""

    def run(self) -> list[Share]:
        job, blocks = self.job, range(len(self.plan.steps))
        self.n_numbers = n_parts(self.ring) * self.problem.chain.n_states
        if not job.needs_lanes:
            share = self._new_share(blocks)
            for _, lattice in self._relayed(False, keep_going):
                share.met_huge |= lattice.tally(0, share.log_likelihood)
            return [share]
        self.edges = edges = np.empty((len(blocks), 1 + job.runs_backward, self.n_numbers, LANES))

        def keep_edges(direction: int, poll: Poll) -> None:
            for block, lattice in self._relayed(direction == LEAVING, poll):
                edges[block, direction] = lattice.edges[direction]

        run_tasks(keep_edges, edges.shape[1], self.problem.n_jobs)
        return super().run()

    def _relayed(self, backward: bool, poll: Poll) -> Iterator[tuple[int, Lattice]]:
        blocks, baton = range(len(self.plan.steps)), np.empty(baton_shape(self.n_numbers))
        with Workspace.borrow() as workspace:
            for block in reversed(blocks) if backward else blocks:
                lattice = self._load(block, 0, workspace, poll)
                (lattice.relay_backward if backward else lattice.relay_forward)(baton)
                yield block, lattice
