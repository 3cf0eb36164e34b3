"""Emission probabilities that are looked up in a table, by symbol."""

from typing import Any

import numpy as np

from fasthmm.engine import Frames, Statistics, Window
from fasthmm.kernels.elementary import log
from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.vectors import (
    LANES,
    add_at,
    inside_or,
    lane_origins,
    load,
    shifted,
    store,
    take,
    take_integers,
)

# In a small table the lanes would queue for the same few entries, so each gets its own.
_COUNTED_BY_LANE, _STEPS_BY_LANE = 64, 512


class SymbolFrames(Frames):
    """`probabilities` is `(K, M)`. Row M of the `(M + 1, K)` statistic counts missing symbols."""

    def __init__(self, probabilities: Array, symbols: Array) -> None:
        self.probabilities, self.symbols = probabilities, symbols[:, 0]
        self.shape = (probabilities.shape[1] + 1, len(probabilities))
        self.cost, self.n_statistics = 0.3 * len(probabilities) + 0.5, probabilities.size
        self._tables: list[Array | None] = [None, None]

    def _look_up(self, window: Window, in_logs: bool, out: Array) -> None:
        table = self._tables[in_logs]
        if table is None:
            _tabulate(self.probabilities, in_logs, table := np.empty(self.shape))
            self._tables[in_logs] = table
        _look_up(table, self.symbols, window.cuts, -window.begin, out)

    def probability(self, window: Window, observed: None, out: Array) -> bool:
        self._look_up(window, False, out)
        return True

    def log_density(self, window: Window, observed: None, out: Array) -> None:
        self._look_up(window, True, out)

    def new_statistics(self) -> Statistics:
        return {"symbols": np.zeros(self.shape)}

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        own = weights[window.begin : window.end]
        if self.n_statistics > _COUNTED_BY_LANE or len(own) < _STEPS_BY_LANE:
            _count(self.symbols, window.cuts, own, sums["symbols"])
            return
        by_lane = np.zeros((*self.shape, LANES))
        _count(self.symbols, window.cuts, own, by_lane)
        sums["symbols"] += by_lane.sum(axis=2)


@kernel
def _tabulate(probabilities: Array, in_logs: bool, table: Array) -> None:
    n_states, n_symbols = probabilities.shape
    for symbol in range(n_symbols + 1):
        for k in range(n_states):
            table[symbol, k] = probabilities[k, symbol] if symbol < n_symbols else 1.0
    if in_logs:
        for symbol in range(n_symbols + 1):
            for k in range(n_states):
                store(table, log(load(table, symbol, k)), symbol, k)


@inline
def _table_rows(symbols: Array, cuts: Array, shift: int, n_table_rows: int) -> Any:
    rows = shifted(lane_origins(cuts), shift)
    if rows[0] < 0 or rows[LANES - 1] >= len(symbols):  # The lanes are in the data's order.
        rows = inside_or(rows, len(symbols), 0)
    return inside_or(take_integers(symbols, rows), n_table_rows, n_table_rows - 1)


@kernel
def _look_up(table: Array, symbols: Array, cuts: Array, shift: int, out: Array) -> None:
    for t in range(len(out)):
        rows = _table_rows(symbols, cuts, shift + t, len(table))
        for k in range(out.shape[1]):
            store(out, take(table, rows, k), t, k)


@kernel
def _count(symbols: Array, cuts: Array, weights: Array, counts: Array) -> None:
    for t in range(len(weights)):
        rows = _table_rows(symbols, cuts, t, len(counts))
        for k in range(counts.shape[1]):
            add_at(counts, rows, k, load(weights, t, k))
