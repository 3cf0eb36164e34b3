"""Padded and listed batches, which the array functions stack on the way in and part again."""

from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import checks, read_lengths
from fasthmm._data.tables import n_dimensions
from fasthmm._typing import Array


class Batch(NamedTuple):
    """The form of the input. `is_row[b, t]` is False for padding, and None for a list."""

    lengths: Array
    is_row: Array | None

    def parted(self, rows: Array, padding: float) -> Any:
        """A result for the stacked rows, in this form."""
        if self.is_row is None:
            return np.split(rows, self.lengths.cumsum()[:-1])
        padded = np.full(self.is_row.shape + rows.shape[1:], padding, rows.dtype)
        padded[self.is_row] = rows
        return padded

    def stacked_transitions(self, transmat: Any, n_states: int) -> Any:
        """One matrix as it is, or those for each step of each sequence as `(T, K, K)`."""
        if checks.is_sparse(transmat):
            return transmat
        square = n_states, n_states
        if self.is_row is not None:
            transmat = checks.as_floats(transmat, "transmat")
            if transmat.ndim == 2:
                return transmat
            checks.require_shape(transmat, "transmat", self.is_row.shape + square, "(B, T, K, K)")
            return transmat[self.is_row]
        if not _is_list_of_tables(transmat) and np.ndim(transmat) < 3:
            return transmat
        stacks = [checks.as_floats(each, "transmat") for each in transmat]
        if [each.shape for each in stacks] != [(length, *square) for length in self.lengths]:
            raise ValueError("transmat must be one matrix, or a (T, K, K) stack for each sequence")
        return np.concatenate(stacks)


def _is_list_of_tables(value: Any) -> bool:
    is_ragged = type(value) is np.ndarray and value.dtype == object and value.ndim == 1
    return (
        (is_ragged or isinstance(value, list | tuple))
        and len(value) > 0
        and n_dimensions(value[0]) >= 2
    )


def read_batch(log_emission: Any, lengths: Any, n_states: int) -> tuple[Array, Batch] | None:
    """The checked rows of a batch end to end, and its form; or None if it is a single table."""
    if _is_list_of_tables(log_emission):
        if lengths is not None:
            raise ValueError("lengths must be None when log_emission is a list of sequences")
        return _joined(log_emission, n_states, None)
    if len(getattr(log_emission, "shape", ())) != 3:
        return None
    padded = np.asanyarray(log_emission)
    n_sequences, n_steps, _ = padded.shape
    if not padded.size or padded.shape[2] != n_states:
        raise ValueError(f"log_emission must have shape (B, T, {n_states}), but has {padded.shape}")
    if lengths is None:
        lengths = np.full(n_sequences, n_steps)
    given = checks.as_floats(lengths, "lengths")
    if (
        given.shape not in ((n_sequences,), (n_sequences, 1))
        or not ((given >= 1) & (given <= n_steps)).all()
    ):
        raise ValueError(
            f"lengths must give each of the {n_sequences} padded sequences 1 to {n_steps} rows, "
            f"but is {lengths!r:.200}"
        )
    lengths = np.diff(read_lengths(lengths, int(given.sum())))
    is_row = np.arange(n_steps) < lengths[:, None]
    rows = padded.reshape(-1, n_states) if is_row.all() else padded[is_row]
    try:
        return checks.read_log_densities(rows, "log_emission", n_states), Batch(lengths, is_row)
    except ValueError:  # Again by sequence, so that the error tells the user's own place.
        return _joined([own[:n] for own, n in zip(padded, lengths, strict=True)], n_states, is_row)


def _joined(sequences: Any, n_states: int, is_row: Array | None) -> tuple[Array, Batch]:
    tables = [
        checks.read_log_densities(table, f"log_emission[{index}]", n_states)
        for index, table in enumerate(sequences)
    ]
    rows = np.concatenate(tables)
    rows.flags.writeable = False
    return rows, Batch(np.array([len(table) for table in tables]), is_row)
