"""Emission probabilities that are looked up in a table, by symbol."""

from typing import Any

import numpy as np

from fasthmm.engine import Frames, Statistics, Window
from fasthmm.kernels.elementary import log
from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.rows import (
    add_rows,
    flat,
    inside_or,
    lane_origins,
    shifted,
    spread,
    take_integers,
    take_rows,
)
from fasthmm.kernels.vectors import LANES, load, store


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
        _count(self.symbols, window.cuts, weights[window.begin : window.end], sums["symbols"])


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
def _find_rows(table: Array, symbols: Array, origins: Any, t: int) -> Any:
    """Where each lane's row of the flat table begins. The last row is for missing symbols."""
    rows, last = shifted(origins, t), len(table) - 1
    if rows[0] < 0 or rows[LANES - 1] >= len(symbols):  # The lanes are in the data's order.
        rows = inside_or(rows, len(symbols), 0)
    return spread(inside_or(take_integers(symbols, rows), last, last), table.shape[1])


@kernel
def _look_up(table: Array, symbols: Array, cuts: Array, shift: int, out: Array) -> None:
    origins = shifted(lane_origins(cuts), shift)
    for t in range(len(out)):
        take_rows(flat(table), _find_rows(table, symbols, origins, t), out, t)


@kernel
def _count(symbols: Array, cuts: Array, weights: Array, counts: Array) -> None:
    origins = lane_origins(cuts)
    for t in range(len(weights)):
        add_rows(flat(counts), _find_rows(counts, symbols, origins, t), weights, t)
