"""Read a column of symbols of which some may be rare, or new to the model."""

from functools import partial
from typing import Any

import numpy as np

from fasthmm.data import Dataset, Schema, read_dataset
from fasthmm.data.symbols import preview
from fasthmm.kernels.jit import Array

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
    known = np.append(emitted, False)[_capped(data, size)]
    return _with_values(data, np.where(known, data.values, np.nan))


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
    return _with_values(data, np.minimum(data.values, np.float64(n_preset - 1)))


def _pool_rare(data: Dataset, min_count: int) -> Dataset:
    distinct, positions, counts = np.unique(
        data.values[:, 0], return_inverse=True, return_counts=True
    )
    missing = np.isnan(distinct)
    common = (counts >= min_count) & ~missing
    if not common.any():
        raise ValueError(f"no symbol of X occurs min_count = {min_count} times")
    kept = distinct[common] if distinct.dtype == np.uint64 else distinct[common].astype(np.int64)
    labels = data.schema.symbols[0][kept] if data.schema.symbols else kept
    codes = np.where(common, common.cumsum() - 1, len(kept))
    if data.has_missing:
        codes = np.where(missing, np.nan, codes)
    schema = Schema(data.schema.columns, {0: labels})
    return Dataset(codes[positions, None], data.bounds, schema, data.origin)


def _capped(data: Dataset, most: int) -> Array:
    """The symbols as indices, with `most` for those that are larger or missing."""
    return np.fmin(data.values, np.float64(most)).astype(np.intp)


def _with_values(data: Dataset, values: Array) -> Dataset:
    return Dataset(values, data.bounds, data.schema, data.origin)
