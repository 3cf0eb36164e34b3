"""A window: the stretches of rows that the lanes work on side by side."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from fasthmm._engine.threads import Poll
from fasthmm._engine.workspace import Workspace
from fasthmm._simd import layout, outer, recordable
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

Result = TypeVar("Result")

_SLICE_NANOSECONDS = 5e7 / LANES  # For each lane. Kernels return this often, for Ctrl-C.


class Window:
    """Lane l owns the rows `cuts[l]` to `cuts[l + 1]`, which are its steps `begin` to `end`.

    `cuts` never falls. The steps before and after are burn-in. Buffers are `[step, column, lane]`.
    Steps outside the data show row 0, and like the burn-in they never count.
    """

    __slots__ = ("begin", "bounds", "cuts", "end", "n_steps", "poll", "take", "take_set")

    def __init__(
        self,
        bounds: Array,
        cuts: Array,
        n_own: int,
        behind: int,
        ahead: int,
        workspace: Workspace,
        poll: Poll,
    ) -> None:
        self.bounds, self.cuts, self.poll = bounds, cuts, poll
        self.take, self.take_set = workspace.take, workspace.take_set
        self.begin, self.end, self.n_steps = behind, behind + n_own, behind + n_own + ahead

    def buffer(self, n_columns: int) -> Array:
        """Scratch memory, valid until the next window."""
        return self.take(self.n_steps, n_columns, LANES)

    def read_once(self, read: Callable[["Window"], Result]) -> Result:
        """`read(self)`, which must depend on the data alone. A recording keeps its result."""
        if not recordable.is_recording():
            return read(self)
        lasting, own = copy.copy(self), Workspace()
        lasting.take, lasting.take_set = own.take, own.take_set
        return recordable.once(read, lasting)

    def gather(self, table: Array, lag: int = 0, out: Array | None = None) -> Array:
        """The window's rows of a `(T, columns)` table of any real dtype, as float64."""
        out = self.buffer(table.shape[1]) if out is None else out
        layout.gather(table, self.cuts, -self.begin - lag, out)
        return out

    def scatter(self, lanes: Array, table: Array) -> None:
        """Write the steps from `begin` on into the rows of `table` that the lanes own."""
        layout.scatter(lanes[self.begin : self.end], self.cuts, table)

    def rows(self) -> Array:
        """The row of the data at each `[step, lane]`."""
        rows = np.arange(-self.begin, self.n_steps - self.begin)[:, None] + self.cuts[:-1]
        return np.where((rows >= 0) & (rows < self.bounds[-1]), rows, 0)

    def add_outer_products(self, left: Array, right: Array, out: Array) -> None:
        """out[i, j] += Σ left[t, i, lane] right[t, j, lane], leaving out the burn-in."""
        n_rows, n_columns = out.shape
        scratch: tuple[Array, ...]
        if n_rows < outer.WIDE_FROM or n_columns < outer.WIDE_FROM:
            add, scratch = outer.add_outer_products, ()
        else:
            add = outer.add_wide_outer_products
            scratch = self.take_set(outer.take_scratch, n_columns)
        for begin, end in self.slices(0.07 * n_rows * n_columns, self.begin, self.end):
            add(left, right, begin, end, out, *scratch)

    def slices(
        self, row_cost: float, begin: int, end: int, order: int = 1
    ) -> Iterable[tuple[int, int]]:
        """Split the steps `begin` to `end` into short kernel calls, last first if `order` is -1."""
        if row_cost * (end - begin) < _SLICE_NANOSECONDS:
            return ((begin, end),)
        return self._polling(row_cost, begin, end, order)

    def _polling(
        self, row_cost: float, begin: int, end: int, order: int
    ) -> Iterator[tuple[int, int]]:
        stride = int(_SLICE_NANOSECONDS / row_cost) + 1
        for first in range(begin, end, stride)[::order]:
            self.poll()
            yield first, min(first + stride, end)
