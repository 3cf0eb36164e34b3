"""Give a model's states other numbers."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fasthmm._data import Schema, checks
from fasthmm._fit.blending import entries, with_entries
from fasthmm._fit.constraints import Constraints
from fasthmm._fit.online import Running
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.part import Part
from fasthmm._tools.many import Estimator, require_estimator
from fasthmm._typing import Array, ArrayLike
from fasthmm.base import BaseHMM


def reorder_states(model: Estimator, order: ArrayLike) -> Estimator:
    """Copy a model with its states renumbered, so that they keep their meaning over refits.

    Priors, starting values, names, `fixed` and `tied` follow their states.

    Parameters
    ----------
    model : BaseHMM
        A model whose parameters are all set. It does not change.
    order : array-like of shape (K,)
        State k of the copy is state `order[k]` of `model`, as `numpy.argsort` gives it.

    Returns
    -------
    BaseHMM
        The copy, under which any data has the same likelihood.

    Examples
    --------
    >>> import fasthmm
    >>> model = fasthmm.PoissonHMM(2, random_state=0).fit([1, 0, 2, 21, 19, 20])
    >>> fasthmm.reorder_states(model, [1, 0]).lambdas_.round().tolist()
    [[20.0], [1.0]]
    """
    require_estimator(model)
    model._require_declared("reorder_states")
    twin: Any = copy.deepcopy(model)
    old, states = twin._model(), np.asarray(order)
    numbers = list(range(old.n_states))
    if states.dtype.kind not in "iu" or states.ndim != 1 or sorted(states.tolist()) != numbers:
        raise ValueError(f"order must hold each of 0 to {numbers[-1]} once, but is {order!r}")
    if states.tolist() == numbers:
        return twin
    if twin._max_jump is not None or twin._must_end:
        raise ValueError("the states of a left-to-right model are numbered in the order of visits")
    states, record = states.astype(np.int64), twin._last_fit
    settings = _priors(twin.get_params(deep=False), old, states) | _constraints(twin, old, states)
    for name in ("emission", "transitions"):
        if isinstance(given := getattr(twin, name, None), Part):
            settings[name] = _setting(given, getattr(old, name), states, record.schema)
    if (names := twin._state_names(old.n_states).checked()) is not None:
        twin.state_names_ = np.array(names)[states]
    if record.running is not None:
        twin._last_fit = record._replace(running=_running(record.running, old, states))
    twin._last_fit = twin._last_fit._replace(schema=twin._input_schema())
    for name, value in settings.items():
        setattr(twin, name, value)
    new = old.take_states(states)
    twin._store(new.with_parts([new.start, *(_with_priors(p, states) for p in new.parts[1:])]))
    return twin


def _taken(value: Any, axes: tuple[int, ...], states: Array) -> Any:
    for axis in axes:
        value = value[(slice(None),) * axis + (states,)]
    return value.sorted_indices() if checks.is_sparse(value) else np.asarray(value, order="C")


def _priors(settings: Mapping[str, Any], owner: Model | Part, states: Array) -> dict[str, Any]:
    """Those priors among `settings` that differ between states, in the new order."""
    axes = {each.name: each.state_axes for each in owner.parameters()}
    values, changed = owner.values(), {}
    for name, value in settings.items():
        subject, _, kind = name.rpartition("_")
        if kind not in ("prior", "weight") or not (shape := np.shape(value)):
            continue
        prior = value if checks.is_sparse(value) else np.asarray(value)
        over_states = tuple(axis for axis, size in enumerate(shape) if size == len(states))
        if subject in ("startprob", "transmat"):
            changed[name] = _taken(prior, over_states, states)
        elif subject in axes and len(shape) == np.ndim(values[subject]):
            own = tuple(axis for axis in axes[subject] if axis in over_states)
            changed[name] = _taken(prior, own, states)
        elif 0 in over_states and np.ptp(prior, axis=0).any():
            raise ValueError(
                f"{name} has shape {shape}, so that its first axis may or may not run over the "
                f"states. Give it as many axes as {subject}_ has"
            )
    return changed


def _with_priors(part: Any, states: Array) -> Any:
    """`part`, with its priors and those of the families within it in the new order."""
    settings = part.get_params(deep=False)
    changed = _priors(settings, part, states)
    for name, value in settings.items():
        if isinstance(value, Part):
            changed[name] = _with_priors(value, states)
        elif isinstance(value, Mapping) and all(isinstance(x, Part) for x in value.values()):
            changed[name] = {key: _with_priors(each, states) for key, each in value.items()}
    return part.replace(**changed)


def _setting(given: Part, fitted: Part, states: Array, schema: Schema) -> Part:
    """An `HMM`'s `emission` or `transitions`, in which parameters may be unset."""
    if isinstance(given, Emission):
        given = given.by_name(schema)[0]
    unset, values = [name for name, x in given.values().items() if x is None], fitted.values()
    if not values.keys() >= set(unset):
        raise ValueError(f"{type(given).__name__} is not what the model was fitted with: refit it")
    filled = given.with_values({name: values[name] for name in unset}).checked(len(states))
    return _with_priors(filled.take_states(states), states).with_values(dict.fromkeys(unset))


def _constraints(estimator: BaseHMM, model: Model, states: Array) -> dict[str, Any]:
    """`fixed` and `tied`, written out entry by entry where the new order changes them."""
    if estimator.fixed is None and estimator.tied is None:
        return {}
    old = Constraints.read(model, estimator.fixed, estimator.tied)
    settings = {"fixed": dict(estimator.fixed or {}), "tied": dict(estimator.tied or {})}
    for name, rule in old.rules.items():
        if rule.fixed.size != np.prod(shape := old.shapes[name]):  # Of a sparse matrix.
            checks.require_room(
                math.prod(shape), f"the constraints on {name}_, written out", "Drop them."
            )
            fixed, groups = np.full(shape, np.nan), np.full(shape, -1)
            stored = model.values()[name].tocoo().coords
            fixed[stored], groups[stored] = rule.fixed, rule.groups
            for setting, table in ("fixed", fixed), ("tied", groups):
                if name in settings[setting]:
                    settings[setting][name] = _taken(table, (0, 1), states)
            continue
        new = rule.take_states(states, shape)
        for setting, field in (("fixed", "fixed"), ("tied", "groups")):
            before, after = getattr(rule, field), getattr(new, field)
            if name in settings[setting] and not np.array_equal(before, after, equal_nan=True):
                settings[setting][name] = after.reshape(shape)
    return {name: value for name, value in settings.items() if value}


def _running(running: Running, model: Model, states: Array) -> Running | None:
    """The record of the last fit. Online EM's sums give way to the parameters that they led to."""
    values, unseen, now = {}, {}, model.values()
    for name, _, _, axes in model.parameters():
        if (value := running.values.get(name)) is None or value.shape != now[name].shape:
            return None  # It describes another model.
        values[name] = _taken(value, axes, states)
        if name in running.unseen:
            marked = with_entries(value, running.unseen[name] + 1.0)
            unseen[name] = entries(_taken(marked, axes, states)) > 1
    rows = running.anchor_rows + float(np.sum(running.occupancy))
    kept = replace(running, values=values, unseen=unseen, anchor=values, anchor_rows=rows)
    return replace(kept, sums=None, occupancy=0.0)
