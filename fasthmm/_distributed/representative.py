"""The rows of a bag that families look at in `prepare`.

Those are evenly spaced rows with their successors, and rows that hold a record: the least or
greatest value of a column, a missing value, or the least or greatest total.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.dataset import Origin, bounds_of
from fasthmm._typing import Array
from fasthmm.emissions._normal.floors import sample_stride

_MOST_COLUMNS = 1024  # Past this all columns share their records, or the rows would be too many.


class Records(NamedTuple):
    scores: Array
    rows: Array


def find_records(data: Dataset) -> Records:
    found, lengths = [], []
    for block in data.blocks():
        totals = np.nansum(block, axis=1)
        columns = block.T if data.n_columns <= _MOST_COLUMNS else block.reshape(1, -1)
        scores = np.fmax(np.concatenate([columns, -columns, np.isnan(columns)]), -np.inf)
        rows = scores.argmax(axis=1) // (columns.shape[1] // len(block))
        found.append(
            Records(
                np.append(scores.max(axis=1), [totals.max(), -totals.min()]),
                np.append(rows, [totals.argmax(), totals.argmin()]),
            )
        )
        lengths.append(len(block))
    return best_records(found, bounds_of(lengths)[:-1])


def best_records(parts: Sequence[Records], first_rows: Array) -> Records:
    scores, rows = map(np.array, zip(*parts, strict=True))
    best = scores.argmax(axis=0)
    return Records(scores.max(axis=0), rows[best, np.arange(len(best))] + first_rows[best])


def representative_rows(n_rows: int, records: Records) -> Array:
    """Rows whose evenly spaced ones, and their successors, are those of the whole."""
    stride, extra = sample_stride(n_rows), np.unique(records.rows)
    even = np.arange(0, n_rows, stride)
    # There are enough even rows for families to choose this spacing, if it is below `stride`.
    spacing = 2 + -(-len(extra) // max(len(even) - 1, 1))
    if spacing >= stride:
        return np.arange(n_rows)
    rows = np.column_stack([even, even + 1, np.resize(extra, (len(even), spacing - 2))]).ravel()
    return rows if even[-1] + 1 < n_rows else rows[: 1 - spacing]


class Scattered(Origin):
    """Names each of the representative rows by its place in the bag."""

    rows: Array
    bounds: Array

    def __new__(cls, origin: Origin, rows: Array, bounds: Array) -> Self:
        scattered = super().__new__(cls, *origin)
        scattered.rows, scattered.bounds = rows, bounds
        return scattered

    def place(self, bounds: Array, row: int, column: int) -> str:
        return super().place(self.bounds, self.rows[row], column)
