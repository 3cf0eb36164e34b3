"""Between `Frames` and plain `(T, K)` tables, with no recursion."""

from collections.abc import Callable, Iterator

import numpy as np

from fasthmm.engine.plan import lone_block_cuts
from fasthmm.engine.problem import Frames, Statistics
from fasthmm.engine.threads import keep_going
from fasthmm.engine.window import Window
from fasthmm.engine.workspace import Workspace
from fasthmm.kernels import layout
from fasthmm.kernels.jit import Array
from fasthmm.kernels.vectors import LANES

_WINDOW_ENTRIES = 2**17


def _windows(bounds: Array, begin: int, end: int, width: int) -> Iterator[Window]:
    size = max(_WINDOW_ENTRIES // width, LANES)
    with Workspace.borrow() as workspace:
        for first in range(begin, end, size):
            workspace.rewind()
            cuts = lone_block_cuts(min(size, end - first))
            yield Window(bounds, cuts + first, cuts.item(1), 0, 0, workspace, keep_going)


def log_densities(frames: Frames, n_states: int, bounds: Array, begin: int, end: int) -> Array:
    """log p(row | state) for the rows `begin:end`."""
    table = np.empty((end - begin, n_states))
    for window in _windows(bounds, begin, end, n_states + frames.width):
        lanes = window.buffer(n_states)
        frames.log_density(window, frames.read(window), lanes)
        layout.scatter(lanes, window.cuts - begin, table)
    return table


def weighted_statistics(
    frames: Frames, n_states: int, bounds: Array, weights_of: Callable[[Window], Array]
) -> Statistics:
    """The statistics of all rows, under the `[step, state, lane]` weights of each window."""
    sums = frames.new_statistics()
    for window in _windows(bounds, 0, bounds.item(-1), 3 * n_states + frames.width):
        observed, weights = frames.read(window), window.buffer(n_states)
        frames.log_density(window, observed, weights)  # Mixtures keep a part of this work.
        is_own = np.arange(window.n_steps)[:, None, None] < np.diff(window.cuts)
        np.multiply(weights_of(window), is_own, out=weights)
        frames.accumulate(window, observed, weights, sums)
    return sums
