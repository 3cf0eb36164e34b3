"""Whether what a file holds is something that fasthmm could have saved.

What a model remembers is checked for agreement with itself, and not with the parameters' values,
which may have been edited since. Settings need only be of a kind and size that their own checks
can judge.
"""

import inspect
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fasthmm._data import Schema, checks
from fasthmm._fit.blending import are_alike, entries
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.online import Running
from fasthmm._io import objects, records
from fasthmm._io.registry import is_built_in, is_ours
from fasthmm._model.chain import Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.model import Sums

Test = Callable[[Any], Any]

_MOST_SPANNED = 2**20  # Items of the ranges in one value, which take no room in a file.


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _by_name(test: Test) -> Test:
    return lambda held: (
        type(held) is dict
        and all(isinstance(name, str) and test(value) for name, value in held.items())
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**63


def _is_positive_count(value: Any) -> bool:
    return _is_count(value) and value > 0


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_float(value: Any) -> bool:
    return isinstance(value, Real) and (not isinstance(value, int) or abs(value) < 2**63)


def _is_weight(value: Any) -> bool:
    return _is_float(value) and 0 <= value < math.inf


def _are_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.float64) and value.dtype == np.float64


def _are_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _are_finite(value: Any) -> bool:
    return _are_floats(value) and bool(np.isfinite(value).all())


def _are_weights(value: Any) -> bool:
    return _are_finite(value) and bool((value >= 0).all())


def _is_parameter(value: Any) -> bool:
    if checks.is_sparse(value):
        return value.format == "csr" and _are_finite(value.data)
    return _are_finite(value)


def _are_names(names: Any) -> bool:
    return type(names) is tuple and all(isinstance(name, str | Integral) for name in names)


def _lists_names(names: Any) -> bool:
    return isinstance(names, Iterable) and _are_names(tuple(names))


def _are_labels(labels: Any) -> bool:
    return (
        type(labels) is np.ndarray and labels.ndim == 1 and len({*labels.tolist()}) == len(labels)
    )


def _is_statistic(value: Any) -> bool:
    if type(value) in records.KINDS:
        return not isinstance(value, Schema | Running | Sums)
    return _are_floats(value)


def _are_letters(letters: Any) -> bool:
    return isinstance(letters, Iterable) and all(isinstance(letter, str) for letter in letters)


def _count_spanned(value: Any) -> float:
    """How many items a value stands for without holding them. No float holds a vast integer."""
    if isinstance(value, range):
        return max((value.stop - value.start) // value.step, 0)
    if isinstance(value, int):
        return math.inf if abs(value) > sys.float_info.max else 0
    if isinstance(value, np.ndarray):
        if not value.size:
            return math.prod(filter(None, value.shape))
        value = list(value.flat) if value.dtype == object else ()
    items = list(value.items()) if isinstance(value, dict) else value
    is_nested = isinstance(items, list | tuple | set | frozenset | deque)
    return sum(map(_count_spanned, items)) if is_nested else 0


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is not valid")


def _require_fields(owner: str, held: dict[str, Any], tests: dict[str, Test]) -> None:
    for name, test in tests.items():
        _require(name not in held or test(held[name]), f"{name!r} of {owner}")


_RECORD_FIELDS: dict[str, dict[str, Test]] = {
    "input": {
        "columns": _optional(_are_names),
        "symbols": lambda held: type(held) is dict and all(map(_are_labels, held.values())),
    },
    "running": {
        "values": _by_name(_is_parameter),
        "unseen": _by_name(lambda where: type(where) is np.ndarray and where.dtype == bool),
        "floors": lambda held: type(held) is list and all(map(_optional(_are_floats), held)),
        "n_batches": _is_positive_count,
        "n_rows": lambda n_rows: _is_weight(n_rows) and n_rows > 0,
        "anchor": _by_name(_is_parameter),
        "anchor_rows": _is_weight,
        "doubt": _is_weight,
        "sums": _optional(lambda sums: type(sums) is Sums),
        "occupancy": lambda rows: _is_weight(rows) or _are_weights(rows),
    },
    "sums": {
        "log_likelihood": _is_float,
        "starts": lambda starts: _are_weights(starts) and starts.ndim == 1,
        "transitions": _by_name(_are_floats),
        "emission": _by_name(_is_statistic),
    },
    "moments": {"count": _are_weights, "mean": _are_floats, "scatter": _are_floats},
    "regression": {
        "slopes": lambda slopes: _are_finite(slopes) and slopes.ndim == 3,
        "moments": lambda moments: records.KINDS.get(type(moments)) == "moments",
    },
    "spread": {
        "count": _are_weights,
        "mean": lambda mean: type(mean) is np.ndarray and mean.dtype in (np.float64, np.complex128),
        "scatter": _are_floats,
    },
    "tally": {"table": lambda table: _are_floats(table) and table.ndim == 2},
    "custom": {"arrays": _by_name(_are_numbers)},
}
_MEMORY: dict[str, Test] = {
    "input": lambda schema: type(schema) is Schema,
    "free_counts": _optional(_by_name(lambda n: isinstance(n, Integral) and _is_count(abs(n)))),
    "fitted_trials": _optional(_is_count),
    "tied_start": _optional(_are_weights),
    "max_jump": _optional(lambda jump: isinstance(jump, Integral) and int(jump) > 0),
    "width": _optional(_is_positive_count),
    "running": _optional(lambda running: type(running) is Running),
    "task": _optional(_is_count),
    "rows": _optional(_is_count),
    "modelled_rows": _optional(_is_positive_count),
    "solved": _is_flag,
    "must_end": _is_flag,
    "requests": _by_name(_by_name(_optional(lambda alias: isinstance(alias, bool | str)))),
}
_MONITOR: dict[str, Test] = {
    "history": lambda history: isinstance(history, deque | list) and all(map(_is_float, history)),
    "iter": _is_count,
    "tol": _is_float,
    "n_iter": lambda n_iter: isinstance(n_iter, Real),
}
_ESTIMATOR: dict[str, Test] = {
    "params": _are_letters,
    "init_params": _are_letters,
    "covariate_names_": _optional(_lists_names),
    "covariate_levels_": _optional(lambda held: type(held) is dict and _lists_names(held)),
    "covariate_rank_": _optional(_is_count),
    "separated_": _optional(lambda where: np.asarray(where).dtype == bool),
    "monitor_": lambda monitor: isinstance(monitor, ConvergenceMonitor),
}
_TRANSITIONS: dict[str, Test] = {
    "dated": _optional(_is_flag),
    "terms": _optional(_lists_names),
    "rank": _ESTIMATOR["covariate_rank_"],
    "separated": _ESTIMATOR["separated_"],
}


def checked_model(estimator: Any) -> Any:
    if not objects.is_estimator(type(estimator)):
        raise ValueError("it holds no model")
    symbols = estimator._last_fit.schema.symbols
    width = estimator._unchecked_model().checked().emission.n_columns()
    if width is not None and (last := max(symbols, default=-1)) >= width:
        raise ValueError(f"the model has {width} columns, but symbols in column {last}")
    return estimator


def checked_record(record: Any) -> Any:
    fields = records.take_apart(record)
    kind = fields["kind"]
    _require_fields(f"the record {kind!r}", fields, _RECORD_FIELDS[kind])
    _require(_is_coherent(kind, record), f"how the fields of the record {kind!r} fit together")
    return record


def _is_coherent(kind: str, record: Any) -> bool:
    match kind:
        case "input":
            width = math.inf if record.columns is None else len(record.columns)
            return all(_is_count(at) and at < width for at in record.symbols)
        case "running":
            return _is_coherent_state(record)
        case "moments":  # These reach a kernel.
            shape = record.count.shape
            return (
                len(shape) == 2
                and record.mean.shape == shape
                and record.scatter.shape in ((*shape, 1), (*shape, shape[1]))
            )
        case "regression":
            n_states, size, n_lags = record.slopes.shape
            return record.moments.scatter.shape == (n_states, size + n_lags, size + n_lags)
        case "spread":
            return record.count.shape == record.mean.shape == record.scatter.shape
    return True


def _is_coherent_state(running: Running) -> bool:
    values, sums = running.values, running.sums
    return (
        running.anchor.keys() == values.keys()
        and all(are_alike(running.anchor[name], value) for name, value in values.items())
        and running.unseen.keys() <= values.keys()
        and all(at.shape == entries(values[name]).shape for name, at in running.unseen.items())
        and np.shape(running.occupancy) == (() if sums is None else sums.starts.shape)
        and running.anchor_rows + np.sum(running.occupancy) > 0
    )


def checked_object(kind: type, sections: dict[str, dict[str, Any]]) -> Any:
    """An estimator, a family or a monitor, from the sections of its entry in a file."""
    thing, name = objects.put_together(kind, **sections), kind.__name__
    held = sections["settings"] | sections["attributes"]
    bases = [base for base in kind.__mro__ if is_ours(base)]
    settings = {setting for base in bases for setting in inspect.signature(base).parameters}
    members = {member for base in bases for member in [*vars(base), *inspect.get_annotations(base)]}
    is_family = issubclass(kind, Emission | Transitions) and is_built_in(kind)
    fields = {field for base in bases for field in inspect.get_annotations(base) if field[0] != "_"}
    settings |= fields if issubclass(kind, Transitions) else set()
    for key, value in held.items():
        is_public = not (key.startswith("_") or is_family) or key in settings | {"closed_form"}
        if key in members and not is_public:
            raise ValueError(f"{name} cannot have the attribute {key!r}")
        is_seed = key == "random_state" and type(value) is int
        is_read = key in settings or key in members or key.endswith("_")
        if is_read and not is_seed and _count_spanned(value) > _MOST_SPANNED:
            raise ValueError(f"{key!r:.100} of {name} is too large")
    _require_fields(name, sections["memory"], _MEMORY)
    if objects.is_estimator(kind):
        _require_fields(name, held, _ESTIMATOR)
    if isinstance(thing, Transitions):
        _require_fields(name, held, _TRANSITIONS)
    if issubclass(kind, Emission) and "columns" in settings:
        _require_fields(name, held, {"columns": _optional(_lists_names)})
    if isinstance(thing, ConvergenceMonitor) and is_built_in(kind):
        _require(held.keys() >= {"verbose", *_MONITOR}, "a monitor without all its fields")
        _require_fields(name, held, _MONITOR)
    return thing
