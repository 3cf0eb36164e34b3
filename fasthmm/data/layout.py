"""Decide what in the input is a row and what is a sequence, from its types alone."""

from collections import UserList, deque
from collections.abc import Sequence, ValuesView
from operator import attrgetter
from typing import Any

import numpy as np

from fasthmm.data.tables import (
    Table,
    as_array,
    as_column,
    as_table,
    is_instance,
    is_nested,
    is_polars_table,
    join_arrays,
    join_tables,
    lengths_of,
)


def read_layout(X: Any, one_column: bool, name: str) -> tuple[Table, np.ndarray | None]:
    """All rows as one table, and the lengths of the sequences if X itself tells them."""
    if isinstance(X, str | bytes):
        raise ValueError(f"{name} is a single string. For one symbol a character, pass list(text)")
    if isinstance(X, deque | UserList | ValuesView):
        X = list(X)
    if isinstance(X, list | tuple):
        if X and is_nested(X[0]) and not _are_plain_rows(X):
            return _read_sequences(X, one_column, name)
        return as_table(X, name), None
    _refuse_sparse(X, name)
    if is_instance(X, "pandas", "DataFrame") or is_polars_table(X):
        return as_table(X, name), None
    if is_instance(X, "pandas.api.typing", "DataFrameGroupBy", "SeriesGroupBy"):
        raise ValueError(
            f"{name} is grouped. For one sequence a group, pass [group for _, group in {name}]"
        )
    column = as_column(X)
    if column is not None and column.categories is not None:
        return Table([column]), None
    array = as_array(X) if column is None else column.values
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array, a list or a frame, not {type(X).__name__}")
    if array.ndim > 3:
        raise ValueError(f"{name} must have at most three dimensions, but has shape {array.shape}")
    if array.ndim == 3:
        n_sequences, length, width = array.shape
        return Table(array.reshape(n_sequences * length, width)), np.full(n_sequences, length)
    if array.dtype == object and array.ndim == 1 and array.size and is_nested(array[0]):
        return _read_sequences(array.tolist(), one_column, name)
    return as_table(X if array.dtype.names else array, name), None


def _refuse_sparse(data: Any, name: str) -> None:
    if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
        raise ValueError(f"{name} is sparse. Make it dense with .toarray()")


def _are_plain_rows(items: Sequence[Any]) -> bool:
    if not all(issubclass(kind, list | tuple) for kind in set(map(type, items))):
        return False
    first = next(filter(None, items), None)
    return first is None or not is_nested(first[0])


def _n_dimensions(item: Any) -> int:
    if isinstance(item, list | tuple | range):
        return 2 if item and is_nested(item[0]) else 1
    has_fields = (isinstance(item, np.ndarray) and item.dtype.names) or is_polars_table(item)
    return 2 if has_fields else len(item.shape)


def _read_sequences(items: Sequence[Any], one_column: bool, name: str) -> tuple[Table, np.ndarray]:
    # Plain arrays may come by the million, so they are never looked at one by one.
    plain = set(map(type, items)) <= {np.ndarray, np.memmap} and not any(
        dtype.names for dtype in set(map(attrgetter("dtype"), items))
    )
    if not plain:
        for index, item in enumerate(items):
            _refuse_sparse(item, f"sequence {index} of {name}")
    dimensions = set(map(attrgetter("ndim"), items)) if plain else set()
    if 0 in dimensions:
        raise ValueError(f"{name} mixes arrays with single values")
    lengths = lengths_of(items, name)
    if not lengths.all():
        raise ValueError(f"sequence {lengths.argmin()} of {name} is empty")
    if 1 in (dimensions or set(map(_n_dimensions, items))) and not one_column:
        raise ValueError(
            f"{name} is a list of 1-D arrays, which could be rows or sequences. For rows, pass "
            f"np.stack({name}). For sequences, pass "
            f"[np.reshape(sequence, (-1, 1)) for sequence in {name}]"
        )
    if dimensions == {1}:
        return Table(join_arrays(items)[:, None]), lengths
    if dimensions == {2}:
        _require_one_width([item.shape[1] for item in items], name)
        return Table(join_arrays(items)), lengths
    tables = [as_table(item, f"{name}[{index}]") for index, item in enumerate(items)]
    _require_one_width([table.shape[1] for table in tables], name)
    return join_tables(tables, name), lengths


def _require_one_width(widths: list[int], name: str) -> None:
    if len(set(widths)) > 1:
        index = np.argmax(np.array(widths) != widths[0])
        raise ValueError(
            f"sequence {index} of {name} has {widths[index]} columns, "
            f"but sequence 0 has {widths[0]}"
        )
