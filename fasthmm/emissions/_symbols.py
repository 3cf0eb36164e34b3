"""Emission probabilities that are looked up in a table, by symbol."""

from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import (
    add_rows,
    flat,
    inside_or,
    lane_origins,
    shifted,
    spread,
    take_integers,
    take_rows,
)
from fasthmm._simd.vectors import LANES, load, load_run, store
from fasthmm._typing import Array


class SymbolTables(dict[bool, Array]):
    """`(K, M)` probabilities by symbol, with a row M for missing ones. Key True has their logs."""

    def __init__(self, probabilities: Array) -> None:
        n_states, n_symbols = probabilities.shape
        self.probabilities, self.shape = probabilities, (n_symbols + 1, n_states)

    def __missing__(self, in_logs: bool) -> Array:
        _tabulate(self.probabilities, in_logs, table := np.empty(self.shape))
        self[in_logs] = table
        return table


class SymbolLikelihoods(Likelihoods):
    """Row M of the `(M + 1, K)` statistic counts missing symbols."""

    def __init__(self, tables: SymbolTables, symbols: Array) -> None:
        self.tables, self.symbols = tables, symbols[:, 0]
        self.cost, self.n_statistics = 0.2 * tables.shape[1] + 0.5, tables.probabilities.size

    def probability(self, window: Window, observed: None, out: Array) -> bool:
        _look_up(self.tables[False], self.symbols, window.cuts, -window.begin, out)
        return True

    def log_density(self, window: Window, observed: None, out: Array) -> None:
        _look_up(self.tables[True], self.symbols, window.cuts, -window.begin, out)

    def new_statistics(self) -> Statistics:
        return {"symbols": recordable.zeros(self.tables.shape)}

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        _count(self.symbols, window.cuts, weights[window.begin : window.end], sums["symbols"])


@kernel
def _tabulate(probabilities: Array, in_logs: bool, table: Array) -> None:
    n_states, n_symbols = probabilities.shape
    for symbol in range(n_symbols + 1):
        for k in range(n_states):
            table[symbol, k] = probabilities[k, symbol] if symbol < n_symbols else 1.0
    if in_logs:
        entries = flat(table)
        for i in range(0, len(entries) - LANES + 1, LANES):
            store(entries, log(load_run(entries, i)), i)
        for i in range(len(entries) - len(entries) % LANES, len(entries)):
            store(entries, log(load(entries, i)), i)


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
