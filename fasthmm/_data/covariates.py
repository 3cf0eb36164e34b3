"""Read the covariates that come with observations."""

from typing import Any

import numpy as np

from fasthmm._data.dataframes import row_names
from fasthmm._data.dataset import ColumnNames, Origin
from fasthmm._data.reading import read_layout
from fasthmm._data.symbols import read_values
from fasthmm._typing import Array


class Covariates(np.ndarray):
    """A finite float64 `(T, C)` array that carries the names of its columns to the fit."""

    names: ColumnNames | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.names = getattr(source, "names", None)


def read_covariates(
    covariates: Any, bounds: Array, names: ColumnNames | None, *, continuing: bool = False
) -> Covariates:
    """A copy, with columns in the order of `names` if both sides have names.

    No transition leads into a sequence's first row, which becomes the mean of the other rows. With
    `continuing`, the rows follow earlier ones, so the first counts too.
    """
    n_rows, lengths = int(bounds[-1]), np.diff(bounds)
    by_sequence = isinstance(covariates, list | tuple) and len(covariates) == len(lengths) < n_rows
    if by_sequence and row_names(covariates) is not None:  # Columns have a value for every row.
        by_sequence = np.shape(covariates[0]) != (n_rows,)
    table, own_lengths = read_layout(covariates, by_sequence, "covariates")
    if table.shape[0] != n_rows or not table.shape[1]:
        raise ValueError(
            f"covariates must have a row for each of the {n_rows} steps and at least one column, "
            f"but has shape {table.shape}"
        )
    if own_lengths is not None and not np.array_equal(own_lengths, lengths):
        shared = min(len(own_lengths), len(lengths))
        index = np.argmax(own_lengths[:shared] != lengths[:shared])
        raise ValueError(
            f"covariates has {own_lengths[index]} rows for sequence {index}, "
            f"which has {lengths[index]}"
        )
    table = table.for_model(names, "covariates")
    origin, values = Origin("covariates", table.names), np.empty(table.shape)
    unused = bounds[:0] if continuing else bounds[:-1]
    for position, raw in enumerate(table.columns()):

        def complain(value: Any, row: int, what: str, position: int = position) -> ValueError:
            place = origin.place(bounds, row, position)
            return ValueError(f"covariates must hold {what}, but has {value!r} at {place}")

        column = read_values(raw._replace(values=raw.plain(), categories=None), complain)
        if column.categories is not None:
            row = int(np.argmax(column.values >= 0))
            raise complain(column.plain()[row], row, "numbers (one 0/1 column for each category)")
        numbers = values[:, position]
        numbers[:] = column.values
        numbers[unused] = 0.0
        if not (finite := np.isfinite(numbers)).all():
            row = int(finite.argmin())
            raise complain(numbers.item(row), row, "finite numbers after a sequence's first row")
        numbers[unused] = (numbers / max(n_rows - len(unused), 1)).sum()
    result = values.view(Covariates)
    result.names = table.names or names
    return result
