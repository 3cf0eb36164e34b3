"""Frames and their columns, from any library that Narwhals reads.

Narwhals is imported on first use, so that plain arrays never pay for it. pandas alone is read
directly: it holds NumPy arrays already, and Narwhals refuses its repeated names.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_PLAIN = (np.ndarray, np.generic, list, tuple, range, dict, str, bytes, int, float, type(None))


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` without the import: no instance exists until its module is loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _wrapped(data: Any) -> Any:
    """A Narwhals frame, lazy frame or series; None for anything else."""
    if isinstance(data, _PLAIN):
        return None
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
    if is_instance(data, "pandas", "DataFrame"):
        return data.columns.tolist()
    if is_instance(data, "pandas", "Series") or (wrapped := _wrapped(data)) is None:
        return None
    if hasattr(wrapped, "dtype"):
        return [field.name for field in getattr(wrapped.dtype, "fields", ())] or None
    # Arrow and Parquet keep the unnamed index of a pandas frame under such a name.
    return [name for name in wrapped.collect_schema() if not str(name).startswith("__index_level_")]
