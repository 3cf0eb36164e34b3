"""Read observations into a `Dataset`, learning their schema or matching a known one."""

from functools import partial
from typing import Any, get_args

import numpy as np

from fasthmm._data.arguments import read_lengths
from fasthmm._data.dataset import PLAIN_ORIGIN, Dataset, Origin, Schema, bounds_of
from fasthmm._data.layout import read_layout
from fasthmm._data.symbols import (
    UnknownSymbols,
    are_numbers,
    as_categories,
    encode,
    label_array,
    preview,
)
from fasthmm._data.tables import NUMBER_KINDS, Column, Table
from fasthmm._data.values import KERNEL_DTYPES, Complaint, kernel_numbers, read_values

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
