"""A partition's items as a list of sequences, and the few rows that show their schema."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data.dataset import row_slices
from fasthmm._data.tables import Table, as_table, is_nested, load, table_of
from fasthmm._model.emission import Emission
from fasthmm._typing import Array


class Excerpt(NamedTuple):
    """Some rows of a sequence, with its names and categories."""

    position: int  # Of the sequence.
    rows: Array
    values: Any


def as_sequences(items: list[Any]) -> list[Any]:
    """In a bag every item is a sequence, so one with a single dimension is one column."""
    if set(map(type, items)) == {np.ndarray} and set(map(attrgetter("ndim"), items)) == {2}:
        return items
    return list(map(_as_sequence, items, range(len(items))))


def _as_sequence(item: Any, position: int) -> Any:
    if not is_nested(item) or isinstance(item, Mapping):
        advice = ". For one symbol a character, pass list(text)" * isinstance(item, str | bytes)
        raise ValueError(
            "each item of a bag must be an array, a list or a frame, but sequence "
            f"{position} is of type {type(item).__name__}{advice}"
        )
    name = f"sequence {position}"
    if isinstance(item, list | tuple):
        return as_table(item, name)
    # The columns of a table are checked later, since the model may not read them all.
    if isinstance(loaded := load(item), Table):
        return loaded
    return loaded.values if loaded.values.ndim > 1 else table_of(loaded, name)


def excerpts(items: list[Any], emission: Emission) -> list[Excerpt]:
    """Rows from which a fit learns the same columns and symbols as from all of `items`.

    They hold each symbol, as often as `min_count` asks, and each way of declaring categories.
    """
    if emission.reads_own_symbols and emission.n_named_symbols() is None:
        raise ValueError(
            "a fit to a Dask bag counts the symbols of one column only, so it takes no min_count "
            "or unknown_symbols within Independent"
        )
    items, min_count = as_sequences(items), getattr(emission, "min_count", None)
    data = emission.replace(min_count=None, unknown_symbols="error").read(items, None, None)
    kinds = map(_kind, reversed(items))
    firsts = dict(zip(kinds, reversed(range(len(items))), strict=True))
    wanted = [data.bounds[list(firsts.values())]]
    for position, column in enumerate(data.values.T):
        if min_count or position in data.schema.symbols:
            wanted.append(_first_occurrences(column, min_count or 1))
        elif data.has_missing:
            wanted.append(np.isnan(column).argmin(keepdims=True))
    rows = np.unique(np.concatenate(wanted))
    positions, cuts = np.unique(data.bounds.searchsorted(rows, "right") - 1, return_index=True)
    found = []
    for position, own in zip(positions.tolist(), np.split(rows, cuts[1:]), strict=True):
        item = items[position]
        own = np.union1d(
            own - data.bounds[position], np.arange(min(emission.n_lags + 1, len(item)))
        )
        found.append(
            Excerpt(position, own, item.take_rows(own) if isinstance(item, Table) else item[own])
        )
    return found


def _kind(item: Any) -> Any:
    if not isinstance(item, Table):
        return item.dtype
    if isinstance(item.body, np.ndarray):
        return item.names, item.body.dtype
    return item.names, *((values.dtype, *(labels or ())) for values, labels in item.body)


def _first_occurrences(column: Array, count: int) -> Array:
    """The rows at which each distinct value occurs for the first `count` times."""

    def firsts(values: Array) -> Array:
        order = values.argsort(kind="stable")
        ranked = values[order]
        early = np.arange(len(values)) - ranked.searchsorted(ranked) < count
        return np.sort(order[early])

    rows = np.concatenate([part.start + firsts(column[part]) for part in row_slices(len(column))])
    return rows[firsts(column[rows])]
