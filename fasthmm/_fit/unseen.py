"""Probabilities and rates that a fit leaves at or next to zero, since its data lacked the event.

They are estimates, unlike zeros that were preset. Yet EM cannot raise a zero, and stops long before
it has raised 1e-200, so a fit on other data has to start further from them.
"""

import struct
import zlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from fasthmm._fit.blending import are_alike, entries, families, lifted, with_entries
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.part import CLOSED_DOMAINS
from fasthmm._typing import Array

Masks = Mapping[str, Array]  # Of the stored entries of each parameter, by its name.

NO_EVENTS = 0.01  # An event that is expected less often in all the data counts as unseen.
_MOST_ROOM = 0.1
_CHECKED_VALUES = 2**16


def find_unseen(model: Model, origin: Model, n_rows: float, n_sequences: float) -> dict[str, Array]:
    """The unseen entries of `model` that a fit has moved from their values in `origin`."""
    values, given, unseen = model.values(), origin.values(), {}
    fixed = {} if model.constraints is None else model.constraints.fixed_entries()
    held = model.transitions.barred_entries()
    for name, _, domain, _ in model.parameters():
        if domain not in CLOSED_DOMAINS:
            continue
        value = entries(values[name])
        distance = np.minimum(value, 1 - value) if domain == "probability" else value
        n_trials = n_sequences if name == "startprob" else n_rows
        mask = np.asarray(distance <= NO_EVENTS / n_trials * _unit(value, domain))
        if name in fixed:
            mask = mask & ~fixed[name].reshape(mask.shape)
        if name in held:
            mask &= ~held[name]
        if np.count_nonzero(mask):
            is_comparable = given[name] is not None and are_alike(values[name], given[name])
            unseen[name] = mask & (value != entries(given[name])) if is_comparable else mask
    return unseen


def still_unseen(unseen: Masks, fitted: Mapping[str, Any], values: Mapping[str, Any]) -> Masks:
    """The part of `unseen` that no edit has touched on the way from `fitted` to `values`."""
    masks = {}
    for name, mask in unseen.items():
        if values.get(name) is None or not are_alike(values[name], fitted[name]):
            continue
        old, new = entries(fitted[name]), entries(values[name])
        if old.tobytes() == new.tobytes():
            masks[name] = mask
            continue
        kept = abs(new - old) <= 1e-12 * old  # Normalising rounds.
        # A new table that shares only zeros and ones with the old one is all the user's.
        if kept.all() or (kept & ~mask & (old != 0) & (old != 1)).any():
            masks[name] = mask & kept
    return masks


def rules_out(value: Any, unseen: Array) -> bool:
    """Whether an unseen entry of a parameter makes its event quite impossible."""
    return bool(np.isin(entries(value)[unseen], (0, 1)).any())


def structure(model: Model, unseen: Masks) -> Model:
    """`model` with only its structural zeros. It serves for counting, and is not normalised."""
    if not unseen:
        return model
    values = model.values()
    for name, mask in unseen.items():
        values[name] = with_entries(values[name], np.where(mask, 0.5, entries(values[name])))
    return model.with_values(values)


def reopened(model: Model, unseen: Masks, free: Set[str], n_rows: int, n_sequences: int) -> Model:
    """`model` with one observation's worth of room for the unseen entries of free parameters."""
    values = model.values()
    for name, _, domain, _ in model.parameters():
        if name in free and name in unseen:
            room = min(1 / (n_sequences if name == "startprob" else n_rows), _MOST_ROOM)
            room *= _unit(entries(values[name]), domain)
            values[name] = lifted(values[name], domain, ~unseen[name], room)
    return restarted(model.with_values(values), unseen, free)


def restarted(model: Model, unseen: Masks, free: Set[str]) -> Model:
    """`model` without the slopes of unseen transitions, which may have grown to any size."""
    for name in free & unseen.keys() & {"transmat", "rates"} & model.transitions.values().keys():
        model = model._replace(transitions=model.transitions.restarted(unseen[name]))
    return model


def task_checksum(model: Model, free: Set[str], observed: Observations, n_rows: int) -> int:
    """Tells whether two fits have the same data, priors and free parameters.

    It reads evenly spaced rows of large data, since all of them would cost as much as an EM step.
    """
    data = observed.data
    inputs: list[Any] = [n_rows, data.low, data.high, data.bounds, observed.weights]
    inputs += [data.values, observed.labels]
    if (covariates := observed.covariates) is not None:
        inputs += [covariates.transitions, covariates.values]
    for part in model.start, model.transitions, *families(model.emission):
        priors = [name for name in vars(part) if name.endswith("_prior") and name[0] != "_"]
        inputs += [getattr(part, name) for name in sorted(priors)]
    checksum = zlib.crc32(ascii(sorted(free)).encode())
    for each in inputs:
        if type(each) is float or type(each) is int:
            checksum = zlib.crc32(struct.pack("d", each), checksum)
        elif each is not None and (array := np.atleast_1d(each)).dtype.kind in "biuf":
            rows = array[:: array.size // _CHECKED_VALUES + 1]
            checksum = zlib.crc32(np.ascontiguousarray(rows, np.float64).data, checksum)
    return checksum


def _unit(value: Array, domain: str) -> float:
    """Rates that are all small, as those of a user's family may be, are small by their unit."""
    return min(float(value.max()), 1.0) or 1.0 if domain == "non-negative" else 1.0
