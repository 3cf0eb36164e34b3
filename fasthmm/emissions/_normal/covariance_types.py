"""The four covariance types, and the compact array that each is kept in."""

from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._simd import recordable
from fasthmm._typing import Array

COMPACT_SHAPES = {
    "spherical": "(n_components,)",
    "diag": "(n_components, n_features)",
    "full": "(n_components, n_features, n_features)",
    "tied": "(n_features, n_features)",
}


def read_covariance_type(kind: Any) -> str:
    if not isinstance(kind, str) or kind not in COMPACT_SHAPES:
        raise ValueError(f"covariance_type must be one of {list(COMPACT_SHAPES)}, but is {kind!r}")
    return kind


def compact_shape(kind: str, n_states: int, size: int) -> tuple[int, ...]:
    if kind in ("spherical", "diag"):
        return (n_states, size)[: 1 + (kind == "diag")]
    return (n_states, size, size)[kind == "tied" :]


def by_state(covars: Array, kind: str, n_states: int, size: int) -> Array:
    """Compact covariances as `(K, D)` variances or `(K, D, D)` matrices.

    Several tied matrices stand for equal runs of states, such as the components of mixtures.
    """
    if kind == "spherical":
        return recordable.rearranged(covars, lambda each: each.reshape(-1, 1).repeat(size, axis=1))
    if kind == "tied":
        matrices = covars.reshape(-1, *covars.shape[-2:])
        return recordable.rearranged(matrices, lambda each: each.repeat(n_states // len(each), 0))
    return covars


def as_matrices(covars: Array, kind: str, n_states: int, size: int) -> Array:
    """Compact covariances as `(K, D, D)`."""
    covars = by_state(covars, kind, n_states, size)
    if kind in ("full", "tied"):
        return covars
    size = covars.shape[1]
    matrices = recordable.rearranged(covars, lambda each: each[:, :, None].repeat(size, axis=2))
    recordable.multiply(matrices, np.eye(size)[None].repeat(len(covars), axis=0))
    return matrices


def compacted(value: Any, kind: str, n_states: int, name: str = "covars_") -> Array:
    """Covariances in their compact shape, from that or from `(K, D, D)` matrices of the type."""
    covars = checks.as_floats(value, name)
    given = covars.shape
    if kind == "spherical" and covars.size == n_states == len(np.atleast_1d(covars)):
        return covars.reshape(n_states)
    if covars.ndim == 3 and kind != "full" and given[:2] == (n_states, given[2]) and covars.size:
        checks.require_between(covars, name, "finite")
        compact = covars[0] if kind == "tied" else covars.diagonal(0, 1, 2).copy()
        spread = "tied" if kind == "tied" else "diag"
        if not np.array_equal(as_matrices(compact, spread, n_states, given[2]), covars):
            raise ValueError(f"{name} holds matrices that covariance_type={kind!r} cannot")
        covars = compact
    if kind == "spherical" and covars.ndim == 2 and covars.size:
        if (covars != covars[:, :1]).any():
            raise ValueError(f"{name} must have one variance a state for covariance_type={kind!r}")
        covars = covars[:, 0].copy()
    size = covars.shape[-1] if covars.ndim else 0
    if not size or covars.shape != compact_shape(kind, n_states, size):
        raise ValueError(
            f"{name} must have shape {COMPACT_SHAPES[kind]} for covariance_type={kind!r} and "
            f"n_components={n_states}, but has {given}"
        )
    return covars
