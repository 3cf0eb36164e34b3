"""Checked observations: one table of numbers, cut into sequences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasthmm._engine.threads import run_tasks
from fasthmm._kernels import checks

# Small enough that a second pass over a block finds it in the cache.
BLOCK_VALUES = 1 << 16
_PIECE_BYTES = 3 << 20  # Up to this, a second thread would not pay.
_FEW_COLUMNS = 4

ColumnNames = tuple[str | int, ...]


class Schema(NamedTuple):
    """What a model remembers of its input: column names, and labels by column position."""

    columns: ColumnNames | None
    symbols: dict[int, np.ndarray]


class Origin(NamedTuple):
    """What the user calls the data and its parts, for messages."""

    name: str = "X"
    columns: ColumnNames | None = None

    def place(self, bounds: np.ndarray, row: int, column: int) -> str:
        place = f"row {row}, column {self.columns[column] if self.columns else column!r}"
        if len(bounds) == 2:
            return place
        sequence = np.searchsorted(bounds, row, side="right") - 1
        return f"{place} (row {row - bounds[sequence]} of sequence {sequence})"


PLAIN_ORIGIN = Origin()


def row_slices(n_rows: int, n_columns: int = 1) -> Iterator[slice]:
    """Cover the rows with blocks of bounded size."""
    step = BLOCK_VALUES // n_columns or 1
    return (slice(start, start + step) for start in range(0, n_rows, step))


def bounds_of(lengths: ArrayLike) -> np.ndarray:
    """Row offsets of sequences whose lengths are known to be valid."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def spells_a_number(label: Any) -> bool:
    try:
        float(label)
    except (TypeError, ValueError):
        return False
    return True


class Dataset:
    """Sequences of observations, as made by `read_dataset`.

    `values` is a read-only (rows, columns) array with any strides, in which NaN marks a missing
    value and a labelled column holds its codes. Sequence i is rows `bounds[i]:bounds[i + 1]`.
    `low` and `high` are the extremes of the values that are not missing. `covariates` is the
    `Covariates` of its rows, if a family names any.
    """

    __slots__ = (
        "bounds",
        "covariates",
        "has_missing",
        "high",
        "low",
        "n_jobs",
        "origin",
        "schema",
        "values",
    )

    def __init__(
        self,
        values: np.ndarray,
        bounds: np.ndarray,
        schema: Schema,
        origin: Origin = PLAIN_ORIGIN,
        n_jobs: int | None = 1,
        covariates: Any = None,
    ) -> None:
        self.covariates = covariates
        self.values = values = values.view()
        values.setflags(write=False)
        self.bounds, self.schema, self.origin = bounds, schema, origin
        self.n_jobs = n_jobs  # For passes over the values.
        self.has_missing, self.low, self.high = find_range(values, n_jobs)
        if self.low == -math.inf or self.high == math.inf:
            self.require(np.isfinite, "finite numbers (NaN marks a missing value)")

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, since an array does not stay read-only in every pickle.
        return Dataset, (self.values, self.bounds, self.schema, self.origin, 1, self.covariates)

    def with_covariates(self, covariates: Any) -> "Dataset":
        twin = object.__new__(Dataset)
        for name in self.__slots__:
            setattr(twin, name, getattr(self, name))
        twin.values, twin.covariates = self.values.view(), covariates
        return twin

    @property
    def n_rows(self) -> int:
        return self.values.shape[0]

    @property
    def n_columns(self) -> int:
        return self.values.shape[1]

    @property
    def n_sequences(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.bounds[1:] - self.bounds[:-1]

    def blocks(self) -> Iterator[np.ndarray]:
        """The rows in order, as float64 blocks of bounded size that must not be written to."""
        for rows in row_slices(*self.values.shape):
            yield self.values[rows].astype(np.float64, copy=False)

    def select_columns(self, positions: Sequence[int] | np.ndarray) -> "Dataset":
        """These columns alone: a view if they are evenly spaced, else a copy."""
        chosen = [int(position) for position in positions]
        if not chosen or min(chosen) < 0 or max(chosen) >= self.n_columns:
            raise ValueError(
                f"cannot take columns {chosen} of {self.origin.name}, "
                f"which has {self.n_columns} columns"
            )
        if chosen == list(range(self.n_columns)):
            return self
        step = (chosen[1] - chosen[0] if len(chosen) > 1 else 0) or 1
        if chosen == list(range(chosen[0], chosen[-1] + step, step)):
            values = self.values[:, chosen[0] :: step][:, : len(chosen)]
        else:
            values = self.values.take(chosen, axis=1)
        names, symbols = self.schema
        schema = Schema(
            names and tuple(names[old] for old in chosen),
            {new: symbols[old] for new, old in enumerate(chosen) if old in symbols},
        )
        shown = self.origin.columns or range(self.n_columns)
        origin = Origin(self.origin.name, tuple(shown[old] for old in chosen))
        return Dataset(values, self.bounds, schema, origin, covariates=self.covariates)

    def take_ranges(self, starts: ArrayLike, stops: ArrayLike) -> "Dataset":
        """A copy of the rows `starts[i]:stops[i]`, each range a sequence, without covariates."""
        first, end = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        if not first.size or ((first < 0) | (end <= first) | (end > self.n_rows)).any():
            raise ValueError(f"row ranges must be non-empty and lie within {self.n_rows} rows")
        bounds = bounds_of(end - first)
        rows = np.arange(bounds[-1]) + np.repeat(first - bounds[:-1], end - first)
        return Dataset(self.values[rows], bounds, self.schema, self.origin)

    def require(self, test: Callable[[np.ndarray], np.ndarray], what: str) -> None:
        """Refuse the first value that is not missing and for which `test` is false.

        `test` maps a block of rows, in their own dtype, to a Boolean array of the same shape.
        `what` completes the sentence "X must hold ...".
        """
        for rows in row_slices(*self.values.shape):
            block = self.values[rows]
            with np.errstate(invalid="ignore"):
                passed = test(block)
            if self.has_missing:
                passed = passed | np.isnan(block)
            if not passed.all():
                row, column = np.argwhere(~passed)[0].tolist()
                raise ValueError(
                    f"{self.origin.name} must hold {what}, but has {block[row, column]!s} at "
                    f"{self.origin.place(self.bounds, rows.start + row, column)}"
                )

    def refuse_stray_text(self) -> None:
        """Name the first cell that made a CSV reader take a column of numbers for text."""
        for column, labels in self.schema.symbols.items():
            is_text = np.array([not spells_a_number(label) for label in labels.tolist()], bool)
            if is_text.all():
                continue
            rows = np.isin(codes := self.values[:, column], np.flatnonzero(is_text))
            if rows[row := int(rows.argmax())]:
                raise ValueError(
                    f"{self.origin.name} must hold numbers, but has "
                    f"{labels.item(int(codes[row]))!r} at "
                    f"{self.origin.place(self.bounds, row, column)}"
                )

    def require_counts(self, limit: int | None = None, what: str | None = None) -> None:
        """Refuse anything but whole numbers from 0 up to, and not including, `limit`."""
        in_range = self.low >= 0 and (limit is None or self.high < limit)
        if in_range and not has_fractions(self.values):
            return
        # A NumPy scalar, so that a comparison with float32 values does not round the limit.
        end = np.float64(math.inf if limit is None else limit)
        if what is None:
            what = "whole numbers from 0" + (" up" if limit is None else f" to {limit - 1}")
        self.require(lambda block: (block >= 0) & (block < end) & (np.floor(block) == block), what)


def _scan(kernel: Callable[[np.ndarray], Any], values: np.ndarray, n_jobs: int | None) -> list[Any]:
    """The kernel's results for flat runs that hold each value once, with no large copy."""
    if values.nbytes > _PIECE_BYTES and len(values) > 1:
        n_pieces = 2 * -(-values.nbytes // (2 * _PIECE_BYTES))
        step = -(-len(values) // n_pieces)
        pieces = [values[first : first + step] for first in range(0, len(values), step)]
        found = run_tasks(lambda index, _: _scan(kernel, pieces[index], 1), len(pieces), n_jobs)
        return [result for results in found for result in results]
    if values.flags.forc:
        return [kernel(values.ravel("K"))]
    if values.shape[1] <= _FEW_COLUMNS or values.strides[0] == values.itemsize:
        return [kernel(column) for column in values.T]
    copy = values.flatten()
    copy.setflags(write=False)  # Or the kernel would compile once more.
    return [kernel(copy)]


def find_range(values: np.ndarray, n_jobs: int | None) -> tuple[bool, float, float]:
    """Whether any value is not finite, and the smallest and largest of those that are not NaN."""
    kernel = checks.float_range if values.dtype.kind == "f" else checks.integer_range
    ranges = _scan(kernel, values, n_jobs)
    if len(ranges) == 1:
        return ranges[0]
    gaps, lows, highs = zip(*ranges, strict=True)
    return any(gaps), min(lows), max(highs)


def has_fractions(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and any(_scan(checks.has_fractions, values, 1))
