"""Sequences given by an ID for each row, in place of their lengths."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fasthmm._data.dataframes import (
    computed,
    frame_names,
    frame_rows,
    is_instance,
    series_content,
    series_rows,
    without_column,
)
from fasthmm._data.reading import as_list
from fasthmm._data.symbols import is_missing
from fasthmm._data.tables import Column, Table, as_column, as_table, column_names, is_nested

Function = TypeVar("Function", bound=Callable[..., Any])

_BY_ROW = ("X", "covariates", "states")
_BY_SEQUENCE = ("sample_weight", "transcripts")
_SEVERAL = ". For IDs in several columns, pass groups=list(zip(first, second))"


class Grouping(NamedTuple):
    """A sequence for each ID, in the order of their first rows."""

    ids: np.ndarray
    lengths: np.ndarray
    order: np.ndarray | None  # The rows, sequence by sequence. None if they are so already.

    def sorted(self, data: Any, name: str) -> Any:
        """An argument that has an entry for each row, with each sequence's rows together."""
        data = as_list(computed(data))
        take: Callable[[Any, np.ndarray], Any] = operator.getitem
        if (frame := frame_rows(data, None)) is not None:
            data, take = frame, frame_rows
        elif column_names(data) is not None and not isinstance(data, np.ndarray):
            data, take = as_table(data, name), Table.take_rows
        elif isinstance(data, list | tuple):
            take = _items_at
        elif series_content(data) is not None:
            take = series_rows
        else:
            data = np.asanyarray(data)
        if isinstance(data, np.ndarray) and not data.ndim:
            raise ValueError(f"with groups, {name} must be an array, a list or a frame")
        if len(data) != (n_rows := self.lengths.sum()):
            advice = _SEVERAL if set(self.ids.tolist()) <= set(column_names(data) or ()) else ""
            raise ValueError(
                f"groups has an ID for each of {n_rows} rows, but {name} has {len(data)} entries"
                + advice
            )
        return data if self.order is None else take(data, self.order)

    def matched(self, values: Any, name: str) -> Any:
        """An argument that has an entry for each sequence. A dict or a Series goes by ID."""
        if not (isinstance(values, Mapping) or is_instance(values, "pandas", "Series")):
            return values
        by_id = dict(values.items())
        ids = list(self.ids) if self.ids.dtype.kind in "mM" else self.ids.tolist()
        if lacking := [each for each in ids if each not in by_id]:
            raise ValueError(f"{name} goes by the IDs in groups, but lacks {lacking[0]!r}")
        if len(by_id) != len(values) or (not isinstance(values, Mapping) and len(by_id) > len(ids)):
            raise ValueError(
                f"{name} must have one entry for each of the {len(ids)} groups, "
                f"but has {len(values)}"
            )
        return [by_id[each] for each in ids]

    def restored(self, result: Any, axis: int | None) -> Any:
        """A result whose `axis` runs over the sorted rows, put in the rows' own order in place."""
        if self.order is not None and axis is not None and result is not None:
            result[(slice(None),) * axis + (self.order,)] = result.copy()
        return result


def _items_at(items: Any, rows: np.ndarray) -> list[Any]:
    return [items[row] for row in rows.tolist()]


def read_groups(groups: Any) -> Grouping:
    """From one ID for each row."""
    ids, categories = groups if isinstance(groups, Column) else as_column(as_list(groups))
    ids = ids[:, 0] if ids.shape[1:] == (1,) else ids
    if ids.ndim != 1 or not len(ids):
        raise ValueError(
            f"groups must be a column's name or one ID for each row, but has shape {ids.shape}"
            + _SEVERAL * (ids.ndim == 2)
        )
    codes = ids
    if ids.dtype.kind in "OT":
        seen: dict[Any, int] = {}
        try:
            codes = np.array([seen.setdefault(each, len(seen)) for each in ids.tolist()])
        except TypeError:
            raise ValueError("groups must hold IDs such as numbers or strings") from None
        lacks = np.array(list(map(is_missing, seen)))[codes]
    elif categories is not None:
        lacks = np.array([*map(is_missing, categories), True])[ids]
    else:
        lacks = np.char.str_len(np.char.strip(ids)) == 0 if ids.dtype.kind in "SU" else ids != ids
    if lacks.any():
        raise ValueError(f"groups lacks an ID at row {lacks.argmax()}")
    # Only the first row of each run of one ID is sorted, which is quick if they are adjacent.
    starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))
    sizes = np.diff(starts, append=len(codes))
    _, firsts, which = np.unique(codes[starts], return_index=True, return_inverse=True)
    distinct = Column(ids[starts[np.sort(firsts)]], categories).plain()
    if len(firsts) == len(starts):
        return Grouping(distinct, sizes, None)
    numbers = firsts.argsort().argsort().astype(np.min_scalar_type(len(firsts)))
    sequences = numbers[which].repeat(sizes)
    return Grouping(distinct, np.bincount(sequences), sequences.argsort(kind="stable"))


def sort_arguments(groups: Any, arguments: dict[str, Any]) -> Grouping:
    """Change a call's arguments to those that say the same by `lengths`."""
    if arguments.get("lengths") is not None:
        raise ValueError("pass either lengths or groups, not both")
    if is_instance(arguments["X"], "dask.bag", "Bag"):
        raise ValueError("a Dask bag takes no groups: each of its items is a sequence")
    grouping = read_groups(_taken_out(groups, arguments) if isinstance(groups, str) else groups)
    for names, arrange in (_BY_ROW, grouping.sorted), (_BY_SEQUENCE, grouping.matched):
        for name in names:
            if arguments.get(name) is not None:
                arguments[name] = arrange(arguments[name], name)
    X = arguments["X"]
    first: Any = X[0] if isinstance(X, list | tuple | np.ndarray) else None
    if is_nested(first) and (frame_names(first) is not None or np.ndim(first) > 1):
        raise ValueError("groups must be None, since X is already split into sequences")
    arguments["lengths"] = grouping.lengths
    return grouping


def _taken_out(key: str, arguments: dict[str, Any]) -> Column:
    """The column of IDs, which is no observation and no covariate."""
    for name in ("X", "covariates"):
        data = as_list(computed(arguments.get(name)))
        if key not in (names := column_names(data) or ()):
            continue
        if names.count(key) > 1:
            raise ValueError(f"groups is {key!r}, but {name} has several columns of that name")
        if (frame := frame_rows(data, None)) is not None:
            data, arguments[name] = frame, without_column(frame, key)
        else:
            data = as_table(data, name)
            arguments[name] = data.only(set(names) - {key})
            arguments[name].may_start_with_index = data.may_start_with_index
        if name == "covariates" and len(names) == 1:
            arguments[name] = None
        return as_table(data, name, {key}).columns()[0]
    raise ValueError(f"groups is {key!r}, but neither X nor covariates has a column of that name")


def takes_groups(*row_axes: int | None) -> Callable[[Function], Function]:
    """Serve the `groups` in a function's signature, by calling it with sorted rows and `lengths`.

    `row_axes` has, for each of its results, the axis that runs over the rows, or None. The function
    is one frame further from its caller, which its warnings must allow for.
    """

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if "groups" not in options or (groups := options.pop("groups")) is None:
                return function(*args, **options)
            bound = inspect.signature(function).bind(*args, **options)
            grouping = sort_arguments(groups, bound.arguments)
            try:
                result = function(**bound.arguments)
            except ValueError as error:
                if grouping.order is not None:
                    error.add_note("Rows are counted group by group, in order of appearance.")
                raise
            results = result if isinstance(result, tuple) else [result]
            for each, axis in zip(results, row_axes, strict=False):
                grouping.restored(each, axis)
            return result

        return call

    return decorate
