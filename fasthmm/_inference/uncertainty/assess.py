"""From a fitted model and its data to an `Uncertainty`."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from fasthmm._data import Schema
from fasthmm._fit.blending import entries
from fasthmm._fit.constraints import free_groups, preset_zeros
from fasthmm._fit.coordinates import HELD
from fasthmm._fit.fit import Fit
from fasthmm._fit.order import is_symmetric
from fasthmm._fit.unseen import Masks, find_unseen, reopened
from fasthmm._inference.uncertainty.bootstrap import Bootstrap
from fasthmm._inference.uncertainty.information import Information
from fasthmm._inference.uncertainty.result import Uncertainty, View
from fasthmm._model.model import Model

METHODS = "hessian", "sandwich", "bootstrap"
_TOLERATED = 0.05  # The share of bootstrap fits that may stop short.


def assess(
    estimate: Model, fit: Fit, unseen: Masks, method: str, n_replicates: int, rng: Any, view: View
) -> Uncertainty:
    """`fit` is ready to go on from `estimate`, in which the zeros at `unseen` are no presets."""
    model, source, free = fit.template, fit.source, fit.free
    _require_obeyed(estimate, model)
    if method == "bootstrap" and source.labels is not None and source.labels.ndim == 2:
        raise ValueError(
            "the bootstrap takes no mask of states, since the model does not say how to draw one. "
            "Use method='hessian' or 'sandwich'"
        )
    groups = free_groups(model, free, unseen)
    unbounded = {n: mask for part in estimate.parts for n, mask in part.unbounded_entries().items()}
    information = Information(model, source, groups, free, unbounded)
    root, replicates, n_late = information.root, None, 0
    if method == "sandwich" and not information.off.any():
        root = information.robust_root()
    if method == "bootstrap" and not information.off.any():
        sizes = source.n_rows, source.data.n_sequences
        near_zero = find_unseen(model, model.with_values(dict.fromkeys(model.values())), *sizes)
        estimated = {
            name: mask & (groups[name] != HELD).reshape(mask.shape)
            for name, mask in near_zero.items()
            if name in groups
        }
        start = reopened(model, estimated, free, *sizes)
        may_relabel = source.labels is None and _is_interchangeable(model, free, unseen)
        n_iter = max(fit.n_iter, 1000)
        bootstrap = Bootstrap(model, start, source, free, may_relabel, n_iter, fit.monitor.tol)
        replicates, n_late = bootstrap.run(n_replicates, rng)
    result = Uncertainty(method, information, root, replicates, view)
    if n_late > _TOLERATED * n_replicates:
        result.problems.append(f"{n_late} of the bootstrap's fits had not converged: raise n_iter")
    return result


def _require_obeyed(model: Model, constrained: Model) -> None:
    """Refuse a `model` that breaks the constraints which `constrained` carries."""
    values = {} if constrained.constraints is None else constrained.constrained().values()
    for name, value in values.items():
        if not np.allclose(entries(model.values()[name]), entries(value), rtol=1e-7, atol=0):
            raise ValueError(f"{name}_ is not as fixed and tied ask: fit the model with them")


def _is_interchangeable(model: Model, free: Set[str], unseen: Masks) -> bool:
    """Whether nothing but the estimates tells the states apart."""
    values = model.values()
    for name, _, domain, _ in model.parameters():
        if name in free:
            if domain == "simplex" and preset_zeros(values[name], unseen.get(name)).any():
                return False
            values[name] = None if isinstance(values[name], np.ndarray) else values[name]
    return model.n_states > 1 and is_symmetric(model.with_values(values))


def last_axes(model: Model, schema: Schema) -> Mapping[str, Any]:
    """What the positions along each parameter's last axis stand for, where that is known."""
    labels: dict[str, Any] = model.transitions.last_axes()
    # A family's parameters come in the order of its groups of columns.
    names = iter(model.emission.values())
    columns = getattr(model.emission, "columns", None) or schema.columns
    for family, own, _ in model.emission.column_groups():
        for value, name in zip(family.values().values(), names, strict=False):
            if family.symbol_probabilities() is not None:
                pooled = ["(pooled)"] * (getattr(family, "min_count", None) is not None)
                labels[name] = [*schema.symbols.get(own[0], ()), *pooled]
            elif family.ends_in_columns(value):
                labels[name] = [columns[at] for at in own] if columns else ()
            elif (terms := getattr(family, "terms", None)) is not None:
                labels[name] = ("intercept", *terms)
    return labels
