"""Data frames from any library that Narwhals reads, and rows that name their values.

Narwhals is imported on first use, so that plain arrays never pay for it. pandas is read directly:
it holds NumPy arrays already, and Narwhals refuses its repeated names. Dask computes to pandas.
"""

import sys
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

# The values of a series or, if it declares categories, its codes and those.
Content = tuple[np.ndarray, list[Any] | None]

_PLAIN = (np.ndarray, np.generic, list, tuple, range, dict, str, bytes, int, float, type(None))
_UNNAMED = frozenset({list, tuple, range, np.ndarray})


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` without the import: no instance exists until its module is loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def computed(data: Any) -> Any:
    """A Dask frame, series or array in memory, with its labels or mask. Others as they are."""
    is_frame = is_instance(data, "dask.dataframe", "DataFrame", "Series")
    return data.compute() if is_frame or is_instance(data, "dask.array", "Array") else data


def _is_pandas_frame(data: Any) -> bool:
    return any(is_instance(data, home, "DataFrame") for home in ("pandas", "dask.dataframe"))


def _wrapped(data: Any) -> Any:
    """A Narwhals frame, lazy frame or series; None for anything else."""
    import narwhals.stable.v2 as nw

    # Narwhals takes Arrow data only in chunks.
    if is_instance(data, "pyarrow", "RecordBatch"):
        data = sys.modules["pyarrow"].Table.from_batches([data])
    elif is_instance(data, "pyarrow", "Array"):
        data = sys.modules["pyarrow"].chunked_array([data])
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.LazyFrame | nw.Series) else None


def frame_names(data: Any) -> Sequence[Any] | None:
    """The names in a frame or a column of structs. A lazy frame is not computed."""
    if isinstance(data, _PLAIN):
        return None
    if _is_pandas_frame(data):
        return data.columns.tolist()
    if is_instance(data, "pandas", "Series") or (wrapped := _wrapped(data)) is None:
        return None
    if hasattr(wrapped, "dtype"):
        return [field.name for field in getattr(wrapped.dtype, "fields", ())] or None
    names = wrapped.collect_schema() if hasattr(wrapped, "collect") else wrapped.columns
    # Arrow and Parquet keep the unnamed index of a pandas frame under such a name.
    return [name for name in names if not str(name).startswith("__index_level_")]


def frame_content(
    data: Any, names: Sequence[Any], keep: Set[Any] | None
) -> np.ndarray | list[Content]:
    """The columns called `names`, or those of them to `keep`: as one array, or one by one."""
    kept = list(names) if keep is None else [name for name in names if name in keep]
    if _is_pandas_frame(data):
        frame = computed(data if keep is None else data[kept])
        dtypes = set(frame.dtypes)
        if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
            return frame.to_numpy()
        return [_from_pandas(series) for _, series in frame.items()]
    wrapped = _wrapped(data)
    if hasattr(wrapped, "dtype"):
        return [_from_narwhals(wrapped.struct.field(name)) for name in kept]
    if hasattr(wrapped, "collect"):
        wrapped = (wrapped if keep is None else wrapped.select(kept)).collect()
    return [_from_narwhals(wrapped.get_column(name)) for name in kept]


def frame_rows(data: Any, rows: np.ndarray | None) -> Any:
    """Some rows of a frame, or all, in memory and in its own library. None if it is no frame."""
    if frame_names(data) is None:
        return None
    if _is_pandas_frame(data):
        return computed(data) if rows is None else computed(data).take(rows)
    if hasattr(wrapped := _wrapped(data), "dtype"):
        return None
    wrapped = wrapped.collect() if hasattr(wrapped, "collect") else wrapped
    return (wrapped if rows is None else wrapped[rows]).to_native()


def series_rows(series: Any, rows: np.ndarray) -> Any:
    """Some entries of a series, with its categories in their order."""
    if is_instance(series, "pandas", "Series", "Index", "Categorical"):
        return series.take(rows)
    return _wrapped(series)[rows].to_native()


def without_column(frame: Any, name: str) -> Any:
    if _is_pandas_frame(frame):
        return frame.drop(columns=name)
    return _wrapped(frame).drop(name).to_native()


def series_content(data: Any) -> Content | None:
    """None for anything but a series."""
    if isinstance(data, _PLAIN):
        return None
    if is_instance(data, "pandas", "Series", "Index", "Categorical"):
        return _from_pandas(data)
    return _from_narwhals(series) if hasattr(series := _wrapped(data), "dtype") else None


def _from_pandas(series: Any) -> Content:
    if series.dtype.name != "category":
        return np.asarray(series), None
    categorical = getattr(series, "array", series)
    return categorical.codes, categorical.categories.tolist()


def _from_narwhals(series: Any) -> Content:
    if (dtype := series.dtype).is_float():
        return series.to_numpy(), None
    import narwhals.stable.v2 as nw

    categories = None
    if dtype == nw.Enum:
        categories = list(dtype.categories)
    elif dtype == nw.Categorical and series.implementation.is_pyarrow():
        # Only an ordered dictionary declares its labels. Others are just a way to store values.
        native = series.to_native()
        if native.type.ordered and len(native):
            categories = series.cat.get_categories().drop_nulls().to_list()
        # Undecoded, a null would reach NumPy as an arbitrary label.
        series = _wrapped(native.cast(native.type.value_type))
    elif dtype in (nw.Int128, nw.UInt128, nw.Decimal) and series.implementation.is_polars():
        series = series.cast(nw.Float64)  # Arrow's own cast would round decimals wrongly.
    if not categories:
        return series.to_numpy(), None
    codes = series.replace_strict(categories, list(range(len(categories))), return_dtype=nw.Int32)
    return codes.fill_null(-1).to_numpy(), categories


def row_names(row: Any) -> tuple[Any, ...] | None:
    """The names in a named tuple, dict, NumPy record or pandas row; None for anything else."""
    if isinstance(row, tuple):
        return getattr(row, "_fields", None)
    if isinstance(row, Mapping):
        return tuple(row)
    if is_record(row):
        return row.dtype.names
    # A Series of one value, or of rows that are merely counted, may be a slice of a column.
    if is_instance(row, "pandas", "Series") and len(row) > 1:
        is_counted = is_instance(row.index, "pandas", "RangeIndex") and row.index.step == 1
        return None if is_counted else tuple(row.index)
    return None


def is_record(value: Any) -> bool:
    """Whether this is one row of a structured array, masked or not."""
    return isinstance(value, np.void | np.ndarray) and not value.ndim and bool(value.dtype.names)


def may_start_with_index(row: Any) -> bool:
    """`itertuples` puts the index first, in a field that looks like a column called Index."""
    made_by_pandas = isinstance(row, tuple) and type(row).__module__.startswith("pandas.")
    return made_by_pandas and row._fields[:1] == ("Index",)


def align_rows(
    rows: Sequence[Any], kinds: Set[type], name: str
) -> tuple[Sequence[Any], tuple[Any, ...] | None]:
    """The rows with their values in the order of the first that has names, and those names."""
    if kinds <= _UNNAMED:
        return rows, None
    if len(kinds) == 1 and isinstance(rows[0], tuple):
        return rows, row_names(rows[0])
    aligned, names = [], None
    for index, row in enumerate(rows):
        own = row_names(row)
        values = row.values() if isinstance(row, Mapping) else row
        if is_record(row):
            values = [row[field] for field in row.dtype.names]
        names = names or own
        if own is not None and names is not None and own != names:
            if set(own) != set(names) or not len(own) == len(names) == len(set(own)):
                raise ValueError(
                    f"row {index} of {name} has the columns {list(own)}, "
                    f"but an earlier one has {list(names)}"
                )
            values = map(dict(zip(own, values, strict=True)).get, names)
        aligned.append(list(values))
    return aligned, names
