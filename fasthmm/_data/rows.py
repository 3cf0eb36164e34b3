"""Rows that name their values: named tuples, dicts, NumPy records and pandas Series."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from fasthmm._data.frames import is_instance

_UNNAMED = frozenset({list, tuple, range, np.ndarray})


def row_names(row: Any) -> tuple[Any, ...] | None:
    if isinstance(row, tuple):
        return getattr(row, "_fields", None)
    if isinstance(row, Mapping):
        return tuple(row)
    if is_record(row):
        return row.dtype.names
    # A Series of one value, or of rows that are merely counted, may be a slice of a column.
    if is_instance(row, "pandas", "Series") and len(row) > 1:
        is_counted = is_instance(row.index, "pandas", "RangeIndex") and row.index.step == 1
        return None if is_counted else tuple(row.index)
    return None


def is_record(value: Any) -> bool:
    """Whether this is one row of a structured array, masked or not."""
    return isinstance(value, np.void | np.ndarray) and not value.ndim and bool(value.dtype.names)


def may_start_with_index(row: Any) -> bool:
    """`itertuples` puts the index first, in a field that looks like a column called Index."""
    made_by_pandas = isinstance(row, tuple) and type(row).__module__.startswith("pandas.")
    return made_by_pandas and row._fields[:1] == ("Index",)


def align_rows(
    rows: Sequence[Any], kinds: Set[type], name: str
) -> tuple[Sequence[Any], tuple[Any, ...] | None]:
    """The rows with their values in the order of the first that has names, and those names."""
    if kinds <= _UNNAMED:
        return rows, None
    if len(kinds) == 1 and isinstance(rows[0], tuple):
        return rows, row_names(rows[0])
    aligned, names = [], None
    for index, row in enumerate(rows):
        own = row_names(row)
        values = row.values() if isinstance(row, Mapping) else row
        if is_record(row):
            values = [row[field] for field in row.dtype.names]
        names = names or own
        if own is not None and names is not None and own != names:
            if set(own) != set(names) or not len(own) == len(names) == len(set(own)):
                raise ValueError(
                    f"row {index} of {name} has the columns {list(own)}, "
                    f"but an earlier one has {list(names)}"
                )
            values = map(dict(zip(own, values, strict=True)).get, names)
        aligned.append(list(values))
    return aligned, names
