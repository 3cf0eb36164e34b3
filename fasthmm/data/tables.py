"""Take arrays, lists and frames apart into NumPy arrays, and join them end to end."""

from collections.abc import Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fasthmm.data.dataset import ColumnNames
from fasthmm.data.frames import frame_names, is_instance

NUMBER_KINDS = "biuf"
_NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)


class Column(NamedTuple):
    """Plain values or, with `categories`, positions among those (-1 for missing)."""

    values: np.ndarray
    categories: list[Any] | None = None

    def plain(self) -> np.ndarray:
        if self.categories is None:
            return self.values
        return array_of([*self.categories, np.nan])[self.values]


class Table(NamedTuple):
    """Rows of data, as one 2-D array or, where columns differ in type, column by column."""

    body: np.ndarray | list[Column]
    names: ColumnNames | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.body, np.ndarray):
            return self.body.shape
        return len(self.body[0].values) if self.body else 0, len(self.body)

    def columns(self) -> list[Column]:
        if isinstance(self.body, np.ndarray):
            return [Column(values) for values in self.body.T]
        return self.body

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
    """The names of a table's columns; None for anything else."""
    names = value.dtype.names if isinstance(value, np.ndarray) else frame_names(value)
    return None if names is None else _names(names)


def is_polars_table(data: Any) -> bool:
    """Whether this has named columns: a frame, or a Series of structs."""
    if is_instance(data, "polars", "Series"):
        return is_instance(data.dtype, "polars", "Struct")
    return is_instance(data, "polars", "DataFrame")


def array_of(items: Sequence[Any]) -> np.ndarray:
    """A 1-D array. Unlike `np.array`, it never turns numbers or NaN among strings into text."""
    if all(issubclass(kind, _NUMBER_TYPES) for kind in set(map(type, items))):
        return np.array(items)
    return np.fromiter(items, object, len(items))


def as_array(data: Any) -> np.ndarray:
    """A base-class array, with NaN in place of masked entries."""
    if is_instance(data, "numpy.ma", "MaskedArray") and not data.dtype.names and data.mask.any():
        kind = data.dtype.kind
        if kind in NUMBER_KINDS + "OSUT":
            dtype = data.dtype if kind == "f" else np.float64 if kind in NUMBER_KINDS else object
            return np.asarray(data.astype(dtype).filled(np.nan))
    return np.asarray(data)


def as_column(data: Any) -> Column | None:
    """The content of a pandas or Polars column; None for anything else."""
    if is_instance(data, "pandas", "Series", "Index", "Categorical"):
        if data.dtype.name != "category":
            return Column(np.asarray(data))
        categorical = getattr(data, "array", data)
        return Column(categorical.codes, categorical.categories.tolist())
    if is_instance(data, "polars", "Series"):
        # Only an Enum declares its labels. Those of a Categorical depend on other columns.
        if is_instance(data.dtype, "polars", "Enum"):
            codes = data.to_physical().cast(int).fill_null(-1).to_numpy()
            return Column(codes, data.dtype.categories.to_list())
        if is_instance(data.dtype, "polars", "Int128", "Decimal"):
            data = data.cast(float)
        return Column(data.to_numpy())
    return None


def as_table(data: Any, name: str) -> Table:
    """One sequence, or several laid end to end, from anything with one or two dimensions."""
    if isinstance(data, list | tuple):
        return Table(_rows_as_array(data, name))
    if is_instance(data, "pandas", "DataFrame"):
        dtypes = set(data.dtypes)
        if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
            return Table(data.to_numpy(), _names(data.columns))
        return _table_of([series for _, series in data.items()], data.columns, name)
    if is_polars_table(data):
        frame = data.struct.unnest() if len(data.shape) == 1 else data
        return _table_of(frame.get_columns(), frame.columns, name)
    column = as_column(data)
    if column is not None and column.categories is not None:
        return Table([column])
    array = as_array(data) if column is None else column.values
    if array.dtype.names:
        return _table_of([data[field] for field in array.dtype.names], array.dtype.names, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have one or two dimensions, but has shape {array.shape}")
    return Table(array[:, None] if array.ndim == 1 else array)


def _names(columns: Any) -> ColumnNames:
    return tuple(int(column) if isinstance(column, Integral) else str(column) for column in columns)


def _table_of(series: list[Any], names: Any, name: str) -> Table:
    columns = [as_column(one) or Column(as_array(one)) for one in series]
    for column, title in zip(columns, names, strict=True):
        if column.values.ndim != 1:
            raise ValueError(f"column {title!r} of {name} must hold one value a row")
    return Table(columns, _names(names))


def is_nested(item: Any) -> bool:
    """Whether an item is itself a container of values."""
    return isinstance(item, list | tuple | range) or len(getattr(item, "shape", ())) > 0


def _rows_as_array(rows: Sequence[Any], name: str) -> np.ndarray:
    if not rows or not is_nested(rows[0]):
        return array_of(rows)[:, None]
    widths = lengths_of(rows, name)
    if (widths != widths[0]).any():
        row = np.argmax(widths != widths[0])
        raise ValueError(
            f"the inner lists of {name} are rows, but row 0 has {widths[0]} values and row {row} "
            f"has {widths[row]}. For sequences of one column, pass "
            f"[np.reshape(sequence, (-1, 1)) for sequence in {name}]"
        )
    return array_of(list(chain.from_iterable(rows))).reshape(len(rows), widths[0])


def lengths_of(items: Sequence[Any], name: str) -> np.ndarray:
    """The length of each item of a list of containers."""
    for item in dict(zip(map(type, items), items, strict=True)).values():
        if not is_nested(item):
            raise ValueError(f"{name} mixes lists or arrays with single values such as {item!r}")
    return np.fromiter(map(len, items), np.int64, len(items))


def join_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate, without turning numbers into text or copying a lone array."""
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
    tables = [
        table.ordered_as(names, f"sequence {index} of {name}", "an earlier one")
        for index, table in enumerate(tables)
    ]
    arrays = [table.body for table in tables if isinstance(table.body, np.ndarray)]
    if len(arrays) == len(tables):
        return Table(join_arrays(arrays), names)
    by_column = zip(*(table.columns() for table in tables), strict=True)
    return Table([_join_columns(pieces) for pieces in by_column], names)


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
