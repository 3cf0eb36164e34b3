"""Read a column of symbols of which some may be rare, or new to the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fasthmm._data import Dataset, Schema, read_dataset
from fasthmm._data.dataset import row_slices
from fasthmm._data.symbols import count_distinct, preview
from fasthmm._typing import Array

read_symbols = partial(read_dataset, one_column=True)


def require_size(schema: Schema, size: int, *, pooled: bool) -> None:
    """Refuse labels that are not one for each column, since any pairing would be a guess."""
    labels = schema.symbols.get(0)
    if labels is not None and len(labels) + pooled != size:
        raise ValueError(
            f"emissionprob_ or n_features is for {size} symbols, but there are {len(labels)} "
            f"({preview(labels)}){' and the pooled one' * pooled}. Name the columns by setting "
            "symbols_, or by passing a pandas categorical"
        )


def read_known(
    X: Any, lengths: Any, schema: Schema | None, table: Array | None, size: int | None
) -> Dataset:
    """Symbols outside the alphabet, and those that no state of `table` emits, become missing."""
    data = read_symbols(X, lengths, schema=schema, unknown_symbols="missing")
    if size is None:
        return data
    data.require_counts()
    emitted = np.ones(size, bool) if table is None else table.any(axis=0)
    if data.high < size and emitted.all():
        return data
    known = np.append(emitted, False)
    return _recoded(
        data, _code_type(size, True), lambda x: np.where(known[_capped(x, size)], x, np.nan)
    )


def read_pooled(
    X: Any, lengths: Any, schema: Schema | None, min_count: int, n_preset: int | None
) -> Dataset:
    """Rare and new symbols get the last code. `n_preset` is the width of a table that is set."""
    labels = None if schema is None else schema.symbols.get(0)
    if labels is not None:
        if labels.dtype.kind in "iu" and labels.min() >= 0:
            # Among such labels a -1, a 0.5 or a word is a mistake, not a new symbol.
            read_symbols(X, lengths, schema=Schema(None, {})).require_counts()
        return read_symbols(X, lengths, schema=schema, unknown_symbols="last")
    data = read_symbols(X, lengths, schema=schema)
    data.require_counts()
    if n_preset is None or data.schema.symbols:
        return _pool_rare(data, min_count)
    last = np.float64(n_preset - 1)
    return _recoded(data, _code_type(n_preset, data.has_missing), lambda x: np.minimum(x, last))


def _pool_rare(data: Dataset, min_count: int) -> Dataset:
    distinct, counts = count_distinct(data.values[:, 0])
    common = distinct[counts >= min_count]
    if not len(common):
        raise ValueError(f"no symbol of X occurs min_count = {min_count} times")

    def codes(symbols: Array) -> Array:
        at = common.searchsorted(symbols)
        found = np.where(common.take(at, mode="clip") == symbols, at, len(common))
        return np.where(np.isnan(symbols), np.nan, found)

    kept = common if common.dtype == np.uint64 else common.astype(np.int64)
    pooled = _recoded(data, _code_type(len(common), data.has_missing), codes)
    labels = data.schema.symbols[0][kept] if data.schema.symbols else kept
    pooled.schema = Schema(data.schema.columns, {0: labels})
    return pooled


def _capped(symbols: Array, most: int) -> Array:
    """The symbols as indices, with `most` for those that are larger or missing."""
    return np.fmin(symbols, np.float64(most)).astype(np.intp)


def _code_type(largest: int, has_missing: bool) -> np.dtype:
    if has_missing:
        return np.dtype(np.float32 if largest <= 2**24 else np.float64)
    return np.dtype(np.uint8 if largest < 256 else np.int32)


def _recoded(data: Dataset, dtype: np.dtype, recode: Callable[[Array], Array]) -> Dataset:
    values = np.empty(data.values.shape, dtype)
    for rows in row_slices(data.n_rows):
        values[rows] = recode(data.values[rows])
    return Dataset(values, data.bounds, data.schema, data.origin)
