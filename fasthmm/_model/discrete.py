"""Estimating and sampling probability vectors, which lie along an array's last axis."""

from functools import lru_cache
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._kernels import dirichlet, draws
from fasthmm._simd import recordable
from fasthmm._typing import Array

_FLAT, _DENSE = np.ones(1), np.empty(0, np.int64)


@lru_cache(maxsize=16)
def dense_offsets(size: int, width: int) -> Array:
    return np.arange(0, size + 1, width)


def read_prior(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    """A Dirichlet prior for `estimate`: flat, with one entry or one for each probability."""
    if type(value) is float and value == 1:
        return _FLAT
    prior = checks.as_floats(value, name)
    checks.require_non_negative(prior, name)
    return (prior if prior.size == 1 else checks.broadcast(prior, name, shape)).ravel()


def estimate(old: Array, counts: Array, prior: Array, offsets: Array = _DENSE) -> Array:
    """The posterior mode, in which zeros of `old` stay zero and rows without counts stay.

    `offsets` divides the entries of a sparse matrix into rows.
    """
    new = recordable.copy(old)
    if not counts.flags.c_contiguous:
        recordable.give_up()  # `ravel` makes a copy.
    dirichlet.dirichlet_modes(counts.ravel(), prior, offsets, old.shape[-1], new.ravel())
    return new


def exponents(values: Array, counts: Array, prior: Array, offsets: Array = _DENSE) -> Array:
    """The flat e for which `estimate` maximises Σ e log p, if it starts from `values`."""
    if not (counts.flags.c_contiguous and values.flags.c_contiguous):
        recordable.give_up()  # `ravel` makes a copy.
    offsets = offsets if len(offsets) else dense_offsets(values.size, values.shape[-1])
    out = np.empty(values.size)
    dirichlet.posterior_exponents(counts.ravel(), prior, offsets, values.ravel(), out)
    return out


def q_function(
    values: Array, counts: Array, prior: Array, offsets: Array = _DENSE
) -> tuple[float, Array]:
    """What `estimate` maximises, and its gradient, at the probabilities `values`."""
    powers = exponents(values + counts, counts, prior, offsets).reshape(values.shape)
    possible = np.where(values > 0, values, 1.0)
    if powers[values == 0].any():
        return -np.inf, powers / possible
    return float((powers * np.log(possible)).sum()), powers / possible


def cumulative(probabilities: Array, offsets: Array) -> Array:
    out = np.empty(probabilities.size)
    draws.accumulate_rows(offsets, probabilities.ravel(), out)
    return out


def draw(probabilities: Array, rows: Array, rng: np.random.Generator) -> Array:
    """One draw from each of the distributions `probabilities[rows]`."""
    offsets = dense_offsets(probabilities.size, probabilities.shape[-1])
    out = np.empty(len(rows), np.int64)
    draws.draw_from_rows(
        offsets, cumulative(probabilities, offsets), rows, rng.random(len(rows)), out
    )
    return out
