"""Learn the labels of a column, and match later data against them by value."""

from numbers import Real
from typing import Any, Literal

import numpy as np

from fasthmm._data.dataset import row_slices
from fasthmm._data.tables import NUMBER_KINDS, Column
from fasthmm._data.values import Complaint, look_up

UnknownSymbols = Literal["error", "missing", "last"]


def label_array(categories: list[Any]) -> np.ndarray:
    """Categories as numbers or strings, which need no pickle, unless that would confuse two."""
    if categories and all(isinstance(category, Real) for category in categories):
        return np.array(categories)
    texts = [str(category) for category in categories]
    labels = np.array(texts, dtype=str)
    if len(set(texts)) == len(texts) and labels.tolist() == texts:
        return labels
    return np.fromiter(categories, object, len(categories))


def are_numbers(labels: np.ndarray) -> bool:
    return labels.dtype.kind in NUMBER_KINDS


def count_distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted numbers that occur, without NaN, and how often. It works block by block."""
    found = [np.unique(values[rows], return_counts=True) for rows in row_slices(len(values))]
    numbers, counts = map(np.concatenate, zip(*found, strict=True))
    distinct, positions = np.unique(numbers, return_inverse=True)
    present = ~np.isnan(distinct)
    return distinct[present], np.bincount(positions, counts)[present]


def as_categories(values: np.ndarray) -> Column:
    """Plain numbers as categories, to be matched against labels that are numbers."""
    distinct, _ = count_distinct(values)
    codes = np.empty(len(values), np.min_scalar_type(-len(distinct) - 1))
    for rows in row_slices(len(values)):
        codes[rows] = np.where(np.isnan(values[rows]), -1, distinct.searchsorted(values[rows]))
    return Column(codes, distinct.tolist())


def encode(
    column: Column, labels: np.ndarray, unknown: UnknownSymbols, complain: Complaint
) -> np.ndarray:
    """The position of each value among `labels`, in a narrow dtype; NaN where it is missing."""
    categories = column.categories or []
    position = {label: code for code, label in enumerate(labels.tolist())}
    keys = map(str, categories) if labels.dtype.kind == "U" else categories
    unseen = len(labels)
    # The last entry is the one that a missing value's -1 picks.
    table = np.array([*(position.get(key, unseen) for key in keys), np.nan], np.float64)
    has_missing = column.values.min() < 0
    is_unseen = table == unseen
    # A category that is declared but never used does no harm.
    if unknown != "last" and is_unseen.any() and (found := look_up(is_unseen, column.values)).any():
        if unknown == "error":
            row = int(found.argmax())
            what = f"the symbols seen in fit ({preview(labels)})"
            raise complain(categories[column.values[row]], row, what)
        table[is_unseen] = np.nan
        has_missing = True
    if not has_missing:
        table = table[:-1].astype(np.uint8 if unseen < 256 else np.int32)
    return look_up(table, column.values)


def preview(labels: np.ndarray) -> str:
    return ", ".join(map(repr, labels[:8].tolist())) + (", ..." if len(labels) > 8 else "")
