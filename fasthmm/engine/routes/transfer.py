"""Transfer matrices, for chains of few states that forget slowly or never."""

import numpy as np

from fasthmm.engine.chains import as_numbers
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.threads import Poll
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import frames, transfer
from fasthmm.kernels.forward import ENTERING
from fasthmm.kernels.semirings import MAX_PLUS, SCALED, WIDE, n_parts
from fasthmm.kernels.vectors import LANES

MOST_STATES = 4  # Each state costs a forward pass, so with more a relay is quicker.


class Transfer(Route):
    """Finds each lane's matrix on all threads, chains them, and then runs the lanes."""

    def find_edges(self) -> bool:
        """Whether the route can run."""
        n_blocks, n_states = len(self.plan.steps), self.problem.chain.n_states
        safe = MAX_PLUS if self.ring is MAX_PLUS else WIDE
        shape = (n_parts(safe) * n_states, LANES)
        self.matrices = np.empty((n_blocks, n_states, *shape))
        self._in_parallel(self._find_matrices, len(self.plan.tasks))
        if not self.matrices.max() < np.inf:  # Huge densities have overflowed.
            return False
        found = []
        for backward in (False, True)[: 1 + self.job.runs_backward]:
            edges = np.empty((n_blocks, *shape))
            vectors = np.empty((2, shape[0]))
            if not transfer.chain_transfers(safe, self.matrices, backward, vectors, edges):
                return False
            if self.ring is SCALED:
                frames.normalise(WIDE, edges, edges := np.empty((n_blocks, n_states, LANES)))
            found.append(edges)
        self.edges = np.stack(found, axis=1)
        return True

    def _find_matrices(self, task: int, poll: Poll) -> None:
        n_states = self.problem.chain.n_states
        identity = as_numbers(self.ring, np.eye(n_states).ravel()).reshape(n_states, -1, 1)
        with Workspace.borrow() as workspace:
            for block in self.plan.tasks[task]:
                lattice = self._load(block, 0, workspace, poll, keep_emission=True)
                for one_state, row in zip(identity, self.matrices[block], strict=True):
                    lattice.edges[ENTERING] = one_state
                    lattice.recurse()
                    transfer.record_row(
                        self.ring, lattice.alpha, lattice.mass, lattice.restarts, row
                    )
