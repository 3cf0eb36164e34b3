"""Between `Likelihoods` and plain `(T, K)` tables, one window after another."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fasthmm._engine.lattice import Lattice
from fasthmm._engine.plan import single_block_cuts
from fasthmm._engine.problem import UNWEIGHTED, Likelihoods, Problem, Statistics, Wrapped
from fasthmm._engine.threads import keep_going
from fasthmm._engine.window import Window
from fasthmm._engine.workspace import Workspace
from fasthmm._kernels.posteriors import assign_gamma
from fasthmm._kernels.scan import carry_shape, scan_in_logs
from fasthmm._kernels.semirings import MAX_PLUS
from fasthmm._simd import layout
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_WINDOW_ENTRIES = 2**17
_NO_PATH, _NO_TABLE = np.empty(0, np.int64), np.empty((0, 0))


def windows(bounds: Array, begin: int, end: int, width: int, order: int = 1) -> Iterator[Window]:
    size = max(_WINDOW_ENTRIES // width, LANES)
    with Workspace.borrow() as workspace:
        for first in range(begin, end, size)[::order]:
            workspace.rewind()
            cuts = single_block_cuts(min(size, end - first))
            yield Window(bounds, cuts + first, cuts.item(1), 0, 0, workspace, keep_going)


def log_densities(
    likelihoods: Likelihoods, n_states: int, bounds: Array, begin: int, end: int
) -> Array:
    """log p(row | state) for the rows `begin:end`."""
    table = np.empty((end - begin, n_states))
    for window in windows(bounds, begin, end, n_states + likelihoods.width):
        lanes = window.buffer(n_states)
        likelihoods.log_density(window, likelihoods.read(window), lanes)
        layout.scatter(lanes, window.cuts - begin, table)
    return table


def weighted_statistics(
    likelihoods: Likelihoods,
    bounds: Array,
    responsibilities: Array,
    extra: Array,
    row_weights: Array = UNWEIGHTED,
    rows: slice = slice(None),
) -> Statistics:
    """The statistics of the `rows`, under (`responsibilities` + `extra`) times `row_weights`.

    `responsibilities` is a `(T, K)` table, or one state for each row with -1 for none, and `extra`
    has a number for each state.
    """
    sums, n_states, path, table = likelihoods.new_statistics(), len(extra), _NO_PATH, _NO_TABLE
    begin, end, _ = rows.indices(bounds.item(-1))
    if responsibilities.shape not in ((end - begin,), (end - begin, n_states)):
        raise ValueError(f"responsibilities of shape {responsibilities.shape} do not fit the data")
    if responsibilities.ndim == 1:
        path = np.array(responsibilities, np.int64)
    else:
        table = np.require(responsibilities, np.float64, ["C", "W"])
    for window in windows(bounds, begin, end, 2 * n_states + likelihoods.width):
        observed, weights = likelihoods.read(window), window.buffer(n_states)
        likelihoods.log_density(window, observed, weights)  # Mixtures keep a part of this work.
        assign_gamma(window.cuts - begin, path, table, extra, row_weights, weights)
        likelihoods.accumulate(window, observed, weights, sums)
    return sums


def scan_logs(
    problem: Problem, *, backward: bool = False, zeros_only: bool = False
) -> Iterator[tuple[slice, Array]]:
    """Stretches of rows with their log (αₜ₋₁ A) or log βₜ, in which no state rounds another.

    With `zeros_only`, the tables say only where α or β is zero, by -inf.
    """
    start, chain, likelihoods, bounds, _, _ = problem
    carry = np.zeros(carry_shape(len(start)))
    width = len(start) + likelihoods.width + chain.width(MAX_PLUS) + chain.n_edges // 64
    for window in windows(bounds, 0, bounds.item(-1), width, -1 if backward else 1):
        lattice, cuts = Lattice(problem, MAX_PLUS, window), window.cuts
        logs, table = lattice.emission, np.empty((cuts[-1] - cuts[0], len(start)))
        if zeros_only:
            logs[logs > -np.inf] = 0.0
        scan_in_logs(lattice.transitions, logs, lattice.restarts, cuts, backward, carry, table)
        if zeros_only:
            layout.scatter(logs, cuts - cuts[0], own := np.empty_like(table))
            table += own
        yield slice(cuts[0], cuts[-1]), table


class PossibleStates(Wrapped):
    """A problem's densities, but zero where α is, or with `looks_ahead` where α or β is."""

    def __init__(self, problem: Problem, looks_ahead: bool) -> None:
        super().__init__(problem.likelihoods)
        self.width += len(problem.start)
        self.possible = np.ones((problem.bounds[-1], len(problem.start)), np.uint8)
        for backward in (False, True)[: 1 + looks_ahead]:
            for rows, logs in scan_logs(problem, backward=backward, zeros_only=True):
                self.possible[rows] &= logs > -np.inf

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)
        out[window.gather(self.possible) == 0] = -np.inf
