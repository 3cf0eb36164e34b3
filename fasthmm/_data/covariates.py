"""The covariates that come with observations, as one checked table for all parts of a model."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

from fasthmm._data.dataframes import frame_names, row_names
from fasthmm._data.dataset import ColumnNames, Dataset, Origin, spells_a_number
from fasthmm._data.reading import read_layout
from fasthmm._data.symbols import as_categories, label_array, preview, read_values, without_blanks
from fasthmm._data.tables import NUMBER_KINDS, Column, Table, as_table, column_names
from fasthmm._kernels import checks
from fasthmm._typing import Array

Key = str | int  # A column's name or, failing that, its position.
# Which row's value stands at row t: its own, in every row or in all that a transition leads into,
# or that of the row which the transition leaves.
Rows = Literal["all", "arrivals", "departures"]

MOST_LEVELS = 100
_NUMBER = re.compile(r"\s*[-+−]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?", re.IGNORECASE)  # In any locale.


class Coding(NamedTuple):
    """What a model remembers of its covariates."""

    names: ColumnNames | None = None  # Of all the user's columns, used or not.
    levels: Mapping[Key, Any] | None = None  # Of each categorical column, the reference first.


class Columns(NamedTuple):
    """Finite float64 `(T, C)` values. A category has a 0/1 column for each level but its first."""

    values: Array
    names: tuple[str, ...]  # Such as "wind" and "site[north]".


@dataclass(slots=True, eq=False)
class Covariates:
    """A row for each row of the data. `covariates[rows]` takes a slice or an array of rows."""

    # What the transition model made of its columns, as its `chain` takes them. None if constant.
    transitions: Array | None = None
    transition_names: tuple[str, ...] = ()
    values: Array | None = None  # The coded columns that families name.
    names: tuple[str, ...] = ()
    places: Mapping[Key, range] = field(default_factory=dict)  # Of each key in `values`.
    coding: Coding = field(default_factory=Coding)
    last: Mapping[Any, Any] = field(default_factory=dict)  # What later rows need of the last.

    def __getitem__(self, rows: slice | Array) -> "Covariates":
        transitions, values = (x if x is None else x[rows] for x in (self.transitions, self.values))
        kept = self.names, self.places, self.coding, self.last
        return Covariates(transitions, self.transition_names, values, *kept)

    def columns(self, keys: Sequence[Key]) -> Columns:
        """The columns of some of a family's `covariate_keys`: a view, if they lie side by side."""
        assert self.values is not None
        places = [at for key in keys for at in self.places[key]]
        first = places[0] if places else 0
        is_run = places == list(range(first, first + len(places)))
        values = self.values[:, slice(first, first + len(places)) if is_run else places]
        return Columns(values, tuple(self.names[at] for at in places))

    def is_categorical(self, key: Key) -> bool:
        known = self.coding.names
        return (key if known is None else _resolve(key, known)) in (self.coding.levels or {})


def transition_inputs(covariates: Covariates | None) -> Array | None:
    """What the transitions depend on, if anything."""
    return None if covariates is None else covariates.transitions


def read_keys(keys: Any, name: str) -> tuple[Key, ...]:
    """A setting that lists columns. One name or position may stand alone."""
    if isinstance(keys, str | Integral) or not hasattr(keys, "__len__"):
        keys = [keys]
    if not all(isinstance(key, str | Integral) and not isinstance(key, bool) for key in keys):
        raise ValueError(f"{name} must hold names or positions of covariates, but is {keys!r}")
    plain = tuple(str(key) if isinstance(key, str) else int(key) for key in keys)
    if len(set(plain)) < len(plain):
        raise ValueError(f"{name} names a column twice: {list(plain)}")
    return plain


class CovariateReader:
    """The user's table, of which only the columns that a part asks for are checked and coded.

    Parameters
    ----------
    rows : The data, or the bounds of sequences that have none. None for any number of unrelated
        rows, at each of which the covariates are held for ever.
    coding : The names and levels that the model's parameters refer to.
    family_keys, transition_keys : The columns that are named. None stands for all the others.
    learn : Whether a categorical column that `coding` lacks takes its levels from the data.
    after : The covariates of earlier rows, which these continue.
    stationary : Whether a sequence's first row has a use for the matrix into it.
    """

    def __init__(
        self,
        covariates: Any,
        rows: Dataset | Array | None,
        coding: Coding,
        family_keys: tuple[Key, ...],
        transition_keys: tuple[Key, ...] | None,
        *,
        learn: bool = False,
        after: Covariates | None = None,
        stationary: bool = False,
    ) -> None:
        self._data = rows if isinstance(rows, Dataset) else None
        bounds = rows.bounds if isinstance(rows, Dataset) else rows
        self._learn, self._family_keys, self._is_held = learn, family_keys, bounds is None
        self._stationary = stationary
        self._before = None if after is None else after.last
        self._levels = dict(coding.levels or {})
        self._last: dict[Any, Any] = {}
        names = None if coding.names is None else tuple(coding.names)
        if transition_keys is not None and not self._is_held:
            keys = family_keys + transition_keys
            if learn and all(isinstance(key, str) for key in keys) and frame_names(covariates):
                names = None  # No parameter refers to a position in the last fit's frame.
            covariates, names = _named_only(covariates, names, keys)
        table = _read_table(covariates, bounds)
        self.bounds = np.array([0, len(table)]) if bounds is None else bounds
        self.first_rows = self.bounds[: 0 if self._is_held or after is not None else -1]
        if table.may_start_with_index or _may_be_renamed(table.names, names):
            table = table.for_model(names, "covariates")
        self._table, self._width, self._names = table, table.shape[1], table.names or names
        if table.names is None and names is not None and table.shape[1] != len(names):
            raise ValueError(
                f"covariates has {table.shape[1]} columns, but the model has {list(names)}"
            )
        self._known, body = names or self._names, table.body
        is_plain = isinstance(body, np.ndarray) and body.dtype.kind in NUMBER_KINDS
        # All columns at once, if they are numbers in the model's order.
        self._plain: Any = (
            body if is_plain and self._names == self._known and not self._levels else None
        )

    def unnamed(self) -> tuple[Key, ...]:
        """The columns that no family names."""
        known = self._known or range(self._width)
        if len(set(known)) < len(known):
            raise ValueError(f"the columns of covariates must differ in name: {list(known)}")
        if not self._family_keys:
            return tuple(known)
        named = {_resolve(key, known) for key in self._family_keys}
        return tuple(key for key in known if key not in named)

    def table(self, read_transitions: Callable[["CovariateReader"], Columns | None]) -> Covariates:
        """All that the model uses. `read_transitions(self)` gives `Columns`, or None."""
        keys = () if self._is_held else dict.fromkeys(self._family_keys)
        blocks, places, width = [self.numbers((key,), "all") for key in keys], {}, 0
        for key, block in zip(keys, blocks, strict=True):
            places[key] = range(width, width := width + len(block.names))
        values, names = _side_by_side(blocks) if blocks else (None, ())
        inputs, input_names = read_transitions(self) or (None, ())
        coding = Coding(self._known, self._levels)
        return Covariates(inputs, input_names, values, names, places, coding, self._last)

    def numbers(self, keys: Sequence[Key], rows: Rows) -> Columns:
        """A copy of some columns. In a fit, a row without a transition gets the others' mean."""
        if self._is_held or (self._stationary and rows == "arrivals"):
            rows = "all"
        keys, firsts = tuple(keys), self.first_rows
        if not keys:
            return Columns(np.empty((self.bounds[-1], 0)), ())
        unused = (
            firsts[:0] if rows == "all" else firsts if rows == "arrivals" else self.bounds[1:] - 1
        )
        if self._plain is not None and keys == (self._known or tuple(range(self._width))):
            values, names = Columns(self._plain.astype(float, order="C"), tuple(map(str, keys)))
        else:
            values, names = _side_by_side([self._coded(key, unused) for key in keys])
        if rows == "departures":
            self._last[keys] = values[-1:].copy()
        values[unused] = 0.0
        if checks.first_outside(values.ravel(), -math.inf, math.inf) >= 0:
            what = "finite numbers" + " after a sequence's first row" * (rows == "arrivals")
            for key in keys:
                column = self._coded(key, unused).values[:, 0]
                column[unused] = 0.0
                self._require(np.isfinite(column), column, self._find(key)[0], what)
        if rows == "departures":
            before = values[:1] if self._before is None else self._before[keys]
            if not np.isfinite(before).all():
                raise ValueError(f"the covariates {list(keys)} lack a value in the row before")
            values = np.concatenate([before, values[:-1]])
        if self._learn and rows != "all" and 0 < len(firsts) < len(values):
            for column in values.T:
                others = np.delete(column, firsts)
                column[firsts] = (others / len(others)).sum().clip(others.min(), others.max())
        return Columns(values, names)

    def gaps(self, key: Key) -> tuple[Array, bool]:
        """The time since the row before, or 0, and whether it is in days between dates."""
        if self._is_held:
            return np.zeros(self.bounds[-1]), False
        key, raw = self._find(key)
        times = _as_dates(raw.plain())
        if not (is_dated := times.dtype.kind in "mM"):
            column = read_values(Column(times), self._complaint(key))
            if column.categories is not None:
                row = int(np.argmax(column.values >= 0))
                raise self._complaint(key)(column.plain()[row], row, "numbers or dates as times")
            times = (
                column.values.astype(float) if column.values.dtype.kind == "f" else column.values
            )
        self._require(np.isfinite(times), times, key, "a time for every row")
        first = times[:1] if self._before is None else self._before[key, "time"]
        if (first.dtype.kind in "mM" or is_dated) and first.dtype.kind != times.dtype.kind:
            raise ValueError(f"column {key!r} of covariates mixes dates with other times")
        self._last[key, "time"] = times[-1:].copy()
        earlier = np.concatenate([first, times[:-1]])
        earlier[self.first_rows] = times[self.first_rows]
        self._require(times >= earlier, times, key, "times that never run backwards in a sequence")
        with np.errstate(over="ignore"):  # Whole numbers are subtracted before they are rounded.
            gaps = times - earlier if is_dated else _difference(times, earlier)
        gaps = gaps / np.timedelta64(1, "D") if is_dated else gaps.astype(float)
        self._require(np.isfinite(gaps), times, key, "times whose differences are finite")
        return gaps, is_dated

    def observed_rows(self) -> Array | None:
        """Which rows have an observation. None if there is no data."""
        if self._data is None:
            return None
        if not self._data.has_missing:
            return np.ones(self._data.n_rows, bool)
        return np.concatenate([~np.isnan(rows).all(axis=1) for rows in self._data.blocks()])

    def _find(self, key: Key) -> tuple[Key, Column]:
        """The column, and its name if it has one."""
        key, own = _resolve(key, self._known or range(self._width)), self._names
        if own is not None and own.count(key) != 1:
            raise ValueError(
                f"covariates has the columns {list(own)}, but the model needs one called {key!r}"
            )
        body, at = self._table.body, int(key) if own is None else own.index(key)
        return key, Column(body[:, at]) if isinstance(body, np.ndarray) else body[at]

    def _complaint(self, key: Key) -> Any:
        def complain(value: Any, row: int, what: str) -> ValueError:
            place = Origin("covariates", (key,)).place(self.bounds, row, 0)
            return ValueError(f"covariates must hold {what}, but has {value!r} at {place}")

        return complain

    def _require(self, valid: Array, values: Array, key: Key, what: str) -> None:
        if not valid.all():
            row = int(valid.argmin())
            value = str(values[row]) if values.dtype.kind in "mM" else values.item(row)
            raise self._complaint(key)(value, row, what)

    def _coded(self, key: Key, unused: Array) -> Columns:
        key, raw = self._find(key)
        column = read_values(raw, self._complaint(key))
        if column.categories is None and key not in self._levels:
            return Columns(column.values.astype(float)[:, None], (str(key),))
        if key not in self._levels and self._learn and raw.categories is None:
            column = self._as_levels(key, column)
        used = np.ones(len(column.values), bool)
        used[unused] = False
        return self._indicators(key, column, used)

    def _as_levels(self, key: Key, column: Column) -> Column:
        """Text that declares no categories, unless it is numbers that a CSV reader left as text."""
        codes, texts = without_blanks(column)
        if not texts:
            raise self._complaint(key)(None, 0, "numbers or levels")
        n_numbers = sum(bool(_NUMBER.fullmatch(text)) for text in texts)
        if 2 * n_numbers > len(texts) and not all(map(str.isdecimal, texts)):
            odd = [at for at, text in enumerate(texts) if not spells_a_number(text)]
            odd = odd or [at for at, text in enumerate(texts) if not text.isdecimal()]
            row = int(np.isin(codes, odd).argmax())
            what = "numbers that are not stored as text, or else a categorical dtype"
            raise self._complaint(key)(texts[codes[row]], row, what)
        return Column(codes, texts)

    def _indicators(self, key: Key, column: Column, used: Array) -> Columns:
        """With NaN where an unused row has no level."""
        complain = self._complaint(key)
        codes, categories = column if column.categories else as_categories(column.values * 1.0)
        assert categories is not None
        if column.categories is not None and key not in self._levels and not self._learn:
            if not all(isinstance(each, int | float) for each in categories):
                row = int(np.argmax(codes >= 0))
                what = "numbers where the model has no levels in covariate_levels_"
                raise complain(categories[codes[row]], row, what)
            return Columns(column.plain().astype(float)[:, None], (str(key),))
        if key not in self._levels:
            seen = np.unique(codes[used & (codes >= 0)])
            if len(seen) > MOST_LEVELS:
                raise ValueError(
                    f"column {key!r} of covariates has {len(seen):,} categories, and the limit is "
                    f"{MOST_LEVELS}. Leave it out, or make numbers of it"
                )
            self._levels[key] = label_array([categories[code] for code in seen] or categories[:1])
        levels = np.asarray(self._levels[key])
        position = {level: at for at, level in enumerate(levels.tolist())}
        spelt = map(str, categories) if levels.dtype.kind == "U" else categories
        found = np.array([*(position.get(each, -1) for each in spelt), -1])[codes]
        if (unknown := used & (found < 0)).any():
            row = int(unknown.argmax())
            value = categories[codes[row]] if codes[row] >= 0 else None
            raise complain(value, row, f"the levels seen in fit ({preview(levels)})")
        # A single level keeps a column of zeros, which gets no slope, like any constant.
        names = tuple(f"{key}[{level}]" for level in levels[1:].tolist()) or (str(key),)
        values = (found[:, None] == np.arange(1, 1 + len(names))).astype(float)
        values[found < 0] = np.nan
        return Columns(values, names)


def _may_be_renamed(own: ColumnNames | None, names: ColumnNames | None) -> bool:
    """A named tuple calls a field _3 if its name is no identifier."""
    if own is None or names is None or len(own) != len(names):
        return False
    return any(str(name).startswith("_") for name in set(own) ^ set(names))


def _resolve(key: Key, known: Sequence[Key]) -> Key:
    if key in known:
        return key
    if isinstance(key, int) and -len(known) <= key < len(known):
        return known[key]
    has = f"{len(known)} unnamed columns" if isinstance(known, range) else f"only {list(known)}"
    raise ValueError(f"the model needs the column {key!r} of covariates, which has {has}")


def _side_by_side(blocks: Sequence[Columns]) -> Columns:
    if len(blocks) == 1:
        return blocks[0]
    names = tuple(name for block in blocks for name in block.names)
    return Columns(np.concatenate([block.values for block in blocks], axis=1), names)


def _named_only(
    covariates: Any, names: ColumnNames | None, keys: tuple[Key, ...]
) -> tuple[Any, ColumnNames | None]:
    """Frames without the columns that no part uses, and the names that positions refer to."""
    is_list = type(covariates) in (list, tuple)
    frames = covariates if is_list else [covariates]
    if not frames or any(frame_names(frame) is None for frame in frames):
        return covariates, names
    known = names or column_names(frames[0]) or ()
    needed = {_resolve(key, known) for key in keys}
    tables = []
    for frame in frames:
        own = frame_names(frame) or ()
        is_wider = len(set(own)) == len(own) and needed < set(own)
        tables.append(as_table(frame, "covariates", needed if is_wider and needed else None))
    return tables if is_list else tables[0], known


def _read_table(covariates: Any, bounds: Array | None) -> Table:
    if bounds is None:
        return read_layout(covariates, False, "covariates")[0]
    n_rows = bounds.item(-1)
    is_array = type(covariates) is np.ndarray and covariates.dtype.kind in NUMBER_KINDS
    if is_array and covariates.ndim == 2 and len(covariates) == n_rows and covariates.size:
        return Table(covariates)
    lengths = bounds[1:] - bounds[:-1]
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
    return table


def _difference(later: Array, earlier: Array) -> Array:
    """Unsigned numbers hold the difference of any two integers that are in order."""
    if later.dtype.kind == "f" or earlier.dtype.kind == "f":
        return later - earlier
    return later.astype(np.uint64) - earlier.astype(np.uint64)


def _as_dates(values: Array) -> Array:
    """NumPy's dates or durations in place of Python's or pandas'. Anything else as it is."""
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM":
        return values.astype("M8[D]")
    if values.dtype.kind != "O":
        return values
    present = [value for value in values if _is_present(value)]
    for kinds, dtype in ((date | np.datetime64, "M8[us]"), (timedelta | np.timedelta64, "m8[us]")):
        if present and all(isinstance(value, kinds) for value in present):
            return np.array(
                [_in_utc(value) if _is_present(value) else None for value in values], dtype
            )
    return values


def _is_present(value: Any) -> bool:
    return isinstance(value, date | timedelta | np.generic | Real | str) and bool(value == value)


def _in_utc(value: Any) -> Any:
    has_zone = isinstance(value, datetime) and value.tzinfo is not None
    return value.astimezone(UTC).replace(tzinfo=None) if has_zone else value
