"""Read the arguments that accompany observations: lengths, states, transcripts and weights."""

from collections.abc import Iterator, Sized, ValuesView
from itertools import chain
from typing import Any

import numpy as np

from fasthmm._data.dataset import row_slices
from fasthmm._data.symbols import label_array, look_up, preview, read_values, without_blanks
from fasthmm._data.tables import (
    Column,
    array_of,
    as_plain,
    column_names,
    is_nested,
    join_arrays,
    lengths_of,
    load,
    n_dimensions,
)
from fasthmm._kernels.checks import sum_lengths


def read_lengths(lengths: Any, n_rows: int) -> np.ndarray:
    """The int64 row offsets of the sequences. None means one sequence."""
    if lengths is None:
        return np.array((0, n_rows), np.int64)
    try:
        return _bounds(lengths, n_rows)
    except ValueError as error:
        if n_rows < 2 or not isinstance(lengths, Sized) or np.isscalar(lengths):
            raise
        if getattr(lengths, "ndim", 1) == 0 or len(lengths) != n_rows:
            raise
        raise ValueError(
            f"{error}. It has an entry for each row, like scikit-learn's y, but the second "
            "argument is the lengths of the sequences. Pass known states to fit as states="
        ) from None


def _bounds(lengths: Any, n_rows: int) -> np.ndarray:
    if type(lengths) is np.ndarray and lengths.dtype == np.int64 and lengths.ndim == 1:
        array = values = lengths
    else:
        array = _as_array(lengths)
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        elif array.dtype == object and {type(x) is list and len(x) for x in array.flat} == {1}:
            array = _joined(array.tolist())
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


class StateNames:
    """The names of a model's states, against which strings are read. A fit may learn them.

    `known` is `state_names_`, or None. If `may_learn`, strings that it lacks replace it: in the
    order of their categories or, with `in_order`, of their first rows, and otherwise sorted.
    """

    def __init__(
        self, n_states: int, known: Any = None, *, may_learn: bool = False, in_order: bool = False
    ) -> None:
        self.n_states, self.known = n_states, known
        self.may_learn, self.in_order = may_learn, in_order
        self.learnt: np.ndarray | None = None

    def checked(self) -> list[str] | None:
        if self.known is None:
            return None
        array = _as_array(self.known) if is_nested(self.known) else np.empty(0)
        names = list(map(str, array.tolist()))
        if array.shape != (self.n_states,) or len(set(names)) != self.n_states:
            raise ValueError(
                f"state_names_ must list {self.n_states} distinct names: {self.known!r:.200}"
            )
        return names

    def numbers(self, used: list[str], argument: str) -> np.ndarray:
        """The state of each of some distinct names, and then -1."""
        is_stale = self.may_learn and np.shape(self.known) != (self.n_states,)
        names = None if is_stale else self.checked()
        if self.may_learn and not set(used) <= set(names or ()):
            if len(used) > self.n_states:
                raise ValueError(
                    f"{argument} has {len(used):,} names ({preview(label_array(used))}), but "
                    f"n_components is {self.n_states}. None marks a state that is unknown"
                )
            spare = (f"unnamed {state}" for state in range(len(used), 2 * self.n_states))
            names = [*used, *(name for name in spare if name not in used)][: self.n_states]
            self.known = self.learnt = label_array(names)
        self.may_learn = False  # Any further argument refers to the same names.
        if names is None:
            raise ValueError(
                f"{argument} has the name {used[0]!r}, but the model has no state_names_. "
                "Fit it with names, or set them"
            )
        number = {name: state for state, name in enumerate(names)}
        if strange := [name for name in used if name not in number]:
            raise ValueError(
                f"{argument} has the name {strange[0]!r}, which is not in state_names_ "
                f"({preview(label_array(names))})"
            )
        return np.array([*map(number.__getitem__, used), -1], np.int32)

    def encode(self, array: np.ndarray, argument: str, given: Any = None) -> np.ndarray:
        """A 1-D array of numbers or names as numbers. `given` may have categories in an order."""
        codes, categories = without_blanks(_as_column(array, argument, "either numbers or names"))
        if not categories:
            return codes
        order = list(range(len(categories)))
        if hasattr(given, "dtype") and isinstance(own := load(given), Column) and own.categories:
            rank = {name: at for at, name in enumerate(own.categories)}
            order.sort(key=lambda code: rank.get(categories[code], 0))
        elif self.in_order:
            order = np.argsort(np.unique(codes[codes >= 0], return_index=True)[1]).tolist()
        table = self.numbers([categories[code] for code in order], argument)
        table[order] = table[:-1].copy()
        return look_up(table, codes)


def read_labels(states: Any, bounds: np.ndarray, names: StateNames) -> np.ndarray:
    """One known state a row, or -1, as int8 (int32 for more than 127 states).

    A mask of allowed states stays one, as `(T, K)` Booleans, if such labels cannot express it.
    """
    n_states, array = names.n_states, _as_array(states)
    if (mask := _as_mask(array, bounds, names)) is not None:
        return _read_mask(_by_state(mask, states, names))
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim == 2:
        _require_lengths(np.broadcast_to(array.shape[1], len(array)), bounds)
        array = array.reshape(-1)
    elif array.ndim == 1 and array.dtype == object and array.size and is_nested(array[0]):
        pieces = _as_pieces(array)
        _require_lengths(lengths_of(pieces, "states"), bounds)
        array = _joined(pieces)
    values = names.encode(array, "states", states)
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


def read_transcripts(
    transcripts: Any, n_sequences: int, names: StateNames
) -> tuple[np.ndarray, np.ndarray]:
    """The states of all transcripts end to end, and the offsets of the transcripts, as int64."""
    array = _as_array(transcripts)
    if array.ndim == 2:
        sizes, array = np.full(len(array), array.shape[1]), array.reshape(-1)
    elif array.ndim == 1 and array.dtype == object and array.size and is_nested(array[0]):
        pieces = _as_pieces(array)
        sizes, array = lengths_of(pieces, "transcripts"), _joined(pieces)
    else:
        sizes = np.array([array.size])
    if len(sizes) != n_sequences:
        raise ValueError(
            f"transcripts must list the states of each of the {n_sequences} sequences, "
            f"but has {len(sizes)} such lists"
        )
    entries = np.append(0, sizes.cumsum())
    if not sizes.all():
        raise ValueError(f"transcripts[{sizes.argmin()}] is empty")
    values = names.encode(array, "transcripts", transcripts).astype(np.float64)
    if len(values) != entries[-1]:
        raise ValueError("each of transcripts must be a flat list of states")
    is_state = (values >= 0) & (values < names.n_states) & (np.floor(values) == values)
    is_new = np.append(True, values[1:] != values[:-1])
    is_new[entries[:-1]] = True
    for valid, fault in (
        (is_state, f"which is not a state from 0 to {names.n_states - 1}"),
        (is_new, "as just before. An entry stands for a whole stay, so list it once"),
    ):
        if not valid.all():
            at = int(valid.argmin())
            index = entries.searchsorted(at, "right") - 1
            raise ValueError(
                f"transcripts[{index}] has {array.item(at)!r} at position {at - entries[index]}, "
                + fault
            )
    return values.astype(np.int64), entries


def _as_pieces(nested: np.ndarray) -> list[Any]:
    pieces = nested.tolist()
    if set(map(type, pieces)) <= {list, tuple, np.ndarray}:
        return pieces
    return [_as_array(piece) if is_nested(piece) else piece for piece in pieces]


def _joined(pieces: list[Any]) -> np.ndarray:
    kinds = set(map(type, pieces))
    if kinds <= {list, tuple}:
        return array_of(list(chain.from_iterable(pieces)))
    if kinds == {np.ndarray}:
        return join_arrays(list(map(np.ndarray.ravel, pieces)))
    return join_arrays([_as_array(piece).reshape(-1) for piece in pieces])


def _as_mask(array: np.ndarray, bounds: np.ndarray, names: StateNames) -> np.ndarray | None:
    """`array` as `(T, K)` Booleans, if it is those, or such a table for each sequence."""
    n_states = names.n_states
    shape = int(bounds[-1]), n_states
    if array.ndim == 1 and array.dtype == object and array.size and is_nested(array[0]):
        is_tables = n_dimensions(array[0]) == 2
        first = np.asarray(array[0][:1] if isinstance(array[0], list | tuple) else array[0])
        if first.dtype != bool or not (is_tables or len(array) == shape[0]):
            return None
        pieces = [np.asarray(piece) for piece in array]
        if any(piece.shape[is_tables:] != (n_states,) for piece in pieces):
            return None
        if is_tables:
            _require_lengths(np.array([len(piece) for piece in pieces]), bounds)
            pieces = [_by_state(*pair, names) for pair in zip(pieces, array, strict=True)]
        array = np.concatenate(pieces) if is_tables else np.array(pieces)
    elif array.ndim == 3 and array.dtype == bool and array.shape[2] == n_states:
        _require_lengths(np.broadcast_to(array.shape[1], len(array)), bounds)
        array = array.reshape(-1, n_states)
    if array.ndim != 2 or len(array) != shape[0]:
        return None
    if array.shape[1] == 1 and not (n_states == 1 and array.dtype == bool and array.all()):
        return None  # A column of states.
    if array.dtype != bool or array.shape != shape:
        raise ValueError(
            f"states must have one entry a row, or be a Boolean mask of shape {shape}, "
            f"but has shape {array.shape} and dtype {array.dtype}"
        )
    return array


def _by_state(mask: np.ndarray, given: Any, names: StateNames) -> np.ndarray:
    """`mask` in the order of the states, if it was `given` as a frame whose columns name them."""
    if not (columns := column_names(given)):
        return mask
    if set(columns) == set(range(names.n_states)):
        return mask[:, np.argsort(columns)]
    if len(set(texts := list(map(str, columns)))) < len(texts):
        raise ValueError("states has two columns of the same name")
    return mask[:, names.numbers(texts, "states")[:-1].argsort()]


def _read_mask(mask: np.ndarray) -> np.ndarray:
    counts = np.einsum("tk->t", mask, dtype=np.int32)
    if not counts.all():
        raise ValueError(f"states allows no state at row {counts.argmin()}")
    if ((counts > 1) & (counts < mask.shape[1])).any():
        return np.ascontiguousarray(mask)
    return np.where(counts == 1, mask.argmax(axis=1), -1).astype(np.int32)


def read_weights(sample_weight: Any, n_sequences: int) -> np.ndarray:
    """One float64 weight a sequence."""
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


def _as_column(array: np.ndarray, name: str, what: str) -> Column:
    def complain(value: Any, position: int, _what: str = "") -> ValueError:
        return ValueError(f"{name} must hold {what}, but has {value!r} at position {position}")

    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is {array.item()!r}"
        raise ValueError(f"{name} must be a list or a 1-D array, but {found}")
    if not array.size:
        raise ValueError(f"{name} is empty")
    return read_values(Column(array), complain)


def _as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    values, categories = _as_column(array, name, "numbers")
    if categories is not None:
        at = int(np.argmax(values >= 0))
        raise ValueError(f"{name} must hold numbers, but has {array.item(at)!r} at position {at}")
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
