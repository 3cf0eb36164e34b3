"""Encode a column as numbers that kernels can read, learning or matching its symbols."""

from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from itertools import compress, count
from numbers import Real
from typing import Any, Literal

import numpy as np

from fasthmm._data.dataframes import is_instance
from fasthmm._data.dataset import row_slices
from fasthmm._data.tables import NUMBER_KINDS, Column

KERNEL_DTYPES = frozenset(map(np.dtype, np.typecodes["AllInteger"] + "fd"))

UnknownSymbols = Literal["error", "missing", "last"]

# Makes the error for a value at a row; the last argument completes "X must hold ...".
Complaint = Callable[[Any, int, str], ValueError]


def kernel_numbers(array: np.ndarray) -> np.ndarray:
    """Numbers in a dtype and alignment that kernels read, copied only if they must be."""
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    native = array.dtype.newbyteorder("=")
    return array.astype(
        native if native in KERNEL_DTYPES else np.float64, copy=not array.flags.aligned
    )


def read_values(column: Column, complain: Complaint) -> Column:
    """Numbers with NaN for missing, or categories. Those of strings are sorted."""
    values = column.values
    if column.categories is not None:
        return column
    if values.dtype.kind in NUMBER_KINDS:
        return Column(kernel_numbers(values))
    if values.dtype in (np.dtype("S1"), np.dtype("U1")):
        return _read_characters(values)
    if values.dtype.kind in "SUT":
        return _read_strings(values, complain)
    if values.dtype.kind != "O":
        raise complain(values[0], 0, "real numbers or strings")

    examples = dict(zip(map(type, values), values, strict=True))
    if any(issubclass(kind, np.ndarray) and not _is_marker(one) for kind, one in examples.items()):
        values = np.fromiter(map(_scalar, values), object, len(values))
        examples = dict(zip(map(type, values), values, strict=True))
    markers = {kind for kind, example in examples.items() if _is_marker(example)}
    if markers:
        is_marker = np.fromiter(map(markers.__contains__, map(type, values)), bool, len(values))
        values = np.where(is_marker, np.array(None), values)
    kinds = examples.keys() - markers - {type(None)}
    strange = {
        kind
        for kind in kinds
        if not issubclass(kind, str | bytes | Real | Decimal | np.bool_) or kind is np.timedelta64
    }
    if strange:
        row = next(row for row, value in enumerate(values) if type(value) in strange)
        raise complain(values[row], row, "real numbers or strings")
    if any(issubclass(kind, str | bytes) for kind in kinds):
        return _read_strings(values, complain)
    try:
        return Column(values.astype(np.float64))
    except OverflowError:
        row = int(np.argmax([abs(value) if isinstance(value, int) else 0 for value in values]))
        shown = f"{Decimal(values[row]):.3e}"
        raise complain(Decimal(shown), row, "numbers within the range of float64") from None


def _scalar(value: Any) -> Any:
    """The value in an array of no dimensions, or the masked constant."""
    return value[()] if isinstance(value, np.ndarray) else value


def _is_marker(value: Any) -> bool:
    """Whether this is pandas' missing value or NumPy's masked constant."""
    return is_instance(value, "pandas.api.typing", "NAType") or is_instance(
        value, "numpy.ma.core", "MaskedConstant"
    )


def is_blank(label: Any) -> bool:
    """Some readers of CSV leave an empty cell so."""
    return isinstance(label, str | bytes) and not label.strip()


def is_missing(label: Any) -> bool:
    """For an ID, a class, a state's name or a level. Among observations, a blank is a symbol."""
    return label is None or is_blank(label) or _is_marker(label) or bool(label != label)


def without_blanks(column: Column) -> Column:
    """With blank categories as missing values."""
    kept = [not is_blank(each) for each in column.categories or ()]
    if column.categories is None or all(kept):
        return column
    codes = look_up(np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1), column.values)
    return Column(codes, list(compress(column.categories, kept)))


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str.__str__(value)  # The text itself, even for a member of an enum of strings.


def _read_strings(values: np.ndarray, complain: Complaint) -> Column:
    seen: dict[Any, int] = defaultdict(count().__next__)
    codes = np.empty(len(values), np.int32)
    for rows in row_slices(len(values)):
        codes[rows] = np.fromiter(map(seen.__getitem__, values[rows].tolist()), np.int32)
    texts = [_text(value) if isinstance(value, str | bytes) else None for value in seen]
    for code, (value, text) in enumerate(zip(seen, texts, strict=True)):
        if text is None and not (value is None or _is_marker(value) or value != value):
            row = int(np.argmax(codes == code))
            raise complain(value, row, "either strings or numbers in a column")
    categories = sorted({text for text in texts if text is not None})
    rank: dict[str | None, int] = {text: index for index, text in enumerate(categories)}
    return Column(look_up(np.array([rank.get(t, -1) for t in texts], np.int32), codes), categories)


def _read_characters(values: np.ndarray) -> Column:
    """Single characters, as in a genome, are counted by code point with no hashing."""
    points = values.view(f"u{values.itemsize}")
    present = np.zeros(int(points.max()) + 1, bool)
    for rows in row_slices(len(points)):
        present[points[rows]] = True
    characters = np.flatnonzero(present).astype(points.dtype).view(values.dtype)
    rank = (np.cumsum(present) - 1).astype(np.int8 if len(characters) < 128 else np.int32)
    return Column(look_up(rank, points), [_text(one) for one in characters.tolist()])


def look_up(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`table[positions]`, without widening all the positions at once."""
    result = np.empty(len(positions), table.dtype)
    for rows in row_slices(len(positions)):
        result[rows] = table.take(positions[rows])
    return result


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


def with_labels(values: np.ndarray, labels: dict[int, np.ndarray]) -> np.ndarray:
    """`values`, with the codes in the columns that `labels` has turned back into labels."""
    if not labels:
        return values
    if values.shape[1] == 1:
        return _labels_of(values, labels[0])
    table = values.astype(object)
    for column, symbols in labels.items():
        table[:, column] = _labels_of(values[:, column], symbols)
    return table


def _labels_of(codes: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """A code without a label, such as that of pooled rare symbols, comes out as None."""
    codes = codes.astype(np.int64)
    if codes.max(initial=0) >= len(symbols):
        symbols = np.append(symbols.astype(object), np.array([None]))
    return symbols.take(codes, mode="clip")
