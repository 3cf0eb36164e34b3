"""Small changes of parameters that keep them within their domains."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._typing import Array


def entries(value: Any) -> Array:
    return value.data if type(value) is not np.ndarray and checks.is_sparse(value) else value


def with_entries(value: Any, new: Array) -> Any:
    if not checks.is_sparse(value):
        return np.asarray(new, order="C")
    value = value.copy()
    value.data = new
    return value


def are_alike(one: Any, other: Any) -> bool:
    """Whether their entries stand for the same things."""
    if type(one) is type(other) is np.ndarray:
        return one.shape == other.shape
    if np.shape(one) != np.shape(other) or checks.is_sparse(one) != checks.is_sparse(other):
        return False
    return not checks.is_sparse(one) or (
        np.array_equal(one.indptr, other.indptr) and np.array_equal(one.indices, other.indices)
    )


def families(emission: Any) -> Iterator[Emission]:
    """`emission` and all of its parts."""
    yield emission
    for part in getattr(emission, "parts", {}).values():
        yield from families(part)


def _by_entry(value: Any, by_state: Array, axis: int) -> Array:
    if checks.is_sparse(value):
        return by_state.repeat(np.diff(value.indptr))
    return by_state.reshape((-1,) + (1,) * (value.ndim - axis - 1))


def blended(
    model: Model,
    other: Mapping[str, Any],
    other_weight: Array,
    own_weight: Array | float,
    free: Set[str],
) -> Model:
    """The weighted mean of `model` and the values `other`, with weights for each state."""
    values, total = model.values(), other_weight + own_weight
    for name, _, domain, axes in model.parameters():
        if name not in free:
            continue
        value = values[name]
        shared = not axes or (domain == "simplex" and value.ndim == 1)
        share = (
            other_weight.sum() / total.sum()
            if shared
            else _by_entry(value, other_weight / total, axes[0])
        )
        old, new = entries(value), entries(other[name])
        if domain == "angle":
            mean = np.angle((1 - share) * np.exp(1j * old) + share * np.exp(1j * new))
        else:
            mean = old + share * (new - old)
        values[name] = with_entries(value, mean)
    return model.with_values(values)


def lifted(value: Any, domain: str, fixed: Array, reserve: float) -> Any:
    """`value` kept `reserve` away from making anything impossible, except where it is `fixed`."""
    old = entries(value)
    least = reserve / value.shape[-1] if domain == "simplex" else reserve
    new = np.where(fixed, old, old.clip(least, 1 - least if domain == "probability" else None))
    if np.array_equal(new, old):
        return value
    value = with_entries(value, new)
    if domain != "simplex":
        return value
    totals = value.sum(axis=-1)
    return with_entries(
        value, new / (_by_entry(value, totals, 0) if checks.is_sparse(value) else totals[..., None])
    )
