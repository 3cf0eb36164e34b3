"""Read observations into a `Dataset`, learning their schema or matching a known one."""

from collections import UserList, deque
from collections.abc import Sequence, ValuesView
from functools import partial
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from fasthmm._data.arguments import read_lengths
from fasthmm._data.dataframes import computed, is_instance, row_names
from fasthmm._data.dataset import PLAIN_ORIGIN, Dataset, Origin, Schema, bounds_of
from fasthmm._data.symbols import (
    KERNEL_DTYPES,
    Complaint,
    UnknownSymbols,
    are_numbers,
    as_categories,
    encode,
    kernel_numbers,
    label_array,
    preview,
    read_values,
)
from fasthmm._data.tables import (
    NUMBER_KINDS,
    Column,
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

_UNKNOWN_SYMBOLS = get_args(UnknownSymbols)


def read_dataset(
    X: Any,
    lengths: Any = None,
    *,
    schema: Schema | None = None,
    one_column: bool = False,
    name: str = "X",
    unknown_symbols: UnknownSymbols = "error",
    n_jobs: int | None = 1,
) -> Dataset:
    """Check observations and bring them into the one form that kernels read.

    Without a `schema`, one is learnt. With one, columns are matched by name and labels by value;
    a label that it lacks is refused, made missing or given the code after the last, as
    `unknown_symbols` says. `one_column` declares that the model takes one column of symbols, so
    that a list of 1-D arrays can only mean sequences.
    """
    if unknown_symbols not in _UNKNOWN_SYMBOLS:
        raise ValueError(
            f"unknown_symbols must be one of {_UNKNOWN_SYMBOLS}, not {unknown_symbols!r}"
        )
    if type(X) is np.ndarray and X.ndim == 2:
        bare = schema is None or not (schema.columns or schema.symbols)
        fits = X.size and (X.shape[1] == 1 or not one_column)
        if bare and fits and X.dtype in KERNEL_DTYPES and X.flags.aligned:  # Nothing to convert.
            origin = PLAIN_ORIGIN if name == "X" else Origin(name)
            return Dataset(
                X, read_lengths(lengths, len(X)), schema or Schema(None, {}), origin, n_jobs
            )
        table, own_lengths = Table(X), None
    else:
        table, own_lengths = read_layout(X, one_column, name)
    if 0 not in table.shape:
        table = table.for_model(None if schema is None else schema.columns, name)
    is_bare = one_column and own_lengths is None and table.names is None
    if is_bare and isinstance(table.body, np.ndarray) and len(table.body) == 1:
        table = Table(table.body.T)  # hmmlearn takes a row vector of symbols.
    n_rows, n_columns = table.shape
    if not n_rows or not n_columns:
        raise ValueError(f"{name} is empty: it has {n_rows} rows and {n_columns} columns")
    if one_column and n_columns != 1:
        raise ValueError(
            f"{name} must have one column of symbols, but has {n_rows} rows and {n_columns} "
            f"columns. If each row is a sequence, pass [np.array(row) for row in {name}]"
        )
    if own_lengths is None:
        bounds = read_lengths(lengths, n_rows)
    elif lengths is None:
        bounds = bounds_of(own_lengths)
    else:
        raise ValueError(f"lengths must be None, since {name} is already split into sequences")

    if schema is not None:
        if schema.columns is not None and len(schema.columns) != n_columns:
            raise ValueError(
                f"{name} has {n_columns} columns, but the model has {list(schema.columns)}"
            )
        if schema.symbols and max(schema.symbols) >= n_columns:
            raise ValueError(
                f"{name} has {n_columns} columns, "
                f"but the model has symbols in column {max(schema.symbols)}"
            )
    origin = Origin(name, table.names)
    body = table.body
    if (
        isinstance(body, np.ndarray)
        and body.dtype.kind in NUMBER_KINDS
        and not (schema and schema.symbols and any(map(are_numbers, schema.symbols.values())))
    ):
        values = (
            body if body.dtype in KERNEL_DTYPES and body.flags.aligned else kernel_numbers(body)
        )
        dataset = Dataset(values, bounds, schema or Schema(table.names, {}), origin, n_jobs)
        coded = list(dataset.schema.symbols)
    else:
        dataset, coded = _read_columns(table, bounds, schema, origin, unknown_symbols)
    for position in coded:
        _check_codes(dataset.select_columns([position]), unknown_symbols)
    return dataset


def _read_columns(
    table: Table, bounds: np.ndarray, schema: Schema | None, origin: Origin, unknown: UnknownSymbols
) -> tuple[Dataset, list[int]]:
    """The dataset, and the columns in which plain numbers stand for labels as their codes."""

    def complaint(position: int, value: Any, row: int, what: str) -> ValueError:
        return ValueError(
            f"{origin.name} must hold {what}, but has {value!r} at "
            f"{origin.place(bounds, row, position)}"
        )

    symbols = {} if schema is None else schema.symbols
    arrays, coded = [], []
    for position, raw in enumerate(table.columns()):
        complain = partial(complaint, position)
        column = read_values(raw, complain)
        if schema is None and column.categories is not None:
            symbols[position] = label_array(column.categories)
        labels = symbols.get(position)
        if labels is None:
            arrays.append(_as_numbers(column, complain))
        elif column.categories is not None:
            arrays.append(encode(column, labels, unknown, complain))
        elif are_numbers(labels):
            arrays.append(encode(as_categories(column.values), labels, unknown, complain))
        else:
            arrays.append(column.values)
            coded.append(position)
    values = arrays[0][:, None] if len(arrays) == 1 else np.column_stack(arrays)
    return Dataset(values, bounds, schema or Schema(table.names, symbols), origin), coded


def _as_numbers(column: Column, complain: Complaint) -> np.ndarray:
    """The values of a column for which the model has no labels."""
    if column.categories is None:
        return column.values
    present = column.values >= 0
    if present.any() and not are_numbers(label_array(column.categories)):
        row = int(present.argmax())
        what = "numbers, since the model was not fitted on labels in this column"
        raise complain(column.categories[column.values[row]], row, what)
    return column.plain().astype(np.float64)


def _check_codes(column: Dataset, unknown: UnknownSymbols) -> None:
    labels = column.schema.symbols[0]
    if all(str(label).removeprefix("-").isdecimal() for label in labels):
        # The number 1 could mean the label "1" or the label at position 1.
        column.require(np.isnan, f"strings, as it did in fit ({preview(labels)})")
    limit = len(labels) + (unknown == "last")
    column.require_counts(
        limit, f"the symbols seen in fit ({preview(labels)}) or their codes, 0 to {limit - 1}"
    )


def read_layout(X: Any, one_column: bool, name: str) -> tuple[Table, np.ndarray | None]:
    """All rows as one table, and the lengths of the sequences if X itself tells them.

    What is a row and what is a sequence follows from the types alone.
    """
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
    if isinstance(X, dict):
        raise ValueError(
            f"{name} is a dict, whose values could be columns or sequences. For columns, pass "
            f"pandas.DataFrame({name}). For sequences, pass list({name}.values())"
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


def as_rows(X: Any, width: int | None) -> Any:
    """A list of 1-D arrays as a table, if they are as wide as the model. Anything else as it is."""
    if not (isinstance(X, list | tuple) and X and width) or row_names(X) is not None:
        return X
    if is_row(X[0]) or n_dimensions(X[0]) != 1 or len(X[0]) != width:
        return X
    if any(n_dimensions(item) != 1 or len(item) != width for item in X):
        return X
    if set(map(type, X)) == {np.ndarray}:
        return Table(join_arrays(X).reshape(len(X), width))
    return as_table(X, "X")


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
    if one_column and _are_token_lists(items):
        return False
    plain = all(issubclass(kind, list | tuple) for kind in set(map(type, items)))
    if not plain and not all(isinstance(item, list | tuple) or is_row(item) for item in items):
        return False
    return is_row(next(filter(len, items), ()))


def _are_token_lists(items: Sequence[Any]) -> bool:
    """Whether these are lists of strings, and not the rows of one column."""
    if len(items) < 2 or set(map(type, items)) != {list} or set(map(len, items)) == {1}:
        return False
    first = next((token for item in items for token in item if token is not None), None)
    return isinstance(first, str | bytes)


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
