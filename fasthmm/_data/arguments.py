"""Read the arguments that accompany observations: lengths, known states and weights."""

from collections.abc import Iterator, ValuesView
from itertools import chain
from typing import Any

import numpy as np

from fasthmm._data.dataset import row_slices
from fasthmm._data.symbols import read_values
from fasthmm._data.tables import Column, array_of, as_plain, is_nested, join_arrays, lengths_of
from fasthmm._kernels.checks import sum_lengths


def read_lengths(lengths: Any, n_rows: int) -> np.ndarray:
    """The int64 row offsets of the sequences. None means one sequence."""
    if lengths is None:
        return np.array((0, n_rows), np.int64)
    if type(lengths) is np.ndarray and lengths.dtype == np.int64 and lengths.ndim == 1:
        array = values = lengths
    else:
        array = _as_array(lengths)
        if array.dtype == bool:
            raise ValueError("lengths must hold whole numbers, not Booleans")
        values = _as_numbers(array, "lengths")
        values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64, order="C")
    bounds = np.empty(len(values) + 1, np.int64)
    if (bad := sum_lengths(values, n_rows, bounds)) >= 0:
        what = f"whole numbers from 1 to the number of rows, {n_rows}"
        _require(np.arange(len(values)) != bad, array, "lengths", what)
    if bounds.item(-1) != n_rows:
        total = sum(map(int, values.tolist()))
        raise ValueError(f"lengths sum to {total}, but the data has {n_rows} rows")
    return bounds


def read_labels(states: Any, bounds: np.ndarray, n_states: int) -> np.ndarray:
    """One known state a row, or -1, as int8 (int32 for more than 127 states)."""
    array = _as_array(states)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim == 2:
        _require_lengths(np.broadcast_to(array.shape[1], len(array)), bounds)
        array = array.reshape(-1)
    elif array.ndim == 1 and array.dtype == object and array.size and is_nested(array[0]):
        pieces = array.tolist()
        kinds = set(map(type, pieces))
        if not kinds <= {list, tuple, np.ndarray}:
            pieces = [_as_array(piece) if is_nested(piece) else piece for piece in pieces]
        _require_lengths(lengths_of(pieces, "states"), bounds)
        if kinds <= {list, tuple}:
            array = array_of(list(chain.from_iterable(pieces)))
        elif kinds == {np.ndarray}:
            array = join_arrays(list(map(np.ndarray.ravel, pieces)))
        else:
            array = join_arrays([_as_array(piece).reshape(-1) for piece in pieces])
    values = _as_numbers(array, "states")
    if len(values) != bounds[-1]:
        raise ValueError(f"states has {len(values)} entries, but the data has {bounds[-1]} rows")
    labels = np.empty(len(values), np.int8 if n_states < 128 else np.int32)
    for rows in row_slices(len(values)):
        block = values[rows].astype(np.float64)
        block[np.isnan(block)] = -1
        valid = (block >= -1) & (block < n_states) & (np.floor(block) == block)
        what = f"whole numbers from 0 to {n_states - 1}, or -1 for unknown"
        _require(valid, values[rows], "states", what, rows.start)
        labels[rows] = block
    return labels


def read_weights(sample_weight: Any, n_sequences: int) -> np.ndarray:
    """One float64 weight a sequence. None means that every weight is 1."""
    if sample_weight is None:
        return np.ones(n_sequences)
    weights = _as_numbers(_as_array(sample_weight), "sample_weight").astype(np.float64)
    if len(weights) != n_sequences:
        raise ValueError(
            f"sample_weight must hold one weight for each of the {n_sequences} sequences, "
            f"but has {len(weights)}"
        )
    valid = np.isfinite(weights) & (weights >= 0)
    _require(valid, weights, "sample_weight", "finite numbers that are not negative")
    if not weights.any():
        raise ValueError("sample_weight is zero for every sequence")
    return weights


def _as_array(data: Any) -> np.ndarray:
    if isinstance(data, Iterator | ValuesView):
        data = list(data)
    return array_of(data) if isinstance(data, list | tuple) else as_plain(data)


def _as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    def complain(value: Any, position: int, _what: str = "") -> ValueError:
        return ValueError(f"{name} must hold numbers, but has {value!r} at position {position}")

    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is {array.item()!r}"
        raise ValueError(f"{name} must be a list or a 1-D array, but {found}")
    if not array.size:
        raise ValueError(f"{name} is empty")
    values, categories = read_values(Column(array), complain)
    if categories is not None:
        position = int(np.argmax(values >= 0))
        raise complain(array.item(position), position)
    return values


def _require(valid: np.ndarray, values: np.ndarray, name: str, what: str, start: int = 0) -> None:
    if not valid.all():
        position = valid.argmin()
        raise ValueError(
            f"{name} must hold {what}, but has {values[position]!s} at position {start + position}"
        )


def _require_lengths(lengths: np.ndarray, bounds: np.ndarray) -> None:
    """Check the parts of nested states, which are sequences or the rows of one column."""
    if len(lengths) == bounds[-1] and lengths.min() == lengths.max() == 1:
        return
    expected = np.diff(bounds)
    if len(lengths) != len(expected):
        raise ValueError(
            f"states has {len(lengths)} parts, but the data has {len(expected)} sequences "
            f"and {bounds[-1]} rows"
        )
    if (lengths != expected).any():
        index = np.argmax(lengths != expected)
        raise ValueError(
            f"states has {lengths[index]} entries for sequence {index}, "
            f"which has {expected[index]} rows"
        )
