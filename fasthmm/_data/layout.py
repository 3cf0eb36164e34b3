"""Decide what in the input is a row and what is a sequence, from its types alone."""

from collections import UserList, deque
from collections.abc import Sequence, ValuesView
from operator import attrgetter
from typing import Any

import numpy as np

from fasthmm._data.frames import computed, is_instance
from fasthmm._data.rows import row_names
from fasthmm._data.tables import (
    Table,
    as_table,
    column_names,
    is_nested,
    is_row,
    join_arrays,
    join_tables,
    lengths_of,
    load,
    n_dimensions,
    table_of,
)


def read_layout(X: Any, one_column: bool, name: str) -> tuple[Table, np.ndarray | None]:
    """All rows as one table, and the lengths of the sequences if X itself tells them."""
    if isinstance(X, str | bytes):
        raise ValueError(f"{name} is a single string. For one symbol a character, pass list(text)")
    if isinstance(X := as_list(X), list | tuple):
        if X and is_nested(X[0]) and not _is_one_table(X, one_column):
            return _read_sequences(X, one_column, name)
        return as_table(X, name), None
    _refuse_sparse(X, name)
    if is_instance(X, "pandas.api.typing", "DataFrameGroupBy", "SeriesGroupBy"):
        raise ValueError(
            f"{name} is grouped. For one sequence a group, pass [group for _, group in {name}]"
        )
    loaded = load(X)
    if isinstance(loaded, Table) or loaded.categories is not None:
        return table_of(loaded, name), None
    array = loaded.values
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array, a list or a frame, not {type(X).__name__}")
    if array.ndim > 3:
        raise ValueError(f"{name} must have at most three dimensions, but has shape {array.shape}")
    if array.ndim == 3:
        n_sequences, length, width = array.shape
        return Table(array.reshape(n_sequences * length, width)), np.full(n_sequences, length)
    if array.dtype == object and array.ndim == 1 and array.size and is_nested(array[0]):
        if is_row(array[0]) and row_names(array[0]) is not None:
            return as_table(array.tolist(), name), None
        return _read_sequences(array.tolist(), one_column, name)
    return table_of(loaded, name), None


def as_list(X: Any) -> Any:
    """Whatever counts as a list, as one. Anything else as it is."""
    return list(X) if isinstance(X, deque | UserList | ValuesView) else X


def _refuse_sparse(data: Any, name: str) -> None:
    if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
        raise ValueError(f"{name} is sparse. Make it dense with .toarray()")


def _is_one_table(items: Sequence[Any], one_column: bool) -> bool:
    """Whether the containers in a list are its rows or its named columns, and not sequences."""
    if row_names(items) is not None:  # Where only one column fits, several fields are sequences.
        return column_names(items) is not None and not (one_column and len(items) > 1)
    plain = all(issubclass(kind, list | tuple) for kind in set(map(type, items)))
    if not plain and not all(isinstance(item, list | tuple) or is_row(item) for item in items):
        return False
    return is_row(next(filter(len, items), ()))


def _read_sequences(items: Sequence[Any], one_column: bool, name: str) -> tuple[Table, np.ndarray]:
    # Plain arrays may come by the million, so they are never looked at one by one.
    plain = set(map(type, items)) <= {np.ndarray, np.memmap} and not any(
        dtype.names for dtype in set(map(attrgetter("dtype"), items))
    )
    given = items
    if plain:
        dimensions = set(map(attrgetter("ndim"), items))
    else:
        items = [_load_sequence(item, name, index) for index, item in enumerate(items)]
        dimensions = set()
    if 0 in dimensions:
        raise ValueError(f"{name} mixes arrays with single values")
    lengths = lengths_of(items, name)
    if not lengths.all():
        raise ValueError(f"sequence {lengths.argmin()} of {name} is empty")
    if 1 in (dimensions or set(map(n_dimensions, items))) and not one_column:
        # np.stack would drop the masks.
        stack = "np.ma.stack" if any(map(np.ma.is_masked, given)) else "np.stack"
        raise ValueError(
            f"{name} is a list of 1-D arrays, which could be rows or sequences. For rows, pass "
            f"{stack}({name}). For sequences, pass "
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


def _load_sequence(item: Any, name: str, index: int) -> Any:
    """A sequence that has a length and a shape, read once however lazy it is."""
    _refuse_sparse(item, f"sequence {index} of {name}")
    if isinstance(item, list | tuple):
        is_named_table = row_names(item) is not None and n_dimensions(item) == 2
        return as_table(item, f"{name}[{index}]") if is_named_table else item
    if is_row(item):
        raise ValueError(f"{name} mixes sequences with single rows such as {item!r}")
    if not is_nested(item):
        return item
    if isinstance(loaded := load(item), Table):
        return loaded
    return loaded.values if loaded.categories is None else computed(item)


def _require_one_width(widths: list[int], name: str) -> None:
    if len(set(widths)) > 1:
        index = np.argmax(np.array(widths) != widths[0])
        raise ValueError(
            f"sequence {index} of {name} has {widths[index]} columns, "
            f"but sequence 0 has {widths[0]}"
        )
