"""Estimators, families and monitors as named values. Private names never become the format's."""

import copy
import inspect
import re
from typing import Any

import numpy as np

from fasthmm._data.tables import is_instance
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.record import LastFit
from fasthmm._io.registry import is_built_in, is_ours, newer
from fasthmm._model.chain import Transitions
from fasthmm._model.emission import Emission

# Private attributes that hold the value of a public property.
_BEHIND_PROPERTIES = {"covars_": "_covars_", "n_features": "_n_features", "monitor_": "_monitor"}
# A file's "memory": the fields of an estimator's `LastFit`, and other private attributes.
_LAST_FIT = {
    "input": "schema",
    "free_counts": "n_free",
    "fitted_trials": "n_trials",
    "tied_start": "tied_start",
    "width": "width",
    "running": "running",
    "task": "task",
    "rows": "n_rows",
    "modelled_rows": "n_modelled",
}
_PRIVATE = {
    "fitted_trials": "_fitted_trials",
    "max_jump": "_max_jump",
    "must_end": "_must_end",
    "solved": "_solved",
}
MEMORY = _LAST_FIT.keys() | _PRIVATE.keys() | {"requests"}


def is_estimator(kind: type) -> bool:
    """Estimators lie above this layer, so they are known by their record of the last fit."""
    return isinstance(getattr(kind, "_last_fit", None), LastFit)


def is_object(kind: type) -> bool:
    return is_estimator(kind) or issubclass(kind, Emission | Transitions | ConvergenceMonitor)


def take_apart(thing: Any) -> dict[str, dict[str, Any]]:
    """Every attribute, as a setting, a remembered value, or else under its own name."""
    kind = type(thing)
    if isinstance(object.__getstate__(thing), tuple):
        raise ValueError(f"cannot save a {kind.__name__}, which keeps values in __slots__")
    held = dict(vars(_without_frames(thing) if is_estimator(kind) else thing))
    if is_estimator(kind) and "_monitor" in held:
        held["_monitor"] = thing.monitor_  # Brings its settings up to date.
        del held["_monitored"]
    if isinstance(thing, ConvergenceMonitor):
        held.pop("_has_bar", None)  # Only of use while a fit runs.
    memory = {name: held.pop(private) for name, private in _PRIVATE.items() if private in held}
    if held.pop("_metadata_request", None) is not None:  # From `set_fit_request` and the like.
        routing = thing.get_metadata_routing()
        memory["requests"] = {name: dict(getattr(routing, name).requests) for name in _routed(kind)}
    if "_last_fit" in held:
        record = held.pop("_last_fit")._asdict()
        memory |= {
            name: record[field] for name, field in _LAST_FIT.items() if record[field] is not None
        }
    for name in _worked_out_by_each_fit(kind) if isinstance(thing, Emission | Transitions) else ():
        held.pop(name, None)
    public = {private: name for name, private in _properties(kind).items()}
    held = {public.get(name, name): value for name, value in held.items()}
    settings = {name: held.pop(name) for name in _settings(kind) if name in held}
    if is_built_in(kind):
        settings = {name: _as_read(value) for name, value in settings.items()}
        held |= {name: _as_read(value) for name, value in held.items() if name.endswith("_")}
    return {"settings": settings, "attributes": held, "memory": memory}


def put_together(
    kind: type, settings: dict[str, Any], attributes: dict[str, Any], memory: dict[str, Any]
) -> Any:
    """No constructor runs, since that of a subclass need not store its arguments unchanged."""
    if not is_object(kind):
        raise ValueError(f"{kind.__name__} is no estimator, family or monitor")
    known = _settings(kind)
    unknown = memory.keys() - MEMORY
    if unknown := unknown | (settings.keys() - known.keys() if is_built_in(kind) else set()):
        raise newer(f"{min(unknown)!r:.100} of {kind.__name__}")
    # A setting that is younger than the file takes its default.
    base = next((base for base in kind.__mro__ if is_ours(base)), kind)
    defaults = {
        name: default
        for name, default in _signature(base).items()
        if default is not inspect.Parameter.empty and not hasattr(kind, name)
    }
    private = _properties(kind)
    thing: Any = object.__new__(kind)
    for name, value in (defaults | settings | attributes).items():
        vars(thing)[private.get(name, name)] = value
    memory = dict(memory)
    if (requests := memory.pop("requests", None)) is not None:
        routing = thing.get_metadata_routing()
        for method in requests.keys() & _routed(kind):
            for argument, alias in requests[method].items():
                getattr(routing, method).add_request(param=argument, alias=alias)
        thing._metadata_request = routing
    fields = _LAST_FIT if is_estimator(kind) else {}
    if record := {fields[name]: memory[name] for name in memory.keys() & fields.keys()}:
        thing._last_fit = LastFit(**record)
    vars(thing).update({_PRIVATE[name]: memory[name] for name in memory if name not in fields})
    is_early = "covariate_names_" in attributes and "covariate_rank_" not in attributes
    if is_early and "transmat_" in attributes and memory.get("running"):
        # Such a file remembers the matrix that the fit began with, which would look like an edit.
        memory["running"].values["transmat"] = copy.copy(attributes["transmat_"])
    if is_estimator(kind) and "monitor_" in attributes:
        thing.monitor_ = attributes["monitor_"]
    return thing


def _routed(kind: type) -> list[str]:
    """The methods to which scikit-learn can route metadata."""
    found = (re.fullmatch("set_(.+)_request", name) for name in dir(kind))
    return [match[1] for match in found if match]


def _signature(kind: type) -> dict[str, Any]:
    arguments = list(inspect.signature(kind.__init__).parameters.values())  # type: ignore[misc]
    return {
        argument.name: argument.default
        for argument in arguments[1:]
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }


def _settings(kind: type) -> dict[str, Any]:
    """The arguments of its constructor and those of its bases, to which it may pass some on."""
    return {name: None for base in kind.__mro__ for name in _signature(base)}


def _properties(kind: type) -> dict[str, str]:
    return {
        name: private
        for name, private in _BEHIND_PROPERTIES.items()
        if isinstance(getattr(kind, name, None), property)
    }


def _worked_out_by_each_fit(kind: type) -> list[str]:
    """The private fields of fasthmm's families: priors and floors, which `prepare` sets."""
    bases = (base for base in kind.__mro__ if is_ours(base))
    fields = (name for base in bases for name in inspect.get_annotations(base))
    return [name for name in fields if name.startswith("_")]


def _without_frames(estimator: Any) -> Any:
    """A copy that has the frames among its parameters as arrays, and their names in its schema."""
    twin: Any = object.__new__(type(estimator))
    given = estimator._emission()
    vars(twin).update(vars(estimator))
    family, schema = given.by_name(estimator._last_fit.schema)
    if schema is not estimator._last_fit.schema:
        twin._last_fit = twin._last_fit._replace(schema=schema)
    holders = [name for name in ("emission", "emission_") if name in vars(twin)]
    for name in (name for name in holders if isinstance(vars(twin)[name], Emission)):
        vars(twin)[name] = vars(twin)[name].by_name(schema)[0]
    if family is not given and not holders:
        before = given.values()
        for name, value in family.values().items():
            if value is not before[name]:
                setattr(twin, name + "_", value)
    return twin


def _as_read(value: Any) -> Any:
    """Any other frame among the settings and parameters counts only as its array."""
    if is_instance(value, "pandas", "Index"):
        return value.tolist()
    is_frame = any(is_instance(value, home, "DataFrame", "Series") for home in ("pandas", "polars"))
    return np.asarray(value) if is_frame else value
