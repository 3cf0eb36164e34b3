"""Parameters given as frames, whose columns go by name like those of the data."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fasthmm._data.tables import column_names, is_instance

Names = tuple[Any, ...]


def n_axes(value: Any) -> int:
    """`np.ndim` by the first items of lists, whose frames may still differ in width."""
    is_list = isinstance(value, list | tuple) and value
    return 1 + n_axes(value[0]) if is_list else np.ndim(value)


def are_same(labels: Names, others: Sequence[Any]) -> bool:
    """Whether both have the same names, in any order."""
    return set(map(_text, labels)) == set(map(_text, others))


def own_order(labels: Names) -> Names | None:
    """None if the labels are just positions."""
    return None if are_same(labels, range(len(labels))) else labels


def _text(label: Any) -> str:
    """Some libraries allow only strings as the names of columns."""
    return str(int(label) if isinstance(label, Integral) else label)


def labels_in(value: Any) -> Names | None:
    """The column names of a frame, or of the first frame or row in nested lists."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if is_instance(value, "pandas", "Series"):
            return tuple(value.index)
    return None if type(value) is np.ndarray else column_names(value)


def ordered(
    value: Any,
    order: Sequence[Any],
    name: str,
    other: str,
    is_square: bool = False,
    n_named: int | None = None,
) -> Any:
    """`value` with its columns in `order`, and if `is_square` its rows too."""
    if isinstance(value, list | tuple):
        return np.array([ordered(each, order, name, other, is_square, n_named) for each in value])
    is_row = is_instance(value, "pandas", "Series")
    if (labels := tuple(value.index) if is_row else column_names(value)) is None:
        return value
    array, found = np.asarray(value), _positions(labels[:n_named], order)
    if found is None:
        raise ValueError(
            f"{name}_ has the columns {list(labels)!r:.300}, but {other} are {list(order)!r:.300}"
        )
    if is_square and array.shape == (len(labels),) * 2:
        index = tuple(getattr(value, "index", ()))
        rows = _positions(index, order) if own_order(index) else None
        array = array[rows or found]
    return array[..., [*found, *range(len(found), len(labels))]]


def _positions(labels: Names, order: Sequence[Any]) -> list[int] | None:
    """Where each name in `order` is among `labels`. The default labels 0, 1, ... fit any names."""
    places = {_text(label): at for at, label in enumerate(labels)}
    if len(labels) != len(order):
        return None
    if len(places) == len(labels) and places.keys() == set(map(_text, order)):
        return [places[_text(each)] for each in order]
    return list(range(len(labels))) if labels == tuple(range(len(labels))) else None
