"""Take arrays, lists and frames apart into NumPy arrays, and join them end to end."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data.dataframes import (
    align_rows,
    computed,
    frame_content,
    frame_names,
    is_instance,
    is_record,
    may_start_with_index,
    row_names,
    series_content,
)
from fasthmm._data.dataset import ColumnNames

NUMBER_KINDS = "biuf"
_NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)


class Column(NamedTuple):
    """Plain values or, with `categories`, positions among those (-1 for missing)."""

    values: np.ndarray
    categories: list[Any] | None = None

    def plain(self) -> np.ndarray:
        if self.categories is None:
            return self.values
        gap = [np.nan] if (self.values < 0).any() else []
        return array_of([*self.categories, *gap])[self.values]


@dataclass(slots=True)
class Table:
    """Rows of data, as one 2-D array or, where columns differ in type, column by column."""

    body: np.ndarray | list[Column]
    names: ColumnNames | None = None
    may_start_with_index: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.body, np.ndarray):
            return self.body.shape
        return len(self.body[0].values) if self.body else 0, len(self.body)

    def columns(self) -> list[Column]:
        if isinstance(self.body, np.ndarray):
            return [Column(values) for values in self.body.T]
        return self.body

    def take_rows(self, rows: np.ndarray) -> "Table":
        body = self.body
        if isinstance(body, np.ndarray):
            return Table(body[rows], self.names, self.may_start_with_index)
        columns = [column._replace(values=column.values[rows]) for column in body]
        return Table(columns, self.names, self.may_start_with_index)

    def only(self, keep: Set[Any] | None) -> "Table":
        """The columns whose names are in `keep`. None keeps all."""
        if keep is None or self.names is None:
            return self
        columns, kept = self.columns(), [at for at, name in enumerate(self.names) if name in keep]
        return Table([columns[at] for at in kept], tuple(self.names[at] for at in kept))

    def for_model(self, names: ColumnNames | None, name: str) -> "Table":
        """The columns as a model takes them, whose own are called `names`."""
        if self.names is None or self.names == names:
            return self
        table, own = self, self.names
        if self.may_start_with_index and "Index" not in (names or ()):
            if names is None:
                raise ValueError(
                    f"{name} comes from itertuples, so its field Index could be the index or a "
                    "column. Pass itertuples(index=False), or the frame itself"
                )
            table, own = self.only(set(own[1:])), own[1:]
        if names is not None and len(own) == len(names) and set(own) != set(names):
            # A named tuple calls a field _3 if its name is no identifier, which leaves a position.
            first = len(self.names) - len(own)
            pairs = enumerate(zip(own, names, strict=True))
            if all(a in (b, f"_{first + at}") or b == f"_{at}" for at, (a, b) in pairs):
                return Table(table.body, names)
        return table.ordered_as(names, name, "the model")

    def ordered_as(self, names: ColumnNames | None, name: str, other: str) -> "Table":
        """Match columns by name with those of `other`, where both sides have names."""
        if names is None or self.names is None or names == self.names:
            return self
        position = {column: index for index, column in enumerate(self.names)}
        if position.keys() != set(names) or not len(position) == len(names) == len(self.names):
            raise ValueError(
                f"{name} has the columns {list(self.names)}, but {other} has {list(names)}"
            )
        columns = self.columns()
        return Table([columns[position[column]] for column in names], names)


def column_names(value: Any) -> ColumnNames | None:
    """The names of a table's columns; None for anything else. Nothing lazy is computed."""
    names: Sequence[Any] | None
    if isinstance(value, np.ndarray):
        names = value.dtype.names
    elif isinstance(value, Table):
        return value.names
    elif isinstance(value, list | tuple):
        names = row_names(value)
        if names is None:
            names = row_names(value[0]) if value and is_row(value[0]) else None
        elif not all(n_dimensions(field) < 2 for field in value):  # Its fields are sequences.
            return None
    else:
        names = frame_names(value)
    return None if names is None else _names(names)


def is_nested(item: Any) -> bool:
    """Whether an item is itself a container of values."""
    if isinstance(item, list | tuple | range):
        return True
    if hasattr(item, "shape"):
        return len(item.shape) > 0 or is_record(item)
    return isinstance(item, Mapping) or hasattr(item, "__array__") or frame_names(item) is not None


def is_row(item: Any) -> bool:
    """Whether an item of a list can only be a row: a flat list, tuple or dict, or a record."""
    if isinstance(item, list | tuple):
        return not (item and is_nested(item[0]))
    return isinstance(item, Mapping) or is_record(item)


def n_dimensions(item: Any) -> int:
    """Two for any table, and no more for lists, however deep."""
    if isinstance(item, list | tuple | range):
        return 2 if item and is_nested(item[0]) else 1
    if not is_nested(item):
        return 0
    if column_names(item) is not None:
        return 2
    return len(item.shape) if hasattr(item, "shape") else np.ndim(item)


def array_of(items: Sequence[Any]) -> np.ndarray:
    """A 1-D array. Unlike `np.array`, it never turns numbers or NaN among strings into text."""
    if all(issubclass(kind, _NUMBER_TYPES) for kind in set(map(type, items))):
        return np.array(items)
    return np.fromiter(items, object, len(items))


def as_array(data: Any) -> np.ndarray:
    """A base-class array, with NaN in place of masked entries, whatever object gave the mask."""
    array: Any = np.asanyarray(computed(data))
    if is_instance(array, "numpy.ma", "MaskedArray") and not array.dtype.names and array.mask.any():
        kind = array.dtype.kind
        if kind in "mM":
            return np.asarray(array.filled(np.array("NaT", array.dtype)))
        if kind in NUMBER_KINDS + "OSUT":
            dtype = array.dtype if kind == "f" else np.float64 if kind in NUMBER_KINDS else object
            return np.asarray(array.astype(dtype).filled(np.nan))
    return np.asarray(array)


def as_column(data: Any) -> Column:
    """The content of a series, or of an array or a flat list."""
    if isinstance(data, list | tuple):
        return Column(array_of(data))
    content = series_content(data := computed(data))
    return Column(as_array(data)) if content is None else Column(*content)


def load(data: Any, keep: Set[Any] | None = None) -> Table | Column:
    """Any array, frame or series in NumPy arrays. A `Column` has any number of dimensions."""
    if isinstance(data, Table):
        return data.only(keep)
    if (names := frame_names(data)) is not None:
        content = frame_content(data, names, keep)
        body = content if isinstance(content, np.ndarray) else [Column(*one) for one in content]
        return Table(body, _names(one for one in names if keep is None or one in keep))
    if (content_of_series := series_content(data := computed(data))) is not None:
        return Column(*content_of_series)
    array = np.asanyarray(data)
    if (fields := array.dtype.names) is None:
        return Column(as_array(array))
    array = np.atleast_1d(array)
    return Table([Column(as_array(array[field])) for field in fields], fields).only(keep)


def as_plain(data: Any) -> np.ndarray:
    """Any array, frame or series as one array, without its names and with labels for codes."""
    if isinstance(loaded := load(data), Column):
        return loaded.plain()
    if isinstance(loaded.body, np.ndarray):
        return loaded.body
    columns = [column.plain() for column in loaded.body]
    return join_arrays(columns).reshape(len(columns), -1).T if columns else np.empty((0, 0))


def as_table(data: Any, name: str, keep: Set[Any] | None = None) -> Table:
    """One sequence, or several laid end to end, from anything with one or two dimensions.

    Of named columns, only those to `keep` are read.
    """
    if not isinstance(data, list | tuple):
        loaded = load(data, keep)
    elif row_names(data) is None:
        loaded = _table_of_rows(data, name).only(keep)
    else:
        loaded = _table_of_fields(data, name).only(keep)
    return table_of(loaded, name)


def table_of(loaded: Table | Column, name: str) -> Table:
    """What `load` gave, as a table with one value a cell."""
    if isinstance(loaded, Table):
        if isinstance(loaded.body, list) and loaded.names:
            for column, title in zip(loaded.body, loaded.names, strict=True):
                if column.values.ndim != 1:
                    raise ValueError(f"column {title!r} of {name} must hold one value a row")
        return loaded
    if loaded.categories is not None:
        return Table([loaded])
    array = loaded.values
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have one or two dimensions, but has shape {array.shape}")
    return Table(array[:, None] if array.ndim == 1 else array)


def is_block(data: Any) -> bool:
    """Whether this is a table of rows, where a single row would also do."""
    if isinstance(data, np.ndarray) and data.dtype.names:
        return data.size != 1
    return not isinstance(data, Mapping) and n_dimensions(data) > 1


def as_one_row(row: Any, name: str) -> Any:
    """A scalar or a flat container as a table of one row, with its names and its mask."""
    if row_names(row) is not None:
        return _table_of_rows([row], name)
    if isinstance(row, list | tuple | range):
        return [list(row)]
    if not isinstance(row, np.ndarray) and not is_nested(row):
        return [[row]]
    loaded = load(row)
    return loaded if isinstance(loaded, Table) else loaded.plain().reshape(1, -1)


def _names(columns: Any) -> ColumnNames:
    return tuple(int(column) if isinstance(column, Integral) else str(column) for column in columns)


def _table_of_fields(fields: Any, name: str) -> Table:
    """A named tuple: of single values it is one row, and otherwise its fields are columns."""
    if not any(map(is_nested, fields)):
        return _table_of_rows([fields], name)
    columns = list(map(as_column, fields))
    shapes = dict(zip(fields._fields, (column.values.shape for column in columns), strict=True))
    if len(set(shapes.values())) > 1:
        raise ValueError(f"the fields of {name} are columns, but differ in shape: {shapes}")
    return Table(columns, fields._fields)


def _table_of_rows(rows: Sequence[Any], name: str) -> Table:
    if not rows or not is_nested(rows[0]):
        return Table(array_of(rows)[:, None])
    indexed, kinds = may_start_with_index(rows[0]), _require_nested(rows, name)
    if not all(issubclass(kind, list | tuple | range | np.ndarray) for kind in kinds):
        rows = [as_column(row).plain() if row_names(row) is None else row for row in rows]
    rows, names = align_rows(rows, kinds, name)
    widths = np.fromiter(map(len, rows), np.int64, len(rows))
    if (widths != widths[0]).any():
        row = np.argmax(widths != widths[0])
        raise ValueError(
            f"the inner lists of {name} are rows, but row 0 has {widths[0]} values and row {row} "
            f"has {widths[row]}. For sequences of one column, pass "
            f"[np.reshape(sequence, (-1, 1)) for sequence in {name}]"
        )
    values = array_of(list(chain.from_iterable(rows))).reshape(len(rows), widths[0])
    return Table(values, None if names is None else _names(names), indexed)


def _require_nested(items: Sequence[Any], name: str) -> Set[type]:
    """The types of the items, which must all be containers."""
    examples = dict(zip(map(type, items), items, strict=True))
    for item in examples.values():
        if not is_nested(item):
            raise ValueError(f"{name} mixes lists or arrays with single values such as {item!r}")
    return examples.keys()


def lengths_of(items: Sequence[Any], name: str) -> np.ndarray:
    """The length of each item of a list of containers."""
    _require_nested(items, name)
    return np.fromiter(map(len, items), np.int64, len(items))


def join_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate, without turning numbers into text or copying a single array."""
    if len(arrays) == 1:
        return arrays[0]
    kinds = {array.dtype.kind for array in arrays}
    alike = len(kinds) == 1 or kinds <= set(NUMBER_KINDS)
    if not alike and not kinds <= set(NUMBER_KINDS + "OSUT"):
        # As objects, dates would pass for integers.
        raise ValueError(f"cannot join sequences of types {sorted({str(a.dtype) for a in arrays})}")
    return np.concatenate(arrays, dtype=None if alike else object)


def join_tables(tables: list[Table], name: str) -> Table:
    """Lay tables of the same width end to end."""
    names = next((table.names for table in tables if table.names), None)
    indexed = any(table.may_start_with_index for table in tables)
    tables = [
        table.ordered_as(names, f"sequence {index} of {name}", "an earlier one")
        for index, table in enumerate(tables)
    ]
    arrays = [table.body for table in tables if isinstance(table.body, np.ndarray)]
    if len(arrays) == len(tables):
        return Table(join_arrays(arrays), names, indexed)
    by_column = zip(*(table.columns() for table in tables), strict=True)
    return Table([_join_columns(pieces) for pieces in by_column], names, indexed)


def _join_columns(pieces: Sequence[Column]) -> Column:
    declared = [piece.categories for piece in pieces if piece.categories is not None]
    if len(declared) < len(pieces):
        return Column(join_arrays([piece.plain() for piece in pieces]))
    if declared.count(declared[0]) == len(declared):
        return Column(join_arrays([piece.values for piece in pieces]), declared[0])
    union = dict.fromkeys(chain.from_iterable(declared))
    position = {category: index for index, category in enumerate(union)}
    codes = [
        np.array([*map(position.__getitem__, categories), -1])[piece.values]
        for piece, categories in zip(pieces, declared, strict=True)
    ]
    return Column(np.concatenate(codes), list(union))
