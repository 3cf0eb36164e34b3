"""Rows with missing columns under a full covariance: exact marginals and EM's expectations."""

import math
from collections.abc import Iterator

import numpy as np

from fasthmm._engine import Window
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions._normal.factors import factor_columns
from fasthmm.emissions._normal.moments import Moments

_LOG_TWO_PI = math.log(2 * math.pi)
_BATCH_ENTRIES = 2**20  # Of the expected rows of all states that are held at one time.


def _batches(window: Window, x: Array, n_states: int) -> Iterator[tuple[Array, Array, Array]]:
    """Steps, lanes and values of the rows with gaps, in which like patterns are neighbours."""
    steps, lanes = np.nonzero(np.isnan(x).any(axis=1))
    rows = x[steps, :, lanes]
    order = np.lexsort(np.packbits(np.isnan(rows), axis=1).T)
    size = _BATCH_ENTRIES // (n_states * x.shape[1] * max(x.shape[1] // 8, 1)) + 1
    for begin in range(0, len(order), size):
        window.poll()
        batch = order[begin : begin + size]
        yield steps[batch], lanes[batch], rows[batch]


def condition(
    rows: Array, means: Array, covars: Array, weights: Array | None = None
) -> tuple[Array, Array, Array]:
    """What each state makes of `(n, D)` rows with NaN in them.

    Returns the `(n, K)` log-densities of what was seen and, given `(n, K)` weights, the
    `(K, n, D)` expected rows and the `(K, D, D)` weighted sum of the gaps' covariances.
    """
    n_states, size = means.shape
    densities, spread = np.empty((len(rows), n_states)), np.zeros(covars.shape)
    weights = np.empty((0, n_states)) if weights is None else weights
    filled = np.empty((n_states, len(weights), size))
    scratch = (np.empty(size, np.int64), np.empty((size, size)), np.empty(size))
    _condition(rows, means, covars, weights, *scratch, densities, filled, spread)
    return densities, filled, spread


def marginal_log_densities(
    window: Window, x: Array, means: Array, covars: Array, out: Array
) -> None:
    """Overwrite `out` for the rows with gaps."""
    for steps, lanes, rows in _batches(window, x, len(means)):
        out[steps, :, lanes] = condition(rows, means, covars)[0]


def add_rows_with_gaps(
    window: Window,
    x: Array,
    weights: Array,
    means: Array,
    covars: Array,
    moments: Moments,
    spread_weights: Array | None = None,
) -> None:
    """Add all of a window's own rows, each gap by its expectation given the rest of its row.

    The gaps' covariances count by `spread_weights`, where those differ from `weights`.
    """
    spread_weights = weights if spread_weights is None else spread_weights
    gaps = np.isnan(x)
    complete_weights = np.where(gaps.any(axis=1, keepdims=True), 0.0, weights)
    moments.add_window(window, np.where(gaps, 0.0, x), complete_weights, means)
    own = slice(window.begin, window.end)
    for steps, lanes, rows in _batches(window, x[own], len(means)):
        seen = ~np.isnan(rows).all(axis=1, keepdims=True)
        shares = spread_weights[own][steps, :, lanes] * seen
        _, filled, spread = condition(rows, means, covars, shares)
        batch = Moments.of_rows(filled, weights[own][steps, :, lanes] * seen)
        batch.scatter += spread
        moments += batch


@kernel
def _condition(
    rows: Array,
    means: Array,
    covars: Array,
    weights: Array,
    order: Array,
    lower: Array,
    whitened: Array,
    densities: Array,
    filled: Array,
    spread: Array,
) -> None:
    """With the seen columns ordered first, one Cholesky factor gives marginal and conditional."""
    n_states, size = means.shape
    begin = 0
    while begin < len(rows):
        end, n_seen, alike = begin, 0, True
        while alike and end < len(rows):
            for d in range(size):
                alike &= math.isnan(rows[end, d]) == math.isnan(rows[begin, d])
            end += alike
        for d in range(size):
            missing = math.isnan(rows[begin, d])
            order[size - 1 - (d - n_seen) if missing else n_seen] = d
            n_seen += not missing
        for k in range(n_states):
            factor_columns(covars[k], order, n_seen, lower)
            constant, weight = -0.5 * n_seen * _LOG_TWO_PI, 0.0
            for i in range(n_seen):
                constant -= math.log(lower[i, i])
            for n in range(begin, end):
                density = constant
                for i in range(size if len(weights) else n_seen):
                    d, explained = order[i], 0.0
                    for j in range(min(i, n_seen)):
                        explained += lower[i, j] * whitened[j]
                    if i < n_seen:
                        whitened[i] = (rows[n, d] - means[k, d] - explained) / lower[i, i]
                        density -= 0.5 * whitened[i] ** 2
                    if len(weights):
                        filled[k, n, d] = rows[n, d] if i < n_seen else means[k, d] + explained
                densities[n, k] = density if density > -math.inf else -math.inf
                weight += weights[n, k] if len(weights) else 0.0
            for i in range(n_seen, size if weight > 0 else 0):
                for j in range(n_seen, size):
                    unexplained = covars[k, order[i], order[j]]
                    for m in range(n_seen):
                        unexplained -= lower[i, m] * lower[j, m]
                    spread[k, order[i], order[j]] += weight * unexplained
        begin = end
