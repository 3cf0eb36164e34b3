"""The log-densities of one plain observation, without the general input layer.

This fast path declines whatever it is unsure of. The stream then reads and checks that in full.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm._data import Dataset, Schema
from fasthmm._engine import Window, log_densities
from fasthmm._engine.plan import single_block_cuts
from fasthmm._engine.threads import keep_going
from fasthmm._engine.workspace import Workspace
from fasthmm._model.model import Model
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_NUMBERS = frozenset({float, np.float64, np.float32, np.int64, np.int32})
_SCALARS = frozenset({int, float, bool, str, type(None), np.str_, np.bool_}).union(
    np.dtype(code).type for code in np.typecodes["AllInteger"] + "fd"
)
_MEMO_ENTRIES = 2**16


class FastPath:
    """By itself, it declines everything."""

    table: Array

    def find(self, observation: Any) -> int | None:
        """The row of `table` that holds the observation's log-densities."""
        return None

    def learn(self, observation: Any, densities: Array) -> None:
        """Take note of an observation that was read in full."""


def choose_fast_path(
    model: Model, schema: Schema, read: Callable[[Any], Dataset], n_columns: int
) -> FastPath:
    emission = model.emission
    if emission.unbounded and not schema.symbols:
        return _OneRowWindow(model, schema, n_columns)
    if emission.n_lags or not np.all(emission.discrete):
        return FastPath()
    if (emissionprob := emission.symbol_probabilities()) is not None:
        symbols = schema.symbols.get(0, np.arange(emissionprob.shape[1]))
        if symbols.dtype != object:
            data = read(symbols[:, None])
            table = log_densities(
                emission.likelihoods(data), model.n_states, data.bounds, 0, len(symbols)
            )
            return _Memoised(symbols.tolist(), table, n_columns)
    return _Memoised([], np.empty((0, model.n_states)), n_columns)


class _Memoised(FastPath):
    """Symbols and counts repeat, so a table of bounded size soon has nearly all that arrive."""

    def __init__(self, known: list[Any], table: Array, n_columns: int) -> None:
        n_states = table.shape[1]
        n_spare = _MEMO_ENTRIES // (n_states + 8 * n_columns) + 16
        self.table = np.concatenate([table, np.empty((n_spare, n_states))])
        self._rows = {symbol: row for row, symbol in enumerate(known)}

    def find(self, observation: Any) -> int | None:
        return self._rows.get(observation if type(observation) in _SCALARS else _key(observation))

    def learn(self, observation: Any, densities: Array) -> None:
        key, row = (
            observation if type(observation) in _SCALARS else _key(observation),
            len(self._rows),
        )
        values = key if type(key) is tuple else (key,)
        # NaN equals nothing, so it could never be found again.
        if key != () and row < len(self.table) and all(value == value for value in values):
            self.table[self._rows.setdefault(key, row)] = densities


def _key(observation: Any) -> Any:
    """The one value of a plain row, a tuple of several, or () for anything else."""
    kind = type(observation)
    if kind is np.ndarray and observation.ndim == 1 and observation.dtype.kind in "iufbU":
        values = observation.tolist()
    elif (kind is list or kind is tuple) and _SCALARS.issuperset(map(type, observation)):
        values = observation
    else:
        return ()
    return values[0] if len(values) == 1 else tuple(values)


class _OneRowWindow(FastPath):
    """The family's own kernel on lasting buffers, for families that take any finite numbers."""

    def __init__(self, model: Model, schema: Schema, n_columns: int) -> None:
        values = np.zeros((1, n_columns))
        data = Dataset(values, np.array([0, 1]), schema)
        self._likelihoods, self._workspace = model.emission.likelihoods(data), Workspace()
        self._window = Window(
            data.bounds, single_block_cuts(1), 1, 0, 0, self._workspace, keep_going
        )
        self._observed, self._out = (np.zeros((1, n, LANES)) for n in (n_columns, model.n_states))
        self.table, self._width = self._out[:, :, 0], n_columns
        # If `read` would only put the row into a lane, it can go there at once.
        self._reads = not model.emission.reads_plain_rows
        self._row = values[0] if self._reads else self._observed[0, :, 0]

    def find(self, observation: Any) -> int | None:
        if type(observation) in _NUMBERS or (type(observation) is int and abs(observation) < 2**63):
            total, width = observation, 1
        elif type(observation) is np.ndarray:
            if observation.ndim != 1 or observation.dtype.kind not in "fiu":
                return None
            width = len(observation)
            total = observation.item() if width == 1 else sum(observation.tolist())
        elif type(observation) in (list, tuple) and {float}.issuperset(map(type, observation)):
            total, width = sum(observation), len(observation)
        else:
            return None
        if width != self._width or not -math.inf < total < math.inf:
            return None
        if width == 1:
            self._row[0] = total
        else:
            self._row[:] = observation
        self._workspace.rewind()
        observed = self._likelihoods.read(self._window) if self._reads else self._observed
        self._likelihoods.log_density(self._window, observed, self._out)
        return 0
