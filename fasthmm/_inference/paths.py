"""The runs in a path of states, and the matching of its labels with another's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasthmm._data import checks, read_lengths
from fasthmm._data.tables import as_plain
from fasthmm._docstrings import shared_parameters
from fasthmm._typing import Array


class Segments(NamedTuple):
    """What `segments` returns, as a named tuple with an entry for each run.

    Attributes
    ----------
    start : ndarray of shape (n_runs,)
        The run's first row.
    end : ndarray of shape (n_runs,)
        The row after its last.
    state : ndarray of shape (n_runs,)
        Its state.

    Examples
    --------
    >>> runs = fasthmm.segments([0, 0, 1, 1, 1, 0])
    >>> (runs.end - runs.start)[runs.state == 0].tolist()
    [2, 1]
    """

    start: Array
    end: Array
    state: Array


Segments.__module__ = "fasthmm"


@shared_parameters
def segments(path: ArrayLike, lengths: ArrayLike | None = None) -> Segments:
    """Cut a path into runs of one state. No run crosses from one sequence into the next.

    Parameters
    ----------
    path : array-like of shape (T,)
        A state for each row, as numbers or other labels.
    lengths

    Returns
    -------
    Segments
        The `start`, `end` and `state` of each run.

    Examples
    --------
    >>> start, end, state = fasthmm.segments([0, 0, 1, 1, 1, 0])
    >>> start.tolist(), end.tolist(), state.tolist()
    ([0, 2, 5], [2, 5, 6], [0, 1, 0])
    """
    states = _read_path(path, "path")
    bounds = read_lengths(lengths, len(states))
    is_edge = np.empty(len(states) + 1, bool)
    is_edge[1:-1] = states[1:] != states[:-1]
    is_edge[bounds] = True
    edges = np.flatnonzero(is_edge)
    return Segments(edges[:-1].copy(), edges[1:], states[edges[:-1]])


def match_states(true: ArrayLike, predicted: ArrayLike) -> Array:
    """Rename predicted states to true labels, by the one-to-one matching that agrees most often.

    Predicted states left without a partner get labels that `true` lacks: the next whole numbers,
    or "unmatched 0", "unmatched 1" and so on if its labels are not numbers.

    Parameters
    ----------
    true : array-like of shape (T,)
        The true label of each row, such as a number or a string.
    predicted : array-like of shape (T,)
        The predicted state of each row.

    Returns
    -------
    ndarray of shape (T,)
        `predicted`, in the labels of `true`.

    Examples
    --------
    >>> fasthmm.match_states(["calm", "calm", "calm", "wild"], [1, 1, 0, 0]).tolist()
    ['calm', 'calm', 'wild', 'wild']
    """
    from scipy.optimize import linear_sum_assignment

    labels, true_codes = _encode(true, "true")
    states, codes = _encode(predicted, "predicted")
    if len(true_codes) != len(codes):
        raise ValueError(f"true has {len(true_codes)} entries, but predicted has {len(codes)}")
    if (size := len(states) * len(labels)) > checks.MOST_ENTRIES // 8:
        raise ValueError(
            f"true has {len(labels):,} distinct labels and predicted has {len(states):,}; the "
            f"limit is {checks.MOST_ENTRIES // 8:,} pairs. Are these states, and not measurements?"
        )
    counts = np.bincount(codes * len(labels) + true_codes, minlength=size)
    matched, partners = linear_sum_assignment(counts.reshape(len(states), -1), maximize=True)
    partner_of = np.full(len(states), -1)
    partner_of[matched] = partners
    if n_spare := len(states) - len(matched):
        partner_of[partner_of < 0] = len(labels) + np.arange(n_spare)
        labels = _with_new_labels(labels, n_spare)
    return labels[partner_of][codes]


def _with_new_labels(labels: Array, count: int) -> Array:
    known, room = labels.tolist(), range(len(labels) + count)
    if labels.dtype.kind in "biuf":
        following = (int(max(known)) + 1 + offset for offset in range(count))
        return np.array([*known, *following])
    taken = set(known)
    names = [name for number in room if (name := f"unmatched {number}") not in taken][:count]
    if labels.dtype.kind == "U":
        return np.append(labels, names)
    return np.fromiter([*known, *names], object)


def _encode(path: Any, name: str) -> tuple[Array, Array]:
    """The distinct labels, and each entry's position among them."""
    values = _read_path(path, name)
    if values.dtype != object:
        return np.unique(values, return_inverse=True)
    try:  # By hashing, since objects need not have an order.
        position = {label: code for code, label in enumerate(dict.fromkeys(values))}
    except TypeError as error:
        raise ValueError(f"{name} must hold one label a row: {error}") from None
    codes = np.fromiter(map(position.__getitem__, values), np.int64, len(values))
    return np.fromiter(position, object), codes


def _read_path(path: Any, name: str) -> Array:
    values = _read_list(path, name) if isinstance(path, list | tuple) else as_plain(path)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must have shape (T,), T ≥ 1, but has {values.shape}")
    if values.dtype == object:
        missing = np.fromiter(map(_is_missing, values), bool, len(values))
    else:
        missing = values != values
    if missing.any():
        raise ValueError(f"{name} has a missing value at position {missing.argmax()}")
    return values


def _read_list(path: Any, name: str) -> Array:
    try:
        objects = np.array(path, object)
        if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, path))):
            gaps = np.fromiter(map(np.ma.is_masked, path), bool, len(path))
            if gaps.any():
                objects[gaps] = None
                return objects
        values = np.asarray(path)
    except ValueError:
        raise ValueError(f"{name} must be one flat path; join its sequences first") from None
    # NumPy would make one label of 1 and "1".
    return objects if values.dtype.kind == "U" and not (objects == values).all() else values


def _is_missing(label: Any) -> bool:
    if np.ma.is_masked(label):
        return True
    same = label == label  # False for NaN, and pandas' missing value for itself.
    return label is None or not (same is True or same is np.True_ or isinstance(same, np.ndarray))
