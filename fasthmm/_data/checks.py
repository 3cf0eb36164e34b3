"""Checks of parameters and settings, with messages that name the value and its place."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from fasthmm._data.dataframes import computed
from fasthmm._kernels import checks
from fasthmm._typing import Array

MOST_ENTRIES = 2**28
_FLOAT64 = np.dtype(np.float64)
_NUMBERS = frozenset({float, int, np.float64})


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def as_floats(value: Any, name: str) -> Array:
    """`value` as the kernels take parameters: float64, C order, writable. Often not a copy."""
    if type(value) is np.ndarray and value.dtype is _FLOAT64 and value.flags.carray:
        return value
    if type(value) is float:
        return np.array(value)
    try:
        given = value if isinstance(value, list | tuple) else _as_any_array(value)
        if _has_masked(given):
            raise ValueError("it has masked entries")
        if np.iscomplexobj(given):
            raise TypeError("it is complex")
        return np.array(given, np.float64, order="C")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error


def _as_any_array(value: Any) -> Array:
    """With its mask, which a Dask array would lose on its way through NumPy."""
    return value if type(value) is np.ndarray else np.asanyarray(computed(value))


def _has_masked(value: Any) -> bool:
    """NumPy drops the masks of an array's rows and entries as well as its own."""
    if isinstance(value, list | tuple):
        return not _NUMBERS.issuperset(map(type, value)) and any(map(_has_masked, value))
    if not hasattr(value, "__array__"):
        return False
    array = _as_any_array(value)
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        return True
    return array.dtype == object and any(item is np.ma.masked for item in array.flat)


def place(name: str, flat_index: int, shape: tuple[int, ...]) -> str:
    """Spell an entry as the user would index it."""
    return f"{name}{list(map(int, np.unravel_index(flat_index, shape)))}" if shape else name


def listed(items: Sequence[Any], most: int = 5, spell: Callable[[Any], str] = str) -> str:
    """The first few, and how many more there are."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(spell, items[:most])) + rest


def require_shape(array: Any, name: str, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, but has {array.shape}")


def broadcast(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    """A finite setting, such as a prior, spread over `shape`."""
    array = as_floats(value, name)
    require_between(array, name, "finite")
    if array.ndim == 0:
        return np.full(shape, array)
    try:
        return np.broadcast_to(array, shape).copy()
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, which does not fit {shape}") from None


def require_room(n_entries: int, what: str, advice: str) -> None:
    """Refuse a table of parameters that is past the limit, before it is allocated."""
    if n_entries > MOST_ENTRIES:
        raise ValueError(
            f"{what} would take {8 * n_entries / 2**30:,.1f} GiB, and fitting needs several "
            f"copies; the limit for one table is {8 * MOST_ENTRIES // 2**30} GiB. {advice}"
        )


def require_result_fits(n_rows: int, n_columns: int, what: str) -> None:
    """Refuse a result that is past the limit, before any work is done."""
    if n_rows * n_columns > MOST_ENTRIES:
        raise ValueError(
            f"{what} would be {n_rows * n_columns:,} numbers, and the limit is "
            f"{MOST_ENTRIES:,} ({8 * MOST_ENTRIES // 2**30} GiB). Ask for fewer"
        )


def require_between(
    array: Array, name: str, what: str, low: float = -math.inf, high: float = math.inf
) -> None:
    """Refuse NaN and whatever is not strictly between `low` and `high`."""
    if (bad := checks.first_outside(array.ravel(), low, high)) >= 0:
        raise _bad_entry(array, name, what, bad)


def require_non_negative(
    array: Array, name: str, what: str = "finite and non-negative", high: float = math.inf
) -> None:
    """Refuse NaN and whatever is below zero or not below `high`."""
    if (bad := checks.first_negative_or_from(array.ravel(), high)) >= 0:
        raise _bad_entry(array, name, what, bad)


def _bad_entry(array: Array, name: str, what: str, flat_index: int) -> ValueError:
    where = place(name, flat_index, array.shape)
    return ValueError(f"{name} must be {what}, but {where} is {array.flat[flat_index]}")


def require_distributions(array: Array, name: str) -> None:
    """Refuse an array unless its last axis holds probability distributions."""
    if array.size == 0:
        raise ValueError(f"{name} must not be empty, but has shape {array.shape}")
    bad = checks.first_bad_distribution(array.ravel(), array.shape[-1])
    if bad >= 0:
        require_non_negative(array, name)
        total = array.reshape(-1, array.shape[-1])[bad].sum()
        raise ValueError(f"{place(name, bad, array.shape[:-1])} must sum to 1, but sums to {total}")


def read_transmat(value: Any, name: str, n_states: int) -> Any:
    """A checked transition matrix: an array, or a canonical CSR array if it came sparse."""
    if not is_sparse(value):
        matrix = as_floats(value, name)
        require_shape(matrix, name, (n_states, n_states), "(n_components, n_components)")
        require_distributions(matrix, name)
        return matrix
    from scipy.sparse import csr_array

    require_shape(value, name, (n_states, n_states), "(n_components, n_components)")
    matrix = csr_array(value, dtype=np.float64, copy=True)
    matrix.check_format(full_check=True)  # Its indices reach the kernels.
    matrix.sum_duplicates()
    if (bad := checks.first_negative_or_from(matrix.data, math.inf)) >= 0:
        where = f"{name}[{matrix.indptr.searchsorted(bad, 'right') - 1}, {matrix.indices[bad]}]"
        raise ValueError(
            f"{name} must be finite and non-negative, but {where} is {matrix.data[bad]}"
        )
    sums = matrix.sum(axis=1)
    if (bad := checks.first_bad_distribution(sums, 1)) >= 0:
        raise ValueError(f"{name}[{bad}] must sum to 1, but sums to {sums[bad]}")
    return matrix


def read_log_densities(value: Any, name: str, n_states: int) -> Array:
    """A read-only `(T, K)` table of numbers that are finite or -inf, copied only if it must be."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; a missing row has log-density 0")
    usable = isinstance(value, np.ndarray) and value.dtype in ("f4", "f8") and value.flags.aligned
    table = np.asarray(value if usable else as_floats(value, name)).view()
    if table.ndim != 2 or table.shape[1] != n_states or len(table) == 0:
        raise ValueError(f"{name} must have shape (T, {n_states}), T ≥ 1, but has {table.shape}")
    if not table.max() < math.inf:
        bad = int(np.argmin(table < math.inf))
        where = place(name, bad, table.shape)
        raise ValueError(f"{name} must be finite or -inf, but {where} is {table.flat[bad]}")
    table.flags.writeable = False
    return table


def read_count(value: Any, name: str, least: int = 1) -> int:
    if (type(value) is int or isinstance(value, Integral)) and int(value) >= least:
        return int(value)
    raise ValueError(f"{name} must be a whole number from {least} up, but is {value!r}")


def read_number(value: Any, name: str) -> float:
    if (type(value) is float or isinstance(value, Real)) and not math.isnan(value):
        return float(value)
    raise ValueError(f"{name} must be a number, but is {value!r}")


def read_n_jobs(n_jobs: Any) -> int | None:
    if n_jobs is None:
        return None
    if (type(n_jobs) is int or isinstance(n_jobs, Integral)) and n_jobs != 0:
        return int(n_jobs)
    raise ValueError(f"n_jobs must be None or a whole number other than 0, but is {n_jobs!r}")


def read_random_state(random_state: Any) -> np.random.Generator:
    """A generator. As in scikit-learn, None draws on NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        source: Any = random_state or np.random
        # One at a time: for an array NumPy lets go of the GIL while it holds the source's lock,
        # which a fork could then inherit.
        return np.random.default_rng([source.randint(2**31) for _ in range(4)])
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            "random_state must be None, a whole number from 0 up, a RandomState or a Generator, "
            f"but is {random_state!r}"
        ) from None
