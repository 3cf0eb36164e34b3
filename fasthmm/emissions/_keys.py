"""Which columns of the data each key of `Independent` stands for."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from functools import lru_cache
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.reading import as_list
from fasthmm._data.tables import as_table, column_names
from fasthmm._simd import recordable

Key = tuple[str | int, ...]
Layout = tuple[tuple[int, ...], ...]  # The positions of each key's columns.

Result = TypeVar("Result")

_remembered: dict[int, dict[Hashable, Any]] = {}


def read_keys(keys: Iterable[Any]) -> tuple[Key, ...]:
    """Each key as a tuple of names and positions."""
    groups: list[Key] = []
    for key in keys:
        if type(key) is str:  # The usual case, and a search comes here thousands of times.
            groups.append((key,))
            continue
        group = key if isinstance(key, tuple) else (key,)
        if not group or not all(
            isinstance(each, str) or (isinstance(each, int | Integral) and int(each) >= 0)
            for each in group
        ):
            raise ValueError(
                f"a key of Independent must be a column's name, its position from 0 up, "
                f"or a tuple of those, but is {key!r}"
            )
        groups.append(tuple(each if isinstance(each, str) else int(each) for each in group))
    return tuple(groups)


@lru_cache(maxsize=64)
def locate(keys: tuple[Key, ...], names: Key) -> Layout:
    """Positions among columns called `names`. Without those, named columns come in key order."""
    wanted = [column for key in keys for column in key]
    if not names:
        vacant = iter(sorted(set(range(len(wanted))).difference(wanted)))
        found = {each: each if isinstance(each, int) else next(vacant) for each in wanted}
    else:
        found = _find(wanted, names)
    size = len(names or wanted)
    uses = Counter(found[each] for each in wanted)
    for position in range(size):
        if uses[position] != 1:
            raise ValueError(
                f"each column needs one key of Independent, but column "
                f"{names[position] if names else position!r} has {uses[position] or 'none'}"
            )
    return tuple(tuple(found[each] for each in key) for key in keys)


def _find(wanted: list[str | int], names: Sequence[str | int]) -> dict[str | int, int]:
    places = {name: position for position, name in enumerate(names)}
    found = {each: each if isinstance(each, int) else places.get(each, -1) for each in wanted}
    for each, position in found.items():
        if not 0 <= position < len(names):
            raise ValueError(f"Independent has the key {each!r}, but X's columns are {list(names)}")
        if places.get(each, position) != position:
            raise ValueError(
                f"the key {each} of Independent is a position, but X has a column called {each} "
                f"at position {places[each]}. Give the columns names that are strings"
            )
    return found


def only_named(X: Any, names: Set[str | int]) -> Any:
    """A table, or a list of tables, without the columns that are not in `names`."""
    present = column_names(X := as_list(X))
    if present is not None:
        kept = [column for column in present if column in names]
        return as_table(X, "X", names) if len(names) == len(kept) < len(present) else X
    is_list = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.ndim == 1)
    if is_list and len(X) and column_names(X[0]) is not None:
        return [only_named(table, names) for table in X]
    return X


def split(data: Dataset, layout: Layout) -> list[Dataset]:
    """Each key's columns. Finding their range is a pass, so they are kept while `data` lives."""
    if layout == (tuple(range(data.n_columns)),):
        return [data]
    return remembered(data, layout, lambda: [data.select_columns(own) for own in layout])


def remembered(data: Dataset, key: Hashable, find: Callable[[], Result]) -> Result:
    """`find()`, kept while `data` lives. The result must not refer to `data` or its values."""
    identity = id(data.values)  # Every Dataset has a view of its own.
    if identity not in _remembered:
        _remembered[identity] = {}
        weakref.finalize(data.values, _remembered.pop, identity, None)
    known = _remembered[identity]
    if key not in known:
        known[key] = recordable.once(find)
    return known[key]
